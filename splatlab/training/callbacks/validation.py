"""Scoring the held-out views while a run trains."""

import logging
from typing import Any

import numpy as np
from lightning import Callback, Trainer

from splatlab.metrics import FrameScores
from splatlab.training.meters import Meters
from splatlab.training.pictures import preview
from splatlab.training.run_module import EvaluatedView, Model
from splatlab.training.scoring import Scores, raw_means
from splatlab.training.trackers import Tracker

log = logging.getLogger(__name__)


class Validation(Callback):
    """Lets Lightning validate on multiples of our step counter, before the step `until`."""

    def __init__(
        self, model: Model, meters: Meters, tracker: Tracker, every: int, until: int, previews: int
    ) -> None:
        self._model, self._meters, self._tracker = model, meters, tracker
        self._every, self._preview_count = every if model.scene.test_ids else 0, previews
        self._until = until
        self._frames: list[FrameScores] = []
        self._previews: dict[str, np.ndarray] = {}

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        step = self._model.steps_done
        due = self._every and step % self._every == 0 and step < self._until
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
    tracker: Tracker, model: Model, scores: Scores, previews: dict[str, np.ndarray]
) -> None:
    step, known = model.steps_done, {k: v for k, v in scores.items() if v is not None}
    if known:
        log.info("step %d: %s", step, ", ".join(f"{k} {v:.3f}" for k, v in known.items()))
        values = {f"val/{name}": value for name, value in known.items()}
        tracker.log(step, values | {"pixels_seen": model.pixels_seen})
        tracker.log_images(step, previews)
