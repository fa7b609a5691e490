"""`profile=true`: where a step's time goes, and how long the GPU waits."""

import logging
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning import Callback
from lightning.pytorch.profilers import Profiler
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from splatlab.errors import require
from splatlab.files import replacing, writing
from splatlab.ops.stages import StageRecorder
from splatlab.training.run_module import RunModule

log = logging.getLogger(__name__)

# Multiples of the ray feeder's block and of the periods at which a model does extra work.
_WINDOW_STEPS, _TRACED_STEPS = 64, 16
_LEAST_STEPS = 4
_DATA_STAGES = ("load", "collate", "copy")


class DataWait(Profiler):
    """Lightning tells its profiler when it asks the loader for a batch, and when it has one."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds = self._since = 0.0

    def start(self, action_name: str) -> None:
        if action_name.endswith("train_dataloader_next"):
            self._since = time.perf_counter()

    def stop(self, action_name: str) -> None:
        if action_name.endswith("train_dataloader_next"):
            self.seconds += time.perf_counter() - self._since


class Profile(Callback):
    """Measuring slows a step, so the run's last steps are three windows, each for one purpose.

    In the first, every stage waits for its kernels. The second is undisturbed, and gives the step's
    time. The third is traced, and gives the GPU's; torch's profiler slows launches ever after.
    """

    def __init__(self, module: RunModule) -> None:
        model = module.model
        steps = model.schedule.max_steps - model.steps_done
        require(steps >= _LEAST_STEPS, f"profile=true needs {_LEAST_STEPS} steps or more to take.")
        self.data_wait = DataWait()
        self._module, self._model, self._meters = module, model, module.meters
        window = min(_WINDOW_STEPS, steps // _LEAST_STEPS)
        self._window, self._traced = window, min(window, _TRACED_STEPS)
        self._stages, self._labels = StageRecorder(model.device), StageRecorder()
        on_gpu = model.device.type == "cuda"
        self._tracer = profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu])
        self._is_tracing = False
        self._marks: dict[str, tuple[float, float]] = {}
        tracing = model.schedule.max_steps - self._traced
        self.first_step = tracing - 2 * window
        self._actions = {
            "warm": (model.steps_done + window, lambda: None),
            "staged": (self.first_step, self._stages.start),
            "plain": (tracing - window, self._stages.stop),
            "traced": (tracing, self._start_trace),
            "end": (model.schedule.max_steps, self.close),
        }

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        for name, (step, action) in self._actions.items():
            if step == self._model.steps_done:
                self._marks[name] = (self._meters.read_clock(), self.data_wait.seconds)
                with self._meters.paused():
                    action()

    def close(self) -> None:
        """Stop whatever still records."""
        self._stages.stop()
        self._labels.stop()
        if self._is_tracing:
            self._is_tracing = False
            self._tracer.stop()

    def report(self, trace: Path) -> dict[str, float | None]:
        """Write the trace, and log and return the milliseconds a step. None needs a GPU."""
        with writing(trace), replacing(trace) as scratch:
            self._tracer.export_chrome_trace(str(scratch))

        def between(first: str, last: str) -> list[float]:
            return [b - a for a, b in zip(self._marks[first], self._marks[last], strict=True)]

        before, plain = between("warm", "staged"), between("plain", "traced")
        step_ms = 1e3 * plain[0] / self._window
        events = self._tracer.profiler.kineto_results.events()  # type: ignore[union-attr]
        spans = [(e.start_ns(), e.start_ns() + e.duration_ns()) for e in events if _is_work(e)]
        gpu_ms = covered(spans) / 1e6 / self._traced if spans else None  # none without CUPTI
        stages = dict.fromkeys(_DATA_STAGES, 0.0) | dict(sorted(self._stages.seconds.items()))
        report = {
            "step_ms": step_ms,
            "data_wait_share": (before[1] + plain[1]) / (before[0] + plain[0]),
            "gpu_busy_ms": gpu_ms,
            "gpu_wait_share": None if gpu_ms is None else max(1 - gpu_ms / step_ms, 0),
            **{f"stage_ms/{name}": 1e3 * total / self._window for name, total in stages.items()},
            **self._module.workload(),
        }
        log.info("%s", _table(report))
        return report

    def _start_trace(self) -> None:
        self._tracer.start()
        self._is_tracing = True
        self._labels.start()


def _is_work(event: Any) -> bool:
    """A kernel, copy or memset, and not the GPU's copy of a stage's label."""
    is_label = event.is_user_annotation() or event.is_hidden_event()
    return event.device_type() == DeviceType.CUDA and not is_label


def covered(spans: Iterable[tuple[int, int]]) -> int:
    """The length of the spans' union, since streams overlap."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def _table(report: dict[str, float | None]) -> str:
    def shown(name: str, value: float) -> str:
        return f"{value:.2%}" if name.endswith("_share") else f"{value:.3f}"

    width = max(map(len, report))
    rows = ((name, value) for name, value in report.items() if value is not None)
    return "\n".join(f"{name:<{width}} {shown(name, value):>10}" for name, value in rows)
