"""What COLMAP's binary and text files both hold."""

from collections.abc import Sequence
from typing import NamedTuple


class CameraRecord(NamedTuple):
    where: str  # the file, and the line or offset
    camera_id: int
    model: str
    width: int
    height: int
    params: Sequence[float]


class ImageRecord(NamedTuple):
    where: str
    quat: Sequence[float]  # wxyz, world to camera
    translation: Sequence[float]
    camera_id: int
    name: str
