"""Rendering a view for its scores, a tile at a time."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Self, cast

import torch
from torch import Tensor

from splatlab.data.tiles import View, grid_boxes, largest_grid
from splatlab.data.upload import Uploads
from splatlab.geometry.camera import Box, Camera, Poses
from splatlab.metrics import EvaluatedView, RenderedTile
from splatlab.models.splat.model import SplatModel
from splatlab.ops.photometric import Photo, composite
from splatlab.ops.screen import Channels, Rendering
from splatlab.ops.variants import Op
from splatlab.splats.renderer import SplatRenderer

_TIMED_SECONDS = 0.5  # on a CPU, a few frames must do
_TIMED_GPU_FRAMES = 50

Correct = Callable[[Rendering, Box], Rendering]  # of a tile that shows this box of the view


def evaluate_view(model: SplatModel, view: View) -> EvaluatedView:
    """The splats from `view.camera`, beside the photo."""

    def through_lens(rendering: Rendering, box: Box) -> Rendering:
        return rendering._replace(rgb=rendering.rgb * cast(Tensor, model.lens_gain(view, box)))

    correct: Correct | None
    if view.photo_id in model.scene.train_ids:
        correct = partial(model.corrected, view) if model.corrects_colors else None
    else:
        correct = through_lens if model.response and model.config.vignetting else None
    return SplatEvaluator.of(model).evaluate(view, correct)


@dataclass(frozen=True)
class SplatEvaluator:
    """For a model's splats, or a file's."""

    renderer: SplatRenderer
    sh_degree: int
    fused: bool  # whether our CUDA kernels compute the scores

    @classmethod
    def of(cls, model: SplatModel) -> Self:
        step, background = model.tiled_step, model.evaluation_background
        renderer = SplatRenderer(model.state.params, step.backend, step.rasterizer, background)
        return cls(renderer, model.sh_degree, model.kernels.loss is Op.cuda)

    def evaluate(self, view: View, correct: Correct | None = None) -> EvaluatedView:
        splats = self._project(view.camera)
        # Tiles are there to save GPU memory, and rendering one again is faster than fetching it.
        renders_anew = splats.is_cuda and len(view.tiles) > 1
        tiles = partial(self._tiles, view.pin_memory() if renders_anew else view, splats, correct)
        kept = [] if renders_anew else list(tiles())
        return EvaluatedView(
            view.photo_id,
            view.camera.frame,
            lambda: kept or tiles(),
            self.fused,
            is_corrected=correct is not None,
        )

    def fitting_grid(self, camera: Camera) -> int:
        """Tiles a side, so that each needs about the renderer's `tile_bytes` at most."""
        parts = sum(1 for _ in self.renderer.tiles(self._project(camera), camera.frame))
        return math.ceil(math.sqrt(parts))

    @torch.no_grad()
    def frames_per_second(self, cameras: Sequence[Camera], grid: int) -> float | None:
        """Of projection and rasterization, a frame at a time. The frames stay on the device."""
        least = _TIMED_GPU_FRAMES if self.renderer.gaussians.means.is_cuda else 0
        frames, seconds, start = 0, 0.0, time.perf_counter()
        for camera in islice(cycle(cameras), max(len(cameras), least)):
            splats = self._project(camera)
            boxes = grid_boxes(camera, min(grid, largest_grid(camera)))
            for render in self.renderer.rasterizer(splats, boxes, Channels()):
                render()
            if splats.is_cuda:
                torch.cuda.synchronize(splats.device)
            frames += 1
            if (seconds := time.perf_counter() - start) > _TIMED_SECONDS:
                break
        return frames / seconds if seconds else None

    @torch.no_grad()
    def _project(self, camera: Camera) -> Tensor:
        gaussians = self.renderer.gaussians
        poses = Poses.from_cam_to_world(camera.cam_to_world[None], like=gaussians.means)
        return self.renderer.backend.screen_splats(gaussians, camera, poses, self.sh_degree)

    @torch.no_grad()
    def _tiles(self, view: View, splats: Tensor, correct: Correct | None) -> Iterator[RenderedTile]:
        renders = self.renderer.rasterizer(splats, [tile.box for tile in view.tiles], Channels())
        uploads = Uploads(view.tiles, splats.device)
        for tile, render, pixels in zip(view.tiles, renders, uploads, strict=True):
            photo = Photo(pixels.rgb, pixels.alpha, pixels.mask, self.renderer.background)
            rendering = render().rendering
            rendered, wanted = composite(rendering, photo)
            rendered = corrected = rendered.clamp(0, 1)
            if correct is not None:
                corrected = composite(correct(rendering, tile.box), photo)[0].clamp(0, 1)
            yield RenderedTile(tile.box, tile.own, rendered, wanted, pixels.mask, corrected)
