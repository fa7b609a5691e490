"""Paths for the camera: round a capture, and through its poses."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.spatial.transform import Rotation, RotationSpline

from splatlab.geometry.camera import Camera
from splatlab.geometry.upright import Upright, look_at

_WIDEST_GAP = np.radians(120)  # with more of the circle unseen, an orbit keeps to the seen side
_STEEPEST_HORIZON = 0.9  # sine of the pitch beyond which a photo has no upright
_QUARTER_TURN = np.array([[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


def orbit(cameras: Sequence[Camera], upright: Upright, count: int) -> list[Camera]:
    """A loop that faces the focus, from the typical distance and height of `cameras`."""
    up, focus, distance = upright
    offsets = np.stack([camera.center for camera in cameras]) - focus
    first, second = look_at(np.zeros(3), up, np.eye(3)[np.abs(up).argmin()])[:3, :2].T
    x, y = offsets @ first, offsets @ second
    azimuths, elevations = np.arctan2(y, x), np.arctan2(offsets @ up, np.hypot(x, y))
    low, middle, high = np.quantile(elevations, [0.25, 0.5, 0.75])

    ordered = np.sort(azimuths)
    gaps = np.diff(ordered, append=ordered[0] + 2 * np.pi)
    phase = np.linspace(0, 2 * np.pi, count, endpoint=False)
    if gaps.max() <= _WIDEST_GAP:
        azimuth, elevation = azimuths[0] + phase, np.full(count, middle)
    else:
        opposite_gap = ordered[gaps.argmax()] + gaps.max() / 2 + np.pi
        azimuth = opposite_gap + 0.8 * (np.pi - gaps.max() / 2) * np.sin(phase)
        elevation = middle + (high - low) / 2 * np.cos(phase)
    level = np.outer(np.cos(azimuth), first) + np.outer(np.sin(azimuth), second)
    eyes = focus + distance * (np.cos(elevation)[:, None] * level + np.outer(np.sin(elevation), up))
    lens = _typical([_turned_upright(camera, up) for camera in cameras])
    return [replace(lens, cam_to_world=look_at(eye, focus, up)) for eye in eyes]


def steadied(cameras: Sequence[Camera], up: np.ndarray) -> list[Camera]:
    """The same viewpoints through one lens, with photos that lie on their side stood up."""
    cameras = [_turned_upright(camera, up) for camera in cameras]
    lens = _typical(cameras)
    return [replace(lens, cam_to_world=camera.cam_to_world) for camera in cameras]


def through(
    cameras: Sequence[Camera], distance: float, count: int, closed: bool = False
) -> list[Camera]:
    """A spline at an even pace, on which turning a radian takes as long as moving `distance`."""
    first, lap = cameras[0], len(cameras)
    cameras = [framed(camera, first.width, first.height) for camera in cameras]
    cameras *= 3 if closed else 1  # the middle lap starts as smoothly as it ends
    poses = np.stack([camera.cam_to_world for camera in cameras])
    centers, turns = poses[:, :3, 3], Rotation.from_matrix(poses[:, :3, :3])
    lenses = np.array([(c.fx, c.fy, c.cx, c.cy) for c in cameras])
    if len(cameras) == 1:
        return [first] * count
    steps = np.linalg.norm(np.diff(centers, axis=0), axis=1) / distance
    steps += (turns[:-1].inv() * turns[1:]).magnitude() + np.abs(np.diff(np.log(lenses[:, 0])))
    times = np.cumsum([0, *steps])
    kept = np.flatnonzero([True, *(steps > 1e-6)])
    if len(kept) == 1:
        return [first] * count

    start, end = times[[lap, 2 * lap] if closed else [0, kept[-1]]]
    moments = np.linspace(start, end, count, endpoint=not closed)
    path = np.tile(np.eye(4), (count, 1, 1))
    path[:, :3, :3] = RotationSpline(times[kept], turns[kept])(moments).as_matrix()
    path[:, :3, 3] = CubicSpline(times[kept], centers[kept], bc_type="natural")(moments)
    zooms = (np.interp(moments, times[kept], values).tolist() for values in lenses[kept].T)
    return [
        Camera(first.width, first.height, fx, fy, cx, cy, pose)
        for fx, fy, cx, cy, pose in zip(*zooms, path, strict=True)
    ]


def framed(camera: Camera, width: int, height: int) -> Camera:
    """The view keeps its middle and its height, and gains or loses at the sides."""
    scale = height / camera.height
    cx, cy = width / 2 + scale * (camera.cx - camera.width / 2), scale * camera.cy
    return Camera(width, height, scale * camera.fx, scale * camera.fy, cx, cy, camera.cam_to_world)


def _typical(cameras: Sequence[Camera]) -> Camera:
    """A centred lens of the commonest size."""
    ((width, height), _), *_ = Counter((c.width, c.height) for c in cameras).most_common(1)
    focal = float(np.median([c.fy for c in cameras if (c.width, c.height) == (width, height)]))
    return Camera(width, height, focal, focal, width / 2, height / 2, np.eye(4))


def _turned_upright(camera: Camera, up: np.ndarray) -> Camera:
    right, down, forward = up @ camera.cam_to_world[:3, :3]
    if abs(forward) < _STEEPEST_HORIZON:
        for _ in range(int(np.argmax([-down, -right, down, right]))):
            c, pose = camera, camera.cam_to_world @ _QUARTER_TURN
            camera = Camera(c.height, c.width, c.fy, c.fx, c.height - c.cy, c.cx, pose)
    return camera
