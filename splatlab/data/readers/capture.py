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
    depth_unit: float | None = None


@dataclass
class Capture:
    path: Path  # the model's folder or the JSON file
    root: Path  # the scene's folder
    shots: list[Shot] = field(default_factory=list)
    rejected: dict[str, str] = field(default_factory=dict)  # photo's name: place and cause
    points: Points = NO_POINTS
    _by_name: dict[str, Shot] = field(default_factory=dict)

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


def check_position(position: np.ndarray) -> None:
    if not (np.abs(position) < limits.MAX_COORDINATE).all():
        raise SplatlabError("the camera's position is not finite")
