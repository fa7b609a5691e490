import shutil
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splatlab.errors import SplatlabError
from tests.data.captures import (
    LEFT_HALF,
    NAMES,
    PINHOLE,
    assert_is_the_standard_scene,
    decoded,
    frames,
    intrinsics,
    load,
    names_of,
    noise,
    save,
    transforms,
    write_colmap,
    write_model,
    write_photos,
    write_transforms,
)


@pytest.mark.parametrize(
    ("listed", "on_disk"),
    [
        ("{} my  photo.png", "{} my  photo.png"),
        ("{} caf\u00e9.png", "{} cafe\u0301.png"),
        ("{}\u5199\u771f.png", "{}\u5199\u771f.png"),
        ("left\\{}.png", "left/{}.png"),
        ("Left/{}x.PNG", "left/{}X.png"),
        ("{}.HEIC", "{}.png"),
        ("{}.v2.jpg", "{}.v2.tif"),
        ("{}.001", "{}.001.png"),
        ('"{} b.png"', "{} b.png"),
        ("images/{}.png", "{}.png"),
        ("C:\\Users\\me\\scan\\{}.png", "{}.png"),
        ("/gone/scan/images/{}.png", "{}.png"),
        ("../../scan/{}.png", "{}.png"),
    ],
)
def test_names_are_found_however_they_are_spelt(tmp_path, listed, on_disk):
    write_photos(tmp_path / "images", [on_disk.format(i) for i in range(4)])
    write_model(tmp_path / "sparse/0", [listed.format(i) for i in range(4)])
    scene = load(tmp_path)
    assert_is_the_standard_scene(scene)
    assert not any(name.startswith(("/", "..", "C:")) for name in names_of(scene))


def test_a_model_in_the_windows_code_page(tmp_path):
    path = write_colmap(tmp_path, [f"{i}\u00e9.png" for i in range(4)]) / "sparse/0/images.txt"
    path.write_bytes(path.read_text("utf-8").encode("cp1252"))
    assert_is_the_standard_scene(load(tmp_path))


def test_a_model_in_two_encodings_at_once(tmp_path):
    names = ["0\u00b0.png", "1\u00e9.png", "2\u5199.png", "3\u00c1.png"]
    path = write_colmap(tmp_path, names) / "sparse/0/images.txt"
    assert names_of(load(tmp_path)) == names
    path.write_bytes(b"# Caf\xe9 \x81\n" + path.read_bytes())
    assert_is_the_standard_scene(load(tmp_path))


words = st.text("abXY \u00e9\u00d6\u5199019._-#,", min_size=1, max_size=6).map(
    lambda text: f"p{text}q"
)


@settings(derandomize=True, max_examples=20, deadline=None, database=None)
@given(st.lists(words, min_size=4, max_size=4, unique_by=str.casefold), st.permutations(range(4)))
def test_photos_pair_by_name_in_any_order(tmp_path_factory, stems, order):
    root = tmp_path_factory.mktemp("names")
    write_photos(root / "images", [unicodedata.normalize("NFD", s.upper()) + ".png" for s in stems])
    write_model(root / "sparse/0", [f"{stems[i]}.jpg" for i in order])
    for index, name in enumerate(sorted(f"{stem}.jpg" for stem in stems)):
        np.testing.assert_array_equal(decoded(root, index)[1].rgb, noise(stems.index(name[:-4])))


def test_two_candidates_are_an_error_that_names_both(tmp_path):
    write_colmap(tmp_path)
    save(tmp_path / "images/a.jpg", noise(9))
    assert_is_the_standard_scene(load(tmp_path))  # an exact name is no guess
    write_model(tmp_path / "sparse/0", ["a", "b", "c", "d"])
    with pytest.raises(SplatlabError, match=r"images/a\.jpg or .*images/a\.png"):
        load(tmp_path)


def test_two_names_for_one_file_are_an_error(tmp_path):
    write_model(write_colmap(tmp_path) / "sparse/0", ["a.png", "a.jpg", "b.png"])
    with pytest.raises(SplatlabError, match=r"a\.png and a\.jpg both match"):
        load(tmp_path)


def test_rig_cameras_of_several_sizes_pair_by_relative_name(tmp_path):
    names = ["cam1/0.png", "cam0/1.png", "cam0/0.png", "cam1/1.png"]
    write_colmap(
        tmp_path, names, cameras=[PINHOLE, "2 PINHOLE 20 30 25 25 10 15"], camera_ids=[2, 1, 1, 2]
    )
    save(tmp_path / "images/cam1/0.png", noise(7, (20, 30)))
    (tmp_path / "images/cam1/1.png").rename(tmp_path / "images/1.png")
    save(tmp_path / "masks/cam0/0.png", LEFT_HALF)
    assert names_of(load(tmp_path)) == ["cam0/0.png", "cam0/1.png", "cam1/0.png"]
    first, (camera, third) = decoded(tmp_path, 0)[1], decoded(tmp_path, 2)
    np.testing.assert_array_equal(first.rgb, noise(2))
    np.testing.assert_array_equal(third.rgb, noise(7, (20, 30)))
    assert intrinsics(camera) == (20, 30, 25, 25, 10, 15)
    assert first.mask is not None and third.mask is None


def test_photos_in_the_root_or_in_a_folder_that_the_user_names(tmp_path):
    write_photos(write_model(tmp_path / "flat"))
    assert_is_the_standard_scene(load(tmp_path / "flat"))
    write_model(tmp_path / "apart")
    with pytest.raises(SplatlabError, match=r"data\.images=DIR"):
        load(tmp_path / "apart")
    assert_is_the_standard_scene(load(tmp_path / "apart", images="../flat"))


def test_a_deleted_photo_is_not_replaced_by_its_reduced_copy(tmp_path):
    write_photos(write_colmap(tmp_path) / "images_2", size=(24, 16))
    (tmp_path / "images/b.png").unlink()
    assert load(tmp_path).skipped == load(tmp_path, downscale=2).skipped == ("b.png",)
    shutil.rmtree(tmp_path / "images")
    (tmp_path / "images").mkdir()
    assert names_of(load(tmp_path)) == list(NAMES)


@pytest.mark.parametrize(
    "name",
    [
        "masks/a.png",
        "masks/a.jpg.png",
        "masks/a.jpg.mask.png",
        "masks/a_mask.png",
        "Masks_2/A.JPG",
        "mask/a.png",
        "images/a.jpg.mask.png",
        "images/a_mask.png",
    ],
)
def test_masks_are_found_by_each_tools_name(tmp_path, name):
    write_colmap(tmp_path, ["a.jpg", "b.jpg"])
    save(tmp_path / name, LEFT_HALF * np.uint8(255))
    np.testing.assert_array_equal(decoded(tmp_path)[1].mask, LEFT_HALF)
    assert decoded(tmp_path, 1)[1].mask is None
    assert "1 photo masked" in load(tmp_path).summary()
    assert decoded(tmp_path, masks=False)[1].mask is None


def test_instant_ngps_masks_mark_what_to_ignore(tmp_path):
    save(write_transforms(tmp_path) / "images/dynamic_mask_a.png", LEFT_HALF)
    np.testing.assert_array_equal(decoded(tmp_path)[1].mask, ~LEFT_HALF)


@pytest.mark.parametrize("folder", ["images/", "../{0.name}/images/", "{0}/images/"])
def test_a_photo_is_never_its_own_mask(tmp_path, folder):
    write_transforms(tmp_path, transforms(frames=frames(folder=folder.format(tmp_path))))
    save(tmp_path / "masks/b.png", LEFT_HALF)
    assert [photo.source.has_mask for photo in load(tmp_path).photos] == [False, True, False, False]


def test_mask_path_wins_and_must_exist(tmp_path, caplog):
    document = transforms()
    document["frames"][0]["mask_path"] = "people\\first.png"
    document["frames"][1]["mask_path"] = "people\\gone.png"
    save(write_transforms(tmp_path, document) / "people/first.png", LEFT_HALF)
    save(tmp_path / "masks/a.png", ~LEFT_HALF)
    np.testing.assert_array_equal(decoded(tmp_path)[1].mask, LEFT_HALF)
    assert "images/b.png: its mask_path is not found" in caplog.text
    assert len(load(tmp_path, masks=False).photos) == 4


def test_two_masks_are_an_error_and_unmatched_masks_a_warning(tmp_path, caplog):
    save(write_colmap(tmp_path) / "masks/frame_0.png", LEFT_HALF)
    load(tmp_path)
    assert "masks is named after a photo" in caplog.text
    for name in ("a.png", "a.png.png"):
        save(tmp_path / "masks" / name, LEFT_HALF)
    with pytest.raises(SplatlabError, match=r"masks/a\.png or .*masks/a\.png\.png"):
        load(tmp_path)


def test_a_broken_link_is_a_missing_photo(tmp_path):
    (write_colmap(tmp_path) / "images/b.png").unlink()
    (tmp_path / "images/b.png").symlink_to("gone.png")
    assert load(tmp_path).skipped == ("b.png",)
