"""Rendering a view for its scores, a tile at a time."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from splatlab.data.tiles import View
from splatlab.data.upload import Uploads
from splatlab.geometry.camera import Poses
from splatlab.metrics import EvaluatedView, RenderedTile
from splatlab.models.splat.model import SplatModel
from splatlab.ops.photometric import Photo, composite
from splatlab.ops.screen import Channels
from splatlab.ops.variants import Op


@torch.no_grad()
def evaluate_view(model: SplatModel, view: View) -> EvaluatedView:
    """The splats from `view.camera`, beside the photo."""
    gaussians, camera = model.state.params, view.camera
    poses = Poses.from_cam_to_world(camera.cam_to_world[None], like=gaussians.means)
    splats = model.tiled_step.backend.screen_splats(gaussians, camera, poses, model.sh_degree)
    evaluated = partial(
        EvaluatedView, view.photo_id, camera.frame, fused=model.kernels.loss is Op.cuda
    )
    if splats.is_cuda and len(view.tiles) > 1:
        # Tiles are there to save GPU memory, and rendering one again is faster than fetching it.
        return evaluated(partial(_rendered_tiles, model, view.pin_memory(), splats))
    tiles = list(_rendered_tiles(model, view, splats))
    return evaluated(lambda: tiles)


@torch.no_grad()
def _rendered_tiles(model: SplatModel, view: View, splats: Tensor) -> Iterator[RenderedTile]:
    renders = model.tiled_step.rasterizer(splats, [tile.box for tile in view.tiles], Channels())
    uploads = Uploads(view.tiles, model.device)
    for tile, render, pixels in zip(view.tiles, renders, uploads, strict=True):
        photo = Photo(pixels.rgb, pixels.alpha, pixels.mask, model.evaluation_background)
        rendered, wanted = composite(render().rendering, photo)
        rendered = rendered.clamp(0, 1)
        yield RenderedTile(tile.box, tile.own, rendered, wanted, pixels.mask, rendered)
