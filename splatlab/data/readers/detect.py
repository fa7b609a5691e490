"""Tell from a folder's content what kind of capture it holds."""

import logging
import os
import shlex
from pathlib import Path

from splatlab.data.finder import stem
from splatlab.data.messages import listing
from splatlab.data.readers import colmap
from splatlab.data.readers.capture import Capture
from splatlab.data.readers.text import decode_text
from splatlab.data.readers.transforms import read_transforms
from splatlab.errors import SplatlabError

log = logging.getLogger(__name__)

VIDEOS = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mts", ".3gp")

_EXPORT_HINTS = {
    (".xml", ".psx", ".psz"): "From Metashape, use File > Export > Export Cameras, as Colmap.",
    (".csv", ".xmp", ".rcproj", ".rsproj"): "From RealityScan, export the registration as COLMAP.",
    (".db",): "A COLMAP database holds only matches: run `colmap mapper` on it.",
}


def read_capture(path: Path, choice: str | None = None) -> Capture:
    """Read the scene at `path`, from the reconstruction `choice` if it has several."""
    if not path.exists():
        raise SplatlabError(f"data.path: {path} does not exist.")
    if path.is_file():
        if path.suffix.lower() in VIDEOS:
            raise SplatlabError(f"data.path: {path} is a video. {_sfm_hint(path)}")
        if path.suffix.lower() != ".json":
            raise SplatlabError(f"data.path: {path} is neither a folder nor a JSON file.")
        return _read_json(path)
    if choice:
        chosen = path / Path(choice).expanduser()
        if not chosen.exists():
            raise SplatlabError(f"data.reconstruction: {chosen} does not exist.")
        return _read_json(chosen) if chosen.is_file() else colmap.read_colmap(chosen, path)

    files = {file.name.lower(): file for file in path.iterdir()}
    json_file = files.get("transforms_train.json") or files.get("transforms.json")
    # A model's points make the better start. But Nerfstudio's `colmap` folder is only the raw
    # material of its JSON file, which adds masks, depth and a split.
    model = _largest_model(path / "sparse") or (path if colmap.is_model(path) else None)
    if not model and not json_file:
        model = _largest_model(path / "colmap/sparse")
    if model:
        if json_file:
            log.info("Using %s; data.reconstruction=%s uses that file.", model, json_file.name)
        return colmap.read_colmap(model, scene_root(path))
    if json_file:
        capture = _read_json(json_file)
        if not len(capture.points.xyz) and colmap.is_model(path / "colmap/sparse/0"):
            log.info("%s has no points; data.reconstruction=colmap/sparse/0 may.", json_file)
        return capture
    others = sorted(
        file for name, file in files.items() if name.endswith(".json") and _has_poses(file)
    )
    if len(others) > 1:
        names = listing([file.name for file in others])
        raise SplatlabError(f"{path} has cameras in {names}. data.reconstruction=FILE picks one.")
    if others:
        return _read_json(others[0])
    raise _no_scene(path, files)


def _has_poses(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return '"transform_matrix' in decode_text(file.read(2**20))


def _read_json(path: Path) -> Capture:
    if path.name.lower() != "transforms_train.json":
        return read_transforms(path)
    files = {file.name.lower(): file for file in path.parent.iterdir()}
    return read_transforms(
        path, files.get("transforms_test.json") or files.get("transforms_val.json")
    )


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
    hints = [
        hint for endings, hint in _EXPORT_HINTS.items() if any(n.endswith(endings) for n in files)
    ]
    patterns = ("*/transforms*.json", "*/cameras.*", "*/*/cameras.*", "*/*/*/cameras.*")
    if nearby := sorted(str(f.relative_to(path)) for p in patterns for f in path.glob(p)):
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
