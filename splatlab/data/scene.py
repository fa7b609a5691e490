"""A scene as training sees it."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from splatlab.data.cuts import Cut
from splatlab.data.decode import Source
from splatlab.data.messages import counted, listing
from splatlab.data.options import Alpha
from splatlab.geometry.camera import Camera
from splatlab.geometry.frame import WorldFrame


@dataclass(frozen=True, eq=False)
class Photo:
    """A pinhole view: a whole photo, undistorted, or one cut of a wider one."""

    name: str  # relative, with forward slashes and without ".."; a cut's ends in "." and its label
    camera: Camera  # undistorted, at training resolution, in the training frame
    source: Source
    lens_id: int = 0  # the physical camera, counted from 0 over the training photos, then the rest

    @property
    def cut(self) -> Cut | None:
        return self.source.cut

    @property
    def shot(self) -> str:
        """The name of the photo as it was taken. Views of one shot share exposure and pose."""
        return self.name.removesuffix(f".{self.cut.label}") if self.cut else self.name

    @property
    def view_to_shot(self) -> np.ndarray:
        """`[4, 4]`, a pure rotation: `camera.cam_to_world = shot_to_world @ view_to_shot`."""
        return self.cut.view_to_shot if self.cut else np.eye(4)

    @property
    def shot_to_world(self) -> np.ndarray:
        return self.camera.cam_to_world @ self.view_to_shot.T


@dataclass(frozen=True, eq=False)
class Scene:
    photos: tuple[Photo, ...]  # sorted by the names of their shots
    train_ids: tuple[int, ...]
    test_ids: tuple[int, ...]  # the held-out photos
    points: np.ndarray  # [N, 3] float32 in the training frame: finite, distinct, never empty
    colors: np.ndarray  # [N, 3] uint8
    frame: WorldFrame
    scale: float  # 1.1 × the largest distance of a camera from the cameras' mean, strays aside
    reconstruction: Path  # the COLMAP model or JSON file that was read
    skipped: tuple[str, ...] = ()  # names of the listed photos that cannot be used
    points_are_random: bool = False

    @property
    def has_alpha(self) -> bool:
        """Whether any photo shows empty space."""
        return any(photo.source.has_alpha for photo in self.photos)

    @property
    def train_shots(self) -> tuple[int, ...]:
        """For each of `train_ids`, its shot's index among the training shots, in rising order."""
        indices: dict[str, int] = {}
        return tuple(indices.setdefault(self.photos[i].shot, len(indices)) for i in self.train_ids)

    @cached_property
    def train_ids_by_shot(self) -> tuple[tuple[int, ...], ...]:
        """`train_ids` in groups, one for each photo as it was taken."""
        return tuple(
            tuple(ids) for _, ids in groupby(self.train_ids, lambda i: self.photos[i].shot)
        )

    @property
    def lens_count(self) -> int:
        return 1 + max(photo.lens_id for photo in self.photos)

    def summary(self) -> str:
        sources = list({photo.shot: photo.source for photo in self.photos}.values())
        sizes = Counter(f"{photo.camera.width}×{photo.camera.height}" for photo in self.photos)
        lenses = {source.lens: source.cut for source in sources}
        models = Counter(
            lens.model + (", cut into views" if cut else ", undistorted" * lens.distorts)
            for lens, cut in lenses.items()
        )
        train, test = (
            len({self.photos[i].shot for i in ids}) for ids in (self.train_ids, self.test_ids)
        )
        unused = len(sources) - train - test
        views = f"{len(self.photos):,} views " * (len(self.photos) > len(sources))
        masked = sum(bool(source.mask) or source.alpha is Alpha.ignore for source in sources)
        rows = {
            "scene": str(self.reconstruction),
            "photos": f"{len(sources):,} used, {len(self.skipped):,} skipped; {views}at "
            + listing([size for size, _ in sizes.most_common()]),
            "cameras": "; ".join(f"{count:,} {model}" for model, count in sorted(models.items())),
            "points": f"{len(self.points):,}" + (", random" if self.points_are_random else ""),
            "masks": f"{counted(masked, 'photo')} masked, "
            f"{sum(source.has_alpha for source in sources):,} with alpha, "
            f"{sum(source.depth is not None for source in sources):,} with depth",
            "split": f"{train:,} train, {test:,} held out"
            + f", {unused:,} set aside" * bool(unused),
        }
        return "\n".join(f"{label:<8} {text}" for label, text in rows.items())
