"""From a photo's files to the pixels that training sees: turn, resize, undistort."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image

from splatlab.data import images
from splatlab.data.lens import Lens, source_map
from splatlab.data.options import Alpha
from splatlab.data.pixels import Pixels


@dataclass(frozen=True)
class Layer:
    path: Path
    turn: Image.Transpose | None = None  # takes the stored pixels to those that the lens describes


@dataclass(frozen=True)
class Source:
    """All that a photo's pixels depend on, apart from its files' contents."""

    stated_lens: Lens  # as the capture has it
    lens: Lens  # at training resolution, before undistortion
    color: Layer
    alpha: Alpha | None = None  # None for an opaque photo
    mask: Layer | None = None
    mask_is_inverted: bool = False
    depth: Layer | None = None
    depth_scale: float = 1.0  # training units per stored unit

    @property
    def has_alpha(self) -> bool:
        return self.alpha is Alpha.empty

    @property
    def has_mask(self) -> bool:
        return self.mask is not None or self.alpha is Alpha.ignore

    @property
    def files(self) -> list[Path]:
        return [layer.path for layer in (self.color, self.mask, self.depth) if layer]


def decode(source: Source) -> Pixels:
    rgb, alpha = _color(source)
    mask = depth = None
    if source.mask:
        image = images.read_mask(source.mask.path, inverted=source.mask_is_inverted)
        image = _turned(image, source.mask).resize(_size(source), Image.Resampling.BOX)
        # A pixel that mixes in an ignored one is ignored too.
        mask = _undistorted(image, source.lens, cv2.INTER_LINEAR) == 255
    if source.alpha is Alpha.ignore and alpha is not None:
        mask, alpha = (alpha >= 128) & (True if mask is None else mask), None
    if source.depth:
        # Nearest, because a blend of near and far, or of known and unknown, is on no surface.
        image = _turned(images.read_depth(source.depth.path), source.depth)
        image = image.resize(_size(source), Image.Resampling.NEAREST)
        depth = _undistorted(image, source.lens, cv2.INTER_NEAREST) * np.float32(source.depth_scale)
    extras = (None if layer is None else torch.from_numpy(layer) for layer in (alpha, mask, depth))
    return Pixels(torch.from_numpy(rgb), *extras)


def _color(source: Source) -> tuple[np.ndarray, np.ndarray | None]:
    width, height = _size(source)
    stored_size = (height, width) if source.color.turn is not None else (width, height)
    image = images.read_color(source.color.path, stored_size, alpha=source.alpha is not None)
    values = _undistorted(_turned(image, source.color), source.lens, cv2.INTER_LINEAR)
    if source.alpha is None:
        return values, None
    # Resampling was premultiplied, so the colours hidden under alpha 0 have not bled out.
    straight = Image.frombytes("RGBa", values.shape[1::-1], values.data).convert("RGBA")
    return np.array(straight.convert("RGB")), np.array(straight.getchannel("A"))


def _size(source: Source) -> tuple[int, int]:
    return source.lens.width, source.lens.height


def _turned(image: Image.Image, layer: Layer) -> Image.Image:
    return image if layer.turn is None else image.transpose(layer.turn)


def _undistorted(image: Image.Image, lens: Lens, interpolation: int) -> np.ndarray:
    if not lens.distorts:
        return np.array(image)
    x, y = source_map(lens)
    return cv2.remap(np.asarray(image), x, y, interpolation, borderMode=cv2.BORDER_REPLICATE)
