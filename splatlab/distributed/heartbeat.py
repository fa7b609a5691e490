"""Noticing that another rank has failed, whatever this one is busy with."""

import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import torch

_BEAT_SECONDS = 0.25
_GRACE_SECONDS = 30  # to save and to end in good order
_TEXT_BYTES = 1024
_RUNNING, _FINISHED = "", "finished"
SILENCE = "A rank has died, or no longer answers."


class Heartbeat(threading.Thread):
    """Every rank says, a few times a second, that it runs, has finished, or why it failed.

    A rank that waits inside NCCL never learns that its peer is gone. So after a failure, a process
    that does not `leave` in time is ended from here.
    """

    def __init__(self, backend: Any) -> None:
        super().__init__(name="heartbeat", daemon=True)
        self.failure: str | None = None
        self._backend = backend  # gloo, for this thread alone; its timeout bounds the silence
        self._state = _RUNNING
        self._left = threading.Event()

    def leave(self, failure: str | None = None) -> None:
        """Returns when every rank has finished, or all know of a failure."""
        if not self._left.is_set():
            self._state = failure or _FINISHED
            self._left.set()
        self.join()

    def run(self) -> None:
        try:
            self.failure = self._listen()
        except RuntimeError:
            self.failure = SILENCE
        self._backend = None  # which disconnects, and so passes the news on
        if self.failure and not self._left.wait(_GRACE_SECONDS):
            with suppress(OSError):
                print(f"error: {self.failure}", file=sys.stderr, flush=True)
            os._exit(1)

    def _listen(self) -> str | None:
        while True:
            states = self._beat()
            if failures := [state for state in states if state not in (_RUNNING, _FINISHED)]:
                return failures[0]
            if _RUNNING not in states:
                return None
            time.sleep(_BEAT_SECONDS)

    def _beat(self) -> list[str]:
        table = torch.zeros(self._backend.size(), _TEXT_BYTES, dtype=torch.uint8)
        text = self._state.encode(errors="replace")[:_TEXT_BYTES]
        table.numpy()[self._backend.rank(), : len(text)] = list(text)
        self._backend.allreduce([table]).wait()
        return [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in table.numpy()]
