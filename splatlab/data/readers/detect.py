"""Tell from a folder's content what kind of capture it holds."""

import logging
import os
import re
import shlex
from pathlib import Path

from splatlab.data.finder import stem
from splatlab.data.messages import listing
from splatlab.data.readers import colmap, llff
from splatlab.data.readers.capture import Capture
from splatlab.data.readers.text import decode_text
from splatlab.data.readers.transforms import read_transforms
from splatlab.errors import SplatlabError

log = logging.getLogger(__name__)

VIDEOS = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".mxf", ".3gp")

# ScanNet++ keeps its JSON files in `nerfstudio`, beside these folders of photos and of masks.
_SCANNETPP = {
    "transforms.json": [("resized_images", "resized_anon_masks"), ("rgb", "rgb_masks")],
    "transforms_undistorted.json": [
        ("resized_undistorted_images", "resized_undistorted_masks"),
        ("undistorted_images", "undistorted_anon_masks"),
    ],
}
_SCANNETPP_FILES = ("nerfstudio/transforms.json", "dslr/nerfstudio/transforms.json")
_BEYOND_A_MODEL = re.compile(r'"(mask_path|depth_file_path|test_frames|\w{3,5}_filenames|is_bad)"')

_CONVERT = "Convert it with Nerfstudio's `ns-process-data {}`."
_RAW_EXPORTS = {
    ("keyframes", "*/keyframes", "corrected_cameras"): "This is a raw Polycam export. "
    + _CONVERT.format("polycam"),
    ("*.r3d", "rgbd/../metadata", "rgb/../metadata.json"): "This is a raw Record3D export. "
    + _CONVERT.format("record3d"),
    ("opensfm", "reconstruction.json"): "This is an OpenDroneMap or OpenSfM project. "
    + _CONVERT.format("odm"),
}
_FILE_HINTS = {
    ".zip": " Unpack it first.",
    ".r3d": " It is Record3D's own format: export it as EXR + JPG. " + _CONVERT.format("record3d"),
}
_EXPORT_HINTS = {
    (".xml", ".psx", ".psz"): "From Metashape, use File > Export > Export Cameras, as Colmap.",
    (".csv", ".xmp", ".rcproj", ".rsproj"): "From RealityScan, export the registration as COLMAP.",
    (".sfm", ".mg", ".nvm", ".out"): "Meshroom's, VisualSFM's and Bundler's files are not read.",
    (".db",): "A COLMAP database holds only matches: run `colmap mapper` on it.",
}


def read_capture(
    path: Path, choice: str | None = None, photos: str | None = None, *, as_released: bool = False
) -> Capture:
    """Read the scene at `path`, from the reconstruction `choice` if it has several."""
    if not path.exists():
        raise SplatlabError(f"data.path: {path} does not exist.")
    if path.is_file():
        if path.suffix.lower() in VIDEOS:
            raise SplatlabError(f"data.path: {path} is a video. {_sfm_hint(path)}")
        if path.suffix.lower() not in (".json", ".npy"):
            hint = _FILE_HINTS.get(path.suffix.lower(), "")
            raise SplatlabError(f"data.path: {path} is neither a folder nor a JSON file.{hint}")
        return _read_file(path, path.parent, photos, as_released)
    if choice:
        chosen = path / Path(choice).expanduser()
        if not chosen.exists():
            raise SplatlabError(f"data.reconstruction: {chosen} does not exist.")
        if chosen.is_dir():
            return colmap.read_colmap(chosen, path)
        return _read_file(chosen, path, photos, as_released)

    files = {file.name.lower(): file for file in path.iterdir()}
    json_file = files.get("transforms_train.json") or files.get("transforms.json")
    # A model's points make the better start. But Nerfstudio's `colmap` folder is only the raw
    # material of its JSON file, which adds masks, depth and a split.
    model = _largest_model(path / "sparse") or (path if colmap.is_model(path) else None)
    if not model and not json_file:
        model = _largest_model(path / "colmap/sparse")
    if model:
        if json_file:
            _name_other_choice(model, json_file)
        return colmap.read_colmap(model, scene_root(path))
    return _read_file(json_file or _other_file(path, files), path, photos, as_released)


def _name_other_choice(model: Path, json_file: Path) -> None:
    text = decode_text(json_file.read_bytes()) if json_file.is_file() else ""
    lost = sorted(set(_BEYOND_A_MODEL.findall(text)))
    log.log(
        logging.WARNING if lost else logging.INFO,
        "Using %s; data.reconstruction=%s uses that file%s.",
        model,
        json_file.name,
        f", with its {listing(lost)}" if lost else "",
    )


def _other_file(folder: Path, files: dict[str, Path]) -> Path:
    others = sorted(
        file for name, file in files.items() if name.endswith(".json") and _has_poses(file)
    )
    if len(others) > 1:
        names = listing([file.name for file in others])
        raise SplatlabError(f"{folder} has cameras in {names}. data.reconstruction=FILE picks one.")
    others += filter(Path.is_file, (folder / name for name in (llff.FILE_NAME, *_SCANNETPP_FILES)))
    if not others:
        raise _no_scene(folder, files)
    return others[0]


def _has_poses(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return '"transform_matrix' in decode_text(file.read(2**20))


def _read_file(path: Path, scene: Path, photos: str | None, as_released: bool) -> Capture:
    if path.suffix.lower() == ".npy":
        return llff.read_llff(path, photos)
    test_path = None
    if path.name.lower() == "transforms_train.json":
        files = {file.name.lower(): file for file in path.parent.iterdir()}
        test_path = files.get("transforms_test.json") or files.get("transforms_val.json")
    capture = read_transforms(path, test_path, as_released=as_released)
    capture.outer = scene
    if path.parent.name == "nerfstudio":
        for photo_folder, mask_folder in _SCANNETPP.get(path.name, ()):
            if (path.parents[1] / photo_folder).is_dir():
                capture.outer = path.parents[1]
                capture.photo_folder, capture.mask_folder = photo_folder, mask_folder
                break
    return capture


def _largest_model(sparse: Path) -> Path | None:
    """Of `sparse` and its subfolders, the model with the most images."""
    if not sparse.is_dir():
        return None
    models = [folder for folder in (*sorted(sparse.iterdir()), sparse) if colmap.is_model(folder)]
    if len(models) < 2:
        return models[0] if models else None
    try:
        counts = {model: colmap.count_images(model) for model in models}
    except SplatlabError as error:
        raise SplatlabError(f"{error} data.reconstruction=DIR picks another model.") from None
    largest = max(models, key=counts.__getitem__)
    log.info(
        "Using %s, the largest of the models %s. data.reconstruction=DIR picks another.",
        largest,
        listing([f"{model.name} ({count} images)" for model, count in counts.items()]),
    )
    return largest


def scene_root(path: Path) -> Path:
    """`path`, or the scene around it, if the user named a JSON file or the model's own folder."""
    if path.is_file():
        return path.parent
    if not colmap.is_model(path) or any(path.glob("images*/")):
        return path
    path = Path(os.path.normpath(path))
    for sparse in (path, path.parent):
        if sparse.name == "sparse":
            return sparse.parent.parent if sparse.parent.name == "colmap" else sparse.parent
    return path


def _no_scene(path: Path, files: dict[str, Path]) -> SplatlabError:
    for patterns, hint in _RAW_EXPORTS.items():
        if any(any(path.glob(pattern)) for pattern in patterns):
            return SplatlabError(f"{path} cannot be read as it is. {hint}")
    hints = [
        hint for endings, hint in _EXPORT_HINTS.items() if any(n.endswith(endings) for n in files)
    ]
    places = ("*/transforms*.json", *("*/" * depth + "cameras.*" for depth in (1, 2, 3, 4)))
    has_cameras_above = any((path.parent / name).exists() for name in ("sparse", "transforms.json"))
    if has_cameras_above and path.name.startswith(("images", "sparse")):
        hints.append(f"The folder above it has cameras: try data.path={path.parent}.")
    elif nearby := sorted(str(f.relative_to(path)) for p in places for f in path.glob(p)):
        hints.append(f"Check data.path, or set data.reconstruction: there is {listing(nearby)}.")
    elif footage := _footage(path):
        hints.append(_sfm_hint(footage))
    return SplatlabError(
        f"{path} holds no transforms.json, and no COLMAP model (cameras and images, .bin or .txt) "
        f"in itself, sparse, sparse/0 or colmap/sparse/0. {' '.join(hints)}".rstrip()
    )


def _footage(folder: Path) -> Path | None:
    """`folder` if there are photos near its top, or else a video in it."""
    files = (file for pattern in ("*", "*/*", "*/*/*") for file in folder.glob(pattern))
    if any(stem(file.name) != file.name for file in files):
        return folder
    return min((file for file in folder.iterdir() if file.suffix.lower() in VIDEOS), default=None)


def _sfm_hint(footage: Path) -> str:
    command = f"splatlab sfm {shlex.quote(str(footage))} SCENE"
    return f"To find the camera poses, run `{command}`, then train with data.path=SCENE."
