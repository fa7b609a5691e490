"""COLMAP's `cameras.bin`, `images.bin` and `points3D.bin`. Keypoints and tracks are skipped."""

import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from splatlab.data import limits
from splatlab.data.lens import COLMAP_MODELS
from splatlab.data.readers.capture import Points
from splatlab.data.readers.colmap_records import CameraRecord, ImageRecord
from splatlab.data.readers.text import decode_text
from splatlab.errors import SplatlabError

_POINT = np.dtype([("xyz", "<f8", 3), ("rgb", "u1", 3)])


def read_cameras(path: Path) -> Iterator[CameraRecord]:
    models = list(COLMAP_MODELS)
    with _opened(path) as file:
        for _ in range(file.count("cameras", smallest=40, limit=limits.MAX_PHOTOS)):
            where = file.where
            camera_id, model_id, width, height = file.read("<IiQQ")
            if not 0 <= model_id < len(models):  # nor is the record's length known, then
                raise SplatlabError(f"{where}: {model_id} is not the id of a known camera model.")
            params = file.read(f"<{len(COLMAP_MODELS[models[model_id]].split())}d")
            yield CameraRecord(where, camera_id, models[model_id], width, height, params)


def read_images(path: Path) -> Iterator[ImageRecord]:
    with _opened(path) as file:
        for _ in range(file.count("images", smallest=73, limit=limits.MAX_PHOTOS)):
            where = file.where
            _, *pose, camera_id = file.read("<I7dI")
            name = file.name()
            file.skip(24 * file.read("<Q")[0])
            yield ImageRecord(where, pose[:4], pose[4:], camera_id, name)


def read_points(path: Path) -> Points:
    packed = bytearray()
    with _opened(path) as file:
        for _ in range(file.count("points", smallest=51, limit=limits.MAX_POINTS)):
            point, track_length = file.read("<8x27s8xQ")
            packed += point
            file.skip(8 * track_length)
    points = np.frombuffer(packed, _POINT)
    return Points(points["xyz"], points["rgb"])


class _Cursor:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._size = path, data, len(data)
        self._offset = 0

    @property
    def where(self) -> str:
        return f"{self._path}, byte {self._offset}"

    @property
    def left(self) -> int:
        return self._size - self._offset

    def skip(self, size: int) -> None:
        if self._offset + size > self._size:
            raise SplatlabError(
                f"{self.where}: the file is cut off or damaged: "
                f"{size:,} bytes should follow, and {self.left:,} do."
            )
        self._offset += size

    def read(self, layout: str) -> tuple[Any, ...]:
        start = self._offset
        self.skip(struct.calcsize(layout))
        return struct.unpack_from(layout, self._data, start)

    def count(self, what: str, smallest: int, limit: int) -> int:
        """The number of records, checked against the bytes that they need at the least."""
        where = self.where
        (count,) = self.read("<Q")
        if count * smallest > self.left:
            raise SplatlabError(
                f"{where}: the file is cut off or damaged: "
                f"{count:,} {what} do not fit in its {self._size:,} bytes."
            )
        limits.check_count(count, limit, what, where)
        return count

    def name(self) -> str:
        end = self._data.find(b"\0", self._offset, self._offset + limits.MAX_NAME_BYTES)
        if end < 0:
            raise SplatlabError(f"{self.where}: the file is cut off or damaged: a name has no end.")
        return decode_text(self.read(f"{end - self._offset}sx")[0])


@contextmanager
def _opened(path: Path) -> Iterator[_Cursor]:
    if path.stat().st_size == 0:
        raise SplatlabError(f"{path}, byte 0: the file is empty.")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        cursor = _Cursor(path, data)
        yield cursor
        if cursor.left:
            raise SplatlabError(
                f"{cursor.where}: the file is damaged: data follow the last record."
            )
