"""How ranks find each other.

The backends are made directly. With torch's default process group, Lightning would add a broadcast
and a wait for the device to every step, and another broadcast inside its handler for SIGTERM.
"""

import itertools
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from splatlab.distributed.cluster import RankInfo
from splatlab.errors import SplatlabError, require

_JOIN_MINUTES = 10
_POLL_SECONDS = 0.05
_runs = itertools.count()  # that have used torchrun's store


def open_store(info: RankInfo) -> tuple[dist.Store, RankInfo]:
    """The first rank serves the store, unless torchrun does. Returns `info` with its port."""
    is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    is_master = info.rank == 0 and not is_torchruns
    options: dict[str, Any] = {"timeout": timedelta(minutes=_JOIN_MINUTES)}
    try:
        if not is_master:
            _wait_for_listener(info)
        elif info.is_loopback:  # torch would listen on every interface
            listener = socket.create_server((info.address, info.port))
            info = replace(info, port=listener.getsockname()[1])
            options |= {"master_listen_fd": listener.detach(), "use_libuv": False}
        store = dist.TCPStore(info.address, info.port, None, is_master, **options)
    except (OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise SplatlabError(f"The ranks cannot meet at {info.endpoint}: {cause}") from None
    if not is_torchruns:
        return store, info
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"splatlab/{attempt}/{next(_runs)}", store), info


def wait_for_all(store: dist.Store, info: RankInfo, death: Callable[[], str | None]) -> None:
    deadline = time.monotonic() + 60 * _JOIN_MINUTES
    require(
        store.add(f"rank/{info.rank}", 1) == 1,
        f"Two processes claim rank {info.rank}. Give each node its own NODE_RANK.",
    )
    joined = store.add("joined", 1)
    while joined < info.size:
        if cause := death():
            raise SplatlabError(f"{cause} It had not joined the run yet.")
        require(
            time.monotonic() < deadline,
            f"Only {joined} of {info.size} ranks met at {info.endpoint} in {_JOIN_MINUTES} min.",
        )
        time.sleep(_POLL_SECONDS)
        joined = store.add("joined", 0)


def gloo_backend(store: dist.Store, name: str, info: RankInfo, timeout: timedelta) -> Any:
    with _interface("GLOO_SOCKET_IFNAME", info):
        return dist.ProcessGroupGloo(dist.PrefixStore(name, store), info.rank, info.size, timeout)


def nccl_backend(store: dist.Store, info: RankInfo, device: torch.device) -> Any:
    with _interface("NCCL_SOCKET_IFNAME", info):
        options = dist.ProcessGroupNCCL.Options()
        own_store = dist.PrefixStore("nccl", store)
        backend: Any = dist.ProcessGroupNCCL(own_store, info.rank, info.size, options)
        # It connects and takes its memory at first use: before the run measures what is free.
        backend.allreduce([torch.zeros(1, device=device)]).wait()
        torch.cuda.synchronize(device)
    return backend


def _wait_for_listener(info: RankInfo) -> None:
    """torch would wait too, but deaf to Ctrl-C."""
    deadline = time.monotonic() + 60 * _JOIN_MINUTES
    while True:
        try:
            socket.create_connection((info.address, info.port), timeout=10).close()
            return
        except (ConnectionError, TimeoutError):
            if time.monotonic() >= deadline:
                raise
            time.sleep(10 * _POLL_SECONDS)


@contextmanager
def _interface(variable: str, info: RankInfo) -> Iterator[None]:
    """Ranks that meet on loopback open no other port."""
    sets = info.is_loopback and variable not in os.environ
    if sets:
        os.environ[variable] = "lo"
    try:
        yield
    finally:
        if sets:
            del os.environ[variable]
