import os

import numpy as np
import pytest
from PIL import Image, ImageFilter

from splatlab.data.images import TO_STORED
from splatlab.errors import SplatlabError
from splatlab.sfm.pairs import likely_pairs
from splatlab.sfm.photos import stage_photos
from splatlab.sfm.staging import Staging
from splatlab.sfm.video import stage_video
from tests.sfm.footage import mottled, write_video

PICTURE = Image.fromarray(mottled(0, (96, 160)))


@pytest.fixture
def staging(tmp_path):
    (tmp_path / "staging").mkdir()
    return Staging(tmp_path / "staging", feature_size=80)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos").mkdir()
    return tmp_path / "photos"


def save(path, image=PICTURE, **tags):
    exif = Image.Exif()
    exif.update({{"orientation": 274, "model": 272}[name]: value for name, value in tags.items()})
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, exif=exif)


def assert_shows(path, wanted):
    with Image.open(path) as file:
        assert file.getexif().get(274, 1) == 1
        assert np.abs(np.asarray(file.convert("RGB"), int) - np.asarray(wanted)).mean() < 9


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_photos_come_out_upright(folder, staging, suffix):
    for orientation, turn in TO_STORED.items():
        save(folder / f"{orientation}.{suffix}", PICTURE.transpose(turn), orientation=orientation)
    staged = stage_photos(folder, staging)
    assert [photo.size for photo in staged] == [PICTURE.size] * 7
    for photo, copy in zip(staged, sorted(staging.copies.iterdir()), strict=True):
        assert_shows(staging.images / photo.name, PICTURE)
        assert_shows(copy, PICTURE.resize((80, 48)))


def test_only_photos_are_taken_and_the_rest_is_named(folder, staging, caplog):
    for name in (
        "10.JPG",
        "2.jpg",
        "2.png",
        "a\\b.png",
        os.fsdecode(b"caf\xe9.png"),
        "sub/ü x.png",
    ):
        save(folder / "DCIM" / name)
    save(folder / ".thumbnails/2.jpg")
    save(folder / "icon.png", PICTURE.resize((16, 16)))
    for name in ("._2.jpg", "notes.txt", "live.MOV", "DCIM/2.HEIC", "3.HEIC", "empty.jpg"):
        (folder / name).touch()
    (folder / "cut.jpg").write_bytes((folder / "DCIM/2.jpg").read_bytes()[:2000])
    with caplog.at_level("INFO"):
        names = [photo.name for photo in stage_photos(folder, staging)]
    assert names == ["2.jpg", "2_.png", "10.JPG", "a_b.png", "caf_.png", "sub/ü x.png"]
    assert (staging.images / "2.jpg").read_bytes() == (folder / "DCIM/2.jpg").read_bytes()
    for text in ("Skipped 3 photos", "cut.jpg", "icon.png", "Skipped 3.HEIC. HEIC", "notes.txt"):
        assert text in caplog.text


def test_cameras_are_told_apart_by_exif_or_else_by_folder(folder, staging):
    for name, model in (("a/1", "x"), ("b/2", "x"), ("b/3", "y")):
        save(folder / f"{name}.jpg", model=model)
    for name in ("c/4", "c/5", "d/6"):
        save(folder / f"{name}.jpg")
    cameras = [photo.camera for photo in stage_photos(folder, staging)]
    assert [cameras.index(camera) for camera in cameras] == [0, 0, 2, 3, 3, 5]


def test_a_scenes_masks_and_reduced_copies_are_no_photos(folder, staging):
    for name in ("images", "images_2", "masks"):
        save(folder / name / "a.png")
    assert [photo.name for photo in stage_photos(folder, staging)] == ["a.png"]


def test_the_sharp_frame_of_each_stretch_is_picked_and_turned(tmp_path, staging):
    sharp, blurred = (3, 16, 24, 37), PICTURE.filter(ImageFilter.GaussianBlur(3))
    frames = [PICTURE if i in (*sharp, 9, 10) else blurred for i in range(40)]
    stored = [frame.transpose(Image.Transpose.ROTATE_90) for frame in frames]
    staged = stage_video(write_video(tmp_path / "a.mov", stored, rotation=-90), staging, 4)
    assert [photo.name for photo in staged] == [f"frame_{i:06}.jpg" for i in sharp]
    assert_shows(staging.images / staged[0].name, PICTURE)


def test_a_video_that_was_cut_off_gives_what_it_has(tmp_path, staging):
    frames = [Image.fromarray(mottled(seed, (96, 160))) for seed in range(20)]
    path = write_video(tmp_path / "a.mp4", frames, options={"movflags": "+faststart"})
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 5 // 8])
    assert 8 <= len(stage_video(path, staging, None)) <= 13
    path.write_bytes(content[:30])
    with pytest.raises(SplatlabError, match=r"a\.mp4 (cannot be read|has no video)"):
        stage_video(path, staging, None)


def test_among_many_photos_those_that_overlap_are_paired_whatever_their_order():
    random, count = np.random.default_rng(0), 120
    landmarks = random.integers(0, 256, (count * 10, 128), np.uint8)
    places = random.permutation(count)

    def descriptors(index):
        seen = np.arange(10 * places[index], 10 * places[index] + 60 * (index > 0))
        return landmarks[seen % len(landmarks)]

    pairs, neighbours = likely_pairs(count, descriptors), np.argsort(places).tolist()
    wanted = {tuple(sorted(pair)) for pair in zip(neighbours, np.roll(neighbours, 1), strict=True)}
    assert {pair for pair in wanted if 0 not in pair} <= pairs
    assert len(pairs) <= 22 * count
