from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from splatlab.data.order import in_counting_order
from splatlab.geometry.camera import Camera
from splatlab.geometry.upright import Upright
from splatlab.render import paths
from tests.geometry.test_upright import ORIGIN, UP, ring, rolled

UPRIGHT = Upright(UP, ORIGIN, np.hypot(4, 2))


def cameras_at(poses):
    return [Camera(40, 30, 50, 50, 20, 15, pose) for pose in poses]


def centers(cameras):
    return np.stack([camera.center for camera in cameras])


def test_an_orbit_goes_once_round_level_and_facing_the_focus():
    orbit = paths.orbit(cameras_at(ring()), UPRIGHT, 24)
    np.testing.assert_allclose([camera.cam_to_world for camera in orbit], ring(), atol=1e-9)


def test_an_orbit_keeps_to_the_side_that_was_seen():
    x, y, _ = centers(paths.orbit(cameras_at(ring(90)), UPRIGHT, 40)).T
    azimuths = np.degrees(np.arctan2(y, x))
    assert 0 < azimuths.min() < 15 and 70 < azimuths.max() < 90
    assert np.abs(azimuths - np.roll(azimuths, 1)).max() < 6  # also where it loops


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_photos_on_their_side_are_stood_up(degrees):
    poses = ring()
    steadied = paths.steadied(cameras_at([rolled(pose, degrees) for pose in poses]), UP)
    np.testing.assert_allclose([camera.cam_to_world for camera in steadied], poses, atol=1e-9)
    assert (steadied[0].width, steadied[0].height) == ((40, 30) if degrees == 180 else (30, 40))


def test_a_path_is_smooth_and_even_through_uneven_and_repeated_poses():
    keys = cameras_at([ring()[i] for i in (0, 1, 1, 2, 5, 6, 8, 8)])
    path = paths.through(keys, 4, 200)
    np.testing.assert_allclose(centers(path)[[0, -1]], centers(keys)[[0, -1]], atol=1e-9)
    assert np.linalg.norm(centers(path)[:, None] - centers(keys), axis=2).min(0).max() < 0.03
    moves = np.diff(centers(path), axis=0)
    speeds = np.linalg.norm(moves, axis=1)
    assert speeds.max() < 1.1 * speeds.min()
    assert np.linalg.norm(np.diff(moves, axis=0), axis=1).max() < 0.03 * speeds.mean()
    turns = Rotation.from_matrix([camera.cam_to_world[:3, :3] for camera in path])
    assert np.degrees((turns[:-1].inv() * turns[1:]).magnitude()).max() < 0.7


def test_a_path_can_zoom_or_stand_still():
    (wide,) = cameras_at(ring()[:1])
    zoom = paths.through([wide, replace(wide, fx=100, fy=100)], 4, 3)
    assert [camera.fy for camera in zoom] == pytest.approx([50, 75, 100])
    for keys in ([wide], [wide, wide]):
        np.testing.assert_array_equal(centers(paths.through(keys, 4, 2)), [wide.center] * 2)


def test_another_shape_of_frame_stretches_nothing():
    camera, points = Camera(40, 30, 50, 50, 18, 16, np.eye(4)), np.array([[1, 2, 9], [-3, 1, 8]])
    wanted = 2 * camera.project(points) + (20, 0)
    np.testing.assert_allclose(paths.framed(camera, 120, 60).project(points), wanted)


def test_names_are_in_counting_order():
    names = ["a/2.jpg", "a/10.jpg", "b/1.jpg"]
    assert in_counting_order(names[::-1]) == names


def test_a_closed_path_has_no_jolt_where_it_starts_again():
    keys = cameras_at(ring()[::6])
    places = centers(paths.through(keys, 4, 100, closed=True))
    steps = np.roll(places, -1, 0) - places
    np.testing.assert_allclose(places[0], keys[0].center, atol=1e-9)
    jolts = np.linalg.norm(steps - np.roll(steps, 1, 0), axis=1)
    assert jolts.max() < 0.15 * np.linalg.norm(steps, axis=1).min()
