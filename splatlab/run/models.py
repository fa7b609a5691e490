"""The models that a run can train."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from splatlab.config.schema import ModelKind, RunConfig
from splatlab.models.nerf.build import build_nerf
from splatlab.models.splat.build import build_splats
from splatlab.splats.gaussians import Gaussians
from splatlab.training.checkpoint import Checkpoint
from splatlab.training.run_module import RunModule


class ModelEntry(NamedTuple):
    build: Callable[[RunConfig, torch.device, Checkpoint | None, Gaussians | None], RunModule]
    out_of_memory: str  # what to tell the user


MODELS = {
    ModelKind.splat: ModelEntry(
        build_splats,
        "Out of GPU memory for the splats themselves. Lower strategy.max_gaussians, or raise "
        "data.memory_budget_gib.",
    ),
    ModelKind.nerf: ModelEntry(
        build_nerf,
        "Out of GPU memory. Lower nerf.samples_per_step or nerf.render_rays, or set "
        "data.rays.source=generated.",
    ),
}
