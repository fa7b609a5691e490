import numpy as np
import pytest
import torch

from splatlab.geometry.camera import Camera
from splatlab.splats.clearance import clear_balls, keep_clear
from tests.splats.test_strategies import make_state


def cameras_at(xs):
    """In a row, looking along +z."""
    poses = np.tile(np.eye(4), (len(xs), 1, 1))
    poses[:, 0, 3] = xs
    return [Camera(8, 8, 8.0, 8.0, 4.0, 4.0, pose) for pose in poses]


def wall(z):
    return np.array([(x, 0, z) for x in np.linspace(-9, 9, 1801)])


def middle(balls):
    return balls[balls[:, 0] == 0]


def test_a_ball_reaches_the_fourth_nearest_camera():
    balls = clear_balls(cameras_at(range(-3, 4)), wall(100), 0.5)
    np.testing.assert_allclose(middle(balls), [[0, 0, 0, 2], [0, 0, 2, 2]])


def test_balls_keep_away_from_a_surface_but_not_from_stray_points():
    points = np.concatenate([wall(2), [[0, 0, 0.1], [0, 0.1, 0]]])
    balls = clear_balls(cameras_at(range(-3, 4)), points, 0.5)
    np.testing.assert_allclose(middle(balls), [[0, 0, 0, 1], [0, 0, 1, 0.5]], atol=0.01)


def test_the_views_of_a_panorama_count_as_one_camera():
    many, once = (clear_balls(cameras_at([-1, 0, 1] * n), wall(100), 0.5) for n in (6, 1))
    np.testing.assert_array_equal(many, once)


@pytest.mark.parametrize(("xs", "share"), [([0], 0.5), ([0, 1, 2], 0)])
def test_one_camera_or_no_share_leaves_only_the_centres(xs, share):
    balls = clear_balls(cameras_at(xs), wall(5)[:1], share)
    np.testing.assert_array_equal(balls, [[x, 0, 0, 0] for x in xs])


def test_splats_in_a_ball_vanish_and_only_those_that_loom_over_one_shrink():
    params = make_state([0.5] * 4, [1.0] * 4).params
    params.means[:] = torch.tensor([[0.0, 0, 2], [10, 2, 0], [0, 0, 50], [0, 0.5, 0]])
    params.log_scales[0, 0] = -5
    keep_clear(params, torch.tensor([[0.0, 0, 0, 1], [10, 0, 0, 0]]), 0.3, use_cuda=False)
    expected = torch.tensor([[torch.e**-5, 0.3, 0.3], [0.6] * 3, [1.0] * 3])
    torch.testing.assert_close(params.log_scales[:3].exp(), expected)
    assert params.logit_opacities.sigmoid().tolist() == pytest.approx([0.5, 0.5, 0.5, 0], abs=1e-4)
