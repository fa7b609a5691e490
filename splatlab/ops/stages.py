"""Named stages of a step, for `profile=true`. While nothing records, `stage` is one comparison."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch.profiler import record_function

_UNRECORDED = nullcontext()
_recorder: "StageRecorder | None" = None


def stage(name: str) -> AbstractContextManager[None]:
    """`a/b` names a part of the stage `a`. Any thread may enter one."""
    return _UNRECORDED if _recorder is None else _recorder.timing(name)


def add_to_stage(name: str, seconds: float) -> None:
    """For work that another process has timed."""
    if _recorder is not None:
        _recorder.add(name, seconds)


def stages_wait() -> bool:
    """Whether each stage now waits for its kernels, which a CUDA graph cannot."""
    return _recorder is not None and _recorder.waits


class StageRecorder:
    """Sums the time in each stage, and labels the stages for torch's profiler.

    With `wait_for`, a stage starts and ends with that GPU's current stream idle, so that its time
    includes its kernels.
    """

    def __init__(self, wait_for: torch.device | None = None) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._device, self.waits = wait_for, wait_for is not None
        self._lock = threading.Lock()

    def start(self) -> None:
        global _recorder
        _recorder = self

    def stop(self) -> None:
        global _recorder
        if _recorder is self:
            _recorder = None

    def add(self, name: str, seconds: float) -> None:
        with self._lock:
            self.seconds[name] += seconds

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        with record_function(name):
            start = self._now()
            yield
            self.add(name, self._now() - start)

    def _now(self) -> float:
        if self._device is not None and self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        return time.perf_counter()
