"""Scores of the held-out views. `psnr` and `ssim` are raw; a suffix labels each correction."""

import statistics
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from splatlab.bilagrid import color_correct
from splatlab.data.tiles import View
from splatlab.geometry.camera import Camera
from splatlab.metrics import FrameScores
from splatlab.training.pictures import preview, write_render, write_seams
from splatlab.training.run_module import EvaluatedView, RunModule

ALIGNED, CORRECTED = "_pose_aligned", "_color_corrected"
_PIXELS_IN_FLIGHT = 50_000_000
_LARGEST_GPU_FRAME = 4_000_000  # pixels

Scores = dict[str, float | None]  # None where there is nothing to score
Distance = Callable[[Tensor, Tensor], float]  # between two images [H, W, 3] in 0..1
Corrector = Callable[[Tensor, Tensor], Tensor]  # colours [..., 3] of a render and its photo


@dataclass(frozen=True)
class Report:
    views: dict[str, Scores]  # by photo name
    mean: Scores
    previews: dict[str, np.ndarray]  # by photo name, from `preview`
    scenes: dict[str, Scores]  # the means of each scene, in a run of several


def score_views(
    module: RunModule,
    corrections: bool = True,
    renders: Path | None = None,  # where to write each photo beside its render
    previews: int = 0,
    lpips: Distance | None = None,
    seams: Path | None = None,  # where to write crops of the first view, across tile seams
    color_corrected: bool = False,  # also without a bilateral grid
) -> Report:
    """The device renders one view while threads correct, score and encode the earlier ones."""
    model, scene = module.model, module.model.scene
    fits_colors = color_corrected or (corrections and module.corrects_colors)
    correct = _color_corrector(model.device) if fits_colors else None
    cameras: dict[str, list[Camera]] = {"": [photo.camera for photo in scene.photos]}
    if corrections and (refined := module.refined_cameras()):
        cameras[ALIGNED] = refined

    views: dict[str, Scores] = {scene.photos[index].name: {} for index in scene.test_ids}
    shown: dict[str, np.ndarray] = {}

    def finish(view: View, result: EvaluatedView, label: str) -> Scores:
        if renders is not None and not label:
            write_render(renders, scene.photos[view.photo_id].name, result)
        if seams is not None and not label and view.photo_id == scene.test_ids[0]:
            write_seams(seams, result, view.pixels.mask, view.grid)
        return _frame_scores(result, view.pixels.mask, label, correct, lpips)

    largest = max(photo.camera.frame.area for photo in scene.photos)
    workers = max(1, min(torch.get_num_threads(), 8, _PIXELS_IN_FLIGHT // largest))
    pending: deque[tuple[str, Future[Scores]]] = deque()

    def collect(leaving: int) -> None:
        while len(pending) > leaving:
            name, future = pending.popleft()
            views[name] |= future.result()

    with ThreadPoolExecutor(workers, thread_name_prefix="score") as pool:
        for view in module.data.val_dataloader():
            name = scene.photos[view.photo_id].name
            for label, posed in cameras.items():
                result = module.evaluate(replace(view, camera=posed[view.photo_id]))
                pending.append((name, pool.submit(finish, view, result, label)))
                if not label and len(shown) < previews:
                    shown[name] = preview(result)
                collect(leaving=workers)
        collect(leaving=0)

    names = ["psnr", "ssim", *(["lpips"] if lpips else [])]
    labels = [pose + color for pose in cameras for color in (("", CORRECTED) if correct else ("",))]
    mean = {name + label: _mean(views.values(), name + label) for label in labels for name in names}
    scenes = {}
    for title, ids in module.photos_by_scene().items():
        own = [views[scene.photos[index].name] for index in scene.test_ids if index in ids]
        scenes[title] = {name: _mean(own, name) for name in mean}
    return Report(views, mean, shown, scenes)


def raw_means(frames: Iterable[FrameScores]) -> Scores:
    views = [_named(frame) for frame in frames]
    return {name: _mean(views, name) for name in ("psnr", "ssim")}


def _color_corrector(device: torch.device) -> Corrector:
    """The CPU takes a second a megapixel, so frames that are cheap to hold go to the GPU."""
    one_at_a_time = threading.Lock()
    # Left out of the fit, a black or white background would be mapped to any colour at all.
    fitted = partial(color_correct, eps=0)

    def correct(rendered: Tensor, photo: Tensor) -> Tensor:
        if device.type == "cuda" and photo[..., 0].numel() <= _LARGEST_GPU_FRAME:
            with one_at_a_time, suppress(torch.OutOfMemoryError):
                return fitted(rendered.to(device), photo.to(device)).cpu()
        return fitted(rendered, photo)

    return correct


def _frame_scores(
    result: EvaluatedView,
    mask: Tensor | None,
    label: str,
    correct: Corrector | None,
    lpips: Distance | None,
) -> Scores:
    def visible(image: Tensor) -> Tensor:
        return image if mask is None else image * mask[..., None]

    photo = visible(result.photo)
    variants = {label: (result.rendered, result.scores)}
    if correct:
        if mask is None:
            corrected = correct(result.rendered, photo)
        else:
            corrected = torch.zeros_like(photo)
            corrected[mask] = correct(result.rendered[mask], photo[mask])
        frame = FrameScores()
        frame.add(corrected, photo, mask)
        variants[label + CORRECTED] = (corrected, frame)

    scores: Scores = {}
    for suffix, (image, frame) in variants.items():
        named = _named(frame)
        if lpips is not None:
            named["lpips"] = lpips(visible(image), photo) if frame.pixels else None
        scores |= {name + suffix: value for name, value in named.items()}
    return scores


def _named(frame: FrameScores) -> Scores:
    return (
        {"psnr": frame.psnr, "ssim": frame.ssim} if frame.pixels else {"psnr": None, "ssim": None}
    )


def _mean(views: Iterable[Mapping[str, float | None]], name: str) -> float | None:
    values = [value for view in views if (value := view[name]) is not None]
    return statistics.fmean(values) if values else None
