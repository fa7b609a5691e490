"""Smaller photos for the first part of a run."""

import math
from dataclasses import dataclass, field

import cv2
import numpy as np
import torch
from torch import Tensor

from splatlab.data.pixels import Pixels
from splatlab.errors import require, require_within
from splatlab.geometry.camera import Camera
from splatlab.ops.shrink import shrink
from splatlab.settings import yields_to

_LEVELS_PER_OCTAVE = 4
LARGEST_SCALE = 2 ** (-1 / _LEVELS_PER_OCTAVE)  # below the full size


@dataclass
class CoarseToFine:
    start: float = 1.0  # the photos' side at the first step, as a share of their full side
    until: float = 0.5  # the share of the run after which they have their full size
    # A larger photo starts at this size, if that is less. Each halving of its side after the first
    # then takes `until` of what is left of the run.
    megapixels: float | None = field(default=None, metadata=yields_to("start"))

    def __post_init__(self) -> None:
        require(0 < self.start <= 1, "data.coarse.start must be above 0 and at most 1.")
        require(0 < self.until <= 1, "data.coarse.until must be above 0 and at most 1.")
        require_within(self, "data.coarse", megapixels=(1e-4, math.inf))

    def scale(self, progress: float, pixels: int = 0) -> float:
        """Of the side of a photo that has that many pixels."""
        octaves, until = -math.log2(self.start), self.until
        if self.megapixels is not None and pixels:
            octaves = max(octaves, math.log2(pixels / (1e6 * self.megapixels)) / 2)
            until = 1 - (1 - until) ** max(octaves, 1)
        octaves *= max(1 - progress / until, 0)
        return 2 ** (-math.ceil(octaves * _LEVELS_PER_OCTAVE) / _LEVELS_PER_OCTAVE)


def shrunk(camera: Camera, pixels: Pixels, scale: float) -> tuple[Camera, Pixels]:
    return resized(camera, pixels, (round(camera.width * scale), round(camera.height * scale)))


def resized(camera: Camera, pixels: Pixels, size: tuple[int, int]) -> tuple[Camera, Pixels]:
    """To a (width, height) that is no larger."""
    if size == (camera.width, camera.height):
        return camera, pixels
    if pixels.rgb.is_cuda:
        return camera.resized(*size), Pixels._make(shrink(*pixels, size))

    def mean(layer: Tensor) -> Tensor:
        return torch.from_numpy(cv2.resize(layer.numpy(), size, interpolation=cv2.INTER_AREA))

    def nearest(layer: Tensor) -> Tensor:
        resized = cv2.resize(layer.numpy(), size, interpolation=cv2.INTER_NEAREST_EXACT)
        return torch.from_numpy(resized)

    if pixels.alpha is None:
        rgb, alpha = mean(pixels.rgb), None
    else:
        weights = pixels.alpha.numpy().astype(np.float32)
        weighted = mean(torch.from_numpy(pixels.rgb.numpy() * weights[..., None])).numpy()
        weights = mean(torch.from_numpy(weights)).numpy()
        rgb = torch.from_numpy(cv2.convertScaleAbs(weighted / weights[..., None].clip(min=1e-3)))
        alpha = torch.from_numpy(cv2.convertScaleAbs(weights))
    mask = None if pixels.mask is None else mean((~pixels.mask).float()) == 0
    depth = None if pixels.depth is None else nearest(pixels.depth)
    return camera.resized(*size), Pixels(rgb, alpha, mask, depth)
