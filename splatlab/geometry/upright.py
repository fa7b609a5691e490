"""Which way is up in a capture, and what it looks at. A reconstruction states neither."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from splatlab.geometry.camera import Camera
from splatlab.geometry.rotations import sphere_points

# Costs are squared sines. The horizon's tilt counts in full, and the rest only settles doubt.
_PITCH_WEIGHT = 0.004
_ODD_ONE_OUT = 0.05  # a portrait photo among landscapes
_MOST_FOR_ONE = 0.1
# How most photos may be stored: the image's up in camera axes, and what assuming that costs.
_STORED = (((0, -1, 0), 0.0), ((-1, 0, 0), 0.01), ((1, 0, 0), 0.01001))
_MOST_CAMERAS = 256


class Upright(NamedTuple):
    """In the cameras' own coordinates."""

    up: np.ndarray  # [3], of unit length
    focus: np.ndarray  # [3]
    distance: float  # of a typical camera from the focus, above 0


def find_upright(cameras: Sequence[Camera], points: np.ndarray | None = None) -> Upright:
    """`points [N, 3]` on the scene say how far it is, where the optical axes do not meet."""
    poses = np.stack([camera.cam_to_world for camera in cameras])
    poses = poses[np.linspace(0, len(poses) - 1, min(len(poses), _MOST_CAMERAS)).astype(int)]
    centers, forwards = poses[:, :3, 3], poses[:, :3, 2]
    focus = _meeting_point(centers, forwards)
    if focus is None:
        focus = _point_ahead(centers, forwards, points)
    distance = float(np.median(np.linalg.norm(centers - focus, axis=1)))
    return Upright(_up(poses[:, :3, :3]), focus, distance or 1.0)


def look_at(eye: np.ndarray, target: np.ndarray, up: np.ndarray) -> np.ndarray:
    """Camera to world `[4, 4]` with a level horizon. Looking along `up`, it has any heading."""
    forward = _unit(target - eye)
    right = np.cross(forward, up)
    if np.linalg.norm(right) < 1e-6:
        right = np.cross(forward, np.eye(3)[np.abs(forward).argmin()])
    right = _unit(right)
    pose = np.eye(4)
    pose[:3] = np.column_stack([right, np.cross(forward, right), forward, eye])
    return pose


def _up(rotations: np.ndarray) -> np.ndarray:
    """People pitch a camera but keep it level, so up is the direction that levels most of them."""
    candidates = sphere_points(2000).numpy()
    guesses = []
    for image_up, penalty in _STORED:
        costs = _awkwardness(candidates, rotations, np.array(image_up))
        fit = minimize(
            lambda up, stored: _awkwardness(_unit(up)[None], rotations, stored)[0],
            candidates[costs.argmin()],
            args=(np.array(image_up),),
            method="Nelder-Mead",
        )
        guesses.append((fit.fun + penalty, _unit(fit.x)))
    return min(guesses, key=lambda guess: guess[0])[1]


def _awkwardness(ups: np.ndarray, rotations: np.ndarray, image_up: np.ndarray) -> np.ndarray:
    """For each of `ups [K, 3]`, how oddly the cameras `[N, 3, 3]` would have been held."""
    axes = (np.cross((0, 0, 1), image_up), image_up, (0, 0, 1))
    across, along, pitch = (ups @ (rotations @ axis).T for axis in axes)
    like_the_rest = across**2 + along.clip(max=0) ** 2
    turned = np.minimum(across**2, along**2) + _ODD_ONE_OUT
    tilt = np.minimum(like_the_rest, turned).clip(max=_MOST_FOR_ONE)
    return (tilt + _PITCH_WEIGHT * pitch**2 * (1 + (pitch > 0))).mean(1)  # looking up is rarer


def _meeting_point(centers: np.ndarray, forwards: np.ndarray) -> np.ndarray | None:
    """Where the optical axes pass closest, if that is in front of most cameras."""
    across = np.eye(3) - forwards[:, :, None] * forwards[:, None]
    if np.linalg.eigvalsh(across.mean(0))[0] < 0.005:  # parallel to within about 4°
        return None
    weights = np.ones(len(centers))
    for _ in range(20):  # axes that miss by far count for less
        weighted = across * weights[:, None, None]
        point = np.linalg.solve(weighted.sum(0), np.einsum("nij,nj->i", weighted, centers))
        misses = np.linalg.norm(np.einsum("nij,nj->ni", across, point - centers), axis=1)
        weights = 1 / np.maximum(misses, max(np.median(misses), 1e-30))
    depths = ((point - centers) * forwards).sum(1)
    return point if np.quantile(depths, 0.2) > np.median(misses) else None


def _point_ahead(
    centers: np.ndarray, forwards: np.ndarray, points: np.ndarray | None
) -> np.ndarray:
    middle, heading = np.median(centers, axis=0), forwards.mean(0)
    if np.linalg.norm(heading) < 0.4:  # they look all around, as in a room
        return middle
    heading = _unit(heading)
    depths = np.empty(0) if points is None else (points - middle) @ heading
    if (depths > 0).any():
        return middle + np.median(depths[depths > 0]) * heading
    return middle + (2 * np.median(np.linalg.norm(centers - middle, axis=1)) or 1.0) * heading


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)
