import logging
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from splatlab.data import limits
from splatlab.data.readers.colmap import read_colmap
from splatlab.errors import SplatlabError
from tests.data.captures import (
    NAMES,
    PINHOLE,
    assert_is_the_standard_scene,
    edit,
    import_pycolmap,
    load,
    names_of,
    ring,
    to_binary,
    write_colmap,
    write_model,
    write_photos,
)

LUND_DOOR = Path(__file__).resolve().parents[4] / "shared/scenes/lund-door"


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("place", ["sparse/0", "sparse", "colmap/sparse/0", "."])
def test_every_place_and_form_gives_the_same_scene(tmp_path, place, binary):
    write_photos(tmp_path / "images")
    write_model(tmp_path / place)
    if binary:
        to_binary(tmp_path / place)
        assert (tmp_path / place / "frames.bin").exists()
    assert_is_the_standard_scene(load(tmp_path))
    assert_is_the_standard_scene(load(tmp_path / place))


@pytest.mark.skipif(not LUND_DOOR.is_dir(), reason="the lund-door capture is absent")
@pytest.mark.parametrize("binary", [False, True])
def test_a_real_model_reads_as_pycolmap_reads_it(tmp_path, binary):
    expected = import_pycolmap().Reconstruction(LUND_DOOR / "sparse/0")
    expected.write_binary(tmp_path)
    capture = read_colmap(tmp_path if binary else LUND_DOOR / "sparse/0", LUND_DOOR)
    assert len(capture.shots) == expected.num_images() == 12
    for shot in capture.shots:
        image = expected.find_image_with_name(shot.name)
        # COLMAP leaves the file's six-digit quaternions unnormalised.
        np.testing.assert_allclose(
            shot.cam_to_world[:3], image.cam_from_world().inverse().matrix(), atol=1e-4
        )
        lens = shot.lens
        assert [lens.fx, lens.cx, lens.cy, lens.terms[0][1]] == list(image.camera.params)
    rows = sorted((*point.xyz, *point.color) for point in expected.points3D.values())
    assert sorted(map(tuple, np.hstack(capture.points))) == rows


def test_a_rig_of_two_cameras_has_pycolmaps_poses(tmp_path):
    pycolmap = import_pycolmap()
    options = pycolmap.SyntheticDatasetOptions(
        num_rigs=1, num_cameras_per_rig=2, num_frames_per_rig=3
    )
    expected = pycolmap.synthesize_dataset(options)
    for write in (expected.write_text, expected.write_binary):
        write(tmp_path)
        shots = read_colmap(tmp_path, tmp_path).shots
        assert len(shots) == 6
        for shot in shots:
            pose = expected.find_image_with_name(shot.name).cam_from_world().inverse().matrix()
            np.testing.assert_allclose(shot.cam_to_world[:3], pose, atol=1e-12)


def test_the_largest_model_is_chosen_and_named(tmp_path, caplog):
    names = [f"{i}.png" for i in range(10)]
    write_photos(tmp_path / "images", names)
    write_model(tmp_path / "sparse/0", names[:2])
    write_model(tmp_path / "sparse/1", names)
    with caplog.at_level(logging.INFO):
        assert len(load(tmp_path).photos) == 10
    assert f"Using {tmp_path / 'sparse/1'}" in caplog.text
    assert len(load(tmp_path, reconstruction="sparse/0").photos) == 2


def without_keypoints(replacement):
    return lambda text: "".join(
        replacement if line.startswith("0.5 7.25") else line for line in text.splitlines(True)
    )


TEXT_FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "doubled cr": lambda text: text.replace("\n", "\r\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "comments": lambda text: text.replace("\n", "\n  # a note\n"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "no last newline": lambda text: text.rstrip(),
    "blank POINTS2D": without_keypoints("\n"),
    "absent POINTS2D": without_keypoints(""),
    "error -1": lambda text: text.replace(" 0.5 1 ", " -1 1 "),
    "error -nan(ind)": lambda text: text.replace(" 0.5 1 ", " -nan(ind) 1 "),
    "no tracks": lambda text: "\n".join(line.split(" 0.5 1 ")[0] for line in text.split("\n")),
    "sizes as floats": lambda text: text.replace("48 32", "48.0 32.0"),
    "utf-16": lambda text: text.encode("utf-16"),
}


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_text_as_other_tools_write_it(tmp_path, form):
    changed = False
    for file in write_colmap(tmp_path).glob("sparse/0/*"):
        before, after = file.read_bytes(), TEXT_FORMS[form](file.read_text())
        file.write_bytes(after if isinstance(after, bytes) else after.encode())
        changed |= before != file.read_bytes()
    assert changed
    assert_is_the_standard_scene(load(tmp_path))


def test_names_of_numbers_are_not_taken_for_keypoints(tmp_path):
    names = ["2024 01 05 a.png", "2024 01 05 b.png", "3", "4"]
    write_photos(tmp_path / "images", [*names[:2], "3.png", "4.png"])
    write_model(tmp_path / "sparse/0", names, points=[])
    assert names_of(load(tmp_path)) == names


@pytest.mark.parametrize(
    ("camera", "cause"),
    [
        ("2 PINHOLE 48 32 -nan(ind) 52 23 17", "line 2: the camera has a parameter that is not"),
        ("2 OPENCV 48 32 50 52 23 17 0.1", "line 2: OPENCV takes 8 parameters, not 5"),
        ("2 PINHOLE 48 32 0 0 23 17", "line 2: the focal length is 0"),
        ("2 FOV 48 32 50 52 23 17 0.9", "line 2: the camera model FOV is not supported; export"),
        ("3 PINHOLE 48 32 50 52 23 17", "has no camera 2"),
    ],
)
def test_a_bad_camera_drops_only_its_photos(tmp_path, caplog, camera, cause):
    scene = load(write_colmap(tmp_path, cameras=[PINHOLE, camera], camera_ids=[1, 2, 1, 2]))
    assert names_of(scene) == ["a.png", "c.png"]
    (warning,) = caplog.messages
    assert f"b.png, d.png: {tmp_path}/sparse/0/cameras.txt" in warning
    assert cause in warning


def test_a_bad_pose_drops_only_its_photo(tmp_path, caplog):
    poses = ring(4)
    poses[1][0, 3] = np.nan
    edit(write_colmap(tmp_path, poses=poses) / "sparse/0/images.txt", "nan", "-nan(ind)")
    assert load(tmp_path).skipped == ("b.png",)
    assert "images.txt, line 5: the camera's position is not finite" in caplog.text


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("cameras", "50 52", "50,5 52", "cameras.txt, line 1: '50,5' is not a number; decimals"),
        ("cameras", "\n", "\n1 PINHOLE 9 9 9 9 9 9", "line 2: camera 1 is defined twice"),
        ("images", " 1 b.png", "", "images.txt, line 5: expected IMAGE_ID"),
        ("images", "b.png", "a.png", "line 5: a.png is listed twice, with different poses"),
        ("points3D", "\n3 ", "\n3 1 2\n", "points3D.txt, line 4: expected POINT3D_ID"),
    ],
)
def test_damaged_text_names_file_and_line(tmp_path, file, old, new, message):
    edit(write_colmap(tmp_path) / f"sparse/0/{file}.txt", old, new)
    with pytest.raises(SplatlabError, match=message):
        load(tmp_path)


def test_text_cut_between_lines_is_reported(tmp_path, caplog):
    path = write_colmap(tmp_path) / "sparse/0/images.txt"
    path.write_text("".join(path.read_text().splitlines(True)[:-2]))
    assert names_of(load(tmp_path)) == list(NAMES[:3])
    assert "images.txt announces 4 images, but holds 3" in caplog.text


@pytest.mark.parametrize("stem", ["cameras", "images", "points3D"])
def test_a_binary_cut_anywhere_names_file_and_offset(tmp_path, stem):
    to_binary(write_model(tmp_path))
    path = tmp_path / f"{stem}.bin"
    whole = path.read_bytes()
    for size in range(0, len(whole), 11):
        path.write_bytes(whole[:size])
        with pytest.raises(SplatlabError, match=rf"{stem}\.bin, byte \d+: the file is (cut|empty)"):
            read_colmap(tmp_path, tmp_path)


@pytest.mark.parametrize("stem", ["cameras", "images", "points3D"])
@pytest.mark.parametrize("count", [0, 900_000, 2**63])
def test_a_wrong_count_is_refused_without_allocating_it(tmp_path, stem, count):
    to_binary(write_model(tmp_path))
    with (tmp_path / f"{stem}.bin").open("r+b") as file:
        file.write(struct.pack("<Q", count))
    tracemalloc.start()
    try:
        with pytest.raises(SplatlabError, match=rf"{stem}\.bin, byte \d: .*damaged"):
            read_colmap(tmp_path, tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 2**19
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("limit", ["MAX_PHOTOS", "MAX_POINTS"])
def test_counts_past_a_limit_are_refused(tmp_path, monkeypatch, limit, binary):
    write_model(tmp_path)
    if binary:
        to_binary(tmp_path)
    monkeypatch.setattr(limits, limit, 3)
    with pytest.raises(SplatlabError, match="more than the limit of 3"):
        read_colmap(tmp_path, tmp_path)


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 1000)
    (write_model(tmp_path) / "images.txt").write_bytes(bytes(5000))
    with pytest.raises(SplatlabError, match=r"images\.txt.*bytes in a line"):
        read_colmap(tmp_path, tmp_path)
