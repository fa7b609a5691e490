"""What happens between steps. A step takes milliseconds, so most calls here only count."""

import logging
import math
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tqdm import tqdm

from splatlab.data.messages import listing
from splatlab.errors import SplatlabError
from splatlab.metrics import FrameScores
from splatlab.training.checkpoint import Checkpoint, train_photo_names
from splatlab.training.evaluation import EvaluatedView
from splatlab.training.meters import Meters
from splatlab.training.scoring import Scores, preview, raw_means
from splatlab.training.splat_model import SplatModel
from splatlab.training.splat_module import SplatModule, StepRecord
from splatlab.training.trackers import Tracker

log = logging.getLogger(__name__)

_BAD_VISITS = 3  # to one photo in a row
_BAD_STEPS = 50  # in a row, on any photos


class Diverged(SplatlabError):
    """The loss keeps being non-finite."""


class LossGuard:
    """The step skips an update whose loss is not finite. This stops a run where that persists."""

    def __init__(self, model: SplatModel) -> None:
        self._photos = model.scene.photos
        self._visits: Counter[int] = Counter()
        self._steps = 0
        self._warned = False

    def observe(self, record: StepRecord, is_finite: bool) -> None:
        if is_finite:
            self._steps = 0
            for photo_id in record.photo_ids:
                self._visits.pop(photo_id, None)
            return
        self._steps += 1
        self._visits.update(set(record.photo_ids))
        worst = max(self._visits[photo_id] for photo_id in record.photo_ids)
        names = listing(
            [self._photos[i].name for i in record.photo_ids if self._visits[i] == worst]
        )
        if worst >= _BAD_VISITS or self._steps >= _BAD_STEPS:
            raise Diverged(
                f"The loss keeps being non-finite, at step {record.step + 1} on {names}. Those "
                "updates were skipped. Check that photo's pose and depth map, or lower model.lr."
            )
        if not self._warned:
            log.warning("Step %d is skipped: no finite loss on %s.", record.step + 1, names)
            self._warned = True


class Monitor(Callback):
    """Runs the clock and the progress bar, and every `every` steps reads and logs the losses."""

    def __init__(self, module: SplatModule, meters: Meters, tracker: Tracker, every: int) -> None:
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
            "num_gaussians": model.state.count,
            "pixels_seen": model.pixels_seen,
            "grid": self._module.data.grid,
        }
        self._logged_seconds = seconds
        self._tracker.log(model.steps_done, values)
        self._bar.set_postfix_str(f"loss {sum(terms):.4f}, {model.state.count:,} splats", False)


class Validation(Callback):
    """Lets Lightning validate on multiples of our step counter, but for the last step."""

    def __init__(
        self, model: SplatModel, meters: Meters, tracker: Tracker, every: int, previews: int
    ) -> None:
        self._model, self._meters, self._tracker = model, meters, tracker
        self._every, self._preview_count = every if model.scene.test_ids else 0, previews
        self._frames: list[FrameScores] = []
        self._previews: dict[str, np.ndarray] = {}

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        step = self._model.steps_done
        due = self._every and step % self._every == 0 and step < self._model.schedule.max_steps
        trainer.limit_val_batches = 1.0 if due and not trainer.should_stop else 0

    def on_validation_start(self, *_: Any) -> None:
        self._meters.stop_clock()
        self._frames, self._previews = [], {}

    def on_validation_batch_end(self, *arguments: Any, **_: Any) -> None:
        result: EvaluatedView = arguments[2]  # after the trainer and the module
        self._frames.append(result.scores)
        if len(self._previews) < self._preview_count:
            self._previews[self._model.scene.photos[result.photo_id].name] = preview(result)

    def on_validation_end(self, *_: Any) -> None:
        log_scores(self._tracker, self._model, raw_means(self._frames), self._previews)
        self._meters.start_clock()


def log_scores(
    tracker: Tracker, model: SplatModel, scores: Scores, previews: dict[str, np.ndarray]
) -> None:
    step, known = model.steps_done, {k: v for k, v in scores.items() if v is not None}
    if known:
        log.info("step %d: %s", step, ", ".join(f"{k} {v:.3f}" for k, v in known.items()))
        values = {f"val/{name}": value for name, value in known.items()}
        tracker.log(step, values | {"pixels_seen": model.pixels_seen})
        tracker.log_images(step, previews)


class Checkpoints(Callback):
    """Saves every `steps` steps and every `minutes` minutes; 0 turns either off."""

    def __init__(
        self,
        module: SplatModule,
        meters: Meters,
        path: Path,
        config: dict[str, Any],
        steps: int,
        minutes: float,
    ) -> None:
        self._module, self._model, self._meters = module, module.model, meters
        self._path, self._config = path, config
        self._steps, self._seconds = steps, 60 * minutes or math.inf
        self._due = time.monotonic() + self._seconds

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        step = self._model.steps_done
        due = (self._steps and step % self._steps == 0) or time.monotonic() >= self._due
        if due and step < self._model.schedule.max_steps:
            self.try_to_save()

    def try_to_save(self) -> bool:
        """A failure is only a warning: there may be room again at the next try."""
        model, scene, totals = self._model, self._model.scene, self._meters.totals
        with self._meters.paused():
            self._meters.sample_memory()
            totals.grid = self._module.data.grid
            names = train_photo_names(scene)
            saved = Checkpoint(self._config, model.state_dict(), asdict(totals), scene.frame, names)
            try:
                saved.write(self._path)
            except OSError as error:
                kept = " The previous checkpoint is whole." if self._path.exists() else ""
                step, cause = model.steps_done, error.strerror
                log.warning("Cannot write %s at step %d: %s.%s", self._path, step, cause, kept)
                return False
            finally:
                self._due = time.monotonic() + self._seconds
        return True
