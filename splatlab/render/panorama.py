"""Equirectangular panoramas, blended from six overlapping pinhole views.

Longitude runs from −180° at the left edge to 180° at the right, with the camera's forward axis in
the middle. The top row is its up.
"""

import math
from collections.abc import Callable

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from splatlab.geometry.camera import Box, Camera
from splatlab.splats.renderer import Frame

_QUARTER_TURNS = [(0, 0, 0), (0, 1, 0), (0, 2, 0), (0, 3, 0), (1, 0, 0), (-1, 0, 0)]
_FACES = Rotation.from_rotvec(math.pi / 2 * np.array(_QUARTER_TURNS)).as_matrix()
# A splat's projection differs a little between two faces, so they fade into each other.
_OVERLAP = 0.08
_BLOCK = 512  # pixels a side that are blended at once


def panorama_camera(cam_to_world: np.ndarray, width: int) -> Camera:
    """Stands for a panorama: its focal length is in pixels a radian."""
    height, focal = max(width // 2, 1), width / (2 * math.pi)
    return Camera(width, height, focal, focal, width / 2, height / 2, cam_to_world)


def render_panorama(
    render: Callable[[Camera, bool], Frame], camera: Camera, with_depth: bool
) -> Frame:
    """Of `camera`'s size and pose. Depth is the distance from its centre."""
    side = math.ceil((1 + _OVERLAP) * camera.width / math.pi)
    focal, faces = side / 2 / (1 + _OVERLAP), []
    for turn in _FACES:
        pose = camera.cam_to_world.copy()
        pose[:3, :3] = pose[:3, :3] @ turn
        faces.append(render(Camera(side, side, focal, focal, side / 2, side / 2, pose), with_depth))
    frame = Frame.blank(camera, with_depth)
    for y in range(0, camera.height, _BLOCK):
        for x in range(0, camera.width, _BLOCK):
            box = Box(x, y, min(x + _BLOCK, camera.width), min(y + _BLOCK, camera.height))
            rgb, depth = _blended(faces, _directions(camera, box))
            frame.rgb[box.slices] = rgb.round()
            if frame.depth is not None:
                frame.depth[box.slices] = depth
    return frame


def _directions(camera: Camera, box: Box) -> np.ndarray:
    """`[h, w, 3]` of unit length, in the camera's axes."""
    longitude = ((np.arange(box.x0, box.x1) + 0.5) / camera.width - 0.5) * 2 * math.pi
    below = ((np.arange(box.y0, box.y1)[:, None] + 0.5) / camera.height - 0.5) * math.pi
    parts = np.cos(below) * np.sin(longitude), np.sin(below), np.cos(below) * np.cos(longitude)
    return np.stack(np.broadcast_arrays(*parts), 2, dtype=np.float32)


def _blended(faces: list[Frame], directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Colours `[h, w, 3]`, and distances `[h, w]` from the face that weighs most."""
    rgb = np.zeros_like(directions)
    total, heaviest, distance = np.zeros((3, *directions.shape[:2]), np.float32)
    for face, turn in zip(faces, _FACES.astype(np.float32), strict=True):
        local = directions @ turn
        ahead = local[..., 2].clip(min=1e-3)
        places = local[..., :2] / ahead[..., None] / (1 + _OVERLAP)  # the face spans −1 to 1
        fades = (1 - np.abs(places)).clip(0, 2 * _OVERLAP)
        weight = fades[..., 0] * fades[..., 1] * (local[..., 2] > 0)
        if not weight.any():
            continue
        pixels = ((places + 1) * len(face.rgb) / 2 - 0.5).clip(0, len(face.rgb) - 1)
        rgb += weight[..., None] * cv2.remap(face.rgb, pixels, None, cv2.INTER_LINEAR)
        total += weight
        if face.depth is not None:
            columns, rows = pixels.round().astype(int).transpose(2, 0, 1)
            distance = np.where(weight > heaviest, face.depth[rows, columns] / ahead, distance)
            heaviest = np.maximum(heaviest, weight)
    return rgb / total[..., None], distance
