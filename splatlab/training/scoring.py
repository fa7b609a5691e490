"""Scores of the held-out views. `psnr` and `ssim` are raw; a suffix labels each correction."""

import statistics
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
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
from splatlab.geometry.camera import Camera
from splatlab.metrics import EvaluatedView, Layer, corrected, plain
from splatlab.training.pictures import Picture, render_path
from splatlab.training.protocols import SPLATLAB, ScoreProtocol
from splatlab.training.run_module import RunModule

LENS, ALIGNED, FITTED, CORRECTED = "_lens", "_pose_aligned", "_pose_fitted", "_color_corrected"
_PIXELS_IN_FLIGHT = 100_000_000  # of pictures that wait to be written, at some 25 bytes each

Scores = dict[str, float | None]  # None where there is nothing to score
Readings = dict[str, Callable[[], float | None]]  # calling one waits for the device
Distance = Callable[[Tensor, Tensor], Tensor]  # between two images [H, W, 3]
Job = Callable[[], None]


@dataclass(frozen=True)
class Report:
    views: dict[str, Scores]  # by photo name
    mean: Scores
    previews: dict[str, np.ndarray]  # by photo name, from `Picture.preview`
    scenes: dict[str, Scores]  # the means of each scene, in a run of several
    worst_view: str | None  # the photo whose best PSNR is the lowest


@dataclass(frozen=True)
class Scorer:
    """What is measured of each view."""

    device: torch.device
    protocol: ScoreProtocol = SPLATLAB
    lpips: Distance | None = None
    fits_colors: bool = False

    def __call__(self, view: EvaluatedView) -> Scores:
        return read(self.start(view))

    def at_pose(self, view: EvaluatedView, layer: Layer, label: str) -> Scores:
        """Of a view from another camera than the given one."""
        return read(self.start_at_pose(view, layer, label))

    def start(self, view: EvaluatedView) -> Readings:
        """The scores stay on the device until they are `read`, so the next view need not wait."""
        raw = self._measure(view, plain)
        lens = self._measure(view, corrected) if view.is_corrected else raw
        return raw | _labelled(lens, LENS) | self._color_corrected(view)

    def start_at_pose(self, view: EvaluatedView, layer: Layer, label: str) -> Readings:
        return _labelled(self._measure(view, layer), label) | self._color_corrected(view, label)

    def means(self, views: Collection[Scores]) -> Scores:
        """Without views, there are still the keys that every run has."""
        names = ["psnr", "ssim", *(["lpips"] if self.lpips else [])]
        labels = ["", LENS, *([CORRECTED] if self.fits_colors else [])]
        usual = [name + label for label in labels for name in names]
        return {key: _mean(views, key) for key in next(iter(views), usual)}

    def _color_corrected(self, view: EvaluatedView, label: str = "") -> Readings:
        if not self.fits_colors:
            return {}
        return _labelled(self._measure(view, color_fitted(view, self.device)), label + CORRECTED)

    def _measure(self, view: EvaluatedView, layer: Layer) -> Readings:
        protocol = self.protocol
        if protocol is SPLATLAB and layer is plain:
            errors = windows = view.scores
        else:
            errors, windows = protocol.sums(view, layer)
        readings: Readings = {"psnr": lambda: errors.psnr, "ssim": lambda: windows.ssim}
        if self.lpips:
            image = view.stitched(lambda tile: protocol.for_lpips(tile, layer(tile)))
            photo = view.stitched(lambda tile: protocol.for_lpips(tile, tile.photo))
            readings["lpips"] = self.lpips(image, photo).item
        return readings


def unless_masked(readings: Readings, view: View) -> Readings:
    return readings if view.counts.pixels else dict.fromkeys(readings, lambda: None)


def read(readings: Readings) -> Scores:
    return {key: reading() for key, reading in readings.items()}


def score_views(
    module: RunModule,
    corrections: bool = True,
    renders: Path | None = None,  # where to write each photo beside its render
    previews: int = 0,
    lpips: Distance | None = None,
    seams: Path | None = None,  # where to write crops of the first view, across tile seams
    color_corrected: bool = False,  # also in a run that learns no colour correction
    protocol: ScoreProtocol = SPLATLAB,
    pose_fitted: bool | None = None,  # by default, if the run refined its poses
    worst: Path | None = None,  # where to write a small picture of the worst view
) -> Report:
    """The device renders and scores one view while threads write the pictures of earlier ones."""
    scene = module.model.scene
    fits_colors = color_corrected or (corrections and module.corrects_colors)
    scorer = Scorer(module.model.device, protocol, lpips, fits_colors)
    aligned = module.refined_cameras() if corrections else None
    fits_poses = bool(aligned) if pose_fitted is None else pose_fitted
    shown: dict[str, np.ndarray] = {}
    best_cameras: dict[str, tuple[int, Camera]] = {}

    def score_as_given(view: View, name: str, later: Callable[[Job], None]) -> Readings:
        result, is_first = module.evaluate(view), not best_cameras
        if renders or len(shown) < previews or (seams and is_first):
            picture = Picture(result)
            if renders:
                later(partial(picture.write, render_path(renders, name)))
            if seams and is_first:
                later(partial(picture.write_seams, seams, view.pixels.mask, view.grid))
            if len(shown) < previews:
                shown[name] = picture.preview()
        return scorer.start(result)

    pending = {}
    with _writers(max(photo.camera.frame.area for photo in scene.photos)) as later:
        for view in module.data.val_dataloader():
            name = scene.photos[view.photo_id].name
            readings = score_as_given(view, name, later)
            if aligned:
                view = replace(view, camera=aligned[view.photo_id])
                readings |= scorer.start_at_pose(module.evaluate(view), plain, ALIGNED)
            if fits_poses and (camera := module.fitted_camera(view)):
                view = replace(view, camera=camera)
                readings |= scorer.start_at_pose(module.evaluate(view), corrected, FITTED)
            pending[name] = unless_masked(readings, view)
            best_cameras[name] = view.photo_id, view.camera
        views = {name: read(readings) for name, readings in pending.items()}
        psnrs = {name: psnr for name in views if (psnr := best_psnr(views[name])) is not None}
        lowest = min(psnrs, key=psnrs.__getitem__, default=None)
        if worst and lowest:
            photo_id, camera = best_cameras[lowest]
            view = replace(module.data.whole_view(photo_id), camera=camera)
            later(partial(Picture(module.evaluate(view)).write_preview, worst))

    scenes = {
        title: scorer.means([views[scene.photos[i].name] for i in scene.test_ids if i in ids])
        for title, ids in module.photos_by_scene().items()
    }
    return Report(views, scorer.means(views.values()), shown, scenes, lowest)


def best_psnr(scores: Scores) -> float | None:
    """With whichever corrections help most."""
    psnrs = [value for key, value in scores.items() if key.startswith("psnr") and value is not None]
    return max(psnrs, default=None)


def color_fitted(view: EvaluatedView, device: torch.device) -> Layer:
    """The corrected render, with its colours fitted to the photo's unmasked pixels."""

    def parts() -> Iterator[tuple[Tensor, Tensor]]:
        for tile in view.tiles():
            photo = tile.photo
            if tile.mask is not None:
                photo = photo.where(tile.mask[..., None], torch.nan)
            yield tile.corrected[tile.inner.slices], photo[tile.inner.slices]

    # Clipped pixels count, or a black or white background would be mapped to any colour at all.
    warp = ColorWarp.fitted(parts, device, view.fused, eps=0)
    return lambda tile: warp(tile.corrected)


@contextmanager
def _writers(frame_pixels: int) -> Iterator[Callable[[Job], None]]:
    """Gives a function that hands a job to a thread. It waits while too many are under way."""
    limit = max(1, _PIXELS_IN_FLIGHT // frame_pixels)
    pending: deque[Future[None]] = deque()

    def later(job: Job) -> None:
        if len(pending) == limit:
            pending.popleft().result()
        pending.append(pool.submit(job))

    with ThreadPoolExecutor(photo_threads(), thread_name_prefix="pictures") as pool:
        yield later
        for future in pending:
            future.result()


def _labelled(readings: Readings, label: str) -> Readings:
    return {name + label: reading for name, reading in readings.items()}


def _mean(views: Iterable[Mapping[str, float | None]], name: str) -> float | None:
    values = [value for view in views if (value := view[name]) is not None]
    return statistics.fmean(values) if values else None
