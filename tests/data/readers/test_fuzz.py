"""Whatever the bytes, the outcome is a sound scene or our own error.

`SPLATLAB_FUZZ_ROUNDS` sets the number of damaged copies of each file.
"""

import os
import random
import re

import numpy as np
import pytest

from splatlab.data.cache import PhotoCache
from splatlab.data.options import SceneOptions
from splatlab.errors import SplatlabError
from tests.data.captures import (
    POINTS,
    load,
    noise,
    save,
    to_binary,
    transforms,
    write_colmap,
    write_transforms,
)

ROUNDS = int(os.environ.get("SPLATLAB_FUZZ_ROUNDS", 25))
WORDS = b'0 -1 1e308 1e-320 1e14 nan -inf -nan(ind) 99999999999999999999 null true [] {} "" .. /'
pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning"),  # Pillow's, about damaged metadata
]


def damaged(data, rng):
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.randrange(len(data) + 1)
        end, insert = start + rng.choice([1, 4, 8]), b""
        match rng.randrange(7):
            case 0:
                end = rng.choice([end, len(data)])
            case 1:
                insert = rng.randbytes(end - start)
            case 2:
                insert = rng.choice([b"\0", b"\xff", b"\x7f"]) * (end - start)
            case 3:
                insert = data[rng.randrange(len(data) + 1) :][:40]
            case _:
                words = [word.span() for word in re.finditer(rb'"[^"]*"|[\w.+-]+', data)]
                start, end = rng.choice(words or [(start, end)])
                insert = rng.choice(WORDS.split())
        data = data[:start] + insert + data[end:]
    return data


def text_model(root):
    write_colmap(root, cameras=["1 OPENCV 48 32 50 52 23 17 -0.1 0.02 0.001 0.002"])


def binary_model(root):
    text_model(root)
    to_binary(root / "sparse/0")


def nerfstudio(root):
    document = transforms(k1=0.05, ply_file_path="points.ply", test_filenames=["images/b.png"])
    document["frames"][0] |= {"mask_path": "masks/a.png", "camera_angle_x": 0.9}
    write_transforms(root, document)
    save(root / "masks/a.png", noise(0)[..., 0])
    header = "ply\nformat {} 1.0\nelement vertex 12\n"
    header += "".join(f"property double {axis}\n" for axis in "xyz") + "end_header\n"
    (root / "points.ply").write_bytes(
        header.format("binary_little_endian").encode() + POINTS.tobytes()
    )
    return header


def ascii_cloud(root):
    header = nerfstudio(root).format("ascii")
    np.savetxt(root / "points.ply", POINTS, "%g", header=header.strip(), comments="")


def other_images(root):
    write_colmap(root, ["a.jpg", "b.tif", "c.webp", "d.png"])
    save(root / "depths/a.png", np.full((32, 48), 900, np.uint16))
    np.save(root / "depths/b.npy", np.ones((4, 6), np.float32))


@pytest.mark.parametrize(
    ("build", "file"),
    [
        *((text_model, f"sparse/0/{stem}.txt") for stem in ("cameras", "images", "points3D")),
        *((binary_model, f"sparse/0/{stem}.bin") for stem in ("cameras", "images", "points3D")),
        *((nerfstudio, file) for file in ("transforms.json", "points.ply", "masks/a.png")),
        (ascii_cloud, "points.ply"),
        *((other_images, f"images/{name}") for name in ("a.jpg", "b.tif", "c.webp", "d.png")),
        (other_images, "depths/b.npy"),
    ],
)
def test_damage_gives_a_scene_or_our_error(tmp_path, build, file):
    build(tmp_path)
    depths = build is other_images
    assert len(load(tmp_path, depths=depths).photos) == 4
    whole, rng = (tmp_path / file).read_bytes(), random.Random(file)
    for _ in range(ROUNDS):
        (tmp_path / file).write_bytes(damaged(whole, rng))
        try:
            scene = load(tmp_path, depths=depths)
        except SplatlabError as error:
            assert str(tmp_path) in str(error)
            continue
        assert len(scene.points) >= 4 and np.isfinite(scene.points).all()
        assert 0 < scene.scale < np.inf
        cache = PhotoCache(scene, SceneOptions(cache_gib=1))
        for i, photo in enumerate(scene.photos):
            assert np.isfinite(photo.camera.world_to_cam).all()
            assert cache[i].rgb.shape == (photo.camera.height, photo.camera.width, 3)
