import struct
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from tests.data.captures import LEFT_HALF, decoded, load, noise, save, write_colmap, write_model

STORED = (200, 60, 40)
P3_IN_SRGB = (217, 42, 23)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def display_p3():
    """sRGB's profile with the primaries of Display P3, which has the same curve."""
    profile = bytearray(SRGB)
    primaries = {
        b"rXYZ": (0.51512, 0.24120, -0.00105),
        b"gXYZ": (0.29198, 0.69225, 0.04189),
        b"bXYZ": (0.15710, 0.06657, 0.78407),
    }
    for tag, xyz in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


def png_chunk(kind, content):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(kind, content)
    return {"pnginfo": chunks}


def adobe_rgb_exif():
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 65535, ExifTags.IFD.Interop: {1: "R03"}}
    return exif


def scene_with(root, name, image, **options):
    write_model(write_colmap(root) / "sparse/0", [name, "b.png"])
    if name.lower().endswith(".heic"):
        pillow_heif.from_pillow(image).save(root / "images" / name, quality=-1, **options)
    else:
        save(root / "images" / name, image, **options)
    return root


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("a.png", {"icc_profile": display_p3()}, P3_IN_SRGB),
        ("a.jpg", {"icc_profile": display_p3(), "quality": 100}, P3_IN_SRGB),
        ("a.tif", {"icc_profile": display_p3()}, P3_IN_SRGB),
        ("a.png", png_chunk(b"cICP", bytes([12, 13, 0, 1])), P3_IN_SRGB),
        ("a.png", png_chunk(b"gAMA", struct.pack(">I", 100_000)), (229, 133, 110)),
        ("a.png", png_chunk(b"gAMA", struct.pack(">I", 45_455)), STORED),
        ("a.HEIC", {}, STORED),
        ("a.heic", {"icc_profile": display_p3()}, P3_IN_SRGB),
        ("a.heic", {"color_primaries": 12, "transfer_characteristics": 13}, P3_IN_SRGB),
        ("a.jpg", {"exif": adobe_rgb_exif(), "quality": 100}, (231, 57, 34)),
    ],
)
def test_stated_colours_become_srgb(tmp_path, name, options, expected):
    root = scene_with(tmp_path, name, Image.new("RGB", (48, 32), STORED), **options)
    np.testing.assert_allclose(decoded(root)[1].rgb, np.full((32, 48, 3), expected), atol=2)


def test_a_profile_leaves_alpha_alone(tmp_path):
    image = Image.new("RGBA", (48, 32), (*STORED, 200))
    pixels = decoded(scene_with(tmp_path, "a.png", image, icc_profile=display_p3()))[1]
    np.testing.assert_allclose(pixels.rgb[0, 0], P3_IN_SRGB, atol=2)
    assert (pixels.alpha == 200).all()


@pytest.mark.parametrize("profile", [SRGB, b"damaged" * 40], ids=["srgb", "damaged"])
def test_an_srgb_or_damaged_profile_changes_no_value(tmp_path, caplog, profile):
    root = scene_with(tmp_path, "a.png", noise(0), icc_profile=profile)
    np.testing.assert_array_equal(decoded(root)[1].rgb, noise(0))
    assert ("unusable colour profile" in caplog.text) == (profile != SRGB)


def test_a_turned_heic_fits_a_camera_of_either_orientation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = Image.fromarray(LEFT_HALF).convert("RGB")
    scene_with(tmp_path, "a.heic", stored, exif=exif.tobytes())
    np.testing.assert_array_equal(decoded(tmp_path)[1].rgb[..., 0] > 128, LEFT_HALF)
    write_model(tmp_path / "sparse/0", ["a.heic"], ["1 PINHOLE 32 48 50 50 16 24"])
    upright = decoded(tmp_path, test_every=0)[1].rgb[..., 0] > 128
    np.testing.assert_array_equal(upright, np.rot90(LEFT_HALF, -1))


def test_a_heic_under_another_formats_name_loads(tmp_path):
    path = scene_with(tmp_path, "a.heic", Image.new("RGB", (48, 32), STORED)) / "images/a.heic"
    path.replace(path.with_suffix(".png"))
    np.testing.assert_allclose(decoded(tmp_path)[1].rgb[0, 0], STORED, atol=2)


def test_a_cut_heic_is_skipped_and_a_missing_decoder_is_named(tmp_path, caplog, monkeypatch):
    path = scene_with(tmp_path, "a.heic", Image.fromarray(noise(0))) / "images/a.heic"
    path.write_bytes(path.read_bytes()[:-500])
    assert load(tmp_path, test_every=0).skipped == ("a.heic",)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert load(tmp_path, test_every=0).skipped == ("a.heic",)
    assert "pip install pillow-heif" in caplog.text


def test_a_format_that_is_not_read_is_not_called_damaged(tmp_path, caplog):
    write_model(write_colmap(tmp_path) / "sparse/0", ["a.exr", "b.png", "c.png", "d.png"])
    (tmp_path / "images/a.exr").write_bytes(b"v/1\x01" + bytes(99))
    assert load(tmp_path).skipped == ("a.exr",) and "is not read; convert it" in caplog.text
