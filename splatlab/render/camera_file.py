"""Cameras to render from: a `transforms.json`, a COLMAP model or a Nerfstudio camera path."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from splatlab.data.lens import Lens
from splatlab.data.messages import counted
from splatlab.data.order import in_counting_order
from splatlab.data.readers.capture import Capture
from splatlab.data.readers.detect import read_capture
from splatlab.data.readers.json_file import read_json
from splatlab.data.readers.transforms import read_camera_path
from splatlab.errors import SplatlabError, require
from splatlab.geometry.alignment import IDENTITY, Similarity
from splatlab.geometry.camera import Camera
from splatlab.render import nerfstudio
from splatlab.render.panorama import panorama_camera
from splatlab.render.subject import DEFAULT_SIZE, Subject
from splatlab.splats.formats.placement import load_transform

log = logging.getLogger(__name__)


class Shots(NamedTuple):
    cameras: dict[str, Camera]  # by name, in order
    is_panorama: bool = False
    fps: float | None = None  # if a file states it


def read_cameras(path: Path, subject: Subject, dataparser: Path | None = None) -> Shots:
    """Undistorted, and moved from the input's coordinates to training's."""
    require(path.exists(), f"--cameras {path} is not orbit, capture or a file that exists.")
    require(
        path.is_dir() or path.suffix.lower() == ".json",
        f"--cameras {path} is neither a JSON file nor a COLMAP model's folder.",
    )
    try:
        shots, to_input = _read(path, subject, dataparser)
    except OSError as error:
        raise SplatlabError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    cameras = {}
    for name, camera in shots.cameras.items():
        pose = to_input.apply(camera.cam_to_world)
        pose[:3, 3] = subject.frame.to_training(pose[:3, 3])
        cameras[name] = replace(camera, cam_to_world=pose)
    return shots._replace(cameras=cameras)


def numbered(cameras: list[Camera]) -> dict[str, Camera]:
    digits = max(4, len(str(len(cameras) - 1)))
    return {f"{index:0{digits}}": camera for index, camera in enumerate(cameras)}


def _read(path: Path, subject: Subject, dataparser: Path | None) -> tuple[Shots, Similarity]:
    """The cameras in the file's coordinates, and the way from those to the input's."""
    document = None if path.is_dir() else read_json(path)
    to_input = IDENTITY
    if isinstance(document, dict) and "camera_path" in document:
        found = nerfstudio.parse_camera_path(path, document)
        shots = Shots(numbered(found.cameras), found.is_panorama, found.fps)
        if dataparser is None and subject.scene is not None and not found.is_ours:
            dataparser = _dataparser_beside(path)
    else:
        capture = read_capture(path) if path.is_dir() else read_camera_path(path)
        shots, exported = _shots(capture, subject), load_transform(capture.path.absolute().parent)
        if exported and subject.frame.matches(exported.source):
            log.info("%s was levelled or scaled on export: moved back to these splats.", path)
            to_input = exported.similarity.inverse()
    if dataparser is not None:
        log.info("%-8s in the coordinates of %s", "cameras", dataparser)
        reconstruction = subject.scene.reconstruction if subject.scene else None
        to_input = nerfstudio.from_run_coordinates(dataparser, reconstruction)
    return shots, to_input


def _dataparser_beside(path: Path) -> Path | None:
    if (beside := path.with_name(nerfstudio.DATAPARSER_FILE)).is_file():
        return beside
    log.warning(
        "%s is taken to be in the scene's own coordinates. If a Nerfstudio run saved it, it is in "
        "that run's: add --dataparser with the run's %s.",
        path,
        beside.name,
    )
    return None


def _shots(capture: Capture, subject: Subject) -> Shots:
    cause = next(iter(capture.rejected.values()), "it lists none")
    require(bool(capture.shots), f"{capture.path} has no camera to render from: {cause}.")
    if capture.rejected:
        log.warning("Skipped %s; the first: %s.", counted(len(capture.rejected), "camera"), cause)

    photo = subject.scene.photos[0].source.stated_lens if subject.scene else None
    size = (photo.width, photo.height) if photo else DEFAULT_SIZE
    lenses = [s.lens if isinstance(s.lens, Lens) else s.lens(*size) for s in capture.shots]
    kinds = {lens.model == "EQUIRECTANGULAR" for lens in lenses}
    require(len(kinds) == 1, f"{capture.path} mixes panoramas with other cameras.")
    is_panorama, cameras = kinds.pop(), {}
    for name, shot, lens in zip(capture.relative_names(), capture.shots, lenses, strict=True):
        pose = shot.cam_to_world
        cameras[name] = panorama_camera(pose, lens.width) if is_panorama else lens.undistorted(pose)
    if capture.path.is_dir():  # COLMAP lists its images in no useful order
        cameras = {name: cameras[name] for name in in_counting_order(cameras)}
    return Shots(cameras, is_panorama)
