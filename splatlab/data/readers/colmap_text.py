"""COLMAP's `cameras.txt`, `images.txt` and `points3D.txt`, also as other tools write them."""

import logging
import re
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from splatlab.data import limits
from splatlab.data.readers.capture import Points
from splatlab.data.readers.colmap_records import CameraRecord, ImageRecord
from splatlab.data.readers.text import decode_text, to_float, to_int
from splatlab.errors import SplatlabError

log = logging.getLogger(__name__)


def read_cameras(path: Path) -> Iterator[CameraRecord]:
    for number, line in _records(decode_text(path.read_bytes()), path):
        where, words = f"{path}, line {number}", line.partition("#")[0].split()
        try:
            if len(words) < 4:
                raise SplatlabError("expected CAMERA_ID MODEL WIDTH HEIGHT PARAMS")
            camera_id, width, height = to_int(words[0]), to_int(words[2]), to_int(words[3])
            params = [to_float(word) for word in words[4:]]
        except SplatlabError as error:
            raise SplatlabError(f"{where}: {error}.") from None
        yield CameraRecord(where, camera_id, words[1].upper(), width, height, params)


def read_images(path: Path) -> Iterator[ImageRecord]:
    # An empty POINTS2D line may be blank, doubled or gone, so lines are told apart by content.
    after_image, count = False, 0
    text = decode_text(path.read_bytes())
    for number, line in _records(text, path):
        if after_image and _is_keypoints(line):
            after_image = False
            continue
        where, words = f"{path}, line {number}", line.split(maxsplit=9)
        try:
            if len(words) < 10 or not to_float(words[0]).is_integer():
                raise SplatlabError("expected IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME")
            pose, camera_id = [to_float(word) for word in words[1:8]], to_int(words[8])
        except SplatlabError as error:
            raise SplatlabError(f"{where}: {error}.") from None
        name = words[9][1:-1] if words[9][0] == words[9][-1] == '"' else words[9]
        yield ImageRecord(where, pose[:4], pose[4:], camera_id, name)
        after_image, count = True, count + 1
    _warn_if_short(text, path, count)


def read_points(path: Path) -> Points:
    values = array("d")
    text = decode_text(path.read_bytes())
    for number, line in _records(text, path):
        words = line.split(maxsplit=7)
        try:
            if len(words) < 7:
                raise SplatlabError("expected POINT3D_ID X Y Z R G B")
            values.extend(map(to_float, words[1:7]))
            limits.check_count(len(values) // 6, limits.MAX_POINTS, "points", "the file")
        except SplatlabError as error:
            raise SplatlabError(f"{path}, line {number}: {error}.") from None
    table = np.frombuffer(values).reshape(-1, 6)
    _warn_if_short(text, path, len(table))
    rgb = np.nan_to_num(table[:, 3:], nan=128).clip(0, 255).round()
    return Points(table[:, :3], rgb.astype(np.uint8))


def _records(text: str, path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor comments, with their numbers."""
    for number, match in enumerate(re.finditer(r"([^\r\n]*+)(?:\r\n?|\n|\Z)", text), 1):
        limits.check_count(len(match[1]), limits.MAX_LINE_BYTES, "bytes in a line", path)
        line = match[1].strip("\x1a\ufeff").strip()
        if line and not line.startswith("#"):
            yield number, line


def _is_keypoints(line: str) -> bool:
    """Whether it looks like triples of numbers. An image's line ends in a name."""
    words = line.split(maxsplit=12)[:12]
    try:
        to_float(line.rsplit(maxsplit=1)[-1])
        return len([to_float(word) for word in words]) % 3 == 0
    except SplatlabError:
        return False


def _warn_if_short(text: str, path: Path, found: int) -> None:
    """Only the header's comment can tell of a file that was cut off between two lines."""
    stated = re.search(r"# Number of (\w+): (\d{1,18})", text[:1000])
    if stated and int(stated[2]) > found:
        log.warning("%s announces %s %s, but holds %d.", path, stated[2], stated[1], found)
