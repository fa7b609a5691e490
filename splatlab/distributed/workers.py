"""The other ranks of a node, started by torchrun's own process manager.

Lightning's launcher and `torch.multiprocessing.spawn` would run the user's script again in each.
"""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, PContext, start_processes

from splatlab.distributed.cluster import RankInfo


class Workers(AbstractContextManager["Workers"]):
    """Each runs `command`, with this process's id as a further argument."""

    def __init__(self, command: Sequence[str], first: RankInfo) -> None:
        self._first_rank = first.rank + 1
        self._processes: PContext | None = None
        if not first.workers:
            return
        # It would count the ranks from the wrong end, and `failure` says the same.
        logging.getLogger("torch.distributed.elastic.multiprocessing.api").disabled = True
        variables = {
            "MASTER_ADDR": first.address,
            "MASTER_PORT": str(first.port),
            "NODE_RANK": str(first.node_rank),
            "PYTHONPATH": os.pathsep.join(sys.path),  # so that they import what we do
        }
        envs = {i: variables | {"LOCAL_RANK": str(i + 1)} for i in range(first.workers)}
        arguments = dict.fromkeys(envs, (*command[1:], str(os.getpid())))
        self._logs = tempfile.TemporaryDirectory()
        logs = DefaultLogsSpecs(self._logs.name)
        with ThreadPoolExecutor(1) as thread:  # in the main one, it would take over our signals
            started = thread.submit(start_processes, "rank", command[0], arguments, envs, logs)
        self._processes = started.result()

    def __exit__(self, *_: object) -> None:
        if self._processes:
            self._processes.close(signal.SIGKILL)
            self._logs.cleanup()

    def failure(self, wait_seconds: float = 0) -> str | None:
        """How one of them has ended badly, if any has. torch then ends the rest by SIGTERM."""
        result = self._processes and self._processes.wait(wait_seconds, period=0.05)
        if not result or not result.failures:
            return None
        ends = [(failure.exitcode, index) for index, failure in result.failures.items()]
        code, index = min(ends, key=lambda end: (end[0] == -signal.SIGTERM, end))
        how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return f"Rank {self._first_rank + index} {how}."
