"""Joining torch.distributed's process group, and leaving it so that the other ranks notice."""

import itertools
import logging
import os
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from splatlab.distributed.cluster import RankInfo
from splatlab.distributed.ranks import PATIENCE, ConnectedRanks, Diverged, LostRank
from splatlab.distributed.workers import Workers
from splatlab.errors import SplatlabError, Stopped, require

log = logging.getLogger(__name__)

_JOIN = timedelta(minutes=10)
# A process that dies closes its sockets, so these only bound the wait for a node that is cut off.
_SILENCE, _NCCL_SILENCE = timedelta(minutes=2), timedelta(seconds=45)
_runs = itertools.count()  # torchrun's store outlives a run


@contextmanager
def process_group(
    info: RankInfo,
    nccl_device: torch.device | None,
    command: Sequence[str],  # starts another rank of this node, if no launcher has
) -> Iterator[ConnectedRanks]:
    with ExitStack() as stack:
        try:
            store, info = _open_store(info)
            workers = stack.enter_context(Workers(command, info))
            _wait_for_all(store, info, workers)
            ranks = _connect(stack, store, info, nccl_device)
        except (OSError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise SplatlabError(f"The ranks cannot meet at {info.endpoint}: {cause}") from None
        try:
            yield ranks
        except Stopped:
            _leave_together(ranks, workers)
            raise
        except LostRank as error:
            raise LostRank(_reported_failure(store, info) or workers.failure(1) or error) from None
        except BaseException as error:
            if info.rank and not isinstance(error, Diverged):
                cause = str(error) if isinstance(error, SplatlabError) else repr(error)
                with suppress(RuntimeError):
                    store.compare_set("failure", "", f"Rank {info.rank} failed: {cause}")
            raise
        _leave_together(ranks, workers)


def _open_store(info: RankInfo) -> tuple[dist.Store, RankInfo]:
    """The first rank serves the store, unless torchrun does. Returns `info` with its port."""
    is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    serves = info.rank == 0 and not is_torchruns
    options: dict[str, Any] = {}
    if serves and info.is_on_one_machine:  # torch would listen on every interface
        listener = socket.create_server((info.address, info.port))
        info = replace(info, port=listener.getsockname()[1])
        options = {"master_listen_fd": listener.detach(), "use_libuv": False}
    store = dist.TCPStore(info.address, info.port, None, serves, _JOIN, **options)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    prefix = f"splatlab/{attempt}/{next(_runs)}" if is_torchruns else "splatlab"
    return dist.PrefixStore(prefix, store), info


def _wait_for_all(store: dist.Store, info: RankInfo, workers: Workers) -> None:
    """torch would wait too, but deaf to Ctrl-C and to a worker that has died."""
    if info.rank == 0 and info.size > 1 + info.workers:
        log.info("Waiting for all %d ranks to meet at %s.", info.size, info.endpoint)
    is_alone = store.add(f"rank/{info.rank}", 1) == 1
    require(is_alone, f"Two processes claim rank {info.rank}. Give each node its own NODE_RANK.")
    deadline = time.monotonic() + _JOIN.total_seconds()
    while not store.check([f"rank/{rank}" for rank in range(info.size)]):
        if cause := workers.failure():
            raise SplatlabError(f"{cause} It had not joined the run yet.")
        if time.monotonic() > deadline:
            raise TimeoutError(f"not all {info.size} have come in {_JOIN.seconds // 60} minutes.")
        time.sleep(0.05)


def _connect(
    stack: ExitStack, store: dist.Store, info: RankInfo, nccl_device: torch.device | None
) -> ConnectedRanks:
    """In groups of our own, since the user's program may have set up the default one."""
    with _interfaces(info):
        if not dist.is_initialized():
            dist.init_process_group(
                "gloo", store=store, rank=info.rank, world_size=info.size, timeout=_JOIN
            )
            stack.callback(dist.destroy_process_group)
        # The others wait while the first rank validates, saves, or is paused in the viewer.
        timeout = PATIENCE if info.rank else _SILENCE
        ranks = ConnectedRanks(dist.new_group(backend="gloo", timeout=timeout))
        stack.callback(ranks.close)
        is_mixed = all(ranks.maximum(nccl_device is None, nccl_device is not None))
        require(not is_mixed, "Some ranks have a GPU of their own, and some have not.")
        if nccl_device is not None:
            ranks.nccl = dist.new_group(backend="nccl", timeout=_NCCL_SILENCE)
            # It connects and takes its memory at first use: before the run measures what is free.
            sent, ones = torch.zeros(info.size, device=nccl_device), [1] * info.size
            ranks.all_reduce([sent])
            ranks.all_to_all(sent, ones, torch.empty_like(sent), ones)
            torch.cuda.synchronize(nccl_device)
    return ranks


@contextmanager
def _interfaces(info: RankInfo) -> Iterator[None]:
    """Ranks on one machine listen on loopback only."""
    names = {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys()
    names = names if info.is_on_one_machine else set()
    os.environ.update(dict.fromkeys(names, "lo0" if sys.platform == "darwin" else "lo"))
    try:
        yield
    finally:
        for name in names:
            del os.environ[name]


def _leave_together(ranks: ConnectedRanks, workers: Workers) -> None:
    with suppress(LostRank):  # the run has ended, whatever became of them since
        ranks.maximum(0)
    workers.failure(wait_seconds=10)


def _reported_failure(store: dist.Store, info: RankInfo) -> str | None:
    """Only the first rank asks, since the store may have gone with it."""
    with suppress(RuntimeError):
        if info.rank == 0 and store.check(["failure"]):
            return store.get("failure").decode(errors="replace")
    return None
