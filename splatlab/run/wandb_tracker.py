"""Logging to Weights & Biases. It never prompts, and its failures never end a run."""

import logging
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from splatlab.config.convert import to_plain
from splatlab.config.schema import RunConfig
from splatlab.run.wandb_session import open_run
from splatlab.training.run_folder import RunFolder
from splatlab.training.trackers import Tracker, Values

log = logging.getLogger(__name__)


def new_run_id() -> str:
    """A wandb agent has already chosen the id under which it expects the run."""
    assigned = os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None
    return assigned or uuid.uuid4().hex[:12]


class WandbTracker(Tracker):
    def __init__(self, config: RunConfig, folder: Path) -> None:
        self._logger: WandbLogger | None = None
        self._failed = False
        self._splats = RunFolder(folder).splats if config.logger.ply else None
        self._renders: list[tuple[str, int, np.ndarray]] = []  # the latest
        # Lightning would stay silent in all but a Slurm job's first task.
        rank_zero_only.rank = 0  # type: ignore[attr-defined]
        with self._guarded():
            # Left to itself, WandbLogger passes `wandb.init` an argument that draws a warning.
            run = open_run(config.logger, folder, job_type="train")
            self._logger = WandbLogger(experiment=run)
            run.define_metric("*", step_metric="pixels_seen")  # steps differ between tiling modes
            self._logger.log_hyperparams(to_plain(config))

    def log(self, step: int, values: Values) -> None:
        if self._logger is not None and not self._failed:
            with self._guarded():
                self._logger.log_metrics({k: v for k, v in values.items() if v is not None}, step)

    def log_images(self, step: int, images: Mapping[str, np.ndarray]) -> None:
        if self._logger is not None and not self._failed and images:
            self._renders = [(name, step, image) for name, image in images.items()]
            with self._guarded():
                padded = _padded([*images.values()])
                self._logger.log_image("renders", padded, step, caption=[*images])

    def close(self, summary: Mapping[str, Any] | None) -> None:
        if self._logger is None:
            return
        run, self._logger = self._logger.experiment, None
        with self._guarded():
            run.summary.update(dict(summary or {}))
        if summary is not None and not self._failed:
            with self._guarded():
                self._log_results(run)
        with self._guarded():
            run.finish(exit_code=int(summary is None))

    def _log_results(self, run: Any) -> None:
        import wandb

        if self._renders:
            rows = [[name, step, wandb.Image(image)] for name, step, image in self._renders]
            table = wandb.Table(["photo", "step", "photo and render"], rows)
            run.log({"render_table": table, "trainer/global_step": self._renders[0][1]})
        if self._splats is not None and self._splats.exists():
            run.log_artifact(self._splats, name=f"splats-{run.id}", type="splats")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._failed:
                log.warning("wandb failed, and the run goes on without it: %s", error)
            self._failed = True


def _padded(images: Sequence[np.ndarray]) -> list[np.ndarray]:
    """To one size, which wandb needs in a panel."""
    shape = np.max([image.shape for image in images], axis=0)
    return [np.pad(image, [(0, n) for n in shape - image.shape]) for image in images]
