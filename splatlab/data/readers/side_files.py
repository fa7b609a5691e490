"""What tools leave beside the cameras: point clouds, and lists of test photos."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from splatlab.data import limits
from splatlab.data.finder import folded, stem
from splatlab.data.messages import counted, listing
from splatlab.data.readers import colmap
from splatlab.data.readers.capture import NO_POINTS, Capture, Points, Split
from splatlab.data.readers.json_file import read_json
from splatlab.data.readers.ply import read_ply_points
from splatlab.data.readers.text import decode_text
from splatlab.errors import SplatlabError
from splatlab.geometry.alignment import align_cameras
from splatlab.geometry.sampling import thinned

log = logging.getLogger(__name__)

_CLOUDS = ("points3d.ply", "sparse_pc.ply", "pointcloud.ply", "point_cloud.ply", "points.ply")
_MODELS = ("sparse/0", "sparse", "colmap/sparse/0", "colmap", "colmap_sparse/0", "colmap_text")
_CLOUD_SUFFIXES = (".ply", ".las", ".laz", ".e57", ".pcd", ".xyz", ".pts")
_CLOUD_FOLDERS = ("sparse", "sparse/0", "dense", "dense/0", "colmap", "lidar", "scans")
_CHOOSE = "data.points=FILE starts from a point cloud, which must be a PLY."
_TEST_LISTS = ("test_list.txt", "test.txt", "val_list.txt", "validation_list.txt", "val.txt")
_TRAIN_LISTS = ("train_list.txt", "train.txt")
_SPLIT_JSON = "train_test_lists.json"  # ScanNet++'s
_OTHER_SPLITS = re.compile(
    r".*\.tsv|dataset\.json|splits?|hold=\d+|transforms_(test|val|eval)\.json"
    r"|(.*[_-])?(splits?|train|test|val|eval)([_-].*)?\.(txt|json|csv)"
)


def find_points(capture: Capture, named: str | None) -> Points:
    """From the file that the user named, or the reconstruction, or else from beside it."""
    if named:
        paths = [root / Path(named).expanduser() for root in reversed(capture.roots)]
        return read_ply_points(next(filter(Path.exists, paths), paths[0]))
    if _is_a_cloud(capture.points):
        # These two are what 3DGS and Nerfstudio call their copies of a model's points.
        copies = ("points3d.ply", "points3d.txt", "points3d.bin", "sparse_pc.ply")
        if capture.path.is_dir() and (others := _clouds(capture, but=copies)):
            log.info("Starting from the model's points, and not %s. %s", listing(others), _CHOOSE)
        return capture.points
    usual = [path for name, path in _files(capture).items() if name in _CLOUDS]
    places = [root / name for root in capture.roots for name in _MODELS]
    candidates = [*filter(colmap.is_model, places), *usual] if capture.path.is_file() else usual
    for path in candidates:
        try:
            points = _aligned_points(path, capture) if path.is_dir() else read_ply_points(path)
        except SplatlabError as error:
            log.warning("Not starting from these points: %s", error)
            continue
        if _is_a_cloud(points):
            log.info("Starting from the points of %s.", path)
            return points
    if others := _clouds(capture, tried=[*filter(colmap.is_model, [capture.path]), *candidates]):
        log.warning(
            "%s has no points, and %s is not used. %s", capture.path, listing(others), _CHOOSE
        )
    return capture.points


def _clouds(capture: Capture, but: Sequence[str] = (), tried: Sequence[Path] = ()) -> list[str]:
    """Those in the usual places, named from the scene. `tried` holds files and models' folders."""
    found = []
    for root in capture.roots:
        for folder in filter(Path.is_dir, (root / name for name in ("", *_CLOUD_FOLDERS))):
            for path in sorted(folder.iterdir()):
                name = path.name.lower()
                if name.startswith("points3d.") and folder in tried:
                    continue
                is_cloud = name.endswith(_CLOUD_SUFFIXES) or name.startswith("points3d.")
                if is_cloud and name not in but and path not in tried and name[0] != ".":
                    found.append(path.relative_to(root).as_posix())
    return found


def _is_a_cloud(points: Points) -> bool:
    """Exporters write a placeholder point where a model needs one."""
    sample = thinned(points.xyz, 1000)
    return len(np.unique(sample, axis=0)) >= limits.MIN_POINTS


def _aligned_points(folder: Path, capture: Capture) -> Points:
    """Converters turn, move and scale a COLMAP model, and the photos in both tell how."""
    model = colmap.read_colmap(folder, capture.root)
    if not _is_a_cloud(model.points):
        return NO_POINTS
    theirs, ours = (_poses_by_stem(each) for each in (model, capture))
    names = sorted(theirs.keys() & ours.keys())
    if len(names) >= 3:
        source, target = (np.stack([poses[name] for name in names]) for poses in (theirs, ours))
        similarity = align_cameras(source, target)
        error = np.median(np.abs(similarity.apply(source) - target), 0)
        spread = np.linalg.norm(target[:, :3, 3].std(0))
        if error[:3, :3].max() < 0.02 and error[:3, 3].max() < 0.02 * spread:
            with np.errstate(all="ignore"):
                return Points(similarity.move_points(model.points.xyz), model.points.rgb)
    raise SplatlabError(f"{folder} has other cameras than {capture.path}.")


def _poses_by_stem(capture: Capture) -> dict[str, np.ndarray]:
    return {stem(shot.name.rpartition("/")[2]): shot.cam_to_world for shot in capture.shots}


def apply_split_lists(capture: Capture) -> None:
    """Those of 3DGS, Nerfstudio and ScanNet++, unless the reconstruction has a split of its own."""
    if any(shot.split for shot in capture.shots):
        return
    files = _files(capture)
    train_list, test_list = (
        next((files[name] for name in names if name in files), None)
        for names in (_TRAIN_LISTS, _TEST_LISTS)
    )
    if path := files.get(_SPLIT_JSON):
        lists = read_json(path)
        train, test = (_json_names(lists, part, path) for part in ("train", "test"))
    elif path := test_list or train_list:
        train, test = _lines(train_list), _lines(test_list)
    else:
        entries = {*files.values(), *(p for root in capture.roots for p in root.glob("split*/"))}
        unread = [
            p.name for p in entries - {capture.path} if _OTHER_SPLITS.fullmatch(p.name.lower())
        ]
        if unread:
            log.warning(
                "No split is read from %s: data.test_every applies.", listing(sorted(unread))
            )
        return

    # A list may give a name with or without its folders and extension.
    by_ending: dict[str, list[str]] = {}
    for name in [*(shot.name for shot in capture.shots), *capture.rejected]:
        steps = _ending(name).split("/")
        for start in range(len(steps)):
            by_ending.setdefault("/".join(steps[start:]), []).append(name)
    matches = {entry: by_ending.get(_ending(entry), []) for entry in (*train, *test)}
    if unclear := [entry for entry, names in matches.items() if len(names) != 1]:
        log.warning("%s: not exactly one photo is called %s.", path, listing(unclear))
    train_names, test_names = (
        {matches[entry][0] for entry in part if len(matches[entry]) == 1} for part in (train, test)
    )
    if not (train_names or test_names):
        log.warning("%s names none of the photos, so data.test_every applies.", path)
        return
    log.info("Using the split of %s.", path)
    all_names = {shot.name for shot in capture.shots}
    assign_split(capture, train_names or all_names - test_names, test_names)


def assign_split(capture: Capture, train: set[str], test: set[str]) -> None:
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


def _ending(entry: str) -> str:
    path = entry.replace("\\", "/").replace("\N{NO-BREAK SPACE}", " ").strip()
    return stem(folded(path.removeprefix("./")))


def _lines(path: Path | None) -> list[str]:
    lines = decode_text(path.read_bytes()).splitlines() if path else []
    names = (line.strip(' \t"\x1a') for line in lines)
    return [name for name in names if name and not name.startswith("#")]


def _json_names(lists: object, part: str, path: Path) -> list[str]:
    names = lists.get(part, []) if isinstance(lists, dict) else None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise SplatlabError(f'{path}: "{part}" must be a list of names.')
    return names


def _files(capture: Capture) -> dict[str, Path]:
    """By name in lower case: those in the model's folder, in `sparse`, and then in the scene's."""
    files: dict[str, Path] = {}
    sparse = [capture.path.parent] * (capture.path.parent.name == "sparse")
    for folder in filter(Path.is_dir, (capture.path, *sparse, *capture.roots)):
        for path in filter(Path.is_file, sorted(folder.iterdir())):
            files.setdefault(path.name.lower(), path)
    return files
