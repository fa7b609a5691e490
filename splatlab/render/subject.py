"""What there is to render: splats or a field, and the cameras that saw the scene, if known."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from splatlab.data.rays.generator import RayGenerator
from splatlab.data.scene import Scene
from splatlab.data.tiles import grid_boxes
from splatlab.errors import require
from splatlab.geometry.bearings import OVERVIEW_SLOPE, Bearings
from splatlab.geometry.camera import Camera
from splatlab.geometry.frame import WorldFrame
from splatlab.geometry.upright import Upright, find_upright, look_at
from splatlab.models.nerf.module import NerfModule
from splatlab.nerf.scene_field import SceneField
from splatlab.ops.photometric import Color
from splatlab.ops.screen import Rendering
from splatlab.run.reopen import Trained
from splatlab.run.saved_splats import SavedSplats, whole_photos
from splatlab.splats.renderer import Frame
from splatlab.training.device import claim_budget

Renderer = Callable[[Camera, bool], Frame]  # the flag asks for depth
DEFAULT_SIZE = (1920, 1080)  # where no photo gives one


class Subject(NamedTuple):
    """All in the training coordinates of `frame`."""

    render: Renderer
    label: str
    frame: WorldFrame
    scene: Scene | None
    cameras: list[Camera]  # of the scene's photos, refined if the run did that
    viewpoints: list[Camera]  # for an orbit to follow
    upright: Upright
    knows_up: bool = True


def of_splats(saved: SavedSplats, up: Sequence[float] | None) -> Subject:
    renderer, device = saved.renderer(), saved.device
    if device.type == "cuda":
        budget = claim_budget(device, saved.config.data.memory_budget_gib)
        renderer = replace(renderer, tile_bytes=min(renderer.tile_bytes, budget // 4))
    label = f"{saved.gaussians.rows:,} splats"
    if saved.scene is not None:
        return _of_scene(renderer, label, saved.scene, saved.cameras, up)
    bearings, knows_up = saved.bearings(up), saved.knows_up or up is not None
    upright = Upright(bearings.up, bearings.focus, bearings.distance)
    return Subject(renderer, label, saved.frame, None, [], _ring(bearings), upright, knows_up)


def of_field(run: Trained, device: torch.device, up: Sequence[float] | None) -> Subject:
    require(not run.config.data.more_paths, "A NeRF run of several scenes cannot be rendered.")
    module = NerfModule.from_config(run.config, device, run.checkpoint)
    model = module.model
    cameras = module.refined_cameras() or [photo.camera for photo in model.scene.photos]
    render = partial(_march, model.fields[0], model.evaluation_background(0))
    return _of_scene(render, "a radiance field", model.scene, cameras, up)


def _of_scene(
    render: Renderer, label: str, scene: Scene, cameras: list[Camera], up: Sequence[float] | None
) -> Subject:
    viewpoints = list(whole_photos(scene, cameras).values())
    upright = find_upright(viewpoints, None if scene.points_are_random else scene.points)
    if up is not None:
        upright = upright._replace(up=np.array(up))
    return Subject(render, label, scene.frame, scene, cameras, viewpoints, upright)


def _ring(bearings: Bearings) -> list[Camera]:
    """The overview, and the same from three more sides."""
    (up, focus, eye), (width, height) = bearings, DEFAULT_SIZE
    eyes = focus + Rotation.from_rotvec(np.outer(range(4), up) * math.pi / 2).apply(eye - focus)
    focal = height / 2 / OVERVIEW_SLOPE
    lens = (width, height, focal, focal, width / 2, height / 2)
    return [Camera(*lens, look_at(place, focus, up)) for place in eyes]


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
