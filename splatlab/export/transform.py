"""`--upright` and `--scale`: the export's coordinates."""

import logging
from dataclasses import replace

import numpy as np

from splatlab.data.finder import folded, stem
from splatlab.data.messages import listing
from splatlab.errors import SplatlabError, require
from splatlab.geometry.alignment import IDENTITY, Similarity
from splatlab.geometry.bearings import Bearings
from splatlab.geometry.camera import Camera
from splatlab.run.saved_splats import SavedSplats, whole_photos

log = logging.getLogger(__name__)


def levelled(saved: SavedSplats, bearings: Bearings, scale: float = 1.0) -> Similarity:
    """From the input's coordinates to ones with −y up and the focus at the origin."""
    rotation = bearings.levelling
    return Similarity(rotation, -scale * rotation @ saved.frame.to_input(bearings.focus), scale)


def scaled(scale: float) -> Similarity:
    return replace(IDENTITY, scale=scale)


def rotated_cameras(cameras: list[Camera], rotation: np.ndarray) -> list[Camera]:
    turn = replace(IDENTITY, rotation=rotation)
    return [replace(camera, cam_to_world=turn.apply(camera.cam_to_world)) for camera in cameras]


def scale_factor(saved: SavedSplats, scale: float | str) -> float:
    """`scale` is the factor itself, or "PHOTO,PHOTO,DISTANCE"."""
    if not isinstance(scale, str):
        return scale
    scene = saved.required_scene("--scale with two photos")
    centers = {name: camera.center for name, camera in whole_photos(scene, saved.cameras).items()}
    *words, distance = scale.split(",")
    failure = None
    for cut in range(1, len(words)):  # a name may have commas of its own
        try:
            names = [_photo(",".join(part), centers) for part in (words[:cut], words[cut:])]
        except SplatlabError as error:
            failure = failure or error
            continue
        apart = float(np.linalg.norm(centers[names[0]] - centers[names[1]]))
        require(apart > 1e-4, f"--scale: {names[0]} and {names[1]} were taken from one spot.")
        factor = float(distance) * saved.frame.scale / apart
        log.info("%-8s ×%.6g, to put %s and %s %s apart", "scale", factor, *names, distance.strip())
        return factor
    raise failure or SplatlabError(f"--scale {scale} must be a factor, or PHOTO,PHOTO,DISTANCE.")


def _photo(given: str, centers: dict[str, np.ndarray]) -> str:
    """The folder, the extension and the letter case may be left out where one photo fits."""
    if given in centers:
        return given
    wanted = "/" + folded(given.strip().replace("\\", "/"))
    found = [
        name
        for name in centers
        if any(f"/{folded(form)}".endswith(wanted) for form in (name, stem(name)))
    ]
    require(len(found) < 2, f"--scale: {given} could be any of {listing(found, 3)}.")
    require(bool(found), f"--scale: no photo is named {given}. There are {listing([*centers], 3)}.")
    return found[0]
