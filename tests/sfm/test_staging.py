import os
from dataclasses import replace

import av
import numpy as np
import pytest
from PIL import Image, ImageFilter

from splatlab.data.images import TO_STORED
from splatlab.errors import SplatlabError
from splatlab.sfm.pairs import likely_pairs
from splatlab.sfm.photos import stage_photos
from splatlab.sfm.staging import Staging
from splatlab.sfm.tags import read_tags
from splatlab.sfm.video import stage_video
from tests.sfm.footage import gps_tags, metres_of, mottled, write_video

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
    for name in ("._2.jpg", "notes.txt", "live.MOV", "DCIM/2.HEIC", "3.DNG", "empty.jpg"):
        (folder / name).touch()
    (folder / "cut.jpg").write_bytes((folder / "DCIM/2.jpg").read_bytes()[:2000])
    with caplog.at_level("INFO"):
        names = [photo.name for photo in stage_photos(folder, staging)]
    assert names == ["2.jpg", "2_.png", "10.JPG", "a_b.png", "caf_.png", "sub/ü x.png"]
    assert (staging.images / "2.jpg").read_bytes() == (folder / "DCIM/2.jpg").read_bytes()
    for text in ("Skipped 3 photos", "cut.jpg", "icon.png", "Skipped 3.DNG. RAW", "notes.txt"):
        assert text in caplog.text


def test_cameras_are_told_apart_by_exif_or_else_by_folder(folder, staging):
    for name, model in (("a/1", "x"), ("b/2", "x"), ("b/3", "y")):
        save(folder / f"{name}.jpg", model=model)
    for name in ("c/4", "c/5", "d/6"):
        save(folder / f"{name}.jpg")
    cameras = [photo.camera for photo in stage_photos(folder, staging)]
    assert [cameras.index(camera) for camera in cameras] == [0, 0, 2, 3, 3, 5]


def test_a_scenes_masks_and_reduced_copies_are_no_photos(folder, staging):
    for name in ("images", "images_2", "masks", "sky_masks"):
        save(folder / name / "a.png")
    assert [photo.name for photo in stage_photos(folder, staging)] == ["a.png"]


def test_a_picture_beside_the_photos_does_not_cost_them_their_masks(folder, staging):
    for name in ("images/a.jpg", "masks/a.png", "preview.jpg"):
        save(folder / name)
    stage_photos(folder, staging)
    assert (staging.folder / "masks/images/a.jpg.png").exists()


@pytest.mark.parametrize(
    ("photo", "mask", "source"),
    [
        ("images/a.jpg", "masks/a.png", "."),
        ("images/b/a.jpg", "masks/b/a.jpg.png", "images"),
        ("day/images/a.jpg", "day/masks/a.png", "."),
        ("day/images/a.jpg", "day/Masks/a.png", "."),
        ("a.jpg", "masks/a.png", "."),
        ("a.jpg", "a_mask.png", "."),
    ],
)
def test_masks_are_found_and_turned_with_their_photo(folder, staging, photo, mask, source):
    stored = Image.new("L", PICTURE.size, 255)
    stored.paste(0, (0, 0, 80, 96))
    save(folder / photo, orientation=6)
    save(folder / mask, stored)
    (staged,) = stage_photos(folder / source, staging)
    for path in (staging.folder / f"masks/{staged.name}.png", staging.copies / "000000.png"):
        top, bottom = np.split(np.asarray(Image.open(path)), 2)
        assert not top.any() and bottom.all()


def test_a_mask_of_another_shape_is_refused(folder, staging):
    save(folder / "a.jpg")
    with pytest.raises(SplatlabError, match=r"mask of .*a\.jpg is 50×50"):
        stage_photos(folder, replace(staging, mask=Image.new("L", (50, 50))))


def test_panoramas_are_known_by_their_xmp(folder, staging, caplog):
    xmp = b'<rdf:Description GPano:ProjectionType="equirectangular"/>'
    PICTURE.resize((256, 128)).save(folder / "a.jpg", xmp=xmp)
    PICTURE.resize((256, 128)).save(folder / "b.jpg")
    PICTURE.save(folder / "c.jpg", xmp=xmp)
    lenses = [photo.lens for photo in stage_photos(folder, staging)]
    assert lenses == ["EQUIRECTANGULAR", "SIMPLE_RADIAL"]
    assert "c.jpg: is a part of a panorama" in caplog.text


@pytest.mark.parametrize("orientation", [1, 6])
def test_heic_keeps_its_tags(folder, staging, orientation):
    pytest.importorskip("pillow_heif").register_heif_opener()
    exif = gps_tags((100, 200, 30))
    exif[274], exif.get_ifd(0x8769)[41989] = orientation, 26
    PICTURE.save(folder / "a.heic", exif=exif.tobytes(), quality=95)
    (photo,) = stage_photos(folder, staging)
    assert photo.size == ((160, 96) if orientation == 1 else (96, 160))
    assert photo.tags.focal == pytest.approx(0.7, abs=0.01)
    assert metres_of(*photo.tags.position) == pytest.approx([100, 200, 30], abs=0.01)


def test_the_focal_length_outlasts_resizing(folder):
    exif = Image.Exif()  # 4 mm, on a sensor of 4,000 pixels and 8 mm
    exif.get_ifd(0x8769).update({37386: 4, 41486: 5000, 41488: 3, 40962: 4000, 40963: 2400})
    PICTURE.save(folder / "a.jpg", exif=exif)
    assert read_tags(folder / "a.jpg").focal == pytest.approx(0.5)


def test_frames_that_trimming_hid_are_not_counted(tmp_path, staging):
    whole = write_video(tmp_path / "a.mp4", [PICTURE] * 60)
    with av.open(whole) as source, av.open(tmp_path / "trimmed.mp4", "w") as trimmed:
        stream = trimmed.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            second = packet.time_base.denominator
            packet.pts, packet.dts, packet.stream = packet.pts - second, packet.dts - second, stream
            trimmed.mux(packet)
    staged = stage_video(tmp_path / "trimmed.mp4", staging, 10)
    assert [int(photo.name[6:12]) // 3 for photo in staged] == list(range(10))


def test_hdr_video_gives_the_srgb_that_it_was_made_from(tmp_path, staging):
    """HLG in BT.2020 with white at 203 cd/m², by ITU-R BT.2100 and BT.2408."""
    colors = np.array([[64, 64, 64], [200, 200, 200], [220, 180, 150], [150, 90, 70]])
    to_2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    shown = 0.203 * ((colors / 255 + 0.055) / 1.055) ** 2.4 @ np.transpose(to_2020)
    light = shown * (shown @ (0.2627, 0.678, 0.0593))[:, None] ** (-1 / 6)
    curved = 0.17883 * np.log((12 * light - 0.28467).clip(1e-6)) + 0.55991
    signal = 65535 * np.where(light < 1 / 12, np.sqrt(3 * light), curved)
    pixels = np.tile(signal.repeat(32, 0), (64, 1, 1)).astype(np.uint16)
    frame = av.VideoFrame.from_ndarray(pixels, format="rgb48le")
    with av.open(tmp_path / "a.mov", "w") as file:
        stream = file.add_stream("libx264", 30, width=128, height=64, pix_fmt="yuv420p10le")
        codec = stream.codec_context
        codec.color_trc, codec.color_primaries, codec.colorspace = 18, 9, 9
        file.mux(stream.encode(frame.reformat(format="yuv420p10le", dst_colorspace=9)))
        file.mux(stream.encode())
    (photo,) = stage_video(tmp_path / "a.mov", staging, None)
    found = np.asarray(Image.open(staging.images / photo.name))[32, 16::32]
    assert np.abs(found - colors).max() <= 5


def test_the_sharp_frame_of_each_stretch_is_picked_and_turned(tmp_path, staging):
    sharp, blurred = (3, 16, 24, 37), PICTURE.filter(ImageFilter.GaussianBlur(3))
    frames = [PICTURE if i in (*sharp, 9, 10) else blurred for i in range(40)]
    stored = [frame.transpose(Image.Transpose.ROTATE_90) for frame in frames]
    staged = stage_video(write_video(tmp_path / "a.mov", stored, rotation=-90), staging, 4)
    assert [photo.name for photo in staged] == [f"frame_{i:06}.jpg" for i in sharp]
    assert_shows(staging.images / staged[0].name, PICTURE)


def test_a_video_whose_tags_are_not_utf8_opens(tmp_path, staging):
    path = write_video(tmp_path / "a.mp4", [PICTURE] * 3)
    content = path.read_bytes()
    assert b"VideoHandler" in content
    path.write_bytes(content.replace(b"VideoHandler", "VidéoHandler".encode("latin-1")))
    assert len(stage_video(path, staging, None)) == 3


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
