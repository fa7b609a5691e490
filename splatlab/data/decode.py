"""From a photo's files to the pixels that training sees: turn, resize, undistort."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from PIL import Image

from splatlab.data import images
from splatlab.data.cuts import Cut, depth_factor, lookup
from splatlab.data.lens import Lens, source_map
from splatlab.data.options import Alpha
from splatlab.data.pixels import Pixels
from splatlab.geometry.camera import Camera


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
    depth_is_guessed: bool = False  # floats, taken for millimetres only because Nerfstudio does
    clear_levels: tuple[int, ...] = ()  # the greys that stand for transparent
    cut: Cut | None = None  # which view, of a photo that is too wide for one

    def camera(self, shot_to_world: np.ndarray) -> Camera:
        """Of the decoded pixels, given the pose `[4, 4]` of the whole photo."""
        if self.cut:
            return self.cut.camera(self.lens, shot_to_world)
        return self.lens.undistorted(shot_to_world)

    @property
    def has_rim(self) -> bool:
        """Whether the view may reach past the end of a fisheye's picture."""
        return self.lens.is_fisheye and bool(self.cut or self.lens.circle)

    @property
    def has_alpha(self) -> bool:
        return self.alpha is Alpha.empty

    @property
    def has_mask(self) -> bool:
        return self.mask is not None or self.alpha is Alpha.ignore or self.has_rim

    @property
    def files(self) -> list[Path]:
        return [layer.path for layer in (self.color, self.mask, self.depth) if layer]


class Layers(NamedTuple):
    """A whole photo at training resolution, as its lens shows it."""

    color: np.ndarray  # [H, W, 3] uint8, or [H, W, 4] and premultiplied
    mask: np.ndarray | None  # [H, W] uint8; 255 is kept
    depth: np.ndarray | None  # [H, W] float32, in the file's unit


def read_layers(source: Source) -> Layers:
    """They are the same for all the views of one photo."""
    size = source.lens.width, source.lens.height
    color = images.read_color(
        source.color.path,
        size[::-1] if source.color.turn is not None else size,
        alpha=source.alpha is not None,
        clear_levels=source.clear_levels,
    )
    mask = depth = None
    if source.mask:
        image = images.read_mask(source.mask.path, inverted=source.mask_is_inverted)
        mask = np.array(_turned(image, source.mask).resize(size, Image.Resampling.BOX))
    if source.depth:
        # Nearest, because a blend of near and far, or of known and unknown, is on no surface.
        image = _turned(images.read_depth(source.depth.path), source.depth)
        depth = np.array(image.resize(size, Image.Resampling.NEAREST))
    return Layers(np.array(_turned(color, source.color)), mask, depth)


def decode(source: Source, layers: Layers | None = None) -> Pixels:
    color, mask, depth = layers or read_layers(source)
    # A cut view is magnified towards its edges, where linear interpolation would blur.
    rgb = _resampled(color, source, cv2.INTER_CUBIC if source.cut else cv2.INTER_LINEAR)
    alpha = None
    if source.alpha is not None:
        # Resampling was premultiplied, so the colours hidden under alpha 0 have not bled out.
        straight = Image.frombytes("RGBa", rgb.shape[1::-1], rgb.data).convert("RGBA")
        rgb, alpha = np.array(straight.convert("RGB")), np.array(straight.getchannel("A"))

    kept = [_in_picture(source)] if source.has_rim else []
    if mask is not None:  # a pixel that mixes in an ignored one is ignored too
        kept.append(_resampled(mask, source, cv2.INTER_LINEAR) == 255)
    if source.alpha is Alpha.ignore and alpha is not None:
        kept.append(alpha >= 128)
        alpha = None
    mask = np.logical_and.reduce(kept) if kept else None

    if depth is not None:
        depth = _resampled(depth, source, cv2.INTER_NEAREST) * np.float32(source.depth_scale)
        if source.cut:
            depth *= depth_factor(source.lens, source.cut)
    extras = (None if layer is None else torch.from_numpy(layer) for layer in (alpha, mask, depth))
    return Pixels(torch.from_numpy(rgb), *extras)


def _turned(image: Image.Image, layer: Layer) -> Image.Image:
    return image if layer.turn is None else image.transpose(layer.turn)


def _resampled(values: np.ndarray, source: Source, interpolation: int) -> np.ndarray:
    lens = source.lens
    if not (source.cut or lens.distorts):
        return values
    x, y = lookup(lens, source.cut)[:2] if source.cut else source_map(lens)
    border = cv2.BORDER_WRAP if lens.is_panorama else cv2.BORDER_REPLICATE
    return cv2.remap(values, x, y, interpolation, borderMode=border)


def _in_picture(source: Source) -> np.ndarray:
    if source.cut:
        return lookup(source.lens, source.cut).seen
    return source.lens.in_circle(*(source_map(source.lens) + 0.5))
