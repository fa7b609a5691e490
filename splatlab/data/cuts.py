"""Cutting a fisheye photo or a panorama into pinhole views, which together show all of it."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from splatlab.data.lens import Lens
from splatlab.errors import SplatlabError
from splatlab.geometry.camera import Camera

_WIDEST_UNCUT = 120  # degrees. One pinhole view of a wider fisheye would lose the rim
_WIDEST_CELL = 80  # degrees. Splats project less exactly at the edge of a wider view
_MARGIN = 1.5  # degrees round a cell, whose outline is only sampled to a degree
_STRIP = 32  # rows that are mapped at once, so that they stay in the processor's cache


class Cell(NamedTuple):
    """A place in a regular grid over the whole photo."""

    column: int
    row: int
    columns: int
    rows: int


@dataclass(frozen=True)
class Cut:
    """One pinhole view of a photo, at any resolution."""

    label: str
    cell: Cell  # about where the photo shows it
    turn: tuple[float, ...]  # the rotation vector of `view_to_shot`
    slopes: tuple[float, ...]  # x/z or y/z of its left, top, right and bottom edges

    @property
    def view_to_shot(self) -> np.ndarray:
        """`[4, 4]`, a pure rotation: the view's `cam_to_world` is the photo's times this."""
        matrix = np.eye(4)
        matrix[:3, :3] = Rotation.from_rotvec(self.turn).as_matrix()
        return matrix

    def camera(self, lens: Lens, shot_to_world: np.ndarray) -> Camera:
        """Its centre has the photo's resolution, and its edges more."""
        left, top, right, bottom = self.slopes
        spans = right - left, bottom - top
        width, height = (math.ceil(span * max(lens.fx, lens.fy)) for span in spans)
        fx, fy = width / spans[0], height / spans[1]
        pose = shot_to_world @ self.view_to_shot
        return Camera(width, height, fx, fy, -left * fx, -top * fy, pose)


_QUARTER = math.pi / 2
_CUBE = tuple(
    Cut(label, cell, turn, (-1, -1, 1, 1))
    for label, cell, turn in [
        ("back", Cell(0, 1, 4, 3), (0, math.pi, 0)),
        ("down", Cell(0, 2, 1, 3), (-_QUARTER, 0, 0)),
        ("front", Cell(2, 1, 4, 3), (0, 0, 0)),
        ("left", Cell(1, 1, 4, 3), (0, -_QUARTER, 0)),
        ("right", Cell(3, 1, 4, 3), (0, _QUARTER, 0)),
        ("up", Cell(0, 0, 1, 3), (_QUARTER, 0, 0)),
    ]
)


@lru_cache(maxsize=2**16)
def cuts_of(lens: Lens) -> tuple[Cut, ...]:
    """In the order of their labels. Empty if one pinhole view shows the photo."""
    if lens.is_panorama:
        return _CUBE
    if not (lens.is_fisheye and is_wide(lens)):
        return ()
    columns, rows = (max(math.ceil(angle / _WIDEST_CELL), 1) for angle in field_of_view(lens))
    rays = _sphere()
    x, y, seen = lens.project(*rays)
    rays, column, row = rays[:, seen], _bins(x[seen], columns), _bins(y[seen], rows)
    cuts = []
    for j, i in product(range(rows), range(columns)):
        if (own := rays[:, (column == i) & (row == j)]).size:
            cuts.append(_facing(own, f"{j}{i}", Cell(i, j, columns, rows)))
    return tuple(cuts)


def is_wide(fisheye: Lens) -> bool:
    return max(field_of_view(fisheye)) > _WIDEST_UNCUT


@lru_cache(maxsize=2**16)
def field_of_view(lens: Lens) -> tuple[float, float]:
    """Of a fisheye, across and down through the principal point, in degrees."""
    angles = np.radians(np.arange(-179.95, 180, 0.1))
    sideways, zero, forward = np.sin(angles), np.zeros_like(angles), np.cos(angles)
    across, down = lens.project(sideways, zero, forward), lens.project(zero, sideways, forward)
    return int(across[2].sum()) / 10, int(down[2].sum()) / 10


@cache
def _sphere() -> np.ndarray:
    """Unit directions `[3, N]`, at most a degree apart."""
    polar, azimuth = np.radians(np.mgrid[0.5:180, 0:360].reshape(2, -1), dtype=np.float32)
    return np.stack([*(np.sin(polar) * [np.cos(azimuth), np.sin(azimuth)]), np.cos(polar)])


def _bins(values: np.ndarray, count: int) -> np.ndarray:
    return np.digitize(values, np.linspace(values.min(), values.max(), count + 1)[1:-1])


def _facing(rays: np.ndarray, label: str, cell: Cell) -> Cut:
    """The narrowest view that holds the directions `[3, N]`, aimed at their middle."""
    turn = Rotation.align_vectors(rays.mean(1, dtype=np.float64), [0, 0, 1])[0]
    local = turn.as_matrix().T @ rays
    angles = np.degrees(np.arctan2(local[:2], local[2]))
    edges = np.concatenate([angles.min(1) - _MARGIN, angles.max(1) + _MARGIN])
    if np.abs(edges).max() > 75:
        raise SplatlabError("its fisheye camera distorts too much to leave a usable picture")
    slopes = np.tan(np.radians(edges))
    return Cut(label, cell, tuple(turn.as_rotvec().tolist()), tuple(slopes.tolist()))


class Lookup(NamedTuple):
    """For each pixel `[H, W]` of a view, where the photo shows it."""

    x: np.ndarray  # float32 array positions
    y: np.ndarray
    seen: np.ndarray  # bool: whether it does at all


@lru_cache(maxsize=18)  # the views of two fisheyes
def lookup(lens: Lens, cut: Cut) -> Lookup:
    camera = cut.camera(lens, np.eye(4))
    shape = camera.height, camera.width
    x, y, seen = np.empty(shape, np.float32), np.empty(shape, np.float32), np.empty(shape, bool)
    for top in range(0, camera.height, _STRIP):
        rows = slice(top, top + _STRIP)
        x[rows], y[rows], seen[rows] = lens.project(*_rays(camera, rows))
    x, y = (np.where(seen, values - 0.5, 0) for values in (x, y))
    return Lookup(x, y.clip(0, lens.height - 1), seen)


def depth_factor(lens: Lens, cut: Cut) -> np.ndarray:
    """`[H, W]`: takes the photo's depth to the view's, which is along its own axis.

    A panorama's depth is the distance. A fisheye's is along its axis, so it ends before 90°.
    """
    x, y, z = _rays(cut.camera(lens, np.eye(4)), slice(None))
    if lens.is_panorama:
        return 1 / np.sqrt(x * x + y * y + z * z)
    return np.where(z > 0.05, 1 / z.clip(min=0.05), np.float32(0))


def _rays(camera: Camera, rows: slice) -> list[np.ndarray]:
    """x, y and z `[h, W]` of the pixels' rays, each 1 long along the camera's axis."""
    u = (np.arange(camera.width, dtype=np.float32) + 0.5 - float(camera.cx)) / float(camera.fx)
    v = (np.arange(camera.height, dtype=np.float32) + 0.5 - float(camera.cy)) / float(camera.fy)
    return [a * u + (b * v[rows, None] + c) for a, b, c in camera.cam_to_world[:3, :3].tolist()]
