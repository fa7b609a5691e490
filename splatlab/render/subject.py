"""What a run offers to render: its splats or its field, and the cameras that saw the scene."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from splatlab.config.schema import ModelKind
from splatlab.data.rays.generator import RayGenerator
from splatlab.data.scene import Scene
from splatlab.data.tiles import grid_boxes
from splatlab.errors import require
from splatlab.geometry.camera import Camera
from splatlab.models.nerf.module import NerfModule
from splatlab.nerf.scene_field import SceneField
from splatlab.ops.photometric import Color
from splatlab.ops.screen import Rendering
from splatlab.run.cameras import trained_cameras
from splatlab.run.reopen import Trained
from splatlab.splats.renderer import Frame, SplatRenderer
from splatlab.training.device import claim_budget
from splatlab.training.scenes import open_scene

Renderer = Callable[[Camera, bool], Frame]  # the flag asks for depth


class Subject(NamedTuple):
    """All in the training frame."""

    render: Renderer
    scene: Scene
    cameras: list[Camera]  # of the scene's photos, refined if the run did that
    label: str


def open_subject(run: Trained, device: torch.device) -> Subject:
    return _field(run, device) if run.config.model.kind is ModelKind.nerf else _splats(run, device)


def _splats(run: Trained, device: torch.device) -> Subject:
    config, gaussians = run.config, run.checkpoint.gaussians
    scene = open_scene(config.data, device, run.checkpoint)
    background = config.model.background.settled(scene.has_alpha).evaluation_color
    tile_bytes = SplatRenderer.tile_bytes
    if device.type == "cuda":
        tile_bytes = min(tile_bytes, claim_budget(device, config.data.memory_budget_gib) // 4)
    renderer = SplatRenderer.on(
        device, gaussians, config.model.antialiased, config.kernels, background
    )
    renderer = replace(renderer, tile_bytes=tile_bytes)
    return Subject(renderer, scene, trained_cameras(run, scene), f"{gaussians.rows:,} splats")


def _field(run: Trained, device: torch.device) -> Subject:
    require(not run.config.data.more_paths, "A NeRF run of several scenes cannot be rendered.")
    module = NerfModule.from_config(run.config, device, run.checkpoint)
    model = module.model
    cameras = module.refined_cameras() or [photo.camera for photo in model.scene.photos]
    render = partial(_march, model.fields[0], model.evaluation_background(0))
    return Subject(render, model.scene, cameras, "a radiance field")


@torch.no_grad()
def _march(field: SceneField, background: Color, camera: Camera, with_depth: bool) -> Frame:
    frame, origin = Frame.blank(camera, with_depth), field.center.new_tensor(camera.center)
    grid = math.ceil(math.sqrt(camera.frame.area / field.rays_at_once))
    for box in (box for box in grid_boxes(camera, grid) if box.area):
        pixels = torch.arange(box.area, device=origin.device)
        rays = RayGenerator([camera.cropped(box)], origin.device)(pixels)
        marched = field(origin.expand_as(rays.directions), rays.directions, with_depth=with_depth)
        size = (box.height, box.width)
        depth = None if marched.depth is None else (marched.depth / rays.stretch).view(size)
        tile = Rendering(marched.rgb.view(*size, 3), marched.opacity.view(size), depth)
        frame.paste(box, tile, background)
    return frame
