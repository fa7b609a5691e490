"""The camera of each frame that was asked for."""

from pathlib import Path

import numpy as np

from splatlab.data.order import in_counting_order
from splatlab.errors import require
from splatlab.geometry.camera import Camera
from splatlab.geometry.upright import find_upright
from splatlab.render import paths
from splatlab.render.camera_file import read_cameras
from splatlab.render.options import CAPTURE, ORBIT, RenderOptions
from splatlab.render.subject import Subject

_ORBIT_FRAMES = 180
_FRAMES_A_PHOTO, _MOST_CAPTURE_FRAMES = 8, 1800
_LONGEST_VIDEO_SIDE = 1920  # unless a size is given


def plan_shots(subject: Subject, options: RenderOptions) -> dict[str, Camera]:
    """By name and in order, at their final size."""
    shots = _path(subject, options)
    if options.is_video:
        size = _video_size(next(iter(shots.values())), options)
        return {name: paths.framed(camera, *size) for name, camera in shots.items()}
    if options.only is not None or options.is_one_still:
        index = options.only or 0
        require(0 <= index < len(shots), f"--only must be from 0 to {len(shots) - 1}, not {index}.")
        shots = dict([list(shots.items())[index]])
    return {name: _resized(camera, options) for name, camera in shots.items()}


def _path(subject: Subject, options: RenderOptions) -> dict[str, Camera]:
    scene, count = subject.scene, options.frames
    upright = find_upright(subject.cameras, None if scene.points_are_random else scene.points)
    if options.cameras == ORBIT:
        return _numbered(paths.orbit(subject.cameras, upright, count or _ORBIT_FRAMES))
    if options.cameras == CAPTURE:
        by_name = dict(zip((photo.name for photo in scene.photos), subject.cameras, strict=True))
        shots = {name: by_name[name] for name in in_counting_order(by_name)}
        keys = paths.steadied(list(shots.values()), upright.up)
        if options.is_video and count is None:
            count = int(np.clip(_FRAMES_A_PHOTO * len(keys), _ORBIT_FRAMES, _MOST_CAPTURE_FRAMES))
    else:
        shots = read_cameras(Path(options.cameras).expanduser(), scene)
        keys = list(shots.values())
    return shots if count is None else _numbered(paths.through(keys, upright.distance, count))


def _numbered(cameras: list[Camera]) -> dict[str, Camera]:
    digits = max(4, len(str(len(cameras) - 1)))
    return {f"{index:0{digits}}": camera for index, camera in enumerate(cameras)}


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
