import json
import math

import numpy as np
import pytest

from splatlab.data import limits
from splatlab.data.lens import Lens
from splatlab.data.readers.transforms import read_camera_path, read_transforms
from splatlab.errors import SplatlabError
from tests.data.captures import (
    COLORS,
    NAMES,
    POINTS,
    assert_is_the_standard_scene,
    frames,
    intrinsics,
    load,
    names_of,
    ring,
    transforms,
    write_colmap,
    write_model,
    write_photos,
    write_transforms,
)

# Nerfstudio's map from COLMAP's world to its own.
APPLIED = np.array([[1.0, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0]])


def test_it_gives_the_same_cameras_as_colmap(tmp_path):
    scene = load(write_transforms(tmp_path))
    assert_is_the_standard_scene(scene, points=False)
    assert scene.points_are_random


def test_a_blender_scene_has_only_an_angle_and_split_files(tmp_path):
    for part, names in {"train": ["r_0", "r_1", "r_2"], "test": ["r_0"], "val": ["r_0"]}.items():
        write_photos(tmp_path / part, [f"{name}.png" for name in names])
        document = {"camera_angle_x": 2 * math.atan(0.5), "frames": frames(names, f"./{part}/")}
        (tmp_path / f"transforms_{part}.json").write_text(json.dumps(document))
    scene = load(tmp_path)
    assert intrinsics(scene.photos[0].camera) == pytest.approx((48, 32, 48, 48, 24, 16))
    assert names_of(scene, scene.train_ids) == ["train/r_0", "train/r_1", "train/r_2"]
    assert names_of(scene, scene.test_ids) == ["test/r_0"]
    assert len(load(tmp_path, test_every=0).train_ids) == 4
    assert intrinsics(load(tmp_path, downscale=2).photos[0].camera) == pytest.approx(
        (24, 16, 24, 24, 12, 8)
    )
    (tmp_path / "transforms_test.json").unlink()
    scene = load(tmp_path)
    assert names_of(scene, scene.test_ids) == ["val/r_0"]


def test_a_test_file_that_copies_the_training_file_is_no_split(tmp_path, caplog):
    for name in ("transforms_train.json", "transforms_test.json"):
        write_transforms(tmp_path, name=name)
    scene = load(tmp_path)
    assert (scene.train_ids, scene.test_ids) == ((1, 2, 3), (0,))
    assert "its split is ignored" in caplog.text


def test_nerfstudios_lists_are_the_split(tmp_path):
    lists = {
        "train_filenames": ["images/a.png", "images/b.png"],
        "val_filenames": ["./images/d.png"],
    }
    scene = load(write_transforms(tmp_path, transforms(**lists)))
    assert (scene.train_ids, scene.test_ids) == ((0, 1), (3,))
    assert "2 train, 1 held out, 1 set aside" in scene.summary()


def test_frame_values_come_before_root_values(tmp_path):
    document = transforms(k1=0.1)
    document["frames"][1] |= {"fl_x": 60, "cy": 15, "k1": 0}
    document["frames"][2] |= {"camera_angle_x": math.pi / 2, "k1": 0}
    first, second, third, _ = load(write_transforms(tmp_path, document)).photos
    assert first.source.lens.terms == (("k1", 0.1),)
    assert intrinsics(second.camera) == (48, 32, 60, 52, 23, 15)
    assert third.camera.fx == pytest.approx(24)


def test_a_focal_length_without_a_size_is_for_the_full_photos(tmp_path):
    write_photos(tmp_path / "images_2", size=(24, 16))
    (tmp_path / "transforms.json").write_text(json.dumps({"fl_x": 50, "frames": frames()}))
    assert intrinsics(load(tmp_path).photos[0].camera) == (24, 16, 25, 25, 12, 8)


@pytest.mark.parametrize(
    ("fields", "model", "params"),
    [
        ({"k1": 1, "k2": 2, "p1": 3, "p2": 4, "is_fisheye": False}, "OPENCV", [1, 2, 3, 4]),
        ({"distortion_params": [1, 2, 0, 0, 3, 4]}, "OPENCV", [1, 2, 3, 4]),
        ({"is_fisheye": True, "k1": 1, "k4": 4}, "OPENCV_FISHEYE", [1, 0, 0, 4]),
        ({"camera_model": "OPENCV_FISHEYE", "k3": 3}, "OPENCV_FISHEYE", [0, 0, 3, 0]),
        ({"model": "OPENCV_FISHEYE", "k3": 3}, "OPENCV_FISHEYE", [0, 0, 3, 0]),
        ({"is_fisheye": True, "k1": 0}, "PINHOLE", []),  # as Instant NGP reads it
        ({"camera_model": "FULL_OPENCV", "k3": 3, "k4": 4}, "FULL_OPENCV", [0] * 4 + [3, 4, 0, 0]),
    ],
)
def test_distortion_equals_colmaps_model(tmp_path, fields, model, params):
    shot = read_transforms(
        write_transforms(tmp_path, transforms(**fields)) / "transforms.json"
    ).shots[0]
    assert shot.lens == Lens.from_colmap(model, 48, 32, [50, 52, 23, 17, *params])


def test_k4_of_a_plain_lens_multiplies_as_in_nerfstudio_and_metashape(tmp_path):
    path = write_transforms(tmp_path, transforms(camera_model="OPENCV", k4=2)) / "transforms.json"
    x, _ = read_transforms(path).shots[0].lens.distort(np.array(23 + 25.0), np.array(17.0))
    assert x == pytest.approx(23 + 25 * (1 + 2 * 0.5**8))


def write_ply(path, points):
    header = ["ply", "format ascii 1.0", f"element vertex {len(points)}"]
    header += [f"property float {axis}" for axis in "xyz"]
    header += [f"property uint8 {color}" for color in ("red", "green", "blue")]
    rows = [" ".join(map(str, [*point, *rgb])) for point, rgb in zip(points, COLORS, strict=True)]
    path.write_text("\n".join([*header, "end_header", *rows]))


@pytest.mark.parametrize("with_ply", [True, False])
def test_nerfstudios_points_land_on_the_right_pixels(tmp_path, with_ply):
    document = transforms(applied_transform=APPLIED.tolist())
    for frame in document["frames"]:
        frame["transform_matrix"] = (APPLIED @ frame["transform_matrix"]).tolist()
    write_model(tmp_path / "colmap/sparse/0")
    if with_ply:
        write_ply(tmp_path / "sparse_pc.ply", POINTS @ APPLIED[:, :3].T)
        (tmp_path / "colmap/sparse/0/points3D.txt").unlink()
        document["ply_file_path"] = "sparse_pc.ply"
    scene = load(write_transforms(tmp_path, document))
    assert scene.reconstruction.name == "transforms.json"
    np.testing.assert_array_equal(scene.colors, COLORS)
    for photo, pose in zip(scene.photos, ring(4), strict=True):
        local = (POINTS - pose[:3, 3]) @ pose[:3, :3]
        expected = local[:, :2] / local[:, 2:] * (50, 52) + (23, 17)
        np.testing.assert_allclose(photo.camera.project(scene.points), expected, atol=1e-4)


def test_a_missing_point_cloud_is_reported(tmp_path, caplog):
    assert load(write_transforms(tmp_path, transforms(ply_file_path="gone.ply"))).points_are_random
    assert "gone.ply, which is missing" in caplog.text


def test_a_colmap_model_in_sparse_comes_before_the_json_file(tmp_path):
    write_transforms(write_colmap(tmp_path))
    assert load(tmp_path).reconstruction == tmp_path / "sparse/0"
    assert load(tmp_path, reconstruction="transforms.json").reconstruction.suffix == ".json"
    assert_is_the_standard_scene(load(tmp_path / "transforms.json"))


def test_a_realityscan_export_has_any_name_windows_paths_and_per_frame_lenses(tmp_path):
    lens = {key: value for key, value in transforms().items() if key != "frames"}
    lens |= {"camera_model": "SIMPLE_RADIAL", "is_fisheye": False, "k1": 0, "camera_angle_x": 0.9}
    listed = [lens | frame for frame in frames(folder="D:\\Scans\\Old mill\\images\\")]
    (tmp_path / "settings.json").write_text("{}")
    scene = load(write_transforms(tmp_path, {"aabb_scale": 16, "frames": listed}, "Old mill.json"))
    assert_is_the_standard_scene(scene, points=False)
    assert names_of(scene) == list(NAMES)
    write_transforms(tmp_path, name="other.json")
    with pytest.raises(SplatlabError, match=r"Old mill\.json, other\.json"):
        load(tmp_path)


def test_a_scale_in_the_rotation_is_removed(tmp_path):
    document = transforms()
    for frame in document["frames"]:
        frame["transform_matrix"] = (np.array(frame["transform_matrix"]) * [7, 7, 7, 1]).tolist()
    assert_is_the_standard_scene(load(write_transforms(tmp_path, document)), points=False)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace('"w"', '// a "note" [\n /* and { another */ "w"').encode(),
        lambda text: text.replace(": 50", ': "50.0"').replace("images/", "images//").encode(),
    ],
)
def test_json_as_people_save_it(tmp_path, rewrite):
    path = write_transforms(tmp_path) / "transforms.json"
    path.write_bytes(rewrite(path.read_text()))
    assert_is_the_standard_scene(load(tmp_path), points=False)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"transform_matrix": np.full((4, 4), np.nan).tolist()}, "nan is not a finite number"),
        ({"transform_matrix": np.diag([1, 1, -1, 1]).tolist()}, "mirrors or shears"),
        ({"transform_matrix": ring(1)[0].T.tolist()}, "is it transposed?"),
        ({"transform_matrix": list(range(16))}, "must be 3 or 4 rows"),
        ({"camera_angle_x": 60}, "not in radians"),
        ({"camera_model": "EQUIRECTANGULAR"}, "twice as wide as high, not 48×32"),
        ({"equirectangular": True}, "an equal-area map, which is not supported"),
        ({"orthographic": True}, "ORTHOGRAPHIC is not supported"),
        ({"ftheta_p0": 0}, "FTHETA is not supported"),
        ({"camera_model": "FISHEYE624", "distortion_params": [0] * 12}, "FISHEYE624 is not"),
        ({"fl_x": [1]}, 'in "fl_x"'),
    ],
)
def test_a_bad_frame_drops_only_its_photo(tmp_path, caplog, fields, cause):
    document = transforms()
    document["frames"][2] |= fields
    assert load(write_transforms(tmp_path, document)).skipped == ("images/c.png",)
    assert f"images/c.png: {tmp_path / 'transforms.json'}: " in caplog.text
    assert cause in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"frames": [\n{"a": -nan(ind)}]}', "line 2, column 7: not valid JSON"),
        ("[" * 100_000, "levels of nesting are more than the limit of 64"),
        ('{"w": 1, "w": 2}', "'w' is given twice"),
        ("[]", 'a list "frames"'),
        ('{"frames": []}', "lists no photos"),
        ('{"frames": [{}]}', r'frames\[0\]: expected an object with a "file_path"'),
        (json.dumps({"frames": frames()}), "no focal length"),
        (" " * 200_001, "bytes are more than the limit"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(limits, "MAX_JSON_BYTES", 200_000)
    (tmp_path / "transforms.json").write_text(text)
    with pytest.raises(SplatlabError, match=rf"transforms\.json.*{message}"):
        load(tmp_path)


def test_a_camera_path_needs_no_names(tmp_path):
    document = transforms(ply_file_path="gone.ply")
    del document["frames"][1]["file_path"]
    document["frames"][2]["file_path"] = "images/a.png"
    capture = read_camera_path(write_transforms(tmp_path, document) / "transforms.json")
    assert [shot.name for shot in capture.shots] == ["images/a.png", "0001", "0002", "images/d.png"]
