import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from splatlab.checkpoint import train_photo_names
from splatlab.config.schema import DataConfig
from splatlab.data.decode import decode
from splatlab.data.load import load_scene
from splatlab.errors import SplatlabError
from splatlab.training.scenes import find_scene
from tests.data.captures import (
    NAMES,
    POINTS,
    frames,
    load,
    look_at,
    noise,
    ring,
    save,
    transforms,
    write_colmap,
    write_transforms,
)
from tests.data.readers.test_transforms import write_ply


def test_a_sound_scene_gets_no_warning(tmp_path, caplog):
    save(write_colmap(tmp_path) / "masks/a.png", noise(0, (96, 64)))
    load(tmp_path)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("points", "cause"),
    [
        (POINTS + np.array([5e5, 4e6, 0]), "in other coordinates"),
        (POINTS + np.array([0, 0, 30]), "No camera sees any of the points"),
    ],
)
def test_points_that_the_photos_do_not_show_give_a_random_start(tmp_path, caplog, points, cause):
    scene = load(write_colmap(tmp_path, points=points))
    assert scene.points_are_random and cause in caplog.text
    assert scene.frame.scale == pytest.approx(1 / 4, rel=0.25)


def test_points_in_other_units_are_not_silently_a_tripod(tmp_path, caplog):
    load(write_colmap(tmp_path, points=POINTS * 1e5))
    assert "count as one viewpoint" in caplog.text


@pytest.mark.parametrize(("folder", "kind"), [("masks", "mask"), ("images", "photo")])
def test_files_from_before_undistortion_are_named(tmp_path, caplog, folder, kind):
    save(write_colmap(tmp_path) / folder / "b.png", noise(9, (51, 34)))
    load(tmp_path)
    assert f"1 {kind}, such as" in caplog.text and "51×34 for a PINHOLE camera" in caplog.text


@pytest.mark.parametrize("same", ["pixels", "pose"])
def test_a_held_out_photo_that_repeats_a_training_photo_is_named(tmp_path, caplog, same):
    poses = ring(4)
    if same == "pose":  # as SfM places a second copy
        poses[2] = look_at(poses[0][:3, 3] + 2e-4)
    write_colmap(tmp_path, poses=poses)
    if same == "pixels":
        shutil.copy(tmp_path / "images/a.png", tmp_path / "images/c.png")
    load(tmp_path)
    assert "too high: a.png = c.png." in caplog.text


def test_poses_in_other_axes_are_named_without_points_too(tmp_path, caplog):
    load(write_transforms(tmp_path))
    assert not caplog.messages
    opencv = [f | {"transform_matrix": p.tolist()} for f, p in zip(frames(), ring(4), strict=True)]
    load(write_transforms(tmp_path, transforms(frames=opencv)))
    assert "The cameras face away from one point" in caplog.text


@pytest.mark.parametrize("center", [(0.5, 0.5), (96, 64)])
def test_a_principal_point_in_other_units_is_named(tmp_path, caplog, center):
    load(write_transforms(tmp_path, transforms(cx=center[0], cy=center[1])))
    assert "The principal point of 4 photos" in caplog.text


@pytest.mark.parametrize(("name", "kept"), [("masks/b.png", 255), ("images/dynamic_mask_b.png", 0)])
@pytest.mark.parametrize(("side", "warns"), [(2, True), (6, False)])
def test_masks_that_keep_almost_nothing(tmp_path, caplog, name, kept, side, warns):
    mask = np.full((32, 48), 255 - kept, np.uint8)
    mask[:side, :side] = kept
    save(write_colmap(tmp_path) / name, mask)
    load(tmp_path)
    assert ("The masks keep under 0.5% of 1 photo (b.png)" in caplog.text) == warns


def test_masks_that_hide_everything(tmp_path, caplog):
    black = np.zeros((32, 48), np.uint8)
    save(write_colmap(tmp_path) / "masks/b.png", black)
    save(tmp_path / "images/c.png", black)
    load(tmp_path)
    assert "hide every pixel of 1 photo (b.png)" in caplog.text
    assert "Nothing shows in 1 photo (c.png)" in caplog.text
    for name in NAMES:
        save(tmp_path / "masks" / name, black)
    with pytest.raises(SplatlabError, match="nothing can be learnt"):
        load(tmp_path)


def test_a_turned_photo_is_named(tmp_path, caplog):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save(write_colmap(tmp_path) / "images/b.png", noise(1, (32, 48)), exif=exif)
    load(tmp_path)
    assert "Turned 1 photo (b.png) upright" in caplog.text


def test_absent_test_photos_fall_back_on_test_every(tmp_path, caplog):
    write_transforms(tmp_path, transforms(test_filenames=["images/d.png"]))
    (tmp_path / "images/d.png").unlink()
    assert load(tmp_path).test_ids == (0,) and "data.test_every=8 applies" in caplog.text
    for name in "bc":
        (tmp_path / f"images/{name}.png").unlink()
    assert load(tmp_path).test_ids == () and "No photo is held out" in caplog.text


@pytest.mark.parametrize("has_points", [True, False])
@pytest.mark.parametrize(
    ("stored", "depth", "warning"),
    [(5000, 5, None), (5, 5, "data.depth_unit=1, which is used"), (5e5, 500, "times the dist")],
)
def test_the_depth_unit_is_nerfstudios_and_is_checked(
    tmp_path, caplog, has_points, stored, depth, warning
):
    listed = [frame | {"depth_file_path": "depth.npy"} for frame in frames()]
    np.save(
        write_transforms(tmp_path, transforms(frames=listed)) / "depth",
        np.full((8, 12), 1.0 * stored),
    )
    if has_points:
        write_ply(tmp_path / "sparse_pc.ply", POINTS)
    scene = load(tmp_path, depths=True)
    np.testing.assert_allclose(
        decode(scene.photos[0].source).depth / scene.frame.scale, depth, 1e-5
    )
    assert warning in caplog.text if warning else not caplog.messages


def test_a_run_of_the_first_release_keeps_its_photos(tmp_path):
    first, bad, third, test = frames()
    fields = {"frames": [first, bad | {"is_bad": True}, third], "test_frames": [test]}
    write_transforms(tmp_path, transforms(camera_model="OPENCV_FISHEYE", fl_x=22, **fields))
    data = DataConfig(str(tmp_path), random_points=10)
    names = ["images/b.png", "images/c.png"]
    saved = SimpleNamespace(train_photos=names, frame=load_scene(data, as_released=True).frame)
    assert train_photo_names(find_scene(data, torch.device("cpu"), saved)) == names
    assert train_photo_names(find_scene(data, torch.device("cpu"), None))[0] == "images/a.png.00"
