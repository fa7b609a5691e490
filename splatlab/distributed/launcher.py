"""Starting the other ranks of a node.

Lightning's launcher would run the whole program again in each, be it a sweep or a notebook, and
answers a dead rank by killing the first, which could then neither save nor say why.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from splatlab.distributed.cluster import RankInfo

_EXIT_SECONDS = 10


class Children:
    def __init__(self) -> None:
        self._by_rank: dict[int, subprocess.Popen] = {}

    @contextmanager
    def running(self, command: Sequence[str], first: RankInfo, count: int) -> Iterator[None]:
        """Each must end when its stdin does: then not even `kill -9` here leaves an orphan."""
        variables = {
            "MASTER_ADDR": first.address,
            "MASTER_PORT": str(first.port),
            "NODE_RANK": str(first.node_rank),
            "PYTHONPATH": os.pathsep.join(sys.path),  # so that they import what we do
        }
        try:
            for local_rank in range(1, count + 1):
                env = os.environ | variables | {"LOCAL_RANK": str(local_rank)}
                child = subprocess.Popen(command, env=env, stdin=subprocess.PIPE)
                self._by_rank[first.rank + local_rank] = child
            yield
            for child in self._by_rank.values():
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_EXIT_SECONDS)
        finally:
            for child in self._by_rank.values():
                child.kill()
                child.communicate()

    def death(self, wait_seconds: float = 0) -> str | None:
        """How one of them has ended badly, if any has. A signal is likelier to be the cause."""
        ends = []
        for rank, child in self._by_rank.items():
            with suppress(subprocess.TimeoutExpired):
                if code := child.wait(wait_seconds):
                    ends.append((code, rank))
        if not ends:
            return None
        code, rank = min(ends)
        how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return f"Rank {rank} {how}."
