"""`--crop`: the splats whose centres lie in a box."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from splatlab.errors import require
from splatlab.geometry.alignment import Similarity
from splatlab.geometry.bearings import OVERVIEW_SLOPE, Bearings
from splatlab.geometry.camera import Camera
from splatlab.geometry.sampling import thinned
from splatlab.run.saved_splats import SavedSplats

_SAMPLE, _MAX_CAMERAS = 40_000, 500
_FARTHEST = 3  # times the typical splat's distance from its nearest camera; beyond is backdrop
_MARGIN = 0.05  # of the box's longest side, all round


class CropBox(NamedTuple):
    coordinates: Similarity  # from the input's to those in which the box is axis-aligned
    low: np.ndarray  # [3]
    high: np.ndarray  # [3]

    def holds(self, saved: SavedSplats) -> Tensor:
        """`[N]` bool."""
        points = self.coordinates.move_points(saved.frame.to_input(saved.gaussians.means.numpy()))
        return torch.from_numpy(((self.low <= points) & (points <= self.high)).all(1))

    def framed(self, saved: SavedSplats, bearings: Bearings) -> Bearings:
        """The same direction of view, on the splats in the box and far enough to show them."""
        inside = saved.gaussians.means[self.holds(saved)]
        points = thinned(inside, _SAMPLE).double().numpy()
        focus = np.quantile(points, [0.02, 0.98], axis=0).mean(0)
        radius = np.quantile(np.linalg.norm(points - focus, axis=1), 0.95)
        back = (bearings.eye - bearings.focus) / bearings.distance
        return Bearings(bearings.up, focus, focus + back * (radius / OVERVIEW_SLOPE or 1))

    def __str__(self) -> str:
        """As `--crop` takes it."""
        return ",".join(f"{value:.6g}" for value in (*self.low, *self.high))


def subject_box(saved: SavedSplats, coordinates: Similarity) -> CropBox:
    """Around what most cameras have in frame, or without cameras, around the bulk of the splats."""
    gaussians = saved.gaussians
    rows = np.random.default_rng(0).permutation(gaussians.rows)[:_SAMPLE]
    points, opacities = gaussians.means[rows].double().numpy(), gaussians.logit_opacities[rows]
    points = points[np.isfinite(points).all(1) & (opacities >= opacities.nanmedian()).numpy()]
    require(len(points) > 0, f"{saved.path} has no usable splats.")
    if saved.cameras:
        subject = _looked_at(points, saved.cameras)
    else:
        distances = np.linalg.norm(points - np.median(points, axis=0), axis=1)
        subject = points[distances <= _FARTHEST * np.median(distances)]
    points, subject = (coordinates.move_points(saved.frame.to_input(p)) for p in (points, subject))
    low, high = np.quantile(subject, [0.005, 0.995], axis=0)
    margin = _MARGIN * (high - low).max()
    low[1] = _top(points, low, high, margin)
    return CropBox(coordinates, low - margin, high + margin)


def _top(points: np.ndarray, low: np.ndarray, high: np.ndarray, gap: float) -> float:
    """The least y of what rises unbroken from the box's middle: few photos frame a tower's tip."""
    is_over_middle = (np.abs(points - (low + high) / 2) < (high - low) / 4)[:, ::2].all(1)
    above = points[is_over_middle & (points[:, 1] < low[1]), 1]
    levels = np.sort([low[1], *above])[::-1]
    return float(levels[np.argmax(-np.diff(levels, append=-np.inf) > gap)])


def _looked_at(points: np.ndarray, cameras: Sequence[Camera]) -> np.ndarray:
    """The near points that are in at least half as many frames as the best-seen ones."""
    distances = KDTree([camera.center for camera in cameras]).query(points)[0]
    points = points[distances <= _FARTHEST * np.median(distances)]
    views = np.zeros(len(points))
    for camera in thinned(cameras, _MAX_CAMERAS):
        is_ahead = (points - camera.center) @ camera.cam_to_world[:3, 2] > 0
        pixels = camera.project(points[is_ahead])
        views[is_ahead] += ((pixels > 0) & (pixels < (camera.width, camera.height))).all(1)
    return points[views >= np.quantile(views, 0.95) / 2]
