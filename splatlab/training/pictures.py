"""Pictures of a held-out photo beside its render."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from torch import Tensor

from splatlab.files import write_file
from splatlab.training.run_module import EvaluatedView

_PREVIEW_WIDTH = 1600
_CROP_HALF_SIDE = 64


def preview(result: EvaluatedView) -> np.ndarray:
    """The photo beside its render, small enough for a dashboard: `[H, W, 3]` uint8."""
    image = _side_by_side(result)
    shrink = _PREVIEW_WIDTH / image.shape[1]
    if shrink >= 1:
        return image
    size = (_PREVIEW_WIDTH, max(1, round(image.shape[0] * shrink)))
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def write_render(folder: Path, name: str, result: EvaluatedView) -> None:
    _, encoded = cv2.imencode(".png", cv2.cvtColor(_side_by_side(result), cv2.COLOR_RGB2BGR))
    write_file(folder / f"{name.removesuffix('.png')}.png", encoded.tobytes())


def write_seams(folder: Path, result: EvaluatedView, mask: Tensor | None, grid: int) -> None:
    """Small crops around the points where tiles meet, which outlive the full renders."""
    frames = (result.photo, result.rendered)
    photos, renders = (
        _seam_crops(f if mask is None else f * mask[..., None], grid) for f in frames
    )
    for n, photo in photos.items():
        write_render(folder, str(n), replace(result, photo=photo, rendered=renders[n]))


def _side_by_side(result: EvaluatedView) -> np.ndarray:
    halves = (image.numpy() for image in (result.photo, result.rendered))
    return np.hstack([cv2.convertScaleAbs(half, alpha=255) for half in halves])


def _seam_crops(frame: Tensor, grid: int) -> dict[int, Tensor]:
    """Square crops of `frame [H, W, 3]`, by n, each centred on (W/n, H/n).

    Four tiles meet there in every grid that n divides. All runs take n = 2 and 3, whatever their
    grid, so that a tiled run can be shown beside an untiled one.
    """
    height, width = frame.shape[:2]
    own = next((n for n in range(2, grid + 1) if grid % n == 0), 2)
    crops = {}
    for n in sorted({2, 3, own}):
        x, y = round(width / n), round(height / n)
        half = min(_CROP_HALF_SIDE, x, y, width - x, height - y)
        crops[n] = frame[y - half : y + half, x - half : x + half]
    return crops
