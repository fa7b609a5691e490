"""Bounds on input, well above real use, so that a damaged header is refused and not believed."""

from splatlab.errors import SplatlabError

MAX_SIDE = 32_000  # OpenCV's remap indexes with 16 bits
MAX_PIXELS = 300_000_000
MAX_PHOTOS = 1_000_000
MAX_POINTS = 200_000_000
MAX_NAME_BYTES = 4096
MAX_LINE_BYTES = 2**26
MAX_JSON_BYTES = 2**28
MAX_JSON_DEPTH = 64
MAX_COORDINATE = 1e15

MIN_POINTS = 4  # a splat's first size comes from its three nearest neighbours


def check_count(count: int, limit: int, what: str, where: object) -> None:
    if count > limit:
        raise SplatlabError(f"{where}: {count:,} {what} are more than the limit of {limit:,}")


def check_photo_size(width: int, height: int, where: object) -> None:
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise SplatlabError(
            f"{where}: {width}×{height} is past the limit of {MAX_SIDE:,} pixels a side "
            f"and {MAX_PIXELS // 10**6} megapixels"
        )
