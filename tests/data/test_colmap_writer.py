import numpy as np
import PIL.Image  # noqa: F401  (pycolmap breaks PNG saving if it is imported first)
import pytest
from scipy.spatial.transform import Rotation

from splatlab.data.colmap_writer import write_colmap
from splatlab.geometry.camera import Camera

pycolmap = pytest.importorskip("pycolmap")


def camera(seed, width=64, shift=0.0):
    pose = np.eye(4)
    pose[:3, :3] = Rotation.random(random_state=seed).as_matrix()
    pose[:3, 3] = np.random.default_rng(seed).normal(size=3) + shift
    return Camera(width, 48, 70.0, 71.5, 30.25, 25.5, pose)


def test_pycolmap_reads_the_same_model(tmp_path):
    names = ["a.png", "cam 1/été.jpg", "c.png"]
    cameras = [camera(0), camera(1, width=80), camera(2)]
    points = np.random.default_rng(0).normal(size=(5, 3))
    colors = np.arange(15, dtype=np.uint8).reshape(5, 3) * 17
    write_colmap(tmp_path / "sparse" / "0", names, cameras, points, colors)

    model = pycolmap.Reconstruction(tmp_path / "sparse" / "0")
    assert len(model.cameras) == 2
    for name, ours in zip(names, cameras, strict=True):
        image = model.find_image_with_name(name)
        assert image.camera.model.name == "PINHOLE"
        assert (image.camera.width, image.camera.height) == (ours.width, ours.height)
        ahead = ours.cam_to_world[:3] @ (0.3, -0.2, 2, 1)
        np.testing.assert_allclose(image.project_point(ahead), ours.project(ahead[None])[0])
    read = [model.points3D[index + 1] for index in range(5)]
    np.testing.assert_array_equal([point.xyz for point in read], points)
    np.testing.assert_array_equal([point.color for point in read], colors)


def test_a_far_camera_with_a_single_precision_rotation_keeps_its_centre(tmp_path):
    far = camera(3, shift=4e6)
    far.cam_to_world[:3, :3] = far.cam_to_world[:3, :3].astype(np.float32)
    write_colmap(tmp_path, ["a.png"], [far], np.empty((0, 3)), np.empty((0, 3), np.uint8))
    center = pycolmap.Reconstruction(tmp_path).images[1].projection_center()
    np.testing.assert_allclose(center, far.center, rtol=0, atol=1e-6)
