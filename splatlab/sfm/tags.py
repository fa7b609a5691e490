"""What a photo's EXIF and XMP say about how and where it was taken."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags, Image

Position = tuple[float, float, float]  # latitude and longitude in degrees, altitude in metres

_OPTICS = ("Make", "Model", "LensModel", "FocalLength", "FocalLengthIn35mmFilm", "DigitalZoomRatio")
_EQUIRECTANGULAR = re.compile(rb"ProjectionType\W{1,4}equirectangular", re.IGNORECASE)
_FILM_DIAGONAL = math.hypot(36, 24)
_MILLIMETRES = {2: 25.4, 3: 10.0, 4: 1.0}  # by FocalPlaneResolutionUnit
_MALFORMED = (KeyError, TypeError, ValueError, ZeroDivisionError)


class Tags(NamedTuple):
    optics: tuple[str, ...] = ()  # tells cameras and zoom settings apart
    focal: float | None = None  # in units of the longer side
    position: Position | None = None  # its altitude is NaN if none is stated
    is_panorama: bool = False


def read_tags(path: Path) -> Tags:
    try:
        with Image.open(path) as file:
            exif, size, xmp = file.getexif(), file.size, file.info.get("xmp") or b""
            found = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
            gps = exif.get_ifd(ExifTags.IFD.GPSInfo)
    except Exception:  # damaged EXIF raises anything, and does not harm the pixels
        return Tags()
    named = {ExifTags.TAGS.get(tag, ""): value for tag, value in found.items()}
    optics = tuple(str(named.get(name, "")) for name in _OPTICS)
    return Tags(
        optics if any(optics) else (),
        _focal(named, size),
        _position({ExifTags.GPSTAGS.get(tag, ""): value for tag, value in gps.items()}),
        bool(_EQUIRECTANGULAR.search(xmp)),
    )


def _focal(tags: Mapping[str, Any], size: tuple[int, int]) -> float | None:
    """The focal plane's resolution is that of the photo as shot, which may have been resized."""
    focal = 0.0
    with suppress(*_MALFORMED):
        if on_film := tags.get("FocalLengthIn35mmFilm"):
            focal = on_film / _FILM_DIAGONAL * math.hypot(*size) / max(size)
        else:
            unit = _MILLIMETRES[tags.get("FocalPlaneResolutionUnit", 2)]
            pixels = float(tags["FocalLength"]) * float(tags["FocalPlaneXResolution"]) / unit
            focal = pixels / max(tags["ExifImageWidth"], tags["ExifImageHeight"])
    return focal if 0.1 < focal < 50 else None


def _position(gps: Mapping[str, Any]) -> Position | None:
    def degrees(name: str, negative: str) -> float:
        value = sum(float(part) / 60**place for place, part in enumerate(gps[name]))
        return -value if gps[f"{name}Ref"].upper().startswith(negative) else value

    try:
        latitude, longitude = degrees("GPSLatitude", "S"), degrees("GPSLongitude", "W")
        altitude = float(gps.get("GPSAltitude", math.nan))
    except (*_MALFORMED, AttributeError):
        return None
    has_fix = gps.get("GPSStatus") != "V" and (latitude, longitude) != (0, 0)
    if not (has_fix and abs(latitude) <= 90 and abs(longitude) <= 180):
        return None
    is_below_sea = gps.get("GPSAltitudeRef") in (1, b"\x01")
    return latitude, longitude, -altitude if is_below_sea else altitude
