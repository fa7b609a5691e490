"""Time a callable by wall clock and by the device's own record of its kernels."""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Step = Callable[[], object]

_MARK = "spin_kernel"  # what `torch.cuda._sleep` launches, and no op does


@dataclass(frozen=True)
class Spread:
    """Milliseconds: the median, with the 10% and 90% quantiles."""

    median: float
    low: float
    high: float
    samples: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        median, low, high = np.quantile(samples, (0.5, 0.1, 0.9)).tolist()
        return cls(median, low, high, len(samples))


class Activity(NamedTuple):
    """A kernel, memset or copy on the device."""

    name: str
    milliseconds: float


def wall_times(step: Step, device: torch.device, seconds: float) -> list[float]:
    """Milliseconds from an idle device to an idle one; for about `seconds`, and at least once."""
    samples: list[float] = []
    wait(device)
    end = time.perf_counter() + seconds
    while not samples or time.perf_counter() < end:
        start = time.perf_counter()
        step()
        wait(device)
        samples.append(1e3 * (time.perf_counter() - start))
    return samples


def peak_bytes(step: Step, device: torch.device) -> int | None:
    """Run `step` once. Returns the most GPU memory that it added, or None on the CPU."""
    if device.type != "cuda":
        step()
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step()
    return torch.cuda.max_memory_allocated(device) - before


def copy_rate(device: torch.device) -> float:
    """The bytes read plus written each millisecond by a copy that overflows the cache."""
    size, copies = (2**29, 8) if device.type == "cuda" else (2**26, 1)
    source, target = torch.ones(2, size // 4, device=device)
    target.copy_(source)  # warms up
    times = wall_times(lambda: [target.copy_(source) for _ in range(copies)], device, 0.05)
    return 2 * size * copies / Spread.of(times).median


class KernelRecorder:
    """One profiler session for many measurements, since sessions are slow to start.

    A marker kernel runs before and after each `record`; what the device does outside such a pair is
    ignored. The profiler slows launches, even afterwards, so take wall-clock times first.
    """

    def __init__(self) -> None:
        self._profile = profile(activities=[ProfilerActivity.CUDA])
        self._keys: list[Hashable] = []

    def __enter__(self) -> Self:
        self._profile.start()
        _settle()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            _settle()
        finally:
            self._profile.stop()

    def record(self, key: Hashable, step: Step) -> None:
        self._keys.append(key)
        torch.cuda._sleep(1)
        try:
            step()
        finally:
            torch.cuda._sleep(1)

    def results(self) -> dict[Hashable, list[list[Activity]]]:
        """For each key, what the device did in each of its steps."""
        # The raw events: `profile.events()` takes seconds to build a tree of them.
        events = self._profile.profiler.kineto_results.events()  # type: ignore[union-attr]
        on_device = [
            e for e in events if e.device_type() == DeviceType.CUDA and not e.is_hidden_event()
        ]
        on_device.sort(key=lambda event: event.start_ns())
        timeline = [Activity(event.name(), event.duration_ns() / 1e6) for event in on_device]
        return between_marks(timeline, self._keys)


def between_marks(
    timeline: Sequence[Activity], keys: Sequence[Hashable]
) -> dict[Hashable, list[list[Activity]]]:
    marks = [index for index, activity in enumerate(timeline) if _MARK in activity.name]
    if len(marks) != 2 * len(keys):
        raise RuntimeError(f"the profiler recorded {len(marks)} of {2 * len(keys)} markers")
    steps: dict[Hashable, list[list[Activity]]] = {}
    for key, start, end in zip(keys, marks[::2], marks[1::2], strict=True):
        steps.setdefault(key, []).append(list(timeline[start + 1 : end]))
    return steps


def kernel_time(steps: Sequence[Sequence[Activity]]) -> Spread:
    return Spread.of([sum(activity.milliseconds for activity in step) for step in steps])


def costliest_kernels(steps: Sequence[Sequence[Activity]], count: int = 6) -> dict[str, float]:
    """Mean milliseconds a step, by name. Names are cut, as templates make them very long."""
    totals: dict[str, float] = {}
    for step in steps:
        for name, milliseconds in step:
            totals[name[:120]] = totals.get(name[:120], 0) + milliseconds / len(steps)
    return dict(Counter(totals).most_common(count))


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _settle() -> None:
    # The profiler drops kernels that seem to lie outside its session, and its two clocks differ.
    torch.ones(1, device="cuda").item()
    time.sleep(0.05)
