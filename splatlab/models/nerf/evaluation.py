"""Rendering and scoring a view with a radiance field."""

import torch

from splatlab.data.rays.generator import RayGenerator
from splatlab.data.tiles import View
from splatlab.geometry.camera import Camera
from splatlab.metrics import EvaluatedView
from splatlab.nerf.scene_field import SceneField
from splatlab.ops.photometric import Color, Photo, composite
from splatlab.ops.screen import Rendering


@torch.no_grad()
def render_camera(field: SceneField, camera: Camera) -> Rendering:
    """The whole frame, on the field's device, without depth."""
    device, pixels = field.center.device, camera.frame.area
    generator, origin = RayGenerator([camera], device), field.center.new_tensor(camera.center)
    rgb, alpha = origin.new_empty(pixels, 3), origin.new_empty(pixels)
    for start in range(0, pixels, field.rays_at_once):
        stop = min(start + field.rays_at_once, pixels)
        directions = generator(torch.arange(start, stop, device=device)).directions
        marched = field(origin.expand_as(directions), directions)
        rgb[start:stop], alpha[start:stop] = marched.rgb, marched.opacity
    size = (camera.height, camera.width)
    return Rendering(rgb.view(*size, 3), alpha.view(size))


def evaluate_field(field: SceneField, view: View, background: Color) -> EvaluatedView:
    """Score the field from `view.camera`, with no colour correction."""
    pixels = view.pixels._replace(depth=None).map(lambda layer: layer.to(field.center.device))
    photo = Photo(pixels.rgb, pixels.alpha, pixels.mask, background)
    rendered, wanted = composite(render_camera(field, view.camera), photo)
    return EvaluatedView.untiled(view.photo_id, rendered.clamp(0, 1), wanted, pixels.mask)
