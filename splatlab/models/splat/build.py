"""From a config to a splat module that is ready to take steps or to render."""

import logging
import math

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate

from splatlab.config.convert import escaped
from splatlab.config.schema import DataConfig, ModelConfig, ModelKind, RunConfig
from splatlab.data.cache import PhotoCache
from splatlab.data.scene import Scene
from splatlab.data.tiles import largest_grid
from splatlab.distributed.ranks import ALONE, Ranks
from splatlab.errors import SplatlabError, require
from splatlab.losses import ImageLoss
from splatlab.models.splat.assembly import assemble_splats
from splatlab.models.splat.data_module import TileDataModule
from splatlab.models.splat.memory import MemoryPlan
from splatlab.models.splat.module import SplatModule
from splatlab.schedule import Schedule
from splatlab.splats.backend import ParameterLoss
from splatlab.splats.gaussians import Gaussians
from splatlab.training.checkpoint import Checkpoint
from splatlab.training.device import claim_budget
from splatlab.training.scenes import open_scene

log = logging.getLogger(__name__)


def build_splats(
    config: RunConfig,
    device: torch.device,
    checkpoint: Checkpoint | None = None,
    gaussians: Gaussians | None = None,  # to start from, in the training frame
    ranks: Ranks = ALONE,
) -> SplatModule:
    require(config.model.kind is ModelKind.splat, "This needs splats, and not model=nerf.")
    data, on_gpu = config.data, device.type == "cuda"
    config.kernels.resolve(on_gpu, config.model.packed)  # refuse before the scene loads
    losses = _extra_losses(config.model)
    scene = open_scene(data, device, checkpoint)
    log.info("%s", scene.summary())
    uses_depth = any(isinstance(loss, ImageLoss) and loss.needs_depth for loss in losses)
    if checkpoint is None and data.depths and not (config.model.depth_weight or uses_depth):
        log.warning("No loss uses the depth maps: set model.depth_weight above 0.")

    schedule = Schedule(config.trainer.max_steps, config.trainer.nominal_steps)
    auto_grid = isinstance(data.grid, str)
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

    budget = claim_budget(device, data.memory_budget_gib) if on_gpu else None
    first = gaussians if checkpoint is None else checkpoint.gaussians
    torch.manual_seed(config.seed)
    model = assemble_splats(
        scene,
        config.model,
        config.strategy,
        config.kernels,
        schedule,
        config.seed,
        device,
        losses,
        first,
        ranks,
    )
    if checkpoint is not None:
        model.load_state_dict(checkpoint.model)
        if auto_grid and not views.can_regrid:  # its samples depend on the grid
            views.grid, auto_grid = checkpoint.totals["grid"], False
    memory = None if budget is None else MemoryPlan.estimate(model, data.batch_size, budget)
    return SplatModule(model, views, memory, auto_grid)


def _first_grid(data: DataConfig, scene: Scene, ranks: int) -> int:
    busy = math.ceil(math.sqrt(ranks / data.batch_size))  # the least with a tile for each rank
    if isinstance(data.grid, str):
        return max(min(busy, *(largest_grid(photo.camera) for photo in scene.photos)), 1)
    if data.grid < busy:
        message = "With data.grid=%d, some of the %d ranks get no tile. data.grid=%d employs all."
        log.warning(message, data.grid, ranks, busy)
    return data.grid


def _extra_losses(model: ModelConfig) -> list[ImageLoss | ParameterLoss]:
    losses = []
    for name, settings in model.losses.items():
        if settings is None:
            continue
        try:
            loss = instantiate(escaped(settings), _convert_="all")
        except InstantiationException as error:
            raise SplatlabError(f"model.losses.{name}: {error.__cause__ or error}") from error
        require(
            isinstance(loss, ImageLoss) or callable(loss),
            f"model.losses.{name} must be an ImageLoss, or a callable that takes the Gaussians.",
        )
        losses.append(loss)
    return losses
