import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from splatlab.errors import SplatlabError
from splatlab.geometry.alignment import Similarity, align_cameras
from tests.geometry.pose_error import pose_error

MOVE = Similarity(Rotation.from_rotvec([2, -1, 0.5]).as_matrix(), np.array([5e5, -4, 1]), 3.0)


def cameras(count, extent=(1, 1, 1)):
    rng = np.random.default_rng(0)
    poses = np.tile(np.eye(4), (count, 1, 1))
    poses[:, :3, :3] = Rotation.from_quat(rng.normal(size=(count, 4))).as_matrix()
    poses[:, :3, 3] = rng.normal(size=(count, 3)) * extent + 0.1
    return poses


def test_a_moved_camera_sees_moved_points_in_the_same_direction():
    pose, point = cameras(1)[0], np.array([0.3, -2, 1])
    moved_point = MOVE.scale * MOVE.rotation @ point + MOVE.translation
    before = np.linalg.solve(pose, [*point, 1])[:3]
    after = np.linalg.solve(MOVE.apply(pose), [*moved_point, 1])[:3]
    np.testing.assert_allclose(after, MOVE.scale * before, atol=1e-8)


@pytest.mark.parametrize(
    "count, extent", [(20, (1, 1, 1)), (20, (1, 1, 0)), (20, (1, 0, 0)), (2, (1, 1, 1))]
)
def test_a_similarity_is_recovered(count, extent):
    source = cameras(count, extent)
    found = align_cameras(source, MOVE.apply(source))
    np.testing.assert_allclose(found.rotation, MOVE.rotation, atol=1e-9)
    np.testing.assert_allclose(found.translation, MOVE.translation, atol=1e-8)
    assert found.scale == pytest.approx(MOVE.scale)


@pytest.mark.parametrize("count", [1, 7])
def test_cameras_in_one_place_keep_their_scale(count):
    source = cameras(count, (0, 0, 0))
    found = align_cameras(source, MOVE.apply(source))
    assert found.scale == 1
    np.testing.assert_allclose(found.apply(source), MOVE.apply(source), atol=1e-8)


def test_mirrored_centres_still_give_a_rotation():
    source = cameras(20)
    target = cameras(40)[20:]
    target[:, :3, 3] = -source[:, :3, 3]
    found = align_cameras(source, target)
    assert np.linalg.det(found.rotation) == pytest.approx(1)
    assert found.scale > 0


def test_pose_error_measures_noise_and_ignores_the_frame():
    true = cameras(2000)
    axes = np.random.default_rng(1).normal(size=(2, 2000, 3))
    axes /= np.linalg.norm(axes, axis=-1, keepdims=True)
    noisy = true.copy()
    noisy[:, :3, 3] += 0.02 * axes[0]
    noisy[:, :3, :3] @= Rotation.from_rotvec(1.5 * axes[1], degrees=True).as_matrix()
    assert pose_error(MOVE.apply(noisy), true) == pytest.approx((0.02, 1.5), rel=0.01)
    assert pose_error(MOVE.apply(true), true) == pytest.approx((0, 0), abs=1e-8)


def test_bad_sets_are_refused():
    for source, target in [(cameras(2), cameras(3)), (cameras(1)[:0],) * 2]:
        with pytest.raises(SplatlabError, match="shapes"):
            align_cameras(source, target)
    with pytest.raises(SplatlabError, match="not finite"):
        align_cameras(cameras(2) * np.nan, cameras(2))
