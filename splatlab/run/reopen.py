"""Opening a trained run, to look at it and not to train on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from splatlab.checkpoint import Checkpoint
from splatlab.config.checks import single_run
from splatlab.config.loader import composing
from splatlab.config.overrides import with_text_quoted
from splatlab.config.saved import check_compatible, inference_settings
from splatlab.config.schema import ModelKind, RunConfig
from splatlab.errors import SplatlabError
from splatlab.ops.variants import KernelConfig
from splatlab.run_folder import RunFolder, SavedRun
from splatlab.splats import compact


class Trained(NamedTuple):
    config: RunConfig
    checkpoint: Checkpoint
    folder: RunFolder | None  # None for a checkpoint that is not its run's latest


def reopen(path: str | Path, overrides: Sequence[str] = ()) -> Trained:
    """Device and kernels suit this machine unless overridden. What only training uses is off."""
    saved = SavedRun.at(path)
    if saved.checkpoint is None:
        raise SplatlabError(f"{path} has no checkpoint yet.")
    settings = inference_settings(saved.checkpoint)
    with composing() as composer:
        lines = with_text_quoted(["trainer.accelerator=auto", *overrides])
        config = single_run(composer.load(lines, saved=settings), "give one value")
    check_compatible(config, settings)
    config.resume = str(saved.checkpoint)
    if not any(override.startswith("kernels") for override in overrides):
        config.kernels = KernelConfig()
    config.model = replace(config.model, losses={}, half_sh_moments=False, visible_only=False)
    checkpoint = Checkpoint.read(saved.checkpoint)
    if config.model.kind is ModelKind.splat:  # rows would be reserved up to either cap
        rows = checkpoint.gaussians.rows
        config.strategy = replace(config.strategy, max_gaussians=rows, max_per_pixel=None)
        if config.model.compact is None:  # as saved: float32 SH must not be rounded for scoring
            config.model.compact = checkpoint.gaussians.sh_rest.dtype == compact.SH_DTYPE
    return Trained(config, checkpoint, saved.folder)
