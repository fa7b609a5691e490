"""The camera of each frame that was asked for."""

import logging
from pathlib import Path

import numpy as np

from splatlab.data.order import in_counting_order
from splatlab.errors import SplatlabError, require
from splatlab.geometry.camera import Camera
from splatlab.geometry.upright import look_at
from splatlab.render import paths
from splatlab.render.camera_file import Shots, numbered, read_cameras
from splatlab.render.options import CAPTURE, ORBIT, RenderOptions
from splatlab.render.panorama import panorama_camera
from splatlab.render.subject import Subject
from splatlab.run.saved_splats import NO_SCENE, UP_IS_A_GUESS, whole_photos

log = logging.getLogger(__name__)

_ORBIT_FRAMES = 180
_FRAMES_A_PHOTO, _MOST_CAPTURE_FRAMES = 8, 1800
_LONGEST_VIDEO_SIDE, _PANORAMA_WIDTH = 1920, 3840  # unless a size is given


def plan_shots(subject: Subject, options: RenderOptions) -> Shots:
    """At their final size."""
    shots = _path(subject, options)
    cameras = shots.cameras
    if options.only is not None or options.is_one_still:
        index, count = options.only or 0, len(cameras)
        require(0 <= index < count, f"--only must be from 0 to {count - 1}, not {index}.")
        cameras = dict([list(cameras.items())[index]])
    first = next(iter(cameras.values()))
    if shots.is_panorama:
        width = _panorama_width(first, options)
        cameras = {name: panorama_camera(c.cam_to_world, width) for name, c in cameras.items()}
    elif options.is_video:
        size = _video_size(first, options)
        cameras = {name: paths.framed(camera, *size) for name, camera in cameras.items()}
    else:
        cameras = {name: _resized(camera, options) for name, camera in cameras.items()}
    return shots._replace(cameras=cameras)


def _path(subject: Subject, options: RenderOptions) -> Shots:
    count, upright = options.frames, subject.upright
    if options.cameras == ORBIT:
        shots = Shots(numbered(paths.orbit(subject.viewpoints, upright, count or _ORBIT_FRAMES)))
    elif options.cameras == CAPTURE:
        shots = Shots(_capture(subject, options))
    else:
        shots = read_cameras(Path(options.cameras).expanduser(), subject, options.dataparser)
        if count is not None:
            keys = list(shots.cameras.values())
            shots = Shots(numbered(paths.through(keys, upright.distance, count)), shots.is_panorama)
    is_levelled = options.panorama and not shots.is_panorama
    if (is_levelled or options.cameras == ORBIT) and not subject.knows_up:
        log.warning("%s", UP_IS_A_GUESS)
    if not is_levelled:
        return shots
    cameras = {name: _level_panorama(c, upright.up) for name, c in shots.cameras.items()}
    return Shots(cameras, True, shots.fps)


def _capture(subject: Subject, options: RenderOptions) -> dict[str, Camera]:
    if (scene := subject.scene) is None:
        raise SplatlabError(f"--cameras capture needs the cameras. {NO_SCENE}")
    count = options.frames
    if count is None and not options.is_video and not options.panorama:
        by_name = dict(zip((photo.name for photo in scene.photos), subject.cameras, strict=True))
    else:
        by_name = whole_photos(scene, subject.cameras)
    shots = {name: by_name[name] for name in in_counting_order(by_name)}
    if options.is_video and count is None:
        count = int(np.clip(_FRAMES_A_PHOTO * len(shots), _ORBIT_FRAMES, _MOST_CAPTURE_FRAMES))
    if count is None:
        return shots
    keys = paths.steadied(list(shots.values()), subject.upright.up)
    return numbered(paths.through(keys, subject.upright.distance, count))


def _level_panorama(camera: Camera, up: np.ndarray) -> Camera:
    """With the camera's heading in its middle."""
    right = look_at(np.zeros(3), camera.cam_to_world[:3, 2], up)[:3, 0]
    pose = look_at(camera.center, camera.center + np.cross(up, right), up)
    return panorama_camera(pose, _PANORAMA_WIDTH)


def _panorama_width(camera: Camera, options: RenderOptions) -> int:
    width = options.width or 2 * (options.height or 0)
    require(
        options.height in (None, width / 2),
        "A panorama is twice as wide as high: give --width alone.",
    )
    return width or (4 * max(camera.width // 4, 1) if options.is_video else camera.width)


def _resized(camera: Camera, options: RenderOptions) -> Camera:
    if options.width and options.height:
        return paths.framed(camera, options.width, options.height)
    scale = _scale(camera, options) or 1
    return camera.resized(*(max(1, round(scale * side)) for side in (camera.width, camera.height)))


def _video_size(camera: Camera, options: RenderOptions) -> tuple[int, int]:
    """A side that was not given is made even."""
    sides = (camera.width, camera.height)
    scale = _scale(camera, options) or min(1, _LONGEST_VIDEO_SIDE / max(sides))
    width, height = (max(2, 2 * round(scale * side / 2)) for side in sides)
    return options.width or width, options.height or height


def _scale(camera: Camera, options: RenderOptions) -> float:
    """0 if no side was given."""
    return (options.width or 0) / camera.width or (options.height or 0) / camera.height
