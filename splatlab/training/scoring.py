"""Scores of the held-out views. `psnr` and `ssim` are raw; a suffix labels each correction."""

import statistics
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from splatlab.bilagrid.color import ColorWarp
from splatlab.data.parallel import photo_threads
from splatlab.data.tiles import View
from splatlab.metrics import EvaluatedView, FrameScores, Layer, RenderedTile
from splatlab.training.pictures import Picture, render_path, tiled
from splatlab.training.run_module import RunModule

LENS, ALIGNED, CORRECTED = "_lens", "_pose_aligned", "_color_corrected"
_PIXELS_IN_FLIGHT = 100_000_000  # of pictures that wait to be written, at some 25 bytes each

Scores = dict[str, float | None]  # None where there is nothing to score
Distance = Callable[[Tensor, Tensor], float]  # between two images [H, W, 3] in 0..1


@dataclass(frozen=True)
class Report:
    views: dict[str, Scores]  # by photo name
    mean: Scores
    previews: dict[str, np.ndarray]  # by photo name, from `Picture.preview`
    scenes: dict[str, Scores]  # the means of each scene, in a run of several


def score_views(
    module: RunModule,
    corrections: bool = True,
    renders: Path | None = None,  # where to write each photo beside its render
    previews: int = 0,
    lpips: Distance | None = None,
    seams: Path | None = None,  # where to write crops of the first view, across tile seams
    color_corrected: bool = False,  # also in a run that learns no colour correction
) -> Report:
    """The device renders and scores one view while threads write the pictures of earlier ones."""
    scene, device = module.model.scene, module.model.device
    fits_colors = color_corrected or (corrections and module.corrects_colors)
    aligned = module.refined_cameras() if corrections else None
    views: dict[str, Scores] = {}
    shown: dict[str, np.ndarray] = {}

    def score(view: View, later: Callable[[Callable[[], None]], None]) -> Scores:
        name, result = (
            scene.photos[view.photo_id].name,
            tiled(module.evaluate(view), view.pixels.mask),
        )
        if renders or len(shown) < previews or (seams and not views):
            picture = Picture(result)
            if renders:
                later(partial(picture.write, render_path(renders, name)))
            if seams and not views:
                later(partial(picture.write_seams, seams, view.pixels.mask, view.grid))
            if len(shown) < previews:
                shown[name] = picture.preview()

        plain = _scores(result, _plain, lpips)
        scores = plain | _labelled(
            _scores(result, _through_lens, lpips) if result.has_lens else plain, LENS
        )
        if fits_colors:
            scores |= _labelled(_scores(result, color_fitted(result, device), lpips), CORRECTED)
        if aligned:
            result = tiled(
                module.evaluate(replace(view, camera=aligned[view.photo_id])), view.pixels.mask
            )
            scores |= _labelled(_scores(result, _plain, lpips), ALIGNED)
            if fits_colors:
                corrected = _scores(result, color_fitted(result, device), lpips)
                scores |= _labelled(corrected, ALIGNED + CORRECTED)
        return scores

    with _writers(max(photo.camera.frame.area for photo in scene.photos)) as later:
        for view in module.data.val_dataloader():
            views[scene.photos[view.photo_id].name] = score(view, later)

    names = ["psnr", "ssim", *(["lpips"] if lpips else [])]
    labels = ["", LENS, *([CORRECTED] if fits_colors else [])]
    labels += [ALIGNED + label for label in labels if label != LENS] if aligned else []
    mean = {name + label: _mean(views.values(), name + label) for label in labels for name in names}
    scenes = {}
    for title, ids in module.photos_by_scene().items():
        own = [views[scene.photos[index].name] for index in scene.test_ids if index in ids]
        scenes[title] = {name: _mean(own, name) for name in mean}
    return Report(views, mean, shown, scenes)


def raw_means(frames: Iterable[FrameScores]) -> Scores:
    views = [_named(frame) for frame in frames]
    return {name: _mean(views, name) for name in ("psnr", "ssim")}


def color_fitted(view: EvaluatedView, device: torch.device) -> Layer:
    """The render through the lens, with its colours fitted to the photo's unmasked pixels."""

    def parts() -> Iterator[tuple[Tensor, Tensor]]:
        for tile in view.tiles():
            photo = _masked(tile, tile.photo, torch.nan)
            yield tile.through_lens[tile.inner.slices], photo[tile.inner.slices]

    # Clipped pixels count, or a black or white background would be mapped to any colour at all.
    warp = ColorWarp.fitted(parts, device, view.fused, eps=0)
    return lambda tile: warp(tile.through_lens)


@contextmanager
def _writers(frame_pixels: int) -> Iterator[Callable[[Callable[[], None]], None]]:
    """Gives a function that hands a job to a thread. It waits while too many are under way."""
    limit = max(1, _PIXELS_IN_FLIGHT // frame_pixels)
    pending: deque[Future[None]] = deque()

    def later(job: Callable[[], None]) -> None:
        if len(pending) == limit:
            pending.popleft().result()
        pending.append(pool.submit(job))

    with ThreadPoolExecutor(photo_threads(), thread_name_prefix="pictures") as pool:
        yield later
        for future in pending:
            future.result()


def _plain(tile: RenderedTile) -> Tensor:
    return tile.rendered


def _through_lens(tile: RenderedTile) -> Tensor:
    return tile.through_lens


def _masked(tile: RenderedTile, image: Tensor, fill: float = 0.0) -> Tensor:
    return image if tile.mask is None else image.where(tile.mask[..., None], fill)


def _scores(view: EvaluatedView, layer: Layer, lpips: Distance | None) -> Scores:
    scores = _named(view.scores if layer is _plain else view.scores_of(layer))
    if lpips is not None:
        image = view.stitched(lambda tile: _masked(tile, layer(tile)))
        photo = view.stitched(lambda tile: _masked(tile, tile.photo))
        scores["lpips"] = None if scores["psnr"] is None else lpips(image, photo)
    return scores


def _labelled(scores: Scores, label: str) -> Scores:
    return {name + label: value for name, value in scores.items()}


def _named(frame: FrameScores) -> Scores:
    return (
        {"psnr": frame.psnr, "ssim": frame.ssim} if frame.pixels else {"psnr": None, "ssim": None}
    )


def _mean(views: Iterable[Mapping[str, float | None]], name: str) -> float | None:
    values = [value for view in views if (value := view[name]) is not None]
    return statistics.fmean(values) if values else None
