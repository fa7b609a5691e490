"""Rendering and scoring a view a tile at a time, so that no whole frame is on the GPU."""

import torch

from splatlab.data.tiles import View
from splatlab.data.upload import Uploads
from splatlab.geometry.camera import Poses
from splatlab.metrics import FrameScores
from splatlab.models.splat.model import SplatModel
from splatlab.ops.photometric import Photo, composite
from splatlab.ops.screen import Channels
from splatlab.training.run_module import EvaluatedView


@torch.no_grad()
def evaluate_view(model: SplatModel, view: View) -> EvaluatedView:
    """Score the splats from `view.camera`, with no colour correction."""
    gaussians, camera, step = model.state.params, view.camera, model.tiled_step
    poses = Poses.from_cam_to_world(camera.cam_to_world[None], like=gaussians.means)
    splats = step.backend.screen_splats(gaussians, camera, poses, model.sh_degree)
    renders = step.rasterizer(splats, [tile.box for tile in view.tiles], Channels())

    scores = FrameScores()
    frames = torch.empty(2, camera.height, camera.width, 3, dtype=splats.dtype)
    uploads = Uploads(view.tiles, model.device)
    for tile, render, pixels in zip(view.tiles, renders, uploads, strict=True):
        photo = Photo(pixels.rgb, pixels.alpha, pixels.mask, model.evaluation_background)
        rendered, wanted = composite(render().rendering, photo)
        rendered, own = rendered.clamp(0, 1), tile.own.relative_to(tile.box)
        scores.add(rendered, wanted, pixels.mask, own)
        for frame, image in zip(frames, (rendered, wanted), strict=True):
            frame[tile.own.slices] = image[own.slices].cpu()
    return EvaluatedView(view.photo_id, scores, frames[0], frames[1])
