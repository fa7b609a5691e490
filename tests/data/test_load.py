import pytest

from splatlab.data import inspections
from splatlab.data.cache import PhotoCache
from splatlab.data.options import SceneOptions
from splatlab.errors import SplatlabError
from tests.data.captures import load, names_of, noise, save, write_colmap

TEN = [f"{i}.png" for i in (3, 1, 4, 0, 5, 9, 2, 6, 8, 7)]


@pytest.mark.parametrize(
    ("options", "train", "test"),
    [
        ({}, (1, 2, 3, 4, 5, 6, 7, 9), (0, 8)),
        ({"test_every": 0}, tuple(range(10)), ()),
        ({"val_every": 4}, (2, 3, 4, 6, 7, 9), (1, 5)),
    ],
)
def test_the_split_follows_sorted_names(tmp_path, options, train, test):
    scene = load(write_colmap(tmp_path, TEN), **options)
    assert names_of(scene) == sorted(TEN)
    assert (scene.train_ids, scene.test_ids) == (train, test)


@pytest.mark.parametrize(
    ("focals", "camera_ids", "expected"),
    [
        ([50, 51], [2, 1, 1, 1, 2, 2], [1, 0, 0, 0, 1, 1]),  # a rig of two like cameras
        ([50, 51, 80, 49, 82, 52], [1, 2, 3, 4, 5, 6], [0, 0, 1, 0, 1, 0]),  # fitted for each photo
    ],
)
def test_photos_of_one_physical_camera_share_a_lens_id(tmp_path, focals, camera_ids, expected):
    cameras = [f"{i} SIMPLE_PINHOLE 48 32 {focal} 24 16" for i, focal in enumerate(focals, 1)]
    names = [f"{i}.png" for i in range(6)]
    scene = load(write_colmap(tmp_path, names, cameras=cameras, camera_ids=camera_ids))
    assert [photo.lens_id for photo in scene.photos] == expected
    assert (scene.lens_count, scene.train_shots) == (2, (0, 1, 2, 3, 4))


def test_missing_and_truncated_photos_get_one_warning(tmp_path, caplog):
    images = write_colmap(tmp_path, [f"{name}.jpg" for name in "abcde"]) / "images"
    (images / "a.jpg").unlink()
    (images / "b.jpg").write_bytes((images / "b.jpg").read_bytes()[:-200])
    (images / "c.jpg").write_bytes(b"")
    (images / "d.jpg").write_bytes((images / "d.jpg").read_bytes() + b"a phone's motion clip")
    scene = load(tmp_path)
    assert names_of(scene) == ["d.jpg", "e.jpg"]
    (warning,) = caplog.messages
    for part in ("Skipped 3 of 5 photos", "a.jpg: not found", "b.jpg: cannot be", "c.jpg: is dam"):
        assert part in warning
    assert scene.summary().splitlines()[1:] == [
        "photos   2 used, 3 skipped; at 48×32",
        "cameras  1 PINHOLE",
        "points   12",
        "masks    0 photos masked, 0 with alpha, 0 with depth",
        "split    1 train, 1 held out",
    ]
    (images / "d.jpg").unlink()
    with pytest.raises(SplatlabError, match=r"no photo is left to train on\. data\.test_every=0"):
        load(tmp_path)
    (images / "e.jpg").unlink()
    with pytest.raises(SplatlabError, match=r"No photo of .* can be used"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("file", "advice"),
    [
        ("cameras.xml", "From Metashape"),
        ("poses.csv", "From RealityScan"),
        ("database.db", "colmap mapper"),
        ("garden/sparse/0/cameras.bin", "there is garden/sparse/0/cameras.bin"),
    ],
)
def test_a_folder_that_is_no_scene_gets_advice(tmp_path, file, advice):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    with pytest.raises(SplatlabError, match=advice):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("path", "gone"),
        ("reconstruction", "sparse/7"),
        ("images", "photos"),
        ("downscale", 0),
        ("test_every", 1),
        ("val_every", -2),
        ("depth_unit", 0.0),
        ("random_points", 0),
        ("cache_gib", -1.0),
        ("disk_cache_gib", float("nan")),
    ],
)
def test_a_wrong_option_is_named(tmp_path, name, value):
    options = {name: value} if name != "path" else {}
    with pytest.raises(SplatlabError, match=rf"data\.{name}"):
        load(write_colmap(tmp_path) / (value if name == "path" else ""), **options)


def test_nothing_is_written_into_the_scene(tmp_path):
    def state():
        return {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}

    write_colmap(tmp_path)
    before = state()
    PhotoCache(load(tmp_path, downscale=2), SceneOptions(cache_gib=0)).warm()
    assert state() == before


def test_a_large_scene_checks_only_changed_photos_again(tmp_path, monkeypatch):
    checked, inspect = [], inspections.inspect_image
    monkeypatch.setattr(inspections, "WORTH_KEEPING_PIXELS", 1000)
    monkeypatch.setattr(
        inspections, "inspect_image", lambda p: checked.append(p.name) or inspect(p)
    )
    load(write_colmap(tmp_path))
    checked.clear()
    save(tmp_path / "images/c.png", noise(0, (24, 16)))
    assert [photo.camera.width for photo in load(tmp_path).photos] == [48, 48, 24, 48]
    assert checked == ["c.png"]
