"""From a config to a NeRF module that is ready to take steps or to render."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from splatlab.config.schema import DataConfig, RunConfig
from splatlab.data.cache import GIB
from splatlab.data.rays.joining import join_scenes
from splatlab.data.rays.pipeline import RayPipeline
from splatlab.data.scene import Scene
from splatlab.errors import require
from splatlab.models.nerf.assembly import assemble_nerf
from splatlab.models.nerf.data_module import RayDataModule
from splatlab.models.nerf.module import NerfModule
from splatlab.schedule import Schedule
from splatlab.splats.gaussians import Gaussians
from splatlab.training.checkpoint import Checkpoint
from splatlab.training.device import claim_budget
from splatlab.training.scenes import find_scene

log = logging.getLogger(__name__)


def build_nerf(
    config: RunConfig,
    device: torch.device,
    checkpoint: Checkpoint | None = None,
    gaussians: Gaussians | None = None,
) -> NerfModule:
    require(gaussians is None, "model=nerf cannot start from splats.")
    data, on_gpu = config.data, device.type == "cuda"
    kernels = config.kernels.resolve_nerf(on_gpu)
    scenes = _open_scenes(data, device, may_have_moved=checkpoint is not None)
    joined, photos_by_scene = join_scenes(scenes)
    if checkpoint is not None:
        checkpoint.check_scene(joined)
    elif data.depths and not config.model.depth_weight:
        log.warning("No loss uses the depth maps: set model.depth_weight above 0.")

    schedule = Schedule(config.trainer.max_steps, config.trainer.nominal_steps)
    budget = claim_budget(device, data.memory_budget_gib) if on_gpu else 0
    torch.manual_seed(config.seed)
    settings = (config.nerf, config.model, data.rays, kernels, schedule, config.seed)
    model = assemble_nerf(joined, list(scenes.values()), *settings, device)
    if checkpoint is not None:
        model.load_state_dict(checkpoint.model)
    ram = None if data.cache_gib is None else data.cache_gib * GIB
    rays = RayPipeline(model.photos, data.rays, device, ram, budget)
    views = RayDataModule(joined, data, rays, schedule, config.seed)
    return NerfModule(model, views, kernels, photos_by_scene)


def _open_scenes(data: DataConfig, device: torch.device, may_have_moved: bool) -> dict[str, Scene]:
    """By the names of their folders."""
    scenes: dict[str, Scene] = {}
    for path in (data.path, *data.more_paths):
        name = "demo" if path is None else Path(path).expanduser().resolve().name
        require(
            name not in scenes,
            f"Two scenes are called {name}, and their scores are told apart by name. Rename one.",
        )
        scenes[name] = find_scene(replace(data, path=path), device, may_have_moved)
        log.info("%s", scenes[name].summary())
    return scenes
