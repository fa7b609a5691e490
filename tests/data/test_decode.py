import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, JpegImagePlugin

from splatlab.data.options import Alpha
from splatlab.errors import SplatlabError
from tests.data.captures import (
    LEFT_HALF,
    decoded,
    intrinsics,
    load,
    noise,
    save,
    transforms,
    write_colmap,
    write_model,
    write_photos,
    write_transforms,
)

RADIAL = "1 SIMPLE_RADIAL 48 32 40 20 14 0.3"


def oriented(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


def test_intrinsics_follow_the_photos_that_exist_on_each_axis(tmp_path):
    write_model(
        tmp_path / "sparse/0", ["a.jpg", "b.jpg"], ["1 PINHOLE 5187 3361 3845 3852 2593.5 1680.5"]
    )
    save(tmp_path / "images_4/a.jpg", Image.new("RGB", (1297, 840)))
    save(tmp_path / "images_4/b.jpg", Image.new("RGB", (1296, 841)))
    for downscale in (None, 4):
        first, second = (intrinsics(p.camera) for p in load(tmp_path, downscale=downscale).photos)
        assert first == pytest.approx(
            (1297, 840, 3845 * 1297 / 5187, 3852 * 840 / 3361, 648.5, 420)
        )
        assert second == pytest.approx(
            (1296, 841, 3845 * 1296 / 5187, 3852 * 841 / 3361, 648, 420.5)
        )
    assert decoded(tmp_path, downscale=8)[1].rgb.shape == (420, 648, 3)
    with pytest.raises(SplatlabError, match=r"asks for 2594×1680.* set it to 4 or more"):
        load(tmp_path, downscale=2)


def test_a_ready_made_copy_is_used_only_where_it_fits(tmp_path):
    write_photos(write_colmap(tmp_path) / "images_2", size=(24, 16))
    save(tmp_path / "images/b.png", Image.new("RGB", (48, 32), (9, 8, 7)))
    save(tmp_path / "images_2/b.png", noise(1, (12, 8)))
    np.testing.assert_array_equal(decoded(tmp_path, 0, downscale=2)[1].rgb, noise(0, (24, 16)))
    np.testing.assert_array_equal(
        decoded(tmp_path, 1, downscale=2)[1].rgb, np.full((16, 24, 3), (9, 8, 7))
    )


def test_a_jpeg_decodes_at_reduced_size_without_shifting(tmp_path, monkeypatch):
    width, height = 409, 281  # a reduced JPEG pads these to whole blocks
    write_model(tmp_path / "sparse/0", ["a.jpg"], [f"1 PINHOLE {width} {height} 400 400 200 140"])
    x, y = np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5)
    blob = 255 * np.exp(-((x - 340) ** 2 + (y - 220) ** 2) / (2 * 14**2))
    save(tmp_path / "images/a.jpg", blob.round().astype(np.uint8), quality=98)
    sizes, load_jpeg = [], JpegImagePlugin.JpegImageFile.load
    monkeypatch.setattr(
        JpegImagePlugin.JpegImageFile,
        "load",
        lambda file: sizes.append(file.size) or load_jpeg(file),
    )
    camera, pixels = decoded(tmp_path, downscale=8, test_every=0)
    assert set(sizes) == {(52, 36)}
    x, y = np.meshgrid(np.arange(camera.width) + 0.5, np.arange(camera.height) + 0.5)
    center = [np.average(axis, weights=pixels.rgb[..., 0]) for axis in (x, y)]
    assert center == pytest.approx([340 * 51 / width, 220 * 35 / height], abs=0.03)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 0), (6, -1), (8, 1)])
def test_exif_turns_a_photo_only_if_the_camera_demands_it(tmp_path, suffix, orientation, turns):
    name = f"a.{suffix}"
    write_colmap(tmp_path, [name, "b.png"])
    stored = np.asarray(Image.open(tmp_path / "images" / name))
    save(tmp_path / "images" / name, noise(0), exif=oriented(orientation))
    np.testing.assert_array_equal(decoded(tmp_path)[1].rgb, stored)
    if turns:
        write_model(tmp_path / "sparse/0", [name], ["1 PINHOLE 32 48 50 50 16 24"])
        np.testing.assert_array_equal(
            decoded(tmp_path, test_every=0)[1].rgb, np.rot90(stored, turns)
        )


def test_a_mask_drawn_on_the_upright_photo_is_turned_to_match(tmp_path):
    save(write_colmap(tmp_path) / "images/a.png", noise(0), exif=oriented(6))
    save(tmp_path / "masks/a.png", np.rot90(LEFT_HALF, -1))
    np.testing.assert_array_equal(decoded(tmp_path)[1].mask, LEFT_HALF)


@pytest.mark.parametrize("file", ["images/b.png", "masks/b.png"])
def test_another_shape_than_the_cameras_is_skipped(tmp_path, caplog, file):
    save(write_colmap(tmp_path) / file, noise(0, (32, 48)))
    assert load(tmp_path).skipped == ("b.png",)
    assert f"{file}: 32×48 is not the shape of its camera, 48×32" in caplog.text


def filled(mode, color):
    return lambda path: Image.new(mode, (48, 32), color).save(path)


def sixteen_bit(*bgr):
    return lambda path: cv2.imwrite(str(path), np.full((32, 48, len(bgr)), bgr, np.uint16))


@pytest.mark.parametrize(
    ("name", "write", "expected"),
    [
        ("a.jpg", filled("L", 77), (77, 77, 77)),
        ("a.png", filled("P", (200, 30, 10)), (200, 30, 10)),
        ("a.png", filled("1", 1), (255, 255, 255)),
        ("a.png", filled("RGBA", (1, 2, 3, 255)), (1, 2, 3)),
        ("a.jpg", filled("CMYK", (255, 0, 128, 0)), (0, 255, 127)),
        ("a.png", sixteen_bit(32768), (128, 128, 128)),
        ("a.tif", sixteen_bit(32768), (128, 128, 128)),
        ("a.pgm", sixteen_bit(32768), (128, 128, 128)),
        ("a.png", sixteen_bit(0, 32768, 65535), (255, 128, 0)),
        ("a.tif", sixteen_bit(0, 32768, 65535), (255, 128, 0)),
    ],
)
def test_every_kind_of_pixel_gives_the_right_rgb(tmp_path, name, write, expected):
    write(write_colmap(tmp_path, [name, "b.png"]) / "images" / name)
    pixels = decoded(tmp_path)[1]
    np.testing.assert_array_equal(pixels.rgb, np.full((32, 48, 3), expected))
    assert pixels.alpha is None and not load(tmp_path).has_alpha


def test_a_header_that_claims_a_huge_photo_is_skipped(tmp_path, caplog):
    path = write_colmap(tmp_path) / "images/b.png"
    data = path.read_bytes()
    for size in [(40_000, 10), (30_000, 30_000)]:
        header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
        path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
        assert load(tmp_path).skipped == ("b.png",)
        assert "past the limit" in caplog.messages[-1]


def red_on_hidden_green():
    left = np.broadcast_to(np.arange(48) < 23, (32, 48))[..., None]
    return np.where(left, (255, 0, 0, 255), (0, 255, 0, 0)).astype(np.uint8)


def test_alpha_is_empty_space_or_a_mask(tmp_path):
    photo = red_on_hidden_green()
    photo[0, 0] = 200, 100, 50, 160
    save(write_colmap(tmp_path) / "images/a.png", photo)
    pixels = decoded(tmp_path)[1]
    np.testing.assert_array_equal(pixels.alpha, photo[..., 3])
    np.testing.assert_allclose(pixels.rgb[0, 0], (200, 100, 50), atol=1)
    assert pixels.mask is None and load(tmp_path).has_alpha

    save(tmp_path / "masks/a.png", np.broadcast_to(np.arange(32)[:, None] < 9, (32, 48)))
    pixels = decoded(tmp_path, alpha=Alpha.ignore)[1]
    assert pixels.mask[:9, :23].all() and pixels.mask.sum() == 9 * 23
    assert pixels.alpha is None and not load(tmp_path, alpha=Alpha.ignore).has_alpha


def test_a_palettes_transparency_is_alpha(tmp_path):
    save(
        write_colmap(tmp_path) / "images/a.png", Image.fromarray(red_on_hidden_green()).quantize(2)
    )
    np.testing.assert_array_equal(decoded(tmp_path)[1].alpha, red_on_hidden_green()[..., 3])


@pytest.mark.parametrize("model", [{}, {"cameras": [RADIAL]}])
def test_hidden_colours_do_not_bleed_when_resampled(tmp_path, model):
    save(write_colmap(tmp_path, **model) / "images/a.png", red_on_hidden_green())
    pixels = decoded(tmp_path, downscale=2)[1]
    assert ((pixels.alpha > 50) & (pixels.alpha < 200)).any()
    assert (pixels.rgb[pixels.alpha > 0] == (255, 0, 0)).all()


@pytest.mark.parametrize(
    "mask",
    [
        LEFT_HALF,
        LEFT_HALF.astype(np.uint8),
        LEFT_HALF * np.uint16(65535),
        LEFT_HALF[..., None] * np.array([128, 0, 0], np.uint8),
        LEFT_HALF[..., None] * np.array([0, 0, 0, 255], np.uint8),
        LEFT_HALF[::2, ::2],
        LEFT_HALF.repeat(3, 0).repeat(3, 1),
    ],
)
def test_masks_of_any_kind_and_size(tmp_path, mask):
    save(write_colmap(tmp_path) / "masks/a.png", mask)
    np.testing.assert_array_equal(decoded(tmp_path)[1].mask, LEFT_HALF)


@pytest.mark.parametrize("downscale", [1, 2])
def test_masks_and_depth_move_with_the_photo(tmp_path, downscale):
    patch = np.zeros((32, 48), bool)
    patch[3:17, 29:44] = True
    save(write_colmap(tmp_path, cameras=[RADIAL]) / "images/a.png", patch)
    save(tmp_path / "masks/a.png", ~patch)
    save(tmp_path / "depths/a.png", np.where(patch, 2000, 6000).astype(np.uint16))
    pixels = decoded(tmp_path, downscale=downscale, depths=True)[1]
    light = pixels.rgb[..., 0]
    assert light[pixels.mask].max() <= (downscale - 1) * 20  # the resize filter's tail
    assert light[~pixels.mask].astype(bool).mean() > 0.9
    depth = pixels.depth / load(tmp_path).frame.scale
    np.testing.assert_allclose(depth[light > 245], 2, rtol=1e-6)
    np.testing.assert_allclose(depth[light < 10], 6, rtol=1e-6)
    assert len(np.unique(depth)) == 2


def test_depth_is_in_training_units(tmp_path):
    document = transforms()
    document["frames"][1]["depth_file_path"] = "lidar/second.npy"
    save(write_transforms(tmp_path, document) / "depths/a.png", np.full((8, 12), 5000, np.uint16))
    (tmp_path / "lidar").mkdir()
    np.save(tmp_path / "lidar/second.npy", np.where(LEFT_HALF, 5.0, np.nan)[..., None])
    scene = load(tmp_path)
    expected = np.linalg.norm(scene.photos[0].camera.center - scene.frame.to_training([0, 0, 0]))

    def depth(index, **options):
        return decoded(tmp_path, index, depths=True, **options)[1].depth

    np.testing.assert_allclose(depth(0), np.full((32, 48), expected), rtol=1e-6)
    np.testing.assert_allclose(depth(1), LEFT_HALF * expected, rtol=1e-6)
    np.testing.assert_allclose(depth(0, depth_unit=0.002), 2 * expected, rtol=1e-6)
    assert depth(2) is None and decoded(tmp_path)[1].depth is None
    write_transforms(tmp_path, document | {"integer_depth_scale": 0.003})
    np.testing.assert_allclose(depth(0), 3 * expected, rtol=1e-6)


def test_depth_that_is_absent_or_only_a_picture_is_refused(tmp_path):
    with pytest.raises(SplatlabError, match="no depth map for any photo"):
        load(write_colmap(tmp_path), depths=True)
    write_photos(tmp_path / "depths")
    with pytest.raises(SplatlabError, match="needs one channel of 16 or 32 bits"):
        load(tmp_path, depths=True)
