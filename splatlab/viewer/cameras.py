"""Our cameras and the browser's: outlines to draw, and moving between the two."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from splatlab.data.tiles import grid_boxes
from splatlab.geometry.bearings import OVERVIEW_SLOPE, Bearings
from splatlab.geometry.camera import Box, Camera
from splatlab.geometry.upright import look_at

if TYPE_CHECKING:
    from viser import CameraHandle

_MARGIN = 1.1  # around a photo's frame
_CLICK_RADIANS = 0.01  # by which a click may miss
_SAME_PLACE = 0.003  # of the overview's distance


def camera_of(eye: "CameraHandle") -> Camera:
    width, height = max(eye.image_width, 1), max(eye.image_height, 1)
    focal = height / 2 / math.tan(eye.fov / 2)
    pose = look_at(eye.position, eye.look_at, eye.up_direction)
    return Camera(width, height, focal, focal, width / 2, height / 2, pose)


def is_tall(width: int, height: int) -> bool:
    """Whether a window is shaped like a phone's."""
    return height > 1.3 * width


def is_at(eye: "CameraHandle", place: np.ndarray, bearings: Bearings) -> bool:
    return bool(np.linalg.norm(eye.position - place) < _SAME_PLACE * bearings.distance)


def stand_up(eye: "CameraHandle", up: np.ndarray) -> None:
    with suppress(ValueError):  # viser refuses it while the view is exactly along it
        eye.up_direction = up


def go_to_overview(eye: "CameraHandle", bearings: Bearings) -> None:
    _move(eye, bearings.eye, bearings.focus, bearings.up, OVERVIEW_SLOPE, OVERVIEW_SLOPE)
    eye.near, eye.far = bearings.distance / 200, bearings.distance * 200


def go_to_photo(eye: "CameraHandle", camera: Camera, bearings: Bearings) -> None:
    """The same pose, with the photo's whole frame in the window."""
    across = _MARGIN * max(camera.cx, camera.width - camera.cx) / camera.fx
    along = _MARGIN * max(camera.cy, camera.height - camera.cy) / camera.fy
    _move(eye, *_pose(camera, bearings), across, along)


def go_to_view(eye: "CameraHandle", camera: Camera, bearings: Bearings) -> None:
    """The same pose and vertical field of view."""
    _move(eye, *_pose(camera, bearings), 0, camera.height / 2 / camera.fy)


def frustums(cameras: Sequence[Camera], depth: float) -> np.ndarray:
    """Line segments `[N, 8, 2, 3]`."""
    corners = np.stack([_corners(camera, camera.frame, depth) for camera in cameras])
    tips = np.broadcast_to(np.stack([camera.center for camera in cameras])[:, None], corners.shape)
    return np.concatenate([_outlines(corners), np.stack([tips, corners], 2)], 1)


def tile_lines(camera: Camera, grid: int, depth: float) -> np.ndarray:
    """Line segments `[4 * grid², 2, 3]` that the camera sees on its tiles' edges."""
    corners = np.stack([_corners(camera, box, depth) for box in grid_boxes(camera, grid)])
    return _outlines(corners).reshape(-1, 2, 3)


def clicked(outlines: np.ndarray, origin: np.ndarray, direction: np.ndarray) -> int | None:
    """Which of the `frustums` a ray points at, if any."""
    corners = outlines.reshape(len(outlines), -1, 3) - origin
    middles = corners.mean(1)
    radii = np.linalg.norm(corners - middles[:, None], axis=2).max(1)
    direction = direction / np.linalg.norm(direction)
    depths, misses = middles @ direction, np.linalg.norm(np.cross(middles, direction), axis=1)
    shares = np.where(depths > radii, misses / (radii + _CLICK_RADIANS * np.abs(depths)), np.inf)
    return int(shares.argmin()) if shares.min() < 1 else None


def _pose(camera: Camera, bearings: Bearings) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As the browser takes it: a position, a point to orbit about, and an up direction."""
    right, down, forward = camera.cam_to_world[:3, :3].T
    depth = max((bearings.focus - camera.center) @ forward, bearings.distance / 4)
    # Of the directions that are up in this view, orbit about the nearest to the scene's own.
    up = bearings.up - (bearings.up @ right) * right
    return camera.center, camera.center + depth * forward, up if up @ down < -0.1 else -down


def _move(
    eye: "CameraHandle",
    position: np.ndarray,
    target: np.ndarray,
    up: np.ndarray,
    across: float,
    along: float,
) -> None:
    """The window shows at least the slopes `across` and `along`, each way from its centre."""
    aspect = max(eye.image_width, 1) / max(eye.image_height, 1)
    with eye.client.atomic():
        eye.position, eye.look_at, eye.up_direction = position, target, up
        eye.fov = 2 * math.atan(max(along, across / aspect))


def _corners(camera: Camera, box: Box, depth: float) -> np.ndarray:
    pixels = np.array([(box.x0, box.y0), (box.x1, box.y0), (box.x1, box.y1), (box.x0, box.y1)])
    slopes = (pixels - (camera.cx, camera.cy)) / (camera.fx, camera.fy)
    rotation = camera.cam_to_world[:3, :3]
    return camera.center + depth * (slopes @ rotation[:, :2].T + rotation[:, 2])


def _outlines(corners: np.ndarray) -> np.ndarray:
    return np.stack([corners, np.roll(corners, 1, 1)], 2)
