"""Cameras to render from, out of a `transforms.json` or a COLMAP model."""

import logging
from pathlib import Path

from splatlab.data.lens import Lens
from splatlab.data.messages import counted
from splatlab.data.order import in_counting_order
from splatlab.data.readers.capture import Capture
from splatlab.data.readers.detect import read_capture
from splatlab.data.readers.json_file import read_json
from splatlab.data.readers.transforms import read_transforms
from splatlab.data.scene import Scene
from splatlab.errors import SplatlabError, require
from splatlab.geometry.camera import Camera

log = logging.getLogger(__name__)


def read_cameras(path: Path, scene: Scene) -> dict[str, Camera]:
    """By name, undistorted, and moved from the input's coordinates to training's."""
    require(path.exists(), f"--cameras {path} is not orbit, capture or a file that exists.")
    try:
        capture = read_capture(path) if path.is_dir() else _read_json(path)
    except OSError as error:
        raise SplatlabError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    cause = next(iter(capture.rejected.values()), "it lists none")
    require(bool(capture.shots), f"{path} has no camera to render from: {cause}.")
    if capture.rejected:
        log.warning("Skipped %s; the first: %s.", counted(len(capture.rejected), "camera"), cause)

    photo, cameras = scene.photos[0].source.stated_lens, {}
    for name, shot in zip(capture.relative_names(), capture.shots, strict=True):
        lens = shot.lens if isinstance(shot.lens, Lens) else shot.lens(photo.width, photo.height)
        pose = shot.cam_to_world.copy()
        pose[:3, 3] = scene.frame.to_training(pose[:3, 3])
        cameras[name] = lens.undistorted(pose)
    if capture.path.is_dir():  # COLMAP lists its images in no useful order
        return {name: cameras[name] for name in in_counting_order(cameras)}
    return cameras


def _read_json(path: Path) -> Capture:
    require(
        path.suffix.lower() == ".json",
        f"--cameras {path} is neither a JSON file nor a COLMAP model's folder.",
    )
    document = read_json(path)
    require(
        not (isinstance(document, dict) and "camera_path" in document),
        f"{path} is a Nerfstudio camera path. Its poses are in the coordinates of one Nerfstudio "
        "run, which it does not state. Write them as a transforms.json in the scene's own.",
    )
    return read_transforms(path)
