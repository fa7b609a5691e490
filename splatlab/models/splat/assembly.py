"""Putting a splat model together from its settings."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from splatlab.corrections.bilateral_grid import GridCorrection
from splatlab.corrections.poses import PoseRefiner
from splatlab.data.scene import Scene
from splatlab.distributed.ranks import ALONE, Ranks
from splatlab.errors import require
from splatlab.losses import DepthLoss, ImageLoss, PhotometricLoss
from splatlab.models.splat.config import SplatConfig
from splatlab.models.splat.model import SplatModel
from splatlab.ops.variants import KernelConfig, Kernels, Op, Raster, Step
from splatlab.schedule import Schedule
from splatlab.splats.backend import Backend, ParameterLoss
from splatlab.splats.formats import read_ply
from splatlab.splats.fused import FusedBackend
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.gsplat_build import load_gsplat
from splatlab.splats.rasterizers import RASTERIZERS
from splatlab.splats.seeding import seed_gaussians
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
) -> SplatModel:
    parameter_losses = [loss for loss in extra_losses if not isinstance(loss, ImageLoss)]
    kernels = kernel_config.resolve(device.type == "cuda", config.packed, bool(parameter_losses))
    backend = _backend(config, kernels, parameter_losses, ranks)
    if device.type == "cuda" and (kernels.step is Step.stock or kernels.raster is Raster.gsplat):
        load_gsplat()  # fail, or build, before the first step

    if gaussians is None:
        gaussians = _first_gaussians(scene, config, strategy, seed)
    strategy = _capped_by_pixels(strategy, scene)
    state = SplatState(gaussians, device, config.half_sh_moments, ranks)
    dtype = gaussians.means.dtype

    grids = refiner = None
    if config.bilagrid:
        use_cuda = kernels.bilagrid is Op.cuda
        grids = GridCorrection(len(scene.train_ids), config.grids, device, dtype, use_cuda)
    if config.pose_opt:
        poses = np.stack([scene.photos[i].camera.cam_to_world for i in scene.train_ids])
        cam_to_world = torch.tensor(poses, dtype=dtype, device=device)
        refiner = PoseRefiner(cam_to_world, config.poses, kernels.pose_update is Op.cuda)

    losses: list[ImageLoss] = [PhotometricLoss(config.ssim_weight, kernels.loss is Op.cuda)]
    if config.depth_weight:
        losses.append(DepthLoss(config.depth_weight))
    losses += [loss for loss in extra_losses if isinstance(loss, ImageLoss)]
    step = TiledStep(
        backend,
        RASTERIZERS[kernels.binning, kernels.raster],
        losses,
        correct=grids.apply if grids else None,
        absgrad=strategy.uses_absgrad,
        pose_gradient=config.pose_opt,
        ranks=ranks,
        correction_grads=grids.image_gradients if grids else tuple,
    )
    return SplatModel(scene, config, kernels, state, step, strategy, grids, refiner, schedule, seed)


def _backend(
    config: SplatConfig,
    kernels: Kernels,
    parameter_losses: Sequence[ParameterLoss],
    ranks: Ranks = ALONE,
) -> Backend:
    if kernels.step is Step.fused:
        return FusedBackend(config.antialiased, config.visible_only)
    for option in ("half_sh_moments", "visible_only"):
        require(not getattr(config, option), f"model.{option} needs kernels.step=fused, on a GPU.")
    return StockBackend(config.antialiased, config.packed, kernels.pose, parameter_losses, ranks)


def _capped_by_pixels(strategy: Strategy, scene: Scene) -> Strategy:
    if strategy.max_per_pixel is None:
        return strategy
    pixels = sum(scene.photos[i].camera.frame.area for i in scene.train_ids)
    cap = max(round(strategy.max_per_pixel * pixels), len(scene.points))
    if strategy.max_gaussians is not None and strategy.max_gaussians <= cap:
        return strategy
    log.info(
        "splats   at most %s, by strategy.max_per_pixel=%g", f"{cap:,}", strategy.max_per_pixel
    )
    return replace(strategy, max_gaussians=cap)


def _first_gaussians(scene: Scene, config: SplatConfig, strategy: Strategy, seed: int) -> Gaussians:
    cap = strategy.max_gaussians
    if config.init_ply is not None:
        gaussians = read_ply(Path(config.init_ply).expanduser(), scene.frame, config.sh_degree)
        require(gaussians.rows > 0, f"{config.init_ply} holds no splats to start from.")
        require(
            cap is None or gaussians.rows <= cap,
            f"{config.init_ply} holds {gaussians.rows} splats: raise strategy.max_gaussians={cap}.",
        )
        return gaussians
    points, colors = scene.points, scene.colors
    if cap is not None and len(points) > cap:
        kept = np.sort(np.random.default_rng(seed).choice(len(points), cap, replace=False))
        points, colors = points[kept], colors[kept]
    opacity, scale = strategy.init_opacity, strategy.init_scale
    return seed_gaussians(points, colors, config.sh_degree, opacity, scale, seed)
