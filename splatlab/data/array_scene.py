"""A scene from cameras and images in memory."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from splatlab.data.colmap_writer import write_colmap
from splatlab.data.parallel import map_photos
from splatlab.errors import require
from splatlab.files import writing
from splatlab.geometry.camera import Camera

Array = np.ndarray | Tensor
Images = Sequence[Array | Image.Image] | Array

_GREY = 128


def write_scene(
    folder: str | Path,
    cameras: Sequence[Camera],
    images: Images,  # each [H, W, 3], or [H, W, 4] with alpha; uint8, or floats from 0 to 1
    points: Array | None = None,  # [N, 3], to start from; by default random ones
    colors: Array | None = None,  # [N, 3], of the points; uint8, or floats from 0 to 1
) -> Path:
    """Write a new COLMAP scene, for `data.path`. Its photos are named 000000.png, and so on."""
    folder = Path(folder).expanduser().absolute()
    require(not folder.exists(), f"{folder} exists already. Name a new folder for the scene.")
    require(
        len(cameras) == len(images) > 0,
        f"Give a camera for each image, not {len(cameras)} for {len(images)}.",
    )
    posed = [_checked(camera, index) for index, camera in enumerate(cameras)]
    xyz = np.zeros((0, 3)) if points is None else _array(points)
    rgb = np.full(xyz.shape, _GREY) if colors is None else _levels(colors, "colors")
    require(
        xyz.shape[1:] == (3,) and rgb.shape == xyz.shape,
        f"points and colors must both be [N, 3], not {list(xyz.shape)} and {list(rgb.shape)}.",
    )
    names = [f"{index:06d}.png" for index in range(len(posed))]

    def write_image(index: int) -> None:
        pixels, camera = _levels(images[index], f"Image {index}"), posed[index]
        require(
            pixels.shape in [(camera.height, camera.width, channels) for channels in (3, 4)],
            f"Image {index} is {list(pixels.shape)}, and its camera needs "
            f"[{camera.height}, {camera.width}, 3 or 4].",
        )
        Image.fromarray(pixels).save(scene / "images" / names[index], compress_level=1)

    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
            scene = Path(scratch, "scene")
            (scene / "images").mkdir(parents=True)
            map_photos(write_image, range(len(names)), "Writing photos")
            write_colmap(scene / "sparse" / "0", names, posed, xyz, rgb)
            scene.rename(folder)
    return folder


def _checked(camera: Camera, index: int) -> Camera:
    pose = _array(camera.cam_to_world).astype(np.float64)
    require(
        pose.shape == (4, 4)
        and np.allclose(pose[:3, :3].T @ pose[:3, :3], np.eye(3), atol=1e-3)
        and np.linalg.det(pose[:3, :3]) > 0,
        f"cam_to_world of camera {index} must be [4, 4], and only rotate and translate.",
    )
    return replace(camera, cam_to_world=pose)


def _levels(values: Array | Image.Image, subject: str) -> np.ndarray:
    array = _array(values)
    if array.dtype == np.uint8:
        return array
    require(
        array.dtype.kind == "f" and bool(((array > -0.002) & (array < 1.002)).all()),
        f"{subject} must hold uint8 values, or floats from 0 to 1.",
    )
    return np.round(255 * array.clip(0, 1)).astype(np.uint8)


def _array(values: Array | Image.Image) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
