"""What every reader returns."""

import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from splatlab.data import limits
from splatlab.data.lens import Lens
from splatlab.errors import SplatlabError


class Split(Enum):
    train = "train"
    test = "test"
    unused = "unused"


class Points(NamedTuple):
    xyz: np.ndarray  # [N, 3]; float64 from a reader, and not always finite
    rgb: np.ndarray  # [N, 3] uint8


NO_POINTS = Points(np.empty((0, 3)), np.empty((0, 3), np.uint8))


@dataclass(frozen=True, eq=False)
class Shot:
    """A photo as the reconstruction lists it. Names have passed through `clean_name`."""

    name: str
    lens: Lens | Callable[[int, int], Lens]  # a function of the photo's size, if none is stated
    cam_to_world: np.ndarray  # [4, 4] float64, rigid, in OpenCV's axes
    split: Split | None = None
    mask: str | None = None
    depth: str | None = None
    depth_unit: float | None = None  # scene units per stored unit
    depth_is_nerfstudios: bool = False  # then even floats are millimetres
    clear_levels: tuple[int, ...] = ()  # the greys that stand for transparent
    depth_range: tuple[float, float] | None = None  # of what it shows, in scene units


@dataclass
class Capture:
    path: Path  # the model's folder or the JSON file
    root: Path  # the scene's folder
    shots: list[Shot] = field(default_factory=list)
    rejected: dict[str, str] = field(default_factory=dict)  # photo's name: place and cause
    points: Points = NO_POINTS
    outer: Path | None = None  # the scene's folder, where `root` is only the JSON file's
    photo_folder: str = "images"
    mask_folder: str | None = None
    _by_name: dict[str, Shot] = field(default_factory=dict)

    @property
    def roots(self) -> list[Path]:
        """The folders that names may start from."""
        return list(dict.fromkeys([self.root, self.outer or self.root]))

    def add(self, shot: Shot, where: str) -> None:
        """List a photo. Listing it again is harmless with the same pose, and an error otherwise."""
        first = self._by_name.setdefault(shot.name, shot)
        if first is shot:
            self.shots.append(shot)
            limits.check_count(len(self.shots), limits.MAX_PHOTOS, "photos", where)
        elif not np.allclose(first.cam_to_world, shot.cam_to_world, rtol=1e-12, atol=1e-9):
            raise SplatlabError(f"{where}: {shot.name} is listed twice, with different poses.")

    def relative_names(self) -> list[str]:
        """The shots' names, made safe to use below any folder."""
        names = [shot.name for shot in self.shots]
        if not any(re.match(r"/|\.\./|[A-Za-z]:/", name) for name in names):
            return names
        shared = shared_folders(names)
        tails = (name.split("/")[shared:] for name in names)
        return ["/".join(step.rstrip(":.") or "_" for step in tail) for tail in tails]


def shared_folders(names: Sequence[str]) -> int:
    """How many leading folders all the names have in common."""
    levels = zip(*(name.split("/")[:-1] for name in names), strict=False)
    return len(list(takewhile(lambda level: len(set(level)) == 1, levels)))


def clean_name(name: str, where: str) -> str:
    """With forward slashes, and without "./" or doubled slashes."""
    cleaned = posixpath.normpath(name.replace("\\", "/"))
    if (
        cleaned.rpartition("/")[2] in ("", ".", "..")
        or len(cleaned) > limits.MAX_NAME_BYTES
        or re.search("[\0\ud800-\udfff]", cleaned)
    ):
        raise SplatlabError(f"{where}: {name[:80]!r} is not a file's name.")
    return cleaned


def rigid_pose(matrix: np.ndarray, subject: str) -> np.ndarray:
    """`[4, 4]` without the scale that Blender and Metashape leave in the rotation."""
    check_position(matrix[:3, 3])
    left, stretch, right = np.linalg.svd(matrix[:3, :3])
    if stretch[2] <= 0.95 * stretch[0] or np.linalg.det(left @ right) < 0:
        raise SplatlabError(f"{subject} mirrors or shears, and does not only rotate")
    pose = matrix.copy()
    pose[:3, :3] = left @ right
    return pose


def check_position(position: np.ndarray) -> None:
    if not (np.abs(position) < limits.MAX_COORDINATE).all():
        raise SplatlabError("the camera's position is not finite")
