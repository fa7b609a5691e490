"""Small captures for the tests, written without any of splatlab's own code."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from splatlab.data.cache import PhotoCache
from splatlab.data.load import load_scene
from splatlab.data.options import SceneOptions

WIDTH, HEIGHT = 48, 32
PINHOLE = f"1 PINHOLE {WIDTH} {HEIGHT} 50 52 23 17"
NAMES = ("a.png", "b.png", "c.png", "d.png")
LEFT_HALF = np.broadcast_to(np.arange(WIDTH) < WIDTH // 2, (HEIGHT, WIDTH))
POINTS = np.random.default_rng(0).uniform(-0.5, 0.5, (12, 3)).round(4)
COLORS = np.random.default_rng(1).integers(0, 256, (12, 3))


def import_pycolmap():
    Image.init()  # loaded after pycolmap, Pillow cannot save a PNG
    return pytest.importorskip("pycolmap")


def look_at(center, target=(0, 0, 0)):
    forward = np.subtract(target, center) / np.linalg.norm(np.subtract(target, center))
    right = np.cross(forward, (0, 0, 1)) / np.linalg.norm(np.cross(forward, (0, 0, 1)))
    pose = np.eye(4)
    pose[:3] = np.column_stack([right, np.cross(forward, right), forward, center])
    return pose


def ring(count):
    """Poses 5 units from the origin that look at it."""
    angles = np.arange(count) * 2 * np.pi / count + 0.1
    return [look_at((4 * np.cos(angle), 4 * np.sin(angle), 3)) for angle in angles]


def noise(seed, size=(WIDTH, HEIGHT)):
    return np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(path, **options)
    return path


def write_photos(folder, names=NAMES, size=(WIDTH, HEIGHT)):
    """Photo i is `noise(i)`."""
    for seed, name in enumerate(names):
        save(folder / name, noise(seed, size))


def write_model(
    folder, names=NAMES, cameras=(PINHOLE,), camera_ids=None, poses=None, points=POINTS
):
    """A COLMAP text model."""
    folder.mkdir(parents=True, exist_ok=True)
    images = ["# Image list", f"# Number of images: {len(names)}"]
    for i, (name, pose) in enumerate(zip(names, poses or ring(len(names)), strict=True)):
        rotation = pose[:3, :3].T
        x, y, z, w = Rotation.from_matrix(rotation).as_quat()
        numbers = " ".join(map(str, [w, x, y, z, *(-rotation @ pose[:3, 3])]))
        images.append(f"{i + 1} {numbers} {camera_ids[i] if camera_ids else 1} {name}")
        images.append(" ".join(f"{j}.5 7.25 {j + 1}" for j in range(len(points))))
    rows = ["# 3D point list"]
    for j, point in enumerate(points):
        track = " ".join(f"{i + 1} {j}" for i in range(len(names)))
        rows.append(" ".join(map(str, [j + 1, *point, *COLORS[j % len(COLORS)], 0.5, track])))
    for stem, lines in {"cameras": cameras, "images": images, "points3D": rows}.items():
        (folder / f"{stem}.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder


def write_colmap(root, names=NAMES, size=(WIDTH, HEIGHT), **model):
    write_photos(root / "images", names, size)
    write_model(root / "sparse/0", names, **model)
    return root


def to_binary(folder):
    """Have COLMAP itself rewrite a text model, which also adds `rigs` and `frames`."""
    model = import_pycolmap().Reconstruction(folder)
    for file in folder.glob("*.txt"):
        file.unlink()
    model.write_binary(folder)


def frames(names=NAMES, folder="images/"):
    opengl = np.diag([1.0, -1.0, -1.0, 1.0])
    return [
        {"file_path": folder + name, "transform_matrix": (pose @ opengl).tolist()}
        for name, pose in zip(names, ring(len(names)), strict=True)
    ]


def transforms(**fields):
    """The same cameras as `write_model`'s."""
    lens = {"w": WIDTH, "h": HEIGHT, "fl_x": 50, "fl_y": 52, "cx": 23, "cy": 17}
    return {**lens, "frames": frames(), **fields}


def write_transforms(root, document=None, name="transforms.json"):
    write_photos(root / "images")
    (root / name).write_text(json.dumps(document or transforms(), indent=1))
    return root


def edit(path: Path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def load(root, **options):
    return load_scene(SceneOptions(str(root), **{"random_points": 500} | options))


def decoded(root, index=0, **options):
    """A photo's camera, and its layers as arrays."""
    scene = load(root, **options)
    pixels = PhotoCache(scene, SceneOptions())[index]
    return scene.photos[index].camera, pixels.map(lambda layer: layer.numpy())


def names_of(scene, ids=None):
    return [scene.photos[i].name for i in (range(len(scene.photos)) if ids is None else ids)]


def intrinsics(camera):
    return camera.width, camera.height, camera.fx, camera.fy, camera.cx, camera.cy


def assert_is_the_standard_scene(scene, points=True):
    """`ring(4)` with the `PINHOLE` camera and `POINTS`, and photo i showing `noise(i)`."""
    cache = PhotoCache(scene, SceneOptions())
    assert not scene.skipped
    for i, (photo, pose) in enumerate(zip(scene.photos, ring(4), strict=True)):
        assert intrinsics(photo.camera) == pytest.approx((WIDTH, HEIGHT, 50, 52, 23, 17))
        np.testing.assert_allclose(photo.camera.cam_to_world[:3, :3], pose[:3, :3], atol=1e-9)
        np.testing.assert_allclose(
            scene.frame.to_input(photo.camera.center), pose[:3, 3], atol=1e-9
        )
        np.testing.assert_array_equal(cache[i].rgb, noise(i))
    if points:
        order, expected = np.argsort(scene.points[:, 0]), np.argsort(POINTS[:, 0])
        np.testing.assert_allclose(
            scene.frame.to_input(scene.points[order]), POINTS[expected], atol=1e-6
        )
        np.testing.assert_array_equal(scene.colors[order], COLORS[expected])
