"""A COLMAP model, as COLMAP, GLOMAP, Metashape and RealityScan write it.

`rigs` and `frames` files add nothing that we need: `images` holds every photo's full pose.
"""

import math
from pathlib import Path
from types import ModuleType

import numpy as np
from scipy.spatial.transform import Rotation

from splatlab.data import limits
from splatlab.data.lens import Lens
from splatlab.data.readers import colmap_binary, colmap_text
from splatlab.data.readers.capture import (
    NO_POINTS,
    Capture,
    Points,
    Shot,
    check_position,
    clean_name,
)
from splatlab.data.readers.colmap_records import ImageRecord
from splatlab.data.readers.ply import read_ply_points
from splatlab.errors import SplatlabError


def is_model(folder: Path) -> bool:
    return bool(_file(folder, "cameras") and _file(folder, "images"))


def count_images(folder: Path) -> int:
    path = _required(folder, "images")
    return sum(1 for _ in _reader(path).read_images(path))


def read_colmap(folder: Path, root: Path) -> Capture:
    cameras_file, images_file = _required(folder, "cameras"), _required(folder, "images")
    lenses = _read_lenses(cameras_file)
    capture = Capture(folder, root)
    for image in _reader(images_file).read_images(images_file):
        name = clean_name(image.name, image.where)
        lens = lenses.get(image.camera_id, f"{cameras_file}: has no camera {image.camera_id}")
        if isinstance(lens, str):
            capture.rejected[name] = lens
            continue
        try:
            pose = _cam_to_world(image)
        except SplatlabError as error:
            capture.rejected[name] = f"{image.where}: {error}"
            continue
        capture.add(Shot(name, lens, pose), image.where)
    capture.points = read_model_points(folder)
    return capture


def read_model_points(folder: Path) -> Points:
    if path := _file(folder, "points3D"):
        return _reader(path).read_points(path)
    if path := _file(folder, "points3D", (".ply",)):
        return read_ply_points(path)
    return NO_POINTS


def _read_lenses(path: Path) -> dict[int, Lens | str]:
    """Each camera's lens, or why it cannot be used."""
    lenses: dict[int, Lens | str] = {}
    for camera in _reader(path).read_cameras(path):
        lens: Lens | str
        try:
            lens = Lens.from_colmap(camera.model, camera.width, camera.height, camera.params)
        except SplatlabError as error:
            lens = f"{camera.where}: {error}"
        if lenses.setdefault(camera.camera_id, lens) != lens:
            raise SplatlabError(f"{camera.where}: camera {camera.camera_id} is defined twice.")
        limits.check_count(len(lenses), limits.MAX_PHOTOS, "cameras", path)
    return lenses


def _cam_to_world(image: ImageRecord) -> np.ndarray:
    if not 1e-6 < math.hypot(*image.quat) < 1e6:
        raise SplatlabError("the camera's rotation is zero or not finite")
    check_position(np.array(image.translation))
    w, x, y, z = image.quat
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_quat([x, y, z, w]).as_matrix().T
    pose[:3, 3] = -pose[:3, :3] @ np.array(image.translation)
    return pose


def _file(folder: Path, stem: str, suffixes: tuple[str, ...] = (".bin", ".txt")) -> Path | None:
    """The first of these that exists, in any letter case. COLMAP too prefers binary to text."""
    files = {path.name.lower(): path for path in folder.iterdir()} if folder.is_dir() else {}
    found = (files.get(stem.lower() + suffix) for suffix in suffixes)
    return next((path for path in found if path and path.is_file()), None)


def _required(folder: Path, stem: str) -> Path:
    if path := _file(folder, stem):
        return path
    raise SplatlabError(
        f"{folder} is not a whole COLMAP model: it has no {stem}.bin or {stem}.txt."
    )


def _reader(path: Path) -> ModuleType:
    return colmap_binary if path.suffix.lower() == ".bin" else colmap_text
