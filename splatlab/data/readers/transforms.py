"""`transforms.json`, as NeRF's Blender scenes, Instant NGP, Nerfstudio and RealityScan write it."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from splatlab.data import limits
from splatlab.data.finder import Finder
from splatlab.data.messages import counted
from splatlab.data.readers import colmap
from splatlab.data.readers.capture import (
    NO_POINTS,
    Capture,
    Points,
    Shot,
    Split,
    check_position,
    clean_name,
)
from splatlab.data.readers.json_fields import Fields, find_name, find_number, finite
from splatlab.data.readers.json_file import read_json
from splatlab.data.readers.ply import read_ply_points
from splatlab.data.readers.transforms_lens import read_lens
from splatlab.errors import SplatlabError

log = logging.getLogger(__name__)

_OPENGL_TO_OPENCV = np.array([1.0, -1.0, -1.0])  # the camera's y and z axes turn round


def read_transforms(path: Path, test_path: Path | None = None) -> Capture:
    """Read `path`, and the held-out frames from `test_path` if the split is in two files."""
    capture = Capture(path, path.parent)
    document, train = _read_frames(path, capture)
    if test_path:
        test = _read_frames(test_path, capture)[1]
    else:
        train, test = _listed_split(document, path, train)
    _assign_split(capture, train, test)
    capture.points = _read_points(document, path)
    return capture


def read_camera_path(path: Path) -> Capture:
    """Only the cameras. A frame that has no name of its own is named by its index."""
    capture, document = Capture(path, path.parent), _read_document(path)
    taken: set[str] = set()
    for index, frame in enumerate(document["frames"]):
        where = f"{path}, frames[{index}]"
        if not isinstance(frame, dict):
            raise SplatlabError(f"{where}: expected an object.")
        name = find_name(frame, ["file_path"], where)
        name = name if name and name not in taken else f"{index:04}"
        while name in taken:
            name += "_"
        taken.add(name)
        try:
            capture.add(Shot(name, read_lens([frame, document]), _pose(frame)), where)
        except SplatlabError as error:
            capture.rejected[name] = f"{path}: {error}"
    return capture


def _read_document(path: Path) -> Fields:
    document = read_json(path)
    if not isinstance(document, dict) or not isinstance(document.get("frames"), list):
        raise SplatlabError(f'{path}: expected an object with a list "frames".')
    limits.check_count(len(document["frames"]), limits.MAX_PHOTOS, "frames", path)
    return document


def _read_frames(path: Path, capture: Capture) -> tuple[Fields, set[str]]:
    """Add the file's frames to `capture`. Return its content and its photos' names."""
    document = _read_document(path)
    names = set()
    for index, frame in enumerate(document["frames"]):
        where = f"{path}, frames[{index}]"
        if not isinstance(frame, dict) or not (name := find_name(frame, ["file_path"], where)):
            raise SplatlabError(f'{where}: expected an object with a "file_path".')
        names.add(name)
        mask = find_name(frame, ["mask_path"], where)
        depth = find_name(frame, ["depth_file_path", "depth_path"], where)
        try:
            unit = find_number([document], "integer_depth_scale")
            shot = Shot(name, read_lens([frame, document]), _pose(frame), None, mask, depth, unit)
        except SplatlabError as error:
            capture.rejected[name] = f"{path}: {error}"
            continue
        capture.add(shot, where)
    return document, names


def _listed_split(document: Fields, path: Path, names: set[str]) -> tuple[set[str], set[str]]:
    """Nerfstudio's lists of training and held-out photos."""

    def listed(key: str) -> set[str]:
        entries = document.get(key) or []
        if not isinstance(entries, list) or not all(isinstance(name, str) for name in entries):
            raise SplatlabError(f'{path}: "{key}" must be a list of names.')
        cleaned = {clean_name(name, f"{path}, {key}") for name in entries}
        if unknown := cleaned - names:
            raise SplatlabError(f'{path}: "{key}" has {min(unknown)}, which no frame names.')
        return cleaned

    test = listed("test_filenames") or listed("val_filenames")
    return listed("train_filenames") or names - test, test


def _assign_split(capture: Capture, train: set[str], test: set[str]) -> None:
    if test and train <= test:
        log.warning("%s tests on all its training photos, so its split is ignored.", capture.path)
        return
    if not test and train >= {shot.name for shot in capture.shots}:
        return
    if both := train & test:
        count = counted(len(both), "photo")
        log.warning("%s lists %s for both training and testing: held out.", capture.path, count)
    parts = dict.fromkeys(train, Split.train) | dict.fromkeys(test, Split.test)
    capture.shots = [replace(s, split=parts.get(s.name, Split.unused)) for s in capture.shots]


def _pose(frame: Fields) -> np.ndarray:
    key = "transform_matrix_start" if "transform_matrix_start" in frame else "transform_matrix"
    matrix = _affine(frame.get(key), key)
    check_position(matrix[:3, 3])
    # Blender and Metashape leave their object's or chunk's scale in the rotation.
    left, stretch, right = np.linalg.svd(matrix[:3, :3])
    if stretch[2] <= 0.95 * stretch[0] or np.linalg.det(left @ right) < 0:
        raise SplatlabError(f'"{key}" mirrors or shears, and does not only rotate')
    matrix[:3, :3] = left @ right * _OPENGL_TO_OPENCV
    return matrix


def _affine(rows: Any, key: str) -> np.ndarray:
    """`[4, 4]` from 3 or 4 rows of 4 numbers."""
    if not (
        isinstance(rows, list)
        and len(rows) in (3, 4)
        and all(isinstance(row, list) and len(row) == 4 for row in rows)
    ):
        raise SplatlabError(f'"{key}" must be 3 or 4 rows of 4 numbers')
    matrix = np.eye(4)
    matrix[: len(rows)] = [[finite(value, key) for value in row] for row in rows]
    if np.abs(matrix[3, :3]).max() > 1e-6:
        raise SplatlabError(f'the last row of "{key}" is not 0 0 0 1; is it transposed?')
    matrix[3] = 0, 0, 0, 1
    return matrix


def _read_points(document: Fields, path: Path) -> Points:
    """Nerfstudio's PLY is in the frames' coordinates; its COLMAP model is in the original ones."""
    if name := find_name(document, ["ply_file_path"], str(path)):
        finder = Finder(path.parent)
        if file := finder.find(path.parent, name) or finder.find(path.parent, Path(name).name):
            return read_ply_points(file)
        log.warning("%s names the point cloud %s, which is missing.", path, name)
    if document.get("applied_transform") is None:
        return NO_POINTS
    try:
        transform = _affine(document["applied_transform"], "applied_transform")
        scale = find_number([document], "applied_scale") or 1.0
    except SplatlabError as error:
        raise SplatlabError(f"{path}: {error}.") from None
    xyz, rgb = colmap.read_model_points(path.parent / "colmap/sparse/0")
    with np.errstate(all="ignore"):
        return Points((xyz @ transform[:3, :3].T + transform[:3, 3]) * scale, rgb)
