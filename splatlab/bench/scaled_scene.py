"""A copy of a scene with larger or more photos, to measure how cost grows with either."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from splatlab.data.cache import PhotoCache
from splatlab.data.colmap_writer import write_colmap
from splatlab.data.load import load_scene
from splatlab.data.options import SceneOptions
from splatlab.errors import require


def write_scaled_scene(
    source: Path, out: Path, size: tuple[int, int] | None, photos: int | None
) -> None:
    """Colours and cameras only, in the source's frame, so that its PLYs fit the copy."""
    require(not out.exists(), f"{out} exists. Name a new folder.")
    options = SceneOptions(path=str(source))
    scene = load_scene(options)
    cache, count = PhotoCache(scene, options), photos or len(scene.photos)
    chosen = [i * len(scene.photos) // count for i in range(count)]
    names = [f"{i:06}.jpg" for i in range(count)]
    cameras = []
    for camera in (scene.photos[photo].camera for photo in chosen):
        pose = np.array(camera.cam_to_world)
        pose[:3, 3] = scene.frame.to_input(camera.center)
        cameras.append(replace(camera.resized(*size) if size else camera, cam_to_world=pose))

    def write(photo: int) -> None:
        first, *repeats = (i for i in range(count) if chosen[i] == photo)
        image = Image.fromarray(cache[photo].rgb.numpy())
        image = image.resize(
            (cameras[first].width, cameras[first].height), Image.Resampling.BICUBIC
        )
        image.save(out / "images" / names[first], quality=95)
        for repeat in repeats:
            shutil.copyfile(out / "images" / names[first], out / "images" / names[repeat])

    (out / "images").mkdir(parents=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(write, set(chosen)))
    write_colmap(out / "sparse/0", names, cameras, scene.frame.to_input(scene.points), scene.colors)
