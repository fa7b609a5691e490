"""Logging to Weights & Biases. It never prompts, and its failures never end a run."""

import logging
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from splatlab.config.convert import to_plain
from splatlab.config.schema import RunConfig, WandbMode
from splatlab.training.trackers import Tracker, Values

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 30.0

Mode = Literal["online", "offline", "disabled"]


def new_run_id() -> str:
    """A wandb agent has already chosen the id under which it expects the run."""
    assigned = os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None
    return assigned or uuid.uuid4().hex[:12]


class WandbTracker(Tracker):
    def __init__(self, config: RunConfig, folder: Path) -> None:
        self._logger: WandbLogger | None = None
        self._failed = False
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        # Lightning would stay silent in all but a Slurm job's first task.
        rank_zero_only.rank = 0  # type: ignore[attr-defined]
        with self._guarded():
            import wandb  # slow, and `logger=csv` does without

            mode = _mode(config.logger.mode)
            try:
                self._logger = _start(config, folder, mode)
            except Exception as error:
                if mode != "online":
                    raise
                log.warning("wandb cannot go online (%s), and logs offline.", error)
                wandb.teardown()  # frees the run's id
                self._logger, mode = _start(config, folder, "offline"), "offline"
            where = self._logger.experiment.url if mode == "online" else mode
            log.info("%-8s %s", "wandb", where)

    def log(self, step: int, values: Values) -> None:
        if self._logger is not None and not self._failed:
            with self._guarded():
                self._logger.log_metrics({k: v for k, v in values.items() if v is not None}, step)

    def log_images(self, step: int, images: Mapping[str, np.ndarray]) -> None:
        if self._logger is not None and not self._failed and images:
            with self._guarded():
                self._logger.log_image("renders", [*images.values()], step, caption=[*images])

    def close(self, summary: Mapping[str, Any] | None) -> None:
        if self._logger is None:
            return
        run, self._logger = self._logger.experiment, None
        with self._guarded():
            run.summary.update(dict(summary or {}))
        with self._guarded():
            run.finish(exit_code=int(summary is None))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._failed:
                log.warning("wandb failed, and the run goes on without it: %s", error)
            self._failed = True


def _mode(wanted: WandbMode) -> Mode:
    import wandb

    if wanted is WandbMode.offline:
        return "offline"
    configured = wandb.setup().settings.mode  # by WANDB_MODE or `wandb offline`
    if configured not in ("online", "run"):
        return "disabled" if configured == "disabled" else "offline"
    return "online" if wandb.login(prompt=False, verify=False) else "offline"


def _start(config: RunConfig, folder: Path, mode: Mode) -> WandbLogger:
    import wandb

    options = config.logger
    # Left to itself, WandbLogger passes `wandb.init` an argument that draws a warning.
    run = wandb.init(
        name=options.name or folder.name,
        dir=folder,
        id=options.id,
        project=options.project or os.environ.get("WANDB_PROJECT", "splatlab"),
        entity=options.entity,
        group=options.group,
        tags=options.tags or None,
        mode=mode,
        resume="allow" if mode == "online" else None,
        settings={
            "console": "off",
            "silent": True,
            "init_timeout": _CONNECT_SECONDS,
            # Its system monitor competes with a host-bound loop, and may query cloud metadata.
            "x_disable_stats": True,
            "x_disable_meta": True,
        },
    )
    run.define_metric("*", step_metric="trainer/global_step")
    logger = WandbLogger(experiment=run)
    logger.log_hyperparams(to_plain(config))
    return logger
