"""Which way is up, and where to stand to see the whole scene."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation
from torch import Tensor

from splatlab.errors import require
from splatlab.geometry.camera import Camera
from splatlab.geometry.upright import find_upright, look_at

_SAMPLE, _TRIED_PLANES = 3000, 2000
_LEVEL = 0.97  # the cosine of 14°
COLMAP_UP = np.array([0.0, -1.0, 0.0])  # its axes are roughly those of a typical camera
OVERVIEW_SLOPE = math.tan(math.radians(50 / 2))  # from the centre to a window's nearer edges


class Bearings(NamedTuple):
    up: np.ndarray  # [3], of unit length
    focus: np.ndarray  # [3]
    eye: np.ndarray  # [3], for the overview

    @property
    def distance(self) -> float:
        return float(np.linalg.norm(self.eye - self.focus))

    @property
    def levelling(self) -> np.ndarray:
        """The smallest rotation `[3, 3]` that takes `up` to −y, where a PLY's viewers expect it."""
        return Rotation.align_vectors(COLMAP_UP, self.up)[0].as_matrix()


def from_cameras(
    cameras: Sequence[Camera], points: np.ndarray, up: np.ndarray | None = None
) -> Bearings:
    """The overview is from a little behind a typical photo, where the splats are still good."""
    upright = find_upright(cameras, points)
    offsets = np.stack([camera.center for camera in cameras]) - upright.focus
    forwards = np.stack([camera.cam_to_world[:3, 2] for camera in cameras])
    distance = max(upright.distance, 0.5)  # photos from a tripod are all at their focus
    typical = np.linalg.norm(offsets + distance * forwards, axis=1)
    up = upright.up if up is None else up
    pitches = forwards @ up
    back = -forwards[np.argmin(typical / distance + np.abs(pitches - np.median(pitches)))]
    return Bearings(up, upright.focus, upright.focus + distance * (1.3 * back + 0.15 * up))


def from_splats(means: Tensor, origin: np.ndarray, up: np.ndarray | None = None) -> Bearings:
    """From their centres `[N, 3]`, and the `origin [3]` of the coordinates they came in."""
    rows = np.random.default_rng(0).permutation(len(means))[:_SAMPLE]
    points = means[rows].double().numpy()
    points = points[np.isfinite(points).all(1)]
    require(len(points) > 0, "There are no usable splats to show.")
    focus = np.median(points, axis=0)
    distances = np.linalg.norm(points - focus, axis=1)
    inner, middle, outer = np.quantile(distances, (0.25, 0.5, 0.9))
    if outer < 4 * inner:  # an object, to be seen whole
        focus, distance = np.quantile(points, (0.03, 0.97), axis=0).mean(0), 2.8 * outer
    else:  # a subject amid far surroundings, to be seen from within them
        distance = 2.5 * inner or 1.0
    # A reconstruction's origin is among its cameras, unless it was moved to the subject.
    is_centred = bool(np.linalg.norm(origin - focus) < middle)
    if up is None:
        up = _guess_up((points - focus) / (middle or 1.0), is_centred)
    back = np.array([0.0, -0.01, -1.0]) if is_centred else origin - focus
    right = look_at(back, np.zeros(3), up)[:3, 0]
    return Bearings(up, focus, focus + distance * (0.94 * np.cross(right, up) + 0.34 * up))


def _guess_up(points: np.ndarray, is_centred: bool) -> np.ndarray:
    """The normal of the ground, if `points [N, 3]`, of spread 1, show one.

    In COLMAP's axes the ground is within 45° of level. Other tools centre a scene and level it.
    """
    a, b, c = points[np.random.default_rng(0).integers(len(points), size=(3, _TRIED_PLANES))]
    normals = np.cross(b - a, c - a)
    lengths = np.linalg.norm(normals, axis=1, keepdims=True)
    normals /= lengths.clip(min=1e-12)
    heights = normals @ points.T - (normals * a).sum(1, keepdims=True)
    shares = (np.abs(heights) < 0.05).mean(1) * (lengths[:, 0] > 1e-12)
    _, y, z = np.abs(normals.T)
    ground_shares = shares * ((y > 0.7) | (is_centred & (z > _LEVEL)))
    best = ground_shares.argmax()
    if ground_shares[best] < max(0.1, 0.7 * shares.max()):  # no plane, or mostly a wall
        return COLMAP_UP
    if z[best] > _LEVEL:
        return np.array([0.0, 0.0, 1.0])
    sign = np.sign(normals[best] @ COLMAP_UP)
    above, below = (np.mean(side * heights[best] > 0.15) for side in (sign, -sign))
    is_y_up = y[best] > _LEVEL and below > max(10 * above, 0.05)
    return normals[best] * (-sign if is_y_up else sign)
