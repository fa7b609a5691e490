"""A run's Lightning loggers. No failure of theirs ends a run."""

import csv
import logging
import os
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from lightning.pytorch import loggers
from lightning.pytorch.utilities import rank_zero_only

from splatlab.config.convert import to_plain
from splatlab.config.schema import LoggerBackend, RunConfig
from splatlab.errors import SplatlabError
from splatlab.files import write_file
from splatlab.run.wandb_session import open_run
from splatlab.run_folder import RunFolder
from splatlab.threads import map_ahead

log = logging.getLogger(__name__)


class RunLogger(loggers.Logger):
    """It outlives `Trainer.fit`, to take the final scores, and ends at `close`."""

    _has_failed = False

    def log_renders(self, images: Mapping[str, np.ndarray], step: int) -> None:
        """Pictures `[H, W, 3]` uint8, by photo name."""

    def close(self, summary: Mapping[str, Any] | None) -> None:
        """`summary` is None if the run did not finish."""

    @contextmanager
    def _guarded(self, what: object) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                log.warning("%s failed, and the run goes on without it: %s", what, error)
            self._has_failed = True


def require_logger(backend: LoggerBackend) -> None:
    """Before a run starts, so that it leaves no folder behind."""
    if backend is LoggerBackend.tensorboard:
        try:
            import tensorboard  # noqa: F401
        except ImportError:
            raise SplatlabError("logger=tensorboard needs: pip install tensorboard") from None


def open_loggers(config: RunConfig, folder: RunFolder, first_step: int) -> Iterator[RunLogger]:
    # Lightning's loggers would stay silent in all but a Slurm job's first task.
    rank_zero_only.rank = 0  # type: ignore[attr-defined]
    yield CsvLogger(folder, first_step)
    if config.logger.backend is LoggerBackend.wandb:
        yield WandbLogger(config, folder)
    elif config.logger.backend is LoggerBackend.tensorboard:
        board = TensorBoardLogger(folder, first_step)
        if board.opens():
            yield board


class CsvLogger(RunLogger):
    """One table for the whole run, with a row for each value: `step,name,value`.

    Lightning's CSVLogger would start a new file at each resume, and keep the steps that were lost.
    """

    # With these empty, a ModelCheckpoint writes into the run's own `checkpoints`.
    name = version = ""

    def __init__(self, folder: RunFolder, first_step: int) -> None:
        self._folder, path = folder, folder.history
        earlier = path.read_text("utf-8", "replace").split("\n")[1:-1] if path.exists() else []
        kept = [
            f"{line}\n"
            for line in earlier  # without the last, which is empty or was cut off
            if (step := line.partition(",")[0]).isdecimal() and 0 < first_step >= int(step)
        ]
        write_file(path, "".join(["step,name,value\n", *kept]))

    @property
    def save_dir(self) -> str:
        return str(self._folder.path)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        path, rows = self._folder.history, [(step, *item) for item in metrics.items()]
        with self._guarded(f"Writing {path}"), path.open("a", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """They are in `config.yaml`."""


class TensorBoardLogger(RunLogger, loggers.TensorBoardLogger):
    def __init__(self, folder: RunFolder, first_step: int) -> None:
        # `purge_step` hides the steps that a killed run had logged past its checkpoint.
        purge_step = first_step + 1 if first_step else 0
        name = folder.tensorboard.name
        super().__init__(folder.path, name, "", default_hp_metric=False, purge_step=purge_step)

    def opens(self) -> bool:
        """Lightning would open its file unguarded."""
        with self._guarded("TensorBoard"):
            self.experiment.flush()
        return not self._has_failed

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with self._guarded("TensorBoard"):
            loggers.TensorBoardLogger.log_metrics(self, metrics, step)

    def log_renders(self, images: Mapping[str, np.ndarray], step: int) -> None:
        with self._guarded("TensorBoard"):
            for name, image in images.items():
                self.experiment.add_image(f"renders/{name}", image, step, dataformats="HWC")

    def save(self) -> None:
        """Lightning's would add an empty hparams.yaml."""

    def finalize(self, status: str) -> None:
        """The final scores are still to come."""

    def close(self, summary: Mapping[str, Any] | None) -> None:
        with self._guarded("TensorBoard"):
            self.experiment.close()


def new_wandb_id() -> str:
    """A wandb agent has already chosen the id under which it expects the run."""
    assigned = os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None
    return assigned or uuid.uuid4().hex[:12]


class WandbLogger(RunLogger, loggers.WandbLogger):
    def __init__(self, config: RunConfig, folder: RunFolder) -> None:
        self._run: Any = None
        self._splats = folder.splats if config.logger.ply else None
        self._renders: list[list[Any]] = []  # the latest, as rows of a table
        self._axis: dict[str, Any] = {}  # the latest `pixels_seen`
        self._encoder = ThreadPoolExecutor(1, "wandb-renders")  # PNGs take as long as many steps
        super().__init__(save_dir=folder.path)
        with self._guarded("wandb"):
            self._run = run = open_run(config.logger, folder.path, job_type="train")
            run.define_metric("*", step_metric="pixels_seen")  # steps differ between tiling modes
            self.log_hyperparams(to_plain(config))

    @property
    def experiment(self) -> Any:
        """Lightning's own `wandb.init` could prompt for a key."""
        return self._run

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if not self._has_failed:
            if "pixels_seen" in metrics:
                self._axis = {"pixels_seen": metrics["pixels_seen"]}
            with self._guarded("wandb"):
                loggers.WandbLogger.log_metrics(self, metrics, step)

    def log_renders(self, images: Mapping[str, np.ndarray], step: int) -> None:
        if images and not self._has_failed:
            self._encoder.submit(self._log_renders, dict(images), step, self._axis)

    def close(self, summary: Mapping[str, Any] | None) -> None:
        self._encoder.shutdown()
        if self._run is None:
            return
        with self._guarded("wandb"):
            self._run.summary.update(dict(summary or {}))
            if summary is not None and not self._has_failed:
                self._log_results()
        with self._guarded("wandb"):
            self._run.finish(exit_code=int(summary is None))

    def _log_renders(
        self, images: Mapping[str, np.ndarray], step: int, axis: dict[str, Any]
    ) -> None:
        with self._guarded("wandb"):
            pictures = _wandb_images(images)
            self._renders = [[name, step, picture] for name, picture in pictures.items()]
            row: dict[str, Any] = {"renders": [*pictures.values()], **axis}
            loggers.WandbLogger.log_metrics(self, row, step)

    def _log_results(self) -> None:
        if self._renders:
            columns, step = ["photo", "step", "photo and render"], self._renders[0][1]
            self.log_table("render_table", columns, self._renders, step=step)
        if self._splats is not None and self._splats.exists():
            self._run.log_artifact(self._splats, name=f"splats-{self._run.id}", type="splats")


def _wandb_images(images: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Padded to one size, which a panel needs. Making one encodes a PNG, which is slow."""
    import wandb

    shape = np.max([image.shape for image in images.values()], axis=0)

    def picture(name: str) -> wandb.Image:
        margins = [(0, n) for n in shape - images[name].shape]
        return wandb.Image(np.pad(images[name], margins), caption=name)

    return dict(zip(images, map_ahead(picture, images), strict=True))
