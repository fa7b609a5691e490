"""Ranks as a cluster would start them, but without each paying for the imports."""

import os
import socket
import sys
from contextlib import nullcontext

from splatlab.config.loader import compose
from splatlab.run.train import train
from tests.run.runs import command, exit_code, start


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def meeting_at(port):
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


def train_on_ranks(cases, size, folder, gaussians=None, prepare=None, start=start):
    """Train each of `cases`, overrides by name, into `folder`/name.

    `prepare(rank, name)` gives a context in which a rank trains that case, and may give more
    arguments of `train`.
    """
    shared = (size, cases, free_ports(len(cases)), folder, gaussians, prepare)
    ranks = [start(_train_cases, rank, *shared) for rank in range(size)]
    assert [exit_code(process, 300) for process in ranks] == [0] * size


def _train_cases(rank, size, cases, ports, folder, gaussians, prepare):
    for (name, overrides), port in zip(cases.items(), ports, strict=True):
        os.environ.update(meeting_at(port), NODE_RANK="0", LOCAL_RANK=str(rank))
        config = compose([*overrides, f"trainer.devices={size}", f"out={folder / name}"])
        with (prepare or _as_is)(rank, name) as options:
            train(config, gaussians if rank == 0 else None, **options or {})


def _as_is(rank, name):
    return nullcontext()


def node(folder, variables, argv, prepare=None):
    """`splatlab train` in `folder`, with its output in `folder`.out."""
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    os.environ.update(variables)
    sys.stdout = sys.stderr = folder.with_suffix(".out").open("w", buffering=1)
    if prepare:
        prepare()
    command(["train", *argv])


def on_two_nodes(folder, argv, first=None, second=None, variables=None):
    """Returns the exit codes and what each printed. They work in `folder`/0 and `folder`/1."""
    (port,) = free_ports(1)
    variables = variables or (lambda rank: {"NODE_RANK": str(rank)})
    nodes = [
        start(node, folder / str(rank), meeting_at(port) | variables(rank), argv, prepare)
        for rank, prepare in enumerate([first, second])
    ]
    codes = [exit_code(process) for process in nodes]
    return codes, [(folder / f"{rank}.out").read_text() for rank in range(2)]
