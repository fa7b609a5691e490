import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.captures import POINTS, load, look_at, ring, write_colmap


def moved(poses, scale, shift):
    poses = np.array(poses)
    poses[:, :3, 3] = poses[:, :3, 3] * scale + shift
    return list(poses)


def scene_of(root, poses, points=POINTS, **options):
    names = [f"{i:02}.png" for i in range(len(poses))]
    return load(write_colmap(root, names, poses=poses, points=points), test_every=0, **options)


def centers(scene):
    return np.array([photo.camera.center for photo in scene.photos])


def views_of_each_point(scene):
    counts = 0
    for camera in (photo.camera for photo in scene.photos):
        pixels = camera.project(scene.points)
        in_front = (scene.points - camera.center) @ camera.cam_to_world[:3, 2] > 0.01
        counts += in_front & ((pixels > -0.01) & (pixels < (48.01, 32.01))).all(1)
    return counts


def test_the_focus_is_the_origin_and_cameras_are_one_unit_from_it(tmp_path):
    poses = [
        look_at((7 + 5 * np.cos(a), 5 * np.sin(a), 2), (7, 0, 2)) for a in (0, 0.4, 3.14, 3.54)
    ]
    scene = scene_of(tmp_path, poses)
    np.testing.assert_allclose(scene.frame.origin, (7, 0, 2), atol=0.01)
    assert np.median(np.linalg.norm(centers(scene), axis=1)) == pytest.approx(1)
    assert (scene.frame.scale, scene.scale) == pytest.approx((1 / 5, 1.1), rel=0.01)


@settings(derandomize=True, max_examples=12, deadline=None, database=None)
@given(
    st.sampled_from([(1, (500_000, 4_000_000, 0)), (0.001, (0, 0, 0)), (1e6, (-3e6, 0, 1e5))]),
    st.integers(0, 2**32),
)
def test_shifting_and_scaling_the_input_changes_nothing(tmp_path_factory, change, seed):
    rng = np.random.default_rng(seed)
    poses = [look_at(rng.normal(0, 4, 3), rng.normal(0, 1, 3)) for _ in range(5)]
    scale, shift = change
    plain = scene_of(tmp_path_factory.mktemp("plain"), poses)
    other = scene_of(
        tmp_path_factory.mktemp("other"), moved(poses, *change), POINTS * scale + shift
    )
    np.testing.assert_allclose(other.points, plain.points, atol=1e-6)
    np.testing.assert_allclose(centers(other), centers(plain), atol=1e-8)
    assert other.scale == pytest.approx(plain.scale)


def test_a_stray_camera_moves_nothing_and_is_named(tmp_path, caplog):
    plain = scene_of(tmp_path / "plain", ring(6))
    assert not caplog.messages
    other = scene_of(tmp_path / "other", [*ring(6), look_at((10_000, 0, 0))])
    assert (other.scale, other.frame.scale) == pytest.approx((plain.scale, plain.frame.scale))
    np.testing.assert_allclose(other.points, plain.points, atol=1e-6)
    assert "Far from all other cameras" in caplog.text and "06.png" in caplog.text


def test_the_frame_ignores_downscale_split_and_missing_photos(tmp_path):
    first = load(write_colmap(tmp_path))
    (tmp_path / "images/d.png").unlink()
    second = load(tmp_path, downscale=2, test_every=3, val_every=2)
    np.testing.assert_array_equal(first.points, second.points)
    assert first.scale == second.scale


def nadir_grid():
    poses = np.tile(np.diag([1.0, -1, -1, 1]), (9, 1, 1))
    poses[:, :3, 3] = [(x, y, 80) for x in (-30, 0, 30) for y in (-30, 0, 30)]
    return list(poses)


def test_parallel_cameras_take_their_spread_as_the_unit(tmp_path):
    scene = scene_of(tmp_path, nadir_grid())
    np.testing.assert_allclose(scene.frame.origin, (0, 0, 80), atol=1e-9)
    assert (scene.frame.scale, scene.scale) == pytest.approx((1 / 30, 1.1 * 2**0.5))


@pytest.mark.parametrize("count", [1, 3])
def test_one_viewpoint_takes_its_unit_from_the_points(tmp_path, count):
    scene = scene_of(tmp_path, [look_at((40, 0, 0), (0, 10 * i, 0)) for i in range(count)])
    assert np.median(np.linalg.norm(scene.points, axis=1)) == pytest.approx(1)
    assert scene.scale == 1.1


def test_repeated_and_non_finite_points_are_dropped(tmp_path, caplog):
    bad = [(np.nan, 0, 0), (0, np.inf, 0), (0, 0, 1e300)]
    scene = scene_of(tmp_path, ring(4), [*POINTS, *bad, *POINTS[:5]])
    np.testing.assert_allclose(scene.frame.to_input(scene.points), POINTS, atol=1e-6)
    assert "Dropped 3 points" in caplog.text


@pytest.mark.parametrize("points", [[], [(1, 2, 3)] * 9, [(np.nan,) * 3] * 9])
@pytest.mark.parametrize("poses", [ring(4), nadir_grid(), ring(1)], ids=["ring", "nadir", "one"])
def test_without_usable_points_the_start_is_random_and_in_view(tmp_path, poses, points):
    scene = scene_of(tmp_path, poses, points, random_points=300)
    assert scene.points_are_random and scene.points.dtype == np.float32
    assert len(np.unique(scene.points, axis=0)) == len(scene.colors) == 300
    assert views_of_each_point(scene).min() >= 1
    again = load(tmp_path, test_every=0, random_points=300)
    np.testing.assert_array_equal(scene.points, again.points)


def test_a_random_start_surrounds_what_the_cameras_look_at(tmp_path):
    scene = scene_of(tmp_path, ring(8), [], random_points=2000)
    points = scene.frame.to_input(scene.points)
    assert np.linalg.norm(points.mean(0)) < 0.2
    assert (np.linalg.norm(points, axis=1) < 1.5).mean() > 0.15
