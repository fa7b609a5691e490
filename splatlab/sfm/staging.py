"""Where photos go on their way to becoming a scene."""

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from PIL import Image

JPEG = {"quality": 95, "subsampling": 0}


class Staged(NamedTuple):
    """An upright photo in the scene's `images`."""

    name: str
    size: tuple[int, int]
    camera: Hashable = None  # with the size, equal for photos that share their intrinsics
    original: Path | None = None  # whose EXIF may state the focal length


@dataclass(frozen=True)
class Staging:
    """COLMAP sees only small, numbered 8-bit copies, so no name or format can trouble it."""

    folder: Path
    feature_size: int  # the copies' longer side, at most

    @property
    def images(self) -> Path:
        return self.folder / "images"

    @property
    def copies(self) -> Path:
        return self.folder / "copies"

    def place_for(self, name: str) -> Path:
        path = self.images / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def copy_size(self, size: tuple[int, int]) -> tuple[int, int]:
        scale = min(1, self.feature_size / max(size))
        return max(1, round(scale * size[0])), max(1, round(scale * size[1]))

    def save_copy(self, index: int, image: Image.Image) -> None:
        self.copies.mkdir(exist_ok=True)
        small = image.resize(self.copy_size(image.size), Image.Resampling.BICUBIC)
        small.info.clear()
        small.save(self.copies / copy_name(index), "JPEG", **JPEG)


def copy_name(index: int) -> str:
    return f"{index:06}.jpg"
