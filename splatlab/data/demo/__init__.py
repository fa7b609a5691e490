"""The built-in scene: a still life, ray-traced at first use into an ordinary COLMAP folder.

It is not made of Gaussians, and its true poses and colours are known.
"""

import logging
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from PIL import Image

from splatlab.data.colmap_writer import write_colmap
from splatlab.data.demo import capture
from splatlab.data.demo.lenses import DemoLens
from splatlab.errors import SplatlabError
from splatlab.files import cache_dir
from splatlab.geometry.camera import Camera

__all__ = ["DemoOptions", "demo_scene", "true_poses"]

_VERSION = 1  # raise it whenever the same options would give other files

log = logging.getLogger(__name__)


@dataclass
class DemoOptions:
    """Both flaws average to zero, and spare the held-out photos: every 8th, from the first."""

    views: int | None = None  # by default 32 on the CPU and 64 on a GPU
    size: int | None = None  # the photos' side; by default 96 on the CPU and 512 on a GPU
    exposure: float = 0.0  # deviation of gain in stops; white balance and vignetting vary with it
    pose_noise: float = 0.0  # deviation on each axis, in radians and in camera distances
    backdrop: bool = False  # a distant sky all round, on which no seed point lies
    lens: DemoLens = DemoLens.pinhole  # of the training photos; the held-out ones stay pinhole

    def __post_init__(self) -> None:
        for name, low, high in (("views", 2, 9999), ("size", 16, 8192)):
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise SplatlabError(f"The demo's {name} must be {low} to {high}, not {value}.")
        for name in ("exposure", "pose_noise"):
            value = getattr(self, name)
            if not 0 <= value < math.inf:
                raise SplatlabError(f"The demo's {name} must be zero or more, not {value}.")


def demo_scene(options: DemoOptions, on_gpu: bool) -> Path:
    """The scene's folder in the cache. Parallel jobs wait for the one that builds it."""
    cameras = _cameras(options, on_gpu)
    views, size = len(cameras), cameras[0].width
    flaws = f"exposure{float(options.exposure)}-noise{float(options.pose_noise)}"
    name = f"v{_VERSION}-{views}x{size}-{flaws}" + "-backdrop" * options.backdrop
    name += f"-{options.lens.name}" * (options.lens is not DemoLens.pinhole)
    try:
        folder = cache_dir("demo") / name
        if folder.exists():  # it appears whole, so a read-only cache serves too
            return folder
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                log.info("Ray-tracing the demo scene: %d photos of %d×%d.", views, size, size)
                with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
                    _build(Path(scratch, "scene"), cameras, options, "cuda" if on_gpu else "cpu")
                    Path(scratch, "scene").rename(folder)
    except OSError as error:
        raise SplatlabError(
            f"Cannot write the demo scene to {error.filename or 'the cache'}: "
            f"{error.strerror or error}. Set SPLATLAB_CACHE to a folder that you can write to."
        ) from error
    return folder


def true_poses(options: DemoOptions, on_gpu: bool) -> np.ndarray:
    """Camera-to-world `[V, 4, 4]` without pose noise, in the folder's frame and in name order."""
    return np.stack([camera.cam_to_world for camera in _cameras(options, on_gpu)])


def _cameras(options: DemoOptions, on_gpu: bool) -> list[Camera]:
    views, size = (64, 512) if on_gpu else (32, 96)
    return capture.orbit(options.views or views, options.size or size)


def _build(folder: Path, cameras: list[Camera], options: DemoOptions, device: str) -> None:
    (folder / "images").mkdir(parents=True)
    names = [f"{index:04d}.png" for index in range(len(cameras))]
    responses = capture.responses(len(cameras), options.exposure)
    lenses = capture.lenses(cameras, options.lens)
    for name, camera, lens, response in zip(names, cameras, lenses, responses, strict=True):
        photo = capture.photograph(camera, response, device, options.backdrop, lens)
        Image.fromarray(photo).save(folder / "images" / name, compress_level=1)
    if device == "cuda":  # or tracing would count towards the peak of the run that came first
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    stated = capture.misplaced(cameras, options.pose_noise)
    points, colors = capture.seed_points(cameras, options.backdrop)
    write_colmap(folder / "sparse" / "0", names, stated, points, colors, lenses)
