"""Saving a run while it trains."""

import logging
import math
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning import Callback

from splatlab.training.checkpoint import Checkpoint, train_photo_names
from splatlab.training.meters import Meters
from splatlab.training.run_module import RunModule

log = logging.getLogger(__name__)


class Checkpoints(Callback):
    """Saves every `steps` steps and every `minutes` minutes; 0 turns either off."""

    def __init__(
        self,
        module: RunModule,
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
