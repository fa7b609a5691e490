"""`transforms.json`, as NeRF's Blender scenes, Instant NGP, Nerfstudio and RealityScan write it."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from splatlab.data import limits
from splatlab.data.finder import Finder
from splatlab.data.messages import listing
from splatlab.data.readers import colmap
from splatlab.data.readers.capture import (
    NO_POINTS,
    Capture,
    Points,
    Shot,
    clean_name,
    rigid_pose,
)
from splatlab.data.readers.json_fields import Fields, find_flag, find_name, find_number, finite
from splatlab.data.readers.json_file import read_json
from splatlab.data.readers.ply import read_ply_points
from splatlab.data.readers.side_files import assign_split
from splatlab.data.readers.transforms_lens import LENS_KEYS, is_lens_model, read_lens
from splatlab.errors import SplatlabError

log = logging.getLogger(__name__)

_OPENGL_TO_OPENCV = np.array([1.0, -1.0, -1.0, 1.0])  # the camera's y and z axes turn round
_CLEAR_LEVELS = {"black_transparent": 0, "white_transparent": 255}
_KEYS_READ = {
    *LENS_KEYS,
    *_CLEAR_LEVELS,
    *("frames", "test_frames", "train_filenames", "val_filenames", "test_filenames", "is_bad"),
    *("file_path", "mask_path", "depth_file_path", "depth_path", "integer_depth_scale"),
    *("transform_matrix", "transform_matrix_start"),
    *("ply_file_path", "applied_transform", "applied_scale"),
}
# Notes, and settings of other trainers: they say nothing about the photos or the cameras.
_KEYS_WITHOUT_EFFECT = {
    *("aabb", "aabb_scale", "aabb_range", "render_aabb", "scale", "offset", "up"),
    *("orientation_override", "n_extra_learnable_dims", "importance_sampling", "sharpen"),
    *("enable_depth_loading", "has_mask", "sharpness", "rotation", "colmap_im_id", "timestamp"),
}


def read_transforms(
    path: Path, test_path: Path | None = None, *, as_released: bool = False
) -> Capture:
    """Read `path`, and the held-out frames from `test_path` if the split is in two files."""
    capture, document = Capture(path, path.parent), _read_document(path)
    _warn_of_unread_keys(document, path)
    train = _add_frames(capture, document, "frames", path, as_released)
    if test_path:
        test = _add_frames(capture, _read_document(test_path), "frames", test_path, as_released)
    elif document.get("test_frames") and not as_released:
        test = _add_frames(capture, document, "test_frames", path, as_released)
    else:
        train, test = _listed_split(document, path, train)
    assign_split(capture, train, test)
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


def _add_frames(
    capture: Capture, document: Fields, key: str, path: Path, keeps_bad: bool
) -> set[str]:
    """Returns the names of their photos."""
    if not isinstance(document[key], list):
        raise SplatlabError(f'{path}: "{key}" must be a list.')
    names = set()
    for index, frame in enumerate(document[key]):
        where = f"{path}, {key}[{index}]"
        if not isinstance(frame, dict) or not (name := find_name(frame, ["file_path"], where)):
            raise SplatlabError(f'{where}: expected an object with a "file_path".')
        names.add(name)
        scopes = [frame, document]
        mask = find_name(frame, ["mask_path"], where)
        depth = find_name(frame, ["depth_file_path", "depth_path"], where)
        try:
            if find_flag([frame], "is_bad") and not keeps_bad:
                raise SplatlabError('marked "is_bad"')
            shot = Shot(
                name,
                read_lens(scopes),
                _pose(frame),
                mask=mask,
                depth=depth,
                depth_unit=find_number(scopes, "integer_depth_scale"),
                depth_is_nerfstudios="depth_file_path" in frame,
                clear_levels=tuple(v for k, v in _CLEAR_LEVELS.items() if find_flag(scopes, k)),
            )
        except SplatlabError as error:
            capture.rejected[name] = f"{path}: {error}"
            continue
        capture.add(shot, where)
    return names


def _warn_of_unread_keys(document: Fields, path: Path) -> None:
    scopes = [document, *(frame for frame in document["frames"] if isinstance(frame, dict))]
    known = _KEYS_READ | _KEYS_WITHOUT_EFFECT
    unread = {
        key[:40]
        for scope in scopes
        for key, value in scope.items()
        if (key not in known or (key == "model" and not is_lens_model(value)))
        and (any(value) if isinstance(value, list) else value)
    }
    if unread:
        keys = listing(sorted(unread), 20)
        log.warning("%s has keys that splatlab does not use: %s.", path, keys)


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


def _pose(frame: Fields) -> np.ndarray:
    key = "transform_matrix_start" if "transform_matrix_start" in frame else "transform_matrix"
    return rigid_pose(_affine(frame.get(key), key), f'"{key}"') * _OPENGL_TO_OPENCV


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
