"""Cutting photos into tiles."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from splatlab.data.pixels import Pixels
from splatlab.errors import require
from splatlab.geometry.camera import Box, Camera
from splatlab.ops.ssim import WINDOW, whole_windows

# Every SSIM window that touches a tile's own pixels lies within this margin.
HALO = WINDOW - 1


class Counts(NamedTuple):
    """What a view's losses are averaged over; known before its first tile."""

    pixels: int  # unmasked
    windows: int  # SSIM windows with no masked pixel
    depths: int  # unmasked pixels of known depth


@dataclass(frozen=True)
class Tile:
    """Boxes are in the pixel coordinates of the tile's view."""

    own: Box  # the pixels that belong to this tile and to no other
    box: Box  # those and the halo: what is rendered
    camera: Camera  # sees exactly `box`
    pixels: Pixels  # of `box`


@dataclass(frozen=True)
class View:
    """What one camera contributes to a step: a photo, or with `per_tile` one crop of it."""

    photo_id: int
    photo_size: tuple[int, int]  # width, height
    region: Box  # the view's place in the photo
    camera: Camera
    pixels: Pixels
    counts: Counts
    tiles: tuple[Tile, ...]  # row-major

    @property
    def grid(self) -> int:
        return math.isqrt(len(self.tiles))

    def in_photo(self, box: Box) -> Box:
        x, y = self.region.x0, self.region.y0
        return Box(box.x0 + x, box.y0 + y, box.x1 + x, box.y1 + y)

    def retiled(self, grid: int, halo: int = HALO) -> "View":
        return replace(self, tiles=cut_tiles(self.camera, self.pixels, grid, halo))

    def pin_memory(self, whole: bool = False) -> "View":
        """Copy the tiles, or the whole view, into page-locked memory, where uploads overlap."""

        def pinned(layer: Tensor) -> Tensor:
            copy = layer.new_empty(layer.shape, pin_memory=True)
            copy.numpy()[...] = layer.numpy()  # torch's copy would wake a pool of threads
            return copy

        if whole:
            return replace(self, pixels=self.pixels.map(pinned)).retiled(self.grid)
        tiles = (replace(tile, pixels=tile.pixels.map(pinned)) for tile in self.tiles)
        return replace(self, tiles=tuple(tiles))


def largest_grid(camera: Camera) -> int:
    """The finest grid whose tiles still hold an SSIM window."""
    return min(camera.width, camera.height) // WINDOW


def check_grid(grid: int, camera: Camera, name: str) -> None:
    size, largest = f"{camera.width}×{camera.height}", largest_grid(camera)
    require(largest > 0, f"{name} is {size} pixels, smaller than the {WINDOW}-pixel SSIM window.")
    require(
        grid <= largest,
        f"data.grid={grid} cuts {name} ({size}) into tiles smaller than the {WINDOW}-pixel SSIM "
        f"window. The largest grid is {largest}.",
    )


def grid_boxes(camera: Camera, grid: int) -> list[Box]:
    """N×N boxes, row-major, that hold every pixel exactly once."""
    xs = [round(i * camera.width / grid) for i in range(grid + 1)]
    ys = [round(i * camera.height / grid) for i in range(grid + 1)]
    return [Box(x0, y0, x1, y1) for y0, y1 in pairwise(ys) for x0, x1 in pairwise(xs)]


def cut_tiles(camera: Camera, pixels: Pixels, grid: int, halo: int = HALO) -> tuple[Tile, ...]:
    tiles = []
    for own in grid_boxes(camera, grid):
        box = own.grown(halo, within=camera.frame)
        tiles.append(Tile(own, box, camera.cropped(box), _crop(pixels, box)))
    return tuple(tiles)


def make_view(
    photo_id: int, camera: Camera, pixels: Pixels, grid: int, region: Box | None = None
) -> View:
    """A view of a whole photo, or of its `region` alone, in `grid`×`grid` tiles."""
    size, region = (camera.width, camera.height), region or camera.frame
    camera, pixels = camera.cropped(region), _crop(pixels, region)
    tiles = cut_tiles(camera, pixels, grid)
    return View(photo_id, size, region, camera, pixels, _count(pixels), tiles)


def _crop(pixels: Pixels, box: Box) -> Pixels:
    return pixels.map(lambda layer: layer[box.slices])


def _count(pixels: Pixels) -> Counts:
    height, width = pixels.rgb.shape[:2]
    known = None if pixels.depth is None else pixels.depth > 0
    if pixels.mask is None:
        unmasked, windows = height * width, (height - HALO) * (width - HALO)
    else:
        unmasked = int(pixels.mask.count_nonzero())
        windows = int(whole_windows(pixels.mask).count_nonzero())
        known = None if known is None else known & pixels.mask
    return Counts(unmasked, windows, 0 if known is None else int(known.count_nonzero()))
