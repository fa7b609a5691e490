"""Pictures of a held-out photo beside its render."""

import hashlib
import os
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from splatlab.files import write_file
from splatlab.geometry.camera import Box
from splatlab.metrics import EvaluatedView

_PREVIEW_WIDTH = 1600
_CROP_HALF_SIDE = 64
_LONGEST_NAME = 255  # bytes


class Picture:
    """Making one starts the copy to the host. Its methods wait for that, in any thread."""

    def __init__(self, view: EvaluatedView) -> None:
        self._frame = view.frame
        self._parts: list[tuple[Box, Tensor]] = []
        for tile in view.tiles():
            pair = [image[tile.inner.slices] for image in (tile.photo, tile.rendered)]
            levels = torch.stack([(image * 255).round_().byte() for image in pair], dim=1)
            self._parts.append((tile.own, levels.to("cpu", non_blocking=levels.is_cuda)))
        device = levels.device
        self._copied = torch.cuda.current_stream(device).record_event() if levels.is_cuda else None

    def preview(self) -> np.ndarray:
        """Small enough for a dashboard: `[H, W, 3]` uint8."""
        image = _side_by_side(self._pair())
        shrink = _PREVIEW_WIDTH / image.shape[1]
        if shrink >= 1:
            return image
        size = (_PREVIEW_WIDTH, max(1, round(image.shape[0] * shrink)))
        return cv2.resize(image, size, interpolation=cv2.INTER_AREA)

    def write(self, path: Path) -> None:
        _write_image(path, _side_by_side(self._pair()))

    def write_preview(self, path: Path) -> None:
        _write_image(path, self.preview())

    def write_seams(self, folder: Path, mask: Tensor | None, grid: int) -> None:
        """Small square crops, named n, each centred on (W/n, H/n). They outlive the full renders.

        Four tiles meet there in every grid that n divides. All runs take n = 2 and 3, whatever
        their grid, so that a tiled run can be shown beside an untiled one.
        """
        pair, width, height = self._pair(), self._frame.width, self._frame.height
        if mask is not None:
            pair *= mask.numpy()[:, None, :, None]
        own = next((n for n in range(2, grid + 1) if grid % n == 0), 2)
        for n in sorted({2, 3, own}):
            x, y = round(width / n), round(height / n)
            half = min(_CROP_HALF_SIDE, x, y, width - x, height - y)
            crops = pair[y - half : y + half, :, x - half : x + half]
            _write_image(folder / f"{n}.png", _side_by_side(crops))

    def _pair(self) -> np.ndarray:
        """`[H, 2, W, 3]` uint8: each row of the photo, and of the render."""
        if self._copied is not None:
            self._copied.synchronize()
        pair = np.empty((self._frame.height, 2, self._frame.width, 3), np.uint8)
        for own, levels in self._parts:
            pair[own.y0 : own.y1, :, own.x0 : own.x1] = levels.numpy()
        return pair


def preview(view: EvaluatedView) -> np.ndarray:
    return Picture(view).preview()


def render_path(folder: Path, photo_name: str) -> Path:
    """A name that `.png` would make too long for a file is cut, and told apart by its hash."""
    path = folder / f"{photo_name.removesuffix('.png')}.png"
    if len(name := os.fsencode(path.name)) <= _LONGEST_NAME:
        return path
    start = name[: _LONGEST_NAME - 16].decode(errors="ignore")
    return path.with_name(f"{start}-{hashlib.sha256(name).hexdigest()[:8]}.png")


def _side_by_side(pair: np.ndarray) -> np.ndarray:
    return pair.reshape(len(pair), -1, 3)


def _write_image(path: Path, rgb: np.ndarray) -> None:
    _, encoded = cv2.imencode(path.suffix, cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
    write_file(path, encoded.tobytes())
