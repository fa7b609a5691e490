"""Nerfstudio's camera paths, and panoramas, of a splat file."""

import json
import math

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from splatlab.cli import main
from splatlab.geometry.upright import look_at
from tests.export.commands import psnr, stills
from tests.viewer.scenes import is_upright_and_framed, places, save_ply, snowman, splats

UP = np.array([0, 0, 1.0])
POSES = [look_at(np.array([x, -4, 1.0]), np.zeros(3), UP) * (1, -1, -1, 1) for x in (0, 1, 2)]


def camera_path(path, poses=POSES, **fields):
    frames = [{"camera_to_world": pose.ravel().tolist(), "fov": 50, "aspect": 1} for pose in poses]
    document = {"render_width": 64, "render_height": 48, "seconds": 0.25, "camera_path": frames}
    path.write_text(json.dumps(document | fields))
    return f"--cameras={path}"


@pytest.fixture
def ply(tmp_path):
    return save_ply(tmp_path / "a.ply", snowman())


def test_a_camera_path_equals_a_transforms_json_without_names(ply, tmp_path):
    frames = [{"transform_matrix": pose.tolist()} for pose in POSES]
    lens = {"w": 64, "h": 48, "fl_x": 24 / math.tan(math.radians(25))}
    (tmp_path / "t.json").write_text(json.dumps({**lens, "frames": frames}))
    expected = stills(ply, tmp_path / "a", f"--cameras={tmp_path / 't.json'}")
    assert len(expected) == 3 and is_upright_and_framed(expected[0])
    assert psnr(stills(ply, tmp_path / "b", camera_path(tmp_path / "p.json")), expected) > 50


def test_a_video_lasts_as_long_as_the_path_says(ply, tmp_path):
    assert main(["render", str(ply), camera_path(tmp_path / "p.json")]) == 0
    with pytest.importorskip("av").open(str(tmp_path / "a-cameras.mp4")) as file:
        assert (file.streams.video[0].average_rate, file.streams.video[0].frames) == (12, 3)


def test_a_nerfstudio_runs_coordinates_are_undone(ply, tmp_path):
    move = np.eye(4)
    move[:3] = np.column_stack([Rotation.from_rotvec((1, 2, 0)).as_matrix(), (3, 0, 1)])
    moved = move @ POSES
    moved[:, :3, 3] *= 0.2
    (tmp_path / "d.json").write_text(json.dumps({"transform": move[:3].tolist(), "scale": 0.2}))
    options = camera_path(tmp_path / "moved.json", moved), f"--dataparser={tmp_path / 'd.json'}"
    expected = stills(ply, tmp_path / "a", camera_path(tmp_path / "p.json"))
    assert psnr(stills(ply, tmp_path / "b", *options), expected) > 50


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"camera_type": "fisheye"}, "camera type fisheye"),
        ({"render_width": None}, '"render_width"'),
        ({"camera_path": [{"camera_to_world": [0] * 16, "fov": 50}]}, "frame 0 needs a rigid"),
    ],
)
def test_a_faulty_path_is_explained(ply, tmp_path, capsys, fields, message):
    assert main(["render", str(ply), camera_path(tmp_path / "p.json", **fields)]) == 1
    assert message in capsys.readouterr().err


def test_a_panorama_is_level_and_puts_each_direction_in_its_place(tmp_path):
    longitudes, latitudes = np.radians([(0, 45, -150), (0, 30, -60)])  # the second is on a seam
    level = np.cos(latitudes)
    ahead = np.column_stack([level * np.sin(longitudes), level * np.cos(longitudes)])
    means = 5 * np.column_stack([ahead, np.sin(latitudes)])
    ply = save_ply(tmp_path / "a.ply", splats(means, np.eye(3), 0.6))
    looking_down = look_at(np.zeros(3), np.array([0, 1, -0.5]), UP) * (1, -1, -1, 1)
    options = (camera_path(tmp_path / "p.json", [looking_down]), "--panorama", "--up=z")
    for out, more in (("a.jpg", ()), ("d.png", ("--depth",))):
        command = ["render", str(ply), *options, "--width=240", f"--out={tmp_path / out}", *more]
        assert main(command) == 0

    image = Image.open(tmp_path / "a.jpg")
    assert image.size == (240, 120) and b'ProjectionType="equirectangular"' in image.info["xmp"]
    expected = np.column_stack([0.5 + longitudes / (2 * np.pi), 0.5 - latitudes / np.pi])
    np.testing.assert_allclose(places(image), expected, atol=0.008)
    columns, rows = (expected * (240, 120)).astype(int).T
    np.testing.assert_allclose(np.load(tmp_path / "d.npy")[rows, columns], 5, rtol=0.03)
