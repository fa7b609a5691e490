"""A run's clock, progress bar and curves."""

import math
from typing import Any

import numpy as np
import torch
from lightning import Callback
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tqdm import tqdm

from splatlab.training.callbacks.loss_guard import LossGuard
from splatlab.training.meters import Meters
from splatlab.training.run_module import RunModule, StepRecord
from splatlab.training.trackers import Tracker


class Monitor(Callback):
    """Runs the clock and the progress bar, and every `every` steps reads and logs the losses."""

    def __init__(self, module: RunModule, meters: Meters, tracker: Tracker, every: int) -> None:
        self._module, self._model, self._meters = module, module.model, meters
        self._tracker, self._every = tracker, every
        self._guard = LossGuard(module.model)
        self._records: list[StepRecord] = []
        self._logged_seconds = meters.totals.train_seconds
        self._bar = tqdm(disable=True)

    def on_train_start(self, *_: Any) -> None:
        done, total = self._model.steps_done, self._model.schedule.max_steps
        self._bar = tqdm(initial=done, total=total, unit="step", dynamic_ncols=True, disable=None)
        self._meters.start_clock()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        assert self._module.last_step is not None
        self._records.append(self._module.last_step)
        self._bar.update()
        if self._model.steps_done % self._every == 0:
            self._flush()

    def on_train_end(self, *_: Any) -> None:
        self._meters.stop_clock()
        self._bar.close()
        if self._records:
            self._flush()

    def on_exception(self, _: Any, __: Any, exception: BaseException) -> None:
        self._bar.close()
        if isinstance(exception, SIGTERMException):  # Lightning's way to end between two steps
            self.on_train_end()

    def _flush(self) -> None:
        records, self._records = self._records, []
        model, totals = self._model, self._meters.totals
        losses = torch.stack([record.losses for record in records]).cpu().numpy()
        finite = np.isfinite(losses).all(1)
        totals.skipped_steps += int((~finite).sum())
        for record, is_finite in zip(records, finite, strict=True):
            self._guard.observe(record, is_finite)

        terms = losses[finite].mean(0).tolist() if finite.any() else [math.nan] * losses.shape[1]
        seconds = self._meters.read_clock()
        self._meters.sample_memory()
        values = {
            "train/loss": sum(terms),
            **{f"train/{name}": term for name, term in zip(model.loss_names, terms, strict=True)},
            "step_ms": 1000 * (seconds - self._logged_seconds) / len(records),
            "train_seconds": seconds,
            "peak_gpu_bytes": totals.peak_gpu_bytes,
            "pixels_seen": model.pixels_seen,
            **self._module.curves(),
        }
        self._logged_seconds = seconds
        self._tracker.log(model.steps_done, values)
        self._bar.set_postfix_str(f"loss {sum(terms):.4f}, {self._module.progress()}", False)
