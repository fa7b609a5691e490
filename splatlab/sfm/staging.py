"""Where photos go on their way to becoming a scene."""

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from splatlab.errors import require
from splatlab.sfm.tags import Tags

JPEG = {"quality": 95, "subsampling": 0}
USUAL_LENS, PANORAMA = "SIMPLE_RADIAL", "EQUIRECTANGULAR"


class Staged(NamedTuple):
    """An upright photo in the scene's `images`."""

    name: str
    size: tuple[int, int]
    lens: str  # a COLMAP camera model
    camera: Hashable  # with the size and lens, equal for photos that share their intrinsics
    tags: Tags
    original: Path | None = None


@dataclass(frozen=True)
class Staging:
    """COLMAP sees only small, numbered 8-bit copies, so no name or format can trouble it."""

    folder: Path
    feature_size: int  # the copies' longer side, at most; twice that for a panorama
    lens: str = USUAL_LENS
    mask: Image.Image | None = None  # for photos that have none of their own
    subfolder: str = ""  # of `images`, for the source in hand; empty, or ends with a slash
    first: int = 0  # the number of that source's first photo

    @property
    def images(self) -> Path:
        return self.folder / "images"

    @property
    def copies(self) -> Path:
        return self.folder / "copies"

    def place_for(self, name: str) -> Path:
        return _with_parents(self.images / self.subfolder / name)

    def describe(
        self, name: str, size: tuple[int, int], camera: Hashable, tags: Tags, original: Path | None
    ) -> Staged:
        lens = USUAL_LENS if self.lens == PANORAMA else self.lens
        if covers_sphere(size) and (tags.is_panorama or self.lens == PANORAMA):
            lens = PANORAMA
        return Staged(self.subfolder + name, size, lens, camera, tags, original)

    def copy_size(self, photo: Staged) -> tuple[int, int]:
        longest = self.feature_size * (2 if photo.lens == PANORAMA else 1)
        scale = min(1, longest / max(photo.size))
        return max(1, round(scale * photo.size[0])), max(1, round(scale * photo.size[1]))

    def save_copy(
        self, index: int, photo: Staged, image: Image.Image, mask: Image.Image | None = None
    ) -> None:
        """`index` counts within the source. A mask goes into the scene too."""
        size, copy = self.copy_size(photo), self.copies / copy_name(self.first + index)
        small = image.resize(size, Image.Resampling.BICUBIC)
        small.info.clear()
        small.save(_with_parents(copy), "JPEG", **JPEG)
        if (mask := mask or self.mask) is not None:
            require(
                abs(mask.width * photo.size[1] / (mask.height * photo.size[0]) - 1) < 0.02,
                "The mask of {} is {}×{}, which is not the shape of its {}×{} pixels.".format(
                    photo.original or photo.name, *mask.size, *photo.size
                ),
            )
            mask.save(_with_parents(self.folder / "masks" / f"{photo.name}.png"))
            mask.resize(size, Image.Resampling.NEAREST).save(mask_of(copy))


def covers_sphere(size: tuple[int, int]) -> bool:
    """Whether an equirectangular photo of this size shows 360° by 180°."""
    return abs(size[0] - 2 * size[1]) <= 2


def copy_name(index: int) -> str:
    return f"{index:06}.jpg"


def mask_of(copy: Path) -> Path:
    return copy.with_suffix(".png")


def _with_parents(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
