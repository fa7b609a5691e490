"""Opening a wandb run: online if that works without a prompt, and else offline."""

import importlib
import logging
import os
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Literal

from splatlab.config.schema import LoggerConfig, WandbMode

if TYPE_CHECKING:
    import wandb

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 30.0

Mode = Literal["online", "offline", "disabled"]


def import_wandb() -> ModuleType:
    """It is slow, and `logger=csv` does without."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    return importlib.import_module("wandb")


def open_run(options: LoggerConfig, folder: Path, job_type: str) -> "wandb.Run":
    wandb = import_wandb()
    mode = _mode(options.mode)
    try:
        run = _start(options, folder, job_type, mode)
    except Exception as error:
        if mode != "online":
            raise
        log.warning("wandb cannot go online (%s), and logs offline.", error)
        wandb.teardown()  # frees the run's id
        run, mode = _start(options, folder, job_type, "offline"), "offline"
    log.info("%-8s %s", "wandb", run.url if mode == "online" else mode)
    return run


def _mode(wanted: WandbMode) -> Mode:
    import wandb

    if wanted is WandbMode.offline:
        return "offline"
    configured = wandb.setup().settings.mode  # by WANDB_MODE or `wandb offline`
    if configured not in ("online", "run"):
        return "disabled" if configured == "disabled" else "offline"
    return "online" if wandb.login(prompt=False, verify=False) else "offline"


def _start(options: LoggerConfig, folder: Path, job_type: str, mode: Mode) -> "wandb.Run":
    import wandb

    return wandb.init(
        name=options.name or folder.name,
        dir=folder,
        id=options.id,
        project=options.project or os.environ.get("WANDB_PROJECT", "splatlab"),
        entity=options.entity,
        group=options.group,
        job_type=job_type,
        tags=options.tags or None,
        mode=mode,
        resume="allow",  # also offline, or `wandb sync` would start again at step 0
        settings={
            "console": "off",
            "silent": True,
            "init_timeout": _CONNECT_SECONDS,
            # Its system monitor competes with a host-bound loop, and may query cloud metadata.
            "x_disable_stats": True,
            "x_disable_meta": True,
        },
    )
