import numpy as np
import PIL.Image  # noqa: F401  (pycolmap breaks PNG saving if it is imported first)
import pytest
from scipy.spatial.transform import Rotation

from splatlab.data.colmap_writer import write_colmap
from splatlab.data.lens import COLMAP_MODELS, Lens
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


def lens_with_all_terms(model):
    sizes = {"f": 70, "fx": 70, "fy": 71, "cx": 30, "cy": 25}
    names = COLMAP_MODELS[model].split()
    return Lens.from_colmap(model, 64, 48, [sizes.get(n, 0.1 / i) for i, n in enumerate(names, 1)])


@pytest.mark.parametrize(
    "lens",
    [
        *(lens_with_all_terms(model) for model, names in COLMAP_MODELS.items() if "?" not in names),
        # A transforms.json can state more than its camera_model takes.
        Lens("OPENCV", 64, 48, 70, 71, 30, 25, (("k1", 0.1), ("k3", 0.2))),
        Lens("SIMPLE_RADIAL", 64, 48, 70, 71, 30, 25, (("k1", 0.1),)),
        Lens("OPENCV_FISHEYE", 64, 48, 70, 71, 30, 25, (("k4", 0.1), ("p1", 0.02))),
    ],
    ids=lambda lens: lens.model,
)
def test_pycolmap_projects_as_the_lens_does(tmp_path, lens):
    no_points = np.empty((0, 3)), np.empty((0, 3), np.uint8)
    write_colmap(tmp_path, ["a.png"], [camera(0)], *no_points, lenses=[lens])
    theirs = pycolmap.Reconstruction(tmp_path).cameras[1].img_from_cam(np.array([[0.4, -0.3, 1]]))
    if lens.is_panorama:
        ours = lens.project(*np.array([0.4, -0.3, 1]))[:2]
    else:
        ours = lens.distort(np.array(lens.cx + 0.4 * lens.fx), np.array(lens.cy - 0.3 * lens.fy))
    np.testing.assert_allclose(theirs[0], ours)
