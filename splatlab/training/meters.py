"""What a run measures about itself, carried from one resume to the next."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from splatlab.ops.kernel import compile_seconds

Metrics = dict[str, Any]  # the content of `metrics.json`


@dataclass
class Totals:
    train_seconds: float = 0.0
    skipped_steps: int = 0  # whose loss was not finite
    grid: int = 1  # may have grown to fit memory
    initial_psnr: float | None = None
    initial_ssim: float | None = None
    peak_gpu_bytes: int | None = None
    peak_reserved_gpu_bytes: int | None = None
    peak_driver_gpu_bytes: int | None = None  # sampled; the whole GPU, with other processes


class Meters:
    def __init__(self, device: torch.device, totals: Totals) -> None:
        self.device, self.totals = device, totals
        self._since: float | None = None

    def start_clock(self) -> None:
        self._since = self._now()

    def read_clock(self) -> float:
        """`train_seconds`, once the device has caught up."""
        if self._since is not None:
            now = self._now()
            self.totals.train_seconds += now - self._since
            self._since = now
        return self.totals.train_seconds

    def stop_clock(self) -> None:
        self.read_clock()
        self._since = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_running = self._since is not None
        self.stop_clock()
        try:
            yield
        finally:
            if was_running:
                self.start_clock()

    def sample_memory(self) -> None:
        if self.device.type != "cuda":
            return
        free, total = torch.cuda.mem_get_info(self.device)
        samples = {
            "peak_gpu_bytes": torch.cuda.max_memory_allocated(self.device),
            "peak_reserved_gpu_bytes": torch.cuda.max_memory_reserved(self.device),
            "peak_driver_gpu_bytes": total - free,
        }
        for name, value in samples.items():
            setattr(self.totals, name, max(getattr(self.totals, name) or 0, value))

    def _now(self) -> float:
        """A clock that stands still while kernels compile."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter() - compile_seconds()
