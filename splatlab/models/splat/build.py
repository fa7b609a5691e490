"""The parts of a splat module, from a config."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch.nn import Module

from splatlab.checkpoint import Checkpoint
from splatlab.config.convert import instantiate_all
from splatlab.config.schema import DataConfig, RunConfig
from splatlab.corrections.base import Correction
from splatlab.data.cache import PhotoCache
from splatlab.data.scene import Scene
from splatlab.data.tiles import largest_grid
from splatlab.distributed.ranks import Ranks
from splatlab.losses import ImageLoss
from splatlab.models.splat.assembly import assemble_splats
from splatlab.models.splat.data_module import TileDataModule
from splatlab.models.splat.model import SplatModel
from splatlab.models.splat.precompile import expected_kernels
from splatlab.ops.kernel import compile_in_background
from splatlab.ops.variants import Kernels, Step
from splatlab.schedule import Schedule
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.strategies.hosted import BUILT_IN
from splatlab.training.scenes import open_scene

log = logging.getLogger(__name__)


def build_parts(
    config: RunConfig,
    device: torch.device,
    checkpoint: Checkpoint | None,
    gaussians: Gaussians | None,  # to start from, in the training frame
    ranks: Ranks,
) -> tuple[SplatModel, TileDataModule]:
    data, on_gpu = config.data, device.type == "cuda"
    kernels = config.kernels.resolve(on_gpu, config.model.is_packed)  # refuse before loading
    config = settled(config, kernels)
    compile_in_background(expected_kernels(config, kernels), device)
    torch.manual_seed(config.seed)  # a user's modules draw their first weights
    losses = instantiate_all("model.losses", config.model.losses, ImageLoss, Callable)
    corrections = instantiate_all("model.corrections", config.model.corrections, Module, Correction)
    scene = open_scene(data, device, checkpoint)
    log.info("%s", scene.summary())
    uses_depth = any(getattr(loss, "needs_depth", False) for loss in losses.values())
    if checkpoint is None and data.depths and not (config.model.depth_weight or uses_depth):
        log.warning("No loss uses the depth maps: set model.depth_weight above 0.")

    schedule = Schedule(config.trainer.max_steps, config.trainer.nominal_steps)
    views = TileDataModule(
        scene,
        PhotoCache(scene, data),
        config.tiling,
        _first_grid(data, scene, ranks.size),
        schedule,
        data.batch_size,
        config.seed,
        data.coarse,
        pin_memory=on_gpu,
    )
    views.wants_photos_on_device = bool(config.data.photos_on_gpu)

    first = gaussians if checkpoint is None else checkpoint.gaussians
    model = assemble_splats(
        scene,
        config.model,
        config.strategy,
        config.kernels,
        schedule,
        config.seed,
        device,
        list(losses.values()),
        first,
        ranks,
        views.cache.__getitem__,
        corrections,
    )
    if checkpoint is not None:
        model.load_state_dict(checkpoint.model)
    return model, views


def settled(config: RunConfig, kernels: Kernels) -> RunConfig:
    """With the options that are None turned on where they apply, and off elsewhere.

    A run saves them as None, so that it can go on with another device or other kernels.
    """

    def chosen(asked: bool | None, applies: bool) -> bool:
        return applies and kernels.step is Step.fused if asked is None else asked

    data, model = config.data, config.model
    # A user's class may assign float32 to the higher SH, or read Adam's moments.
    is_ours = type(config.strategy) in BUILT_IN
    compact = chosen(model.compact, is_ours and not model.half_sh_moments)
    lazy = chosen(model.lazy, is_ours and not model.visible_only)
    return replace(
        config,
        data=replace(data, photos_on_gpu=chosen(data.photos_on_gpu, config.trainer.ranks == 1)),
        model=replace(model, compact=compact, lazy=lazy),
    )


def _first_grid(data: DataConfig, scene: Scene, ranks: int) -> int:
    busy = math.ceil(math.sqrt(ranks / data.batch_size))  # the least with a tile for each rank
    if isinstance(data.grid, str):
        return max(min(busy, *(largest_grid(photo.camera) for photo in scene.photos)), 1)
    if data.grid < busy:
        message = "With data.grid=%d, some of the %d ranks get no tile. data.grid=%d employs all."
        log.warning(message, data.grid, ranks, busy)
    return data.grid
