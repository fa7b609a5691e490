"""Nerfstudio's `camera_path.json`, which our viewer writes too, and the coordinates of its runs."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from splatlab import __version__
from splatlab.data.readers.json_file import read_json
from splatlab.errors import SplatlabError, require
from splatlab.geometry.alignment import IDENTITY, Similarity
from splatlab.geometry.camera import Camera
from splatlab.render.panorama import panorama_camera

log = logging.getLogger(__name__)

DATAPARSER_FILE = "dataparser_transforms.json"
_FLIP_AXES = np.array([1, -1, -1, 1])  # of a pose's columns: between OpenGL's and OpenCV's
_MALFORMED = (KeyError, TypeError, ValueError, IndexError, OverflowError, ZeroDivisionError)


class CameraPath(NamedTuple):
    cameras: list[Camera]  # one for each frame, in the file's coordinates
    fps: float | None
    is_panorama: bool
    is_ours: bool  # our viewer saved it, in the input's coordinates


def parse_camera_path(path: Path, document: dict[str, Any]) -> CameraPath:
    kind = str(document.get("camera_type") or "perspective").strip().lower()
    require(
        kind in ("perspective", "equirectangular"),
        f"{path} has the camera type {kind}. splatlab renders perspective and equirectangular.",
    )
    require(
        bool(document["camera_path"]), f"{path} has no frames: add key frames and save it again."
    )
    if document.get("crop"):
        log.warning("%s has a crop, which is ignored. Render an export made with --crop.", path)
    cameras, where = [], '"render_width" and "render_height" must be sizes in pixels'
    try:
        width, height = int(document["render_width"]), int(document["render_height"])
        if min(width, height) < 1:
            raise ValueError
        for index, frame in enumerate(document["camera_path"]):
            where = f'frame {index} needs a rigid "camera_to_world" and a "fov" in degrees'
            pose = _rigid(frame["camera_to_world"]) * _FLIP_AXES
            if kind == "equirectangular":
                cameras.append(panorama_camera(pose, width))
                continue
            if not 0 < (fov := float(frame["fov"])) < 180:
                raise ValueError
            focal = height / 2 / math.tan(math.radians(fov) / 2)
            cameras.append(Camera(width, height, focal, focal, width / 2, height / 2, pose))
        where = '"seconds" must be a number'
        seconds = float(document.get("seconds") or 0)  # Nerfstudio's own videos go by it too
        fps = len(cameras) / seconds if seconds else float(document.get("fps") or 0)
    except _MALFORMED:
        raise SplatlabError(f"{path}: {where}.") from None
    is_ours = str(document.get("generator")).startswith("splatlab")
    return CameraPath(cameras, fps if 0.1 <= fps <= 1000 else None, kind != "perspective", is_ours)


def camera_path_document(
    keys: Sequence[Camera], frames: Sequence[Camera], fps: float
) -> dict[str, Any]:
    """The cameras have one size and centred lenses."""

    def entry(camera: Camera, pose_key: str) -> dict[str, Any]:
        return {
            pose_key: (camera.cam_to_world * _FLIP_AXES).ravel().tolist(),
            "fov": math.degrees(2 * math.atan(camera.height / 2 / camera.fy)),
            "aspect": camera.width / camera.height,
        }

    return {
        "generator": f"splatlab {__version__}",
        "camera_type": "perspective",
        "render_width": frames[0].width,
        "render_height": frames[0].height,
        "fps": fps,
        "seconds": len(frames) / fps,
        "keyframes": [entry(camera, "matrix") for camera in keys],
        "camera_path": [entry(camera, "camera_to_world") for camera in frames],
    }


def from_run_coordinates(dataparser: Path, reconstruction: Path | None) -> Similarity:
    """From those of the Nerfstudio run that saved `dataparser` to those of its scene.

    The file starts from a `transforms.json`'s coordinates before its `applied_transform`.
    """
    to_run = _similarity(dataparser, read_json(dataparser), "transform", "scale")
    applied = IDENTITY
    if reconstruction is not None and reconstruction.suffix.lower() == ".json":
        scene = read_json(reconstruction)
        if scene.get("applied_transform") is not None:
            applied = _similarity(reconstruction, scene, "applied_transform", "applied_scale")
    return applied @ to_run.inverse()


def _similarity(path: Path, document: Any, transform_key: str, scale_key: str) -> Similarity:
    try:
        matrix, scale = _rigid(document[transform_key]), float(document.get(scale_key, 1))
        if not 0 < scale < math.inf:
            raise ValueError
    except _MALFORMED:
        raise SplatlabError(
            f'{path} needs a rigid "{transform_key}" of 3×4 numbers, and a "{scale_key}" above 0.'
        ) from None
    return Similarity(matrix[:3, :3], scale * matrix[:3, 3], scale)


def _rigid(numbers: Any) -> np.ndarray:
    """`[4, 4]` from 12 or 16 numbers, row by row."""
    rows, matrix = np.array(numbers, np.float64).reshape(-1, 4), np.eye(4)
    matrix[: len(rows)] = rows
    is_affine = len(rows) >= 3 and np.isfinite(matrix).all() and np.allclose(matrix[3, :3], 0)
    if not is_affine or np.abs(matrix[:3, :3].T @ matrix[:3, :3] - np.eye(3)).max() > 0.05:
        raise ValueError
    matrix[:3, :3] = Rotation.from_matrix(matrix[:3, :3]).as_matrix()
    return matrix
