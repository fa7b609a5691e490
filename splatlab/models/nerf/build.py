"""Putting a NeRF model together from a config."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from splatlab.checkpoint import Checkpoint
from splatlab.config.convert import instantiate_all
from splatlab.config.schema import DataConfig, RunConfig
from splatlab.corrections.base import Correction
from splatlab.data.rays.error_map import ErrorMap
from splatlab.data.rays.options import Sampling
from splatlab.data.rays.photos import TrainingPhotos
from splatlab.data.scene import Scene
from splatlab.errors import require
from splatlab.models.nerf.corrections import RayGrids, RayModules, RayPoses
from splatlab.models.nerf.model import NerfModel
from splatlab.models.nerf.scaled_adam import ParameterGroup, ScaledAdam
from splatlab.nerf.bounds import fit_box
from splatlab.nerf.config import Marching, NerfConfig
from splatlab.nerf.field import Numerics
from splatlab.nerf.nerfacc_build import load_nerfacc
from splatlab.nerf.scene_field import SceneField
from splatlab.ops.field_mlps import MOST_WIDTH
from splatlab.ops.variants import NerfKernels, Op
from splatlab.schedule import Schedule
from splatlab.training.scenes import find_scene

log = logging.getLogger(__name__)


def open_scenes(
    data: DataConfig, device: torch.device, checkpoint: Checkpoint | None
) -> dict[str, Scene]:
    """By the names of their folders."""
    scenes: dict[str, Scene] = {}
    for path in (data.path, *data.more_paths):
        name = "demo" if path is None else Path(path).expanduser().resolve().name
        require(
            name not in scenes,
            f"Two scenes are called {name}, and their scores are told apart by name. Rename one.",
        )
        prefix = f"{name}/" if data.more_paths else ""
        scenes[name] = find_scene(replace(data, path=path), device, checkpoint, prefix)
        log.info("%s", scenes[name].summary())
    return scenes


def choose_kernels(run: RunConfig, on_gpu: bool) -> NerfKernels:
    unfusable = None
    if run.nerf.half_precision is False:
        unfusable = "nerf.half_precision=false"
    elif run.nerf.field.width > MOST_WIDTH:
        unfusable = f"a nerf.field.width above {MOST_WIDTH}"
    return run.kernels.resolve_nerf(on_gpu, unfusable)


def build_model(
    run: RunConfig,
    joined: Scene,  # all of `scenes` as one
    scenes: Sequence[Scene],
    kernels: NerfKernels,
    device: torch.device,
) -> NerfModel:
    config, shared, rays = run.nerf, run.model, run.data.rays
    torch.manual_seed(run.seed)
    photos, on_gpu = TrainingPhotos(scenes), device.type == "cuda"
    require(photos.has_alpha or not config.mask_weight, "nerf.mask_weight needs photos with alpha.")
    require(
        photos.has_depth or not shared.depth_weight,
        "model.depth_weight needs a depth map for at least one training photo.",
    )
    if on_gpu:
        load_nerfacc()  # fail, or build, before the first step

    half = on_gpu if config.half_precision is None else config.half_precision
    numerics = Numerics(
        torch.float16 if half else torch.float32,
        use_kernels=kernels.hash_grid is Op.cuda,
        fused_mlps=kernels.mlp is Op.cuda,
        fused_march=kernels.march is Op.cuda,
        fused_composite=kernels.composite is Op.cuda,
    )
    fields = [_field(scene, config, numerics, device) for scene in scenes]
    parameters, adam = [p for field in fields for p in field.parameters()], config.adam
    groups = [ParameterGroup("fields", parameters, adam.rate, adam.weight_decay, adam.beta2)]

    grids = poses = modules = error_map = None
    if shared.bilagrid:
        grids = RayGrids(photos, shared.grids, kernels.bilagrid is Op.cuda).to(device)
        groups.append(ParameterGroup("grids", grids.parameters(), grids.lr))
    if shared.pose_opt:
        poses = RayPoses(photos, shared.poses).to(device)
        groups.append(
            ParameterGroup("poses", poses.parameters(), poses.lr, shared.poses.weight_decay)
        )
    if own := instantiate_all("model.corrections", shared.corrections, torch.nn.Module, Correction):
        modules = RayModules(own, len(photos)).to(device)
        groups += modules.groups()  # last, so that a run also opens without them
    if rays.sampler is Sampling.adaptive:
        error_map = ErrorMap(len(photos), rays.adaptive).to(device)

    return NerfModel(
        joined,
        photos,
        config,
        fields,
        [shared.background.settled(scene.has_alpha) for scene in scenes],
        shared.depth_weight,
        grids,
        poses,
        modules,
        error_map,
        ScaledAdam(groups, device, half),
        Schedule(run.trainer.max_steps, run.trainer.nominal_steps),
        run.seed,
        device,
    )


def _field(
    scene: Scene, config: NerfConfig, numerics: Numerics, device: torch.device
) -> SceneField:
    box, marching = fit_box(scene, config.bounded, config.box_scale), config.marching
    if marching is Marching.auto:
        marching = Marching.occupancy if box.bounded else Marching.proposal
    return SceneField(config, box, marching, numerics, device)
