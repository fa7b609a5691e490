"""Putting a splat model together from its settings."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from splatlab.config.model import SplatConfig
from splatlab.corrections.base import Correction, as_correction
from splatlab.corrections.bilateral_grid import GridCorrection
from splatlab.corrections.camera_response import CameraResponse
from splatlab.corrections.poses import PoseRefiner
from splatlab.corrections.shared_grids import SharedGrids
from splatlab.data.decode import decode
from splatlab.data.pixels import Pixels
from splatlab.data.scene import Scene
from splatlab.distributed.ranks import ALONE, Ranks
from splatlab.errors import require
from splatlab.losses import DepthLoss, ImageLoss, PhotometricLoss
from splatlab.models.splat.extra_losses import trained_parts
from splatlab.models.splat.model import SplatModel
from splatlab.models.splat.scene_settings import rates_for, strategy_for
from splatlab.ops.variants import KernelConfig, Kernels, Op, Raster, Step
from splatlab.schedule import Schedule
from splatlab.splats.backend import Backend, ParameterLoss
from splatlab.splats.formats import read_splats
from splatlab.splats.fused import FusedBackend
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.gsplat_build import load_gsplat
from splatlab.splats.rasterizers import rasterizer_for
from splatlab.splats.seeding import covering_seeds, round_splats, seed_gaussians
from splatlab.splats.sharded_loss import ShardedLoss
from splatlab.splats.sharded_state import ShardedState
from splatlab.splats.state import SplatState
from splatlab.splats.step import TiledStep
from splatlab.splats.stock import StockBackend
from splatlab.splats.strategies.base import Strategy

log = logging.getLogger(__name__)


def assemble_splats(
    scene: Scene,
    config: SplatConfig,
    strategy: Strategy,
    kernel_config: KernelConfig,
    schedule: Schedule,
    seed: int,
    device: torch.device,
    extra_losses: Sequence[ImageLoss | ParameterLoss] = (),
    gaussians: Gaussians | None = None,  # by default `init_ply`, or the scene's points
    ranks: Ranks = ALONE,
    photos: Callable[[int], Pixels] | None = None,  # by index in the scene; by default decoded
    corrections: Mapping[str, Correction | nn.Module] | None = None,  # the user's, by name
) -> SplatModel:
    parameter_losses = [loss for loss in extra_losses if not isinstance(loss, ImageLoss)]
    kernels = kernel_config.resolve(device.type == "cuda", config.is_packed)
    if ranks is not ALONE:
        parameter_losses = [ShardedLoss(loss, ranks) for loss in parameter_losses]
    backend = _backend(config, kernels, parameter_losses)
    if device.type == "cuda" and (kernels.step is Step.stock or kernels.raster is Raster.gsplat):
        load_gsplat()  # fail, or build, before the first step

    if gaussians is None and config.init_ply is not None:
        gaussians = _read_start(scene, config, strategy.max_gaussians)
    strategy = strategy_for(scene, strategy)
    config = replace(config, lr=rates_for(scene, config.lr))
    if gaussians is None:
        photos = photos or (lambda index: decode(scene.photos[index].source))
        gaussians = _seeded(scene, photos, config, strategy, kernels, seed, device)
    kind = SplatState if ranks is ALONE else ShardedState
    state = kind(
        gaussians,
        device,
        ranks=ranks,
        half_sh_moments=config.half_sh_moments,
        compact=bool(config.compact),
        lazy=bool(config.lazy),
    )
    state.is_sortable = kernels.morton_order and ranks is ALONE  # shards would trade all their rows

    like = state.params.means
    parts = _corrections(scene, config, kernels, like, corrections or {})
    parts |= trained_parts(extra_losses, like)
    image_losses = [loss for loss in extra_losses if isinstance(loss, ImageLoss)]
    replaced = [name for loss in image_losses for name in loss.replaces]
    losses: list[ImageLoss] = [
        PhotometricLoss(config.ssim_weight, kernels.loss is Op.cuda, replaced)
    ]
    if config.depth_weight:
        losses.append(DepthLoss(config.depth_weight))
    rasterizer = rasterizer_for(kernels)
    step = TiledStep(backend, rasterizer, losses + image_losses, list(parts.values()), ranks)
    return SplatModel(scene, config, kernels, state, step, strategy, parts, schedule, seed)


def _corrections(
    scene: Scene,
    config: SplatConfig,
    kernels: Kernels,
    like: Tensor,
    given: Mapping[str, Correction | nn.Module],
) -> dict[str, Correction]:
    """Each corrects what the ones before it have left."""
    parts: dict[str, Correction] = {}
    if config.pose_opt:
        parts["poses"] = PoseRefiner.of_scene(
            scene, config.poses, like, kernels.pose_update is Op.cuda
        )
    if config.exposure or config.vignetting:
        use_cuda = kernels.response is Op.cuda
        parts["response"] = CameraResponse(
            scene, config.response, config.exposure, config.vignetting, like, use_cuda
        )
    if config.bilagrid:
        photos, use_cuda = len(scene.train_ids), kernels.bilagrid is Op.cuda
        if any(photo.cut for photo in scene.photos):
            parts["grids"] = SharedGrids(scene, config.grids, like, use_cuda, kernels.tensor_cores)
        else:
            parts["grids"] = GridCorrection(
                photos, config.grids, like.device, like.dtype, use_cuda, kernels.tensor_cores
            )
    for name, part in given.items():
        parts[f"corrections.{name}"] = as_correction(name, part, len(scene.train_ids), like)
    return parts


def _backend(
    config: SplatConfig,
    kernels: Kernels,
    parameter_losses: Sequence[ParameterLoss],
) -> Backend:
    if kernels.step is Step.fused:
        return FusedBackend(config.antialiased, config.visible_only, parameter_losses)
    for option in ("half_sh_moments", "visible_only"):
        require(not getattr(config, option), f"model.{option} needs kernels.step=fused, on a GPU.")
    return StockBackend(config.antialiased, config.is_packed, kernels.pose, parameter_losses)


def _read_start(scene: Scene, config: SplatConfig, cap: int | None) -> Gaussians:
    assert config.init_ply is not None
    start = read_splats(config.init_ply, scene.frame, config.sh_degree)
    if start.antialiased != config.antialiased:
        log.warning(
            "%s is %s, so it looks different here. Set model.antialiased=%s to match.",
            config.init_ply,
            "antialiased" if start.antialiased else "not marked as antialiased",
            str(start.antialiased).lower(),
        )
    gaussians = start.gaussians
    require(
        cap is None or gaussians.rows <= cap,
        f"{config.init_ply} holds {gaussians.rows} splats: raise strategy.max_gaussians={cap}.",
    )
    return gaussians


def _seeded(
    scene: Scene,
    photos: Callable[[int], Pixels],
    config: SplatConfig,
    strategy: Strategy,
    kernels: Kernels,
    seed: int,
    device: torch.device,
) -> Gaussians:
    cap, opacity, scale = strategy.max_gaussians, strategy.init_opacity, strategy.init_scale
    if config.seeds.stereo or config.seeds.backdrop:
        use_cuda = kernels.step is Step.fused
        seeds = covering_seeds(scene, photos, config.seeds, cap, scale, seed, device, use_cuda)
        return round_splats(seeds, config.sh_degree, opacity, seed)
    points, colors = scene.points, scene.colors
    if cap is not None and len(points) > cap:
        kept = np.sort(np.random.default_rng(seed).choice(len(points), cap, replace=False))
        points, colors = points[kept], colors[kept]
    return seed_gaussians(points, colors, config.sh_degree, opacity, scale, seed)
