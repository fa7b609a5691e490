"""Image files as 8-bit sRGB, masks and depth, always as stored: EXIF turns nothing here."""

import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from splatlab.data import limits
from splatlab.data.color import to_srgb
from splatlab.errors import SplatlabError

FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "PPM")
HEIF_SUFFIXES = (".heic", ".heif", ".hif")
# A capture may name these, while the files that came with it are conversions.
UNREAD_SUFFIXES = {".exr", ".dng", ".arw", ".cr2", ".cr3", ".nef", ".raf", ".orf", ".avif", ".jxl"}
_TURNED_ON_LOADING = ("TIFF", "HEIF")

# Pillow's own limit would refuse the photos of a 200 MP phone.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.MAX_PIXELS)

_Turn = Image.Transpose
TO_UPRIGHT = {
    2: _Turn.FLIP_LEFT_RIGHT,
    3: _Turn.ROTATE_180,
    4: _Turn.FLIP_TOP_BOTTOM,
    5: _Turn.TRANSPOSE,
    6: _Turn.ROTATE_270,
    7: _Turn.TRANSVERSE,
    8: _Turn.ROTATE_90,
}
TO_STORED = TO_UPRIGHT | {6: _Turn.ROTATE_90, 8: _Turn.ROTATE_270}

# What Pillow's and numpy's decoders raise for a damaged file.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, OverflowError, LookupError)


class ImageInfo(NamedTuple):
    width: int
    height: int
    orientation: int = 1  # EXIF's; from 5 up, the upright photo has the sides swapped
    transparent: bool = False  # some pixel is, and not merely that there is an alpha channel
    samples: str = "color"  # or "integer" or "float", for one channel of 16 bits or more
    bright_share: float = 1.0  # of the pixels, which it would keep as a mask
    checksum: int = 0  # of the pixels, whatever the file's name and metadata

    @property
    def is_black(self) -> bool:
        """Or wholly transparent."""
        return self.bright_share == 0


def inspect_image(path: Path) -> ImageInfo:
    """Decode the whole file, at the least cost, to know that it can be decoded."""
    if path.suffix.lower() == ".npy":
        return _inspect_array(path)
    with _opened(path) as file:
        orientation, size = _orientation(file), file.size
        if file.format in _TURNED_ON_LOADING and orientation >= 5:
            size = size[::-1]
        _draft(file, (1, 1))
        file.load()
        transparent = file.has_transparency_data and _alpha(file).getextrema()[0] != 255
        samples = {"I": "integer", "F": "float"}.get(file.mode[0], "color")
        bright = _bright(file)
        bright_share = np.count_nonzero(bright) / bright.size
        checksum = zlib.crc32(file.tobytes())
        return ImageInfo(*size, orientation, transparent, samples, float(bright_share), checksum)


def _inspect_array(path: Path) -> ImageInfo:
    values = _load_npy(path)
    samples = "float" if values.dtype.kind == "f" else "integer"
    return ImageInfo(values.shape[1], values.shape[0], samples=samples)


def read_color(
    path: Path, size: tuple[int, int], *, alpha: bool, clear_levels: Sequence[int] = ()
) -> Image.Image:
    """The photo in sRGB at `size`. With `alpha` the mode is RGBa, premultiplied, and else RGB.

    With `alpha`, pixels of exactly a grey in `clear_levels` become transparent too.
    """
    with _opened(path) as file:
        extent = None if clear_levels else _draft(file, size)
        stored = _eight_bit(_stored(file))
        image = to_srgb(stored, file)
        if alpha:
            opacity = np.array(_alpha(stored))
            for level in clear_levels:
                opacity[(np.asarray(stored.convert("RGB")) == level).all(2)] = 0
            image = Image.merge("RGBA", (*image.split(), Image.fromarray(opacity))).convert("RGBa")
        return image.resize(size, Image.Resampling.BICUBIC, box=extent)


def read_mask(path: Path, *, inverted: bool = False) -> Image.Image:
    """255 where the file is bright or opaque, and 0 elsewhere. Masks of 0 and 1 work too."""
    with _opened(path) as file:
        keep = _bright(_stored(file)) != inverted
    return Image.fromarray(keep.view(np.uint8) * np.uint8(255))


def read_depth(path: Path) -> Image.Image:
    """The stored values as floats, with 0 for any that is not positive and finite."""
    if path.suffix.lower() == ".npy":
        values = _load_npy(path)
    else:
        with _opened(path) as file:
            values = np.asarray(_stored(file))
    return Image.fromarray(np.where((values > 0) & (values < 1e30), values, 0).astype(np.float32))


def open_array(path: Path) -> np.ndarray:
    """A `.npy` file, mapped into memory."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (*_DAMAGE, TokenError) as error:
        raise SplatlabError(f"{path}: cannot be read ({error})") from error


def _load_npy(path: Path) -> np.ndarray:
    values = open_array(path)
    if values.ndim == 3 and 1 in (values.shape[0], values.shape[2]):
        values = values[..., 0] if values.shape[2] == 1 else values[0]
    if values.ndim != 2 or values.size == 0 or values.dtype.kind not in "fiu":
        raise SplatlabError(f"{path}: a depth map needs numbers of shape [H, W]")
    limits.check_photo_size(values.shape[1], values.shape[0], path)
    return values.astype(np.float32) if values.dtype == np.float16 else values


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_formats(path)) as file:
            limits.check_photo_size(*file.size, path)
            yield file
    except UnidentifiedImageError as error:
        known = ", ".join([*FORMATS, "HEIC"])
        if path.suffix.lower() in UNREAD_SUFFIXES:
            raise SplatlabError(f"{path}: is not read; convert it to one of {known}") from error
        raise SplatlabError(f"{path}: is damaged, or is none of {known}") from error
    except Image.DecompressionBombError as error:
        raise SplatlabError(
            f"{path}: is past the limit of {limits.MAX_PIXELS // 10**6} megapixels"
        ) from error
    except (*_DAMAGE, struct.error, RuntimeError) as error:
        raise SplatlabError(f"{path}: cannot be decoded ({error})") from error


def _formats(path: Path) -> tuple[str, ...]:
    """HEIF's reader loads when a file needs it. Phones also share HEIC under the name of JPEG."""
    with path.open("rb") as file:
        if file.read(8)[4:] != b"ftyp":
            return FORMATS
    try:
        from pillow_heif import register_heif_opener
    except ImportError as error:
        raise SplatlabError(f"{path}: HEIC photos need `pip install pillow-heif`") from error
    register_heif_opener()
    return ("HEIF",)


def _draft(file: Image.Image, size: tuple[int, int]) -> tuple[float, float, float, float] | None:
    """Have a JPEG decode at 1/2, 1/4 or 1/8, which pads it. Returns the photo's extent then."""
    reduced = file.format != "HEIF" and file.draft(None, size)  # HEIF would give its thumbnail
    return reduced[1] if reduced else None


def _orientation(file: Image.Image) -> int:
    try:
        tag = file.getexif().get(ExifTags.Base.Orientation)
        orientation = file.info.get("original_orientation") or tag  # HEIF's reader resets the tag
    except (SyntaxError, struct.error):  # damaged EXIF does not harm the pixels
        return 1
    return int(orientation) if orientation in TO_UPRIGHT else 1


def _stored(file: Image.Image) -> Image.Image:
    orientation = _orientation(file) if file.format in _TURNED_ON_LOADING else 1
    file.load()
    return file.transpose(TO_STORED[orientation]) if orientation != 1 else file


def _alpha(image: Image.Image) -> Image.Image:
    return _eight_bit(image).convert("RGBA").getchannel("A")


def _bright(image: Image.Image) -> np.ndarray:
    """`[H, W]` bool"""
    values = _brightness(image)
    return values > values.max() / 2


def _brightness(image: Image.Image) -> np.ndarray:
    """`[H, W]`: the opacity if some pixel is transparent, and else the largest channel."""
    if image.has_transparency_data and _alpha(image).getextrema()[0] != 255:
        image = _alpha(image)
    elif image.mode not in ("L", "I", "I;16", "I;16B", "F", "RGB"):
        image = image.convert("RGB")
    values = np.asarray(image)
    if values.ndim == 2:
        return values
    return np.maximum(np.maximum(values[..., 0], values[..., 1]), values[..., 2])


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255 and not scale it
        return Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    # Pillow warns when a palette with transparency goes straight to RGB.
    return image.convert("RGBA") if image.mode == "P" and image.has_transparency_data else image
