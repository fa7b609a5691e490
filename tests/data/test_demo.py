from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from splatlab.data.demo import DemoOptions, demo_scene, true_poses
from splatlab.errors import SplatlabError

SMALL = {"views": 17, "size": 24}
HELD_OUT = np.arange(17) % 8 == 0


def photos(folder):
    return np.stack([Image.open(path) for path in sorted((folder / "images").iterdir())]) / 255


def model(folder):
    return pytest.importorskip("pycolmap").Reconstruction(folder / "sparse" / "0")


def stated_poses(folder):
    images = sorted(model(folder).images.values(), key=lambda image: image.name)
    return np.stack([image.cam_from_world().inverse().matrix() for image in images])


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


def test_seed_points_land_on_their_colours():
    folder = demo_scene(DemoOptions(), on_gpu=False)
    pixels, scene = photos(folder), model(folder)
    assert pixels.shape == (32, 96, 96, 3)
    assert 1000 <= len(scene.points3D) <= 1500
    points = np.stack([point.xyz for point in scene.points3D.values()])
    colors = np.stack([point.color for point in scene.points3D.values()]) / 255
    for image in scene.images.values():
        xy = image.camera.img_from_cam(image.cam_from_world() * points)
        inside = ((xy >= 0) & (xy < 96)).all(1)
        x, y = xy[inside].astype(int).T
        errors = np.abs(pixels[image.image_id - 1, y, x] - colors[inside]).max(1)
        assert np.quantile(errors, 0.3) < 0.03  # many of the points are hidden in any one view


def test_pose_noise_has_the_stated_size_and_spares_held_out_views():
    options = DemoOptions(**SMALL, pose_noise=0.02)
    folder = demo_scene(options, on_gpu=False)
    stated, true = stated_poses(folder), true_poses(options, on_gpu=False)[:, :3]
    np.testing.assert_allclose(stated[HELD_OUT], true[HELD_OUT], atol=1e-12)
    turns = Rotation.from_matrix(true[..., :3].mT @ stated[..., :3]).as_rotvec()
    np.testing.assert_allclose(turns[~HELD_OUT].std(0), 0.02)
    moves = (stated - true)[~HELD_OUT, :, 3] / np.linalg.norm(true[..., 3], axis=1).mean()
    np.testing.assert_allclose(moves.std(0), 0.02, rtol=0.1)
    np.testing.assert_array_equal(photos(folder), photos(demo_scene(DemoOptions(**SMALL), False)))


def test_exposure_has_the_stated_size_and_spares_held_out_views():
    clean = photos(demo_scene(DemoOptions(**SMALL), on_gpu=False))
    varied = photos(demo_scene(DemoOptions(**SMALL, exposure=0.3), on_gpu=False))
    np.testing.assert_array_equal(varied[HELD_OUT], clean[HELD_OUT])
    stops = 2.2 * np.log2(varied.mean((1, 2, 3)) / clean.mean((1, 2, 3)))[~HELD_OUT]
    assert stops.std() == pytest.approx(0.3, rel=0.15)
    assert stops.mean() == pytest.approx(0, abs=0.02)


def test_the_backdrop_fills_much_of_each_photo_and_gets_no_points():
    folder = demo_scene(DemoOptions(**SMALL, backdrop=True), on_gpu=False)
    plain = photos(demo_scene(DemoOptions(**SMALL), on_gpu=False))
    changed = (np.abs(photos(folder) - plain).max(3) > 0.02).mean((1, 2))
    assert changed.min() > 1 / 3 and changed.max() < 2 / 3
    points = np.stack([point.xyz for point in model(folder).points3D.values()])
    assert len(points) > 1000 and np.linalg.norm(points, axis=1).max() < 1.7


def test_an_unwritable_cache_is_a_message(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SPLATLAB_CACHE", str(tmp_path / "file"))
    with pytest.raises(SplatlabError, match="Set SPLATLAB_CACHE"):
        demo_scene(DemoOptions(**SMALL), on_gpu=False)


def test_racing_jobs_share_one_reproducible_scene(tmp_path, monkeypatch):
    options = DemoOptions(views=4, size=16, exposure=0.2, pose_noise=0.01)
    first = contents(demo_scene(options, on_gpu=False))
    monkeypatch.setenv("SPLATLAB_CACHE", str(tmp_path))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: contents(demo_scene(options, False)), range(3)))
    assert len(first) == 4 + 3
    assert results == [first] * 3
    assert sum(path.is_dir() for path in (tmp_path / "demo").iterdir()) == 1


@pytest.mark.parametrize(
    "bad", [{"views": 0}, {"size": 10**6}, {"exposure": -1}, {"pose_noise": float("nan")}]
)
def test_bad_options_are_named(bad):
    with pytest.raises(SplatlabError, match=next(iter(bad))):
        DemoOptions(**bad)


@pytest.mark.gpu
def test_the_gpu_traces_the_same_photos(tmp_path, monkeypatch):
    on_cpu = photos(demo_scene(DemoOptions(**SMALL), on_gpu=False))
    monkeypatch.setenv("SPLATLAB_CACHE", str(tmp_path))
    assert np.abs(photos(demo_scene(DemoOptions(**SMALL), on_gpu=True)) - on_cpu).mean() < 1e-3
