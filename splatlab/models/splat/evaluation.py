"""Rendering a view for its scores, a tile at a time."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

import torch

from splatlab.data.tiles import View, grid_boxes, largest_grid
from splatlab.data.upload import Uploads
from splatlab.geometry.camera import Box, Camera
from splatlab.metrics import EvaluatedView, RenderedTile
from splatlab.models.splat.model import SplatModel
from splatlab.ops.photometric import Photo, composite
from splatlab.ops.screen import Rendering
from splatlab.splats.renderer import SplatRenderer

_TIMED_SECONDS = 0.5  # on a CPU, a few frames must do
_TIMED_GPU_FRAMES = 50

Renders = Callable[[], Iterator[Rendering]]  # of a view's tiles
Correct = Callable[[Rendering, Box], Rendering]  # of a tile that shows this box of the view


def evaluate_view(model: SplatModel, evaluator: "SplatEvaluator", view: View) -> EvaluatedView:
    """The splats from `view.camera`, beside the photo."""

    def through_lens(rendering: Rendering, box: Box) -> Rendering:
        gain = model.lens_gain(view, box)  # a view that was cut from a wide photo has none
        return rendering if gain is None else rendering._replace(rgb=rendering.rgb * gain)

    correct: Correct | None
    if view.photo_id in model.scene.train_ids:
        correct = partial(model.corrected, view) if model.corrects_colors else None
    else:
        correct = through_lens if model.response and model.config.vignetting else None
    return evaluator.evaluate(view, correct)


@dataclass(frozen=True)
class SplatEvaluator:
    """For a model's splats, or a file's."""

    renderer: SplatRenderer
    sh_degree: int
    fused: bool  # whether our CUDA kernels compute the scores

    def evaluate(self, view: View, correct: Correct | None = None) -> EvaluatedView:
        boxes = [tile.box for tile in view.tiles]
        renders = self.renderer.prepare(view.camera, boxes, self.sh_degree)
        # Tiles are there to save GPU memory, and rendering one again is faster than fetching it.
        renders_anew = self.renderer.on_gpu and len(view.tiles) > 1
        tiles = partial(self._tiles, view.pin_memory() if renders_anew else view, renders, correct)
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
        splats = self.renderer.project(camera, self.sh_degree)
        parts = sum(1 for _ in self.renderer.tiles(splats, camera.frame))
        return math.ceil(math.sqrt(parts))

    @torch.no_grad()
    def frames_per_second(self, cameras: Sequence[Camera], grid: int) -> float | None:
        """Of projection and rasterization, a frame at a time. The frames stay on the device."""
        least = _TIMED_GPU_FRAMES if self.renderer.on_gpu else 0
        frames, seconds, start = 0, 0.0, time.perf_counter()
        for camera in islice(cycle(cameras), max(len(cameras), least)):
            boxes = grid_boxes(camera, min(grid, largest_grid(camera)))
            deque(self.renderer.prepare(camera, boxes, self.sh_degree)(), maxlen=0)
            if self.renderer.on_gpu:
                torch.cuda.synchronize(self.renderer.device)
            frames += 1
            if (seconds := time.perf_counter() - start) > _TIMED_SECONDS:
                break
        return frames / seconds if seconds else None

    @torch.no_grad()
    def _tiles(
        self, view: View, renders: Renders, correct: Correct | None
    ) -> Iterator[RenderedTile]:
        uploads = Uploads(view.tiles, self.renderer.device)
        for tile, rendering, pixels in zip(view.tiles, renders(), uploads, strict=True):
            photo = Photo(pixels.rgb, pixels.alpha, pixels.mask, self.renderer.background)
            rendered, wanted = composite(rendering, photo)
            rendered = corrected = rendered.clamp(0, 1)
            if correct is not None:
                corrected = composite(correct(rendering, tile.box), photo)[0].clamp(0, 1)
            yield RenderedTile(tile.box, tile.own, rendered, wanted, pixels.mask, corrected)
