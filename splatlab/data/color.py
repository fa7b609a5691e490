"""From the colour space that a photo's file states to sRGB. Colours outside sRGB are clipped."""

import io
import logging
import os
import re
import struct
import threading
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

log = logging.getLogger(__name__)

# Code points of ITU-T H.273. Unspecified is 2, and photo viewers show video's curves as sRGB.
_SRGB_PRIMARIES, _SRGB_CURVES = (1, 2), (13, 1, 2, 6)
_LINEAR = 8
_CICP, _PNG_HEAD_BYTES = re.compile(rb"\0\0\0\x04cICP(..)", re.DOTALL), 2**16
_ADOBE_GAMMA = 563 / 256
_ADOBE_TO_SRGB = np.array([[1.39836, -0.39836, 0], [0, 1, 0], [0, -0.04293, 1.04293]])  # linear

_thread = threading.local()


def to_srgb(image: Image.Image, file: Image.Image) -> Image.Image:
    """`image`, of 8 bits and any mode, as RGB. `file` is the opened file that it came from."""
    if profile := file.info.get("icc_profile"):
        transform = _transform(profile, image.mode if image.mode in ("L", "CMYK") else "RGB")
        if transform is not None:
            return transform.point(_as(image, transform.input_mode))
    elif code_points := _code_points(file):
        primaries, curve = code_points
        if primaries not in _SRGB_PRIMARIES or curve not in _SRGB_CURVES:
            return _from_code_points(_as(image, "RGB"), primaries, curve)
    elif _is_adobe_rgb(file):
        return _from_adobe_rgb(_as(image, "RGB"))
    return _as(image, "RGB")


def _as(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where the profile changes nothing, so that sRGB photos keep their exact values."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if mode == "L" and source.profile.xcolor_space.strip() == "RGB":
            mode = "RGB"  # a grey photo that kept its colour profile
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, TypeError, ValueError, ImageCms.PyCMSError) as error:
        log.warning("Photos with an unusable colour profile are taken as sRGB: %s", error)
        return None
    probe = Image.frombytes(mode, (64, 64), np.random.default_rng(0).bytes(64 * 64 * len(mode)))
    change = np.asarray(transform.point(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).mean() > 0.5 else None


def _code_points(file: Image.Image) -> tuple[int, int] | None:
    """The primaries and the curve. HEIF and PNG can name them as video does, HDR included."""
    if stated := file.info.get("nclx_profile"):
        return stated["color_primaries"], stated["transfer_characteristics"]
    if not isinstance(file, PngImagePlugin.PngImageFile):
        return None
    # FFmpeg writes this chunk into the frames that it takes from a video, and Pillow skips it.
    with Path(os.fsdecode(file.filename)).open("rb") as stream:
        if chunk := _CICP.search(stream.read(_PNG_HEAD_BYTES).partition(b"IDAT")[0]):
            return chunk[1][0], chunk[1][1]
    is_linear = file.info.get("gamma") == 1 and "srgb" not in file.info
    return (_SRGB_PRIMARIES[0], _LINEAR) if is_linear else None


def _from_code_points(image: Image.Image, primaries: int, curve: int) -> Image.Image:
    import av

    if not hasattr(_thread, "converter"):  # it keeps a table of colours that is slow to make
        _thread.converter = av.video.reformatter.VideoReformatter()
    frame = av.VideoFrame.from_ndarray(np.asarray(image), format="rgb24")
    frame.color_primaries = _SRGB_PRIMARIES[0] if primaries in _SRGB_PRIMARIES else primaries
    frame.color_trc = _SRGB_CURVES[0] if curve in _SRGB_CURVES else curve
    frame = _thread.converter.reformat(
        frame, dst_color_primaries=_SRGB_PRIMARIES[0], dst_color_trc=_SRGB_CURVES[0]
    )
    return Image.fromarray(frame.to_ndarray())


def _is_adobe_rgb(file: Image.Image) -> bool:
    """A camera set to Adobe RGB embeds no profile. It marks the file as DCF's option R03."""
    try:
        return file.getexif().get_ifd(ExifTags.IFD.Interop).get(1) == "R03"
    except (KeyError, SyntaxError, struct.error, OSError, ValueError):  # absent or damaged
        return False


def _from_adobe_rgb(image: Image.Image) -> Image.Image:
    to_linear = (np.linspace(0, 1, 256) ** _ADOBE_GAMMA * 65535).round().astype(np.uint16)
    light = np.linspace(0, 1, 65536)
    encoded = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    linear = cv2.transform(to_linear[np.asarray(image)], _ADOBE_TO_SRGB)  # saturates
    to_bytes = (255 * encoded).round().astype(np.uint8)
    return Image.fromarray(to_bytes[np.asarray(linear, np.uint16)])
