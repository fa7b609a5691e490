import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from splatlab.geometry.camera import Camera
from splatlab.geometry.upright import find_upright, look_at

UP, ORIGIN = np.array([0.0, 0, 1]), np.zeros(3)
WORLD = Rotation.from_rotvec([0.7, -1.9, 0.4]).as_matrix()
GROUND = np.random.default_rng(0).uniform(-5, 5, (200, 3)) * (1, 1, 0.01)


def ring(degrees=360, height=2.0):
    angles = np.radians(np.linspace(0, degrees, 24, endpoint=False))
    return [look_at(np.array([4 * np.cos(a), 4 * np.sin(a), height]), ORIGIN, UP) for a in angles]


def rolled(pose, degrees):
    pose = pose.copy()
    pose[:3, :3] @= Rotation.from_euler("z", degrees, degrees=True).as_matrix()
    return pose


def facing_a_wall():
    eyes = [np.array([x, -6, z]) for x in np.linspace(-1, 1, 5) for z in (-0.5, 0, 0.5)]
    return [look_at(eye, eye + np.array([0, 1, 0]), UP) for eye in eyes]


def survey():
    """A drone that looks straight down, and turns round after each row."""
    eyes = [(x, y) for x in range(-3, 4, 2) for y in range(-3, 4, 2)]
    return [
        look_at(np.array([x, y, 9.0]), np.array([x, y, 0.0]), np.array([0, x % 4 - 2, 0]))
        for x, y in eyes
    ]


def room():
    return [look_at(pose[:3, 3] / 4, pose[:3, 3], UP) for pose in ring(height=0)]


def found(poses, points=GROUND):
    """As held by an unsteady hand, in a frame that is turned at random."""
    shakes = Rotation.from_rotvec(np.random.default_rng(1).normal(0, 0.02, (len(poses), 3)))
    cameras = []
    for pose, shake in zip(poses, shakes.as_matrix(), strict=True):
        moved = np.eye(4)
        moved[:3, :3], moved[:3, 3] = WORLD @ pose[:3, :3] @ shake, WORLD @ pose[:3, 3]
        cameras.append(Camera(40, 30, 40, 40, 20, 15, moved))
    up, focus, distance = find_upright(cameras, points @ WORLD.T)
    return np.degrees(np.arccos(min((WORLD.T @ up) @ UP, 1))), WORLD.T @ focus, distance


CAPTURES = {
    "orbit": ring(),
    "steep arc": ring(90, height=4),
    "from below": ring(height=-2),
    "forward": facing_a_wall(),
    "survey": survey(),
    "room": room(),
    "mixed": [rolled(pose, 90 * (i % 3 == 0)) for i, pose in enumerate(ring())],
    "all on one side": [rolled(pose, 90) for pose in ring()],
    "all on the other": [rolled(pose, -90) for pose in ring()],
}


@pytest.mark.parametrize("name", CAPTURES)
def test_up_and_focus(name):
    degrees, focus, _ = found(CAPTURES[name])
    assert degrees < 3
    assert np.linalg.norm(focus) < 0.6


def test_a_stray_camera_moves_nothing():
    stray = look_at(np.array([1e4, 0, 0]), np.array([1e4, 1, 1]), np.array([1, 0, 1]))
    degrees, focus, distance = found([*ring(), stray])
    assert degrees < 2
    assert np.linalg.norm(focus) < 0.2
    assert distance == pytest.approx(np.hypot(4, 2), rel=0.05)


def test_one_camera_and_no_points():
    up, focus, distance = find_upright([Camera(4, 4, 4, 4, 2, 2, np.eye(4))])
    np.testing.assert_allclose([up, focus], [[0, -1, 0], [0, 0, distance]], atol=0.01)


def test_looking_straight_down_is_still_a_rotation():
    rotation = look_at(UP, ORIGIN, UP)[:3, :3]
    np.testing.assert_allclose(rotation[:, 2], -UP)
    assert np.linalg.det(rotation) == pytest.approx(1)
