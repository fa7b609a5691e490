import json

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from splatlab.errors import SplatlabError
from tests.data.captures import (
    LEFT_HALF,
    NAMES,
    POINTS,
    assert_is_the_standard_scene,
    decoded,
    frames,
    load,
    names_of,
    noise,
    ring,
    save,
    transforms,
    write_colmap,
    write_model,
    write_photos,
    write_transforms,
)
from tests.data.readers.test_transforms import write_ply


@pytest.mark.parametrize("place", ["sparse/0/points3D.ply", "sparse_pc.ply"])
def test_a_placeholder_point_does_not_hide_the_cloud(tmp_path, place):
    write_ply(write_colmap(tmp_path, points=[(0, 0, 0)]) / place, POINTS)
    assert_is_the_standard_scene(load(tmp_path))


def test_a_cloud_of_another_name_is_named_and_can_be_chosen(tmp_path, caplog):
    write_ply(write_transforms(tmp_path) / "lidar.ply", POINTS)
    assert load(tmp_path).points_are_random and "lidar.ply is not used" in caplog.text
    assert_is_the_standard_scene(load(tmp_path, points="lidar.ply"))


def test_a_splat_file_as_the_cloud_keeps_its_colours(tmp_path):
    names = ["x", "y", "z", "f_dc_0", "f_dc_1", "f_dc_2"]
    lines = ["ply", "format ascii 1.0", "element vertex 12"]
    lines += [*(f"property float {name}" for name in names), "end_header"]
    lines += [f"{x} {y} {z} 1 0 -9" for x, y, z in POINTS]
    (write_transforms(tmp_path) / "points3d.ply").write_text("\n".join(lines))
    assert (load(tmp_path).colors == (199, 128, 0)).all()


def test_a_model_beside_the_json_file_gives_its_points_in_that_files_coordinates(tmp_path, caplog):
    turn, poses = Rotation.from_rotvec([1, 2, 0.5]).as_matrix(), np.array(ring(4))
    poses[:, :3] = turn @ poses[:, :3]
    poses[:, :3, 3] = 3 * poses[:, :3, 3] + 7
    write_model(tmp_path / "colmap_text", poses=list(poses), points=3 * POINTS @ turn.T + 7)
    assert_is_the_standard_scene(load(write_transforms(tmp_path)))
    write_model(tmp_path / "colmap_text", poses=list(poses[[1, 0, 2, 3]]))
    assert load(tmp_path).points_are_random and "has other cameras than" in caplog.text


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("sparse/0/test.txt", "b.png\r\n\r\nD.JPG\r\n"),
        ("sparse/test.txt", "b.png\nd.png"),
        ("val.txt", "b.png\nd.png"),
        ("test_list.txt", "\ufeffb\nd\n"),
        ("train_test_lists.json", '{"train": ["a.png", "c.png"], "test": ["b.png", "d.png"]}'),
    ],
)
def test_a_list_of_test_photos_is_the_split(tmp_path, file, text):
    (write_colmap(tmp_path) / file).write_text(text, encoding="utf-8")
    scene = load(tmp_path)
    assert (scene.train_ids, scene.test_ids) == ((0, 2), (1, 3))


def test_a_list_finds_names_whose_accents_are_encoded_otherwise(tmp_path):
    scene = write_colmap(tmp_path, ("a.png", "b é.png", "c.png", "d.png"))
    test = ["b\N{NO-BREAK SPACE}e\N{COMBINING ACUTE ACCENT}.png", " d.png "]
    (scene / "train_test_lists.json").write_text(json.dumps({"test": test}))
    assert load(scene).test_ids == (1, 3)


def test_a_list_of_training_photos_leaves_the_others_out(tmp_path):
    (write_colmap(tmp_path) / "train.txt").write_text("a.png\nb.png")
    (tmp_path / "test.txt").write_text("c.png")
    scene = load(tmp_path)
    assert (scene.train_ids, scene.test_ids) == ((0, 1), (2,))


@pytest.mark.parametrize(
    ("file", "said"),
    [
        ("brandenburg.tsv", "No split is read from brandenburg.tsv"),
        ("splits/test.txt", "No split is read from splits"),
        ("test_images.txt", "No split is read from test_images.txt"),
        ("test.txt", "test.txt names none of the photos"),
        ("images/a.png.alpha.png", "not used: a.png.alpha.png"),
        ("images/rays_a.dat", "not used: rays_a.dat"),
        ("images/e.png", "has no camera for 1 photo: e.png"),
        ("sky_masks/a.png", "Not used as masks: sky_masks"),
        ("depths/a.png", "data.depths=true would load"),
        ("dense/fused.ply", "has no points, and dense/fused.ply is not used"),
        ("scan.laz", "has no points, and scan.laz is not used"),
    ],
)
def test_a_side_file_that_is_not_read_is_named(tmp_path, caplog, file, said):
    caplog.set_level("INFO", "splatlab")
    (write_colmap(tmp_path, points=POINTS[:0]) / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    load(tmp_path)
    assert len(caplog.messages) == 1 and said in caplog.text


def test_what_a_model_lacks_of_the_json_file_beside_it_is_named(tmp_path, caplog):
    load(write_transforms(write_colmap(tmp_path), transforms(test_filenames=["images/c.png"])))
    assert "uses that file, with its test_filenames" in caplog.text


def test_the_folder_of_photos_is_no_scene_but_points_to_it(tmp_path):
    with pytest.raises(SplatlabError, match="The folder above it has cameras"):
        load(write_colmap(tmp_path) / "images")


def test_a_key_that_is_not_read_is_named(tmp_path, caplog):
    load(write_transforms(tmp_path, transforms(aabb_scale=16, rolling_shutter=[0, 0, 0])))
    assert not caplog.messages
    document = transforms(rolling_shutter=[0, 0, 1], model="BROWN")
    document["frames"][1]["camera_linear_velocity"] = [0, 1, 0]
    load(write_transforms(tmp_path, document))
    assert "does not use: camera_linear_velocity, model, rolling_shutter." in caplog.text


@pytest.mark.parametrize(("key", "level"), [("white_transparent", 255), ("black_transparent", 0)])
def test_instant_ngps_transparent_colours(tmp_path, key, level):
    write_transforms(tmp_path, transforms(**{key: True}))
    save(tmp_path / "images/a.png", np.where(LEFT_HALF[..., None], level, noise(0)).astype("u1"))
    np.testing.assert_array_equal(decoded(tmp_path)[1].alpha, 255 * ~LEFT_HALF)


def write_scannetpp(root, photos, masks, cameras):
    listed = [
        frame | {"mask_path": frame["file_path"], "is_bad": frame["file_path"] == "b.png"}
        for frame in frames(folder="")
    ]
    write_photos(root / photos)
    for name in NAMES:
        save(root / masks / name, np.array(LEFT_HALF))
    (root / cameras).parent.mkdir()
    (root / cameras).write_text(json.dumps(transforms(frames=listed[:3], test_frames=listed[3:])))


@pytest.mark.parametrize("path", ["", "dslr", "dslr/nerfstudio", "dslr/nerfstudio/transforms.json"])
def test_a_scannetpp_scene_loads_with_its_split_masks_and_points(tmp_path, caplog, path):
    root = tmp_path / "dslr"
    write_scannetpp(root, "resized_images", "resized_anon_masks", "nerfstudio/transforms.json")
    write_model(root / "colmap")
    scene = load(tmp_path / path)
    assert names_of(scene, scene.train_ids) == ["a.png", "c.png"]
    assert names_of(scene, scene.test_ids) == ["d.png"]
    assert "Skipped 1 of 4" in caplog.text and '"is_bad"' in caplog.text
    assert "3 photos masked" in scene.summary() and not scene.points_are_random


def test_a_json_file_in_a_sibling_folder_reaches_its_photos_and_masks(tmp_path):
    write_scannetpp(tmp_path, "photos", "cover", "poses/transforms.json")
    chosen = {"reconstruction": "poses/transforms.json"}
    with pytest.raises(SplatlabError, match=r"data\.images=DIR .* try cover, photos"):
        load(tmp_path, **chosen)
    for options in ({"images": "photos"}, {"images": "../photos", "mask_folder": "cover"}):
        np.testing.assert_array_equal(decoded(tmp_path, **chosen, **options)[1].mask, LEFT_HALF)


def test_llff_poses_load_alone(tmp_path):
    rows = []
    for pose in ring(4):
        right, down, forward, center = pose[:3].T
        rows.append([*np.column_stack([down, right, -forward, center, (64, 96, 100)]).flat, 4, 6])
    np.save(tmp_path / "poses_bounds.npy", rows)
    write_photos(tmp_path / "images_2")
    scene = load(tmp_path)
    for photo, pose in zip(scene.photos, ring(4), strict=True):
        np.testing.assert_allclose(photo.camera.cam_to_world[:3, :3], pose[:3, :3], atol=1e-9)
        np.testing.assert_allclose(scene.frame.to_input(photo.camera.center), pose[:3, 3])
        assert (photo.camera.fx, photo.camera.cx, photo.camera.cy) == (50, 24, 16)
    assert np.linalg.norm(scene.frame.to_input(scene.points), axis=1).max() < 3.7  # in the bounds
    (tmp_path / "images_2/b.png").unlink()
    with pytest.raises(SplatlabError, match=r"4 poses and no names.* not 3"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("files", "converter"),
    [
        (["keyframes/images/1.jpg", "mesh_info.json"], "polycam"),
        (["rgb/0.jpg", "metadata.json"], "record3d"),
        (["rgbd/0.jpg", "metadata"], "record3d"),
    ],
)
def test_a_raw_export_is_refused_with_its_converter(tmp_path, files, converter):
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    with pytest.raises(SplatlabError, match=f"ns-process-data {converter}"):
        load(tmp_path)
