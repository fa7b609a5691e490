"""A scene as training sees it."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from splatlab.data.decode import Source
from splatlab.data.messages import counted, listing
from splatlab.geometry.camera import Camera
from splatlab.geometry.frame import WorldFrame


@dataclass(frozen=True, eq=False)
class Photo:
    name: str  # relative, with forward slashes and without ".."
    camera: Camera  # undistorted, at training resolution, in the training frame
    source: Source


@dataclass(frozen=True, eq=False)
class Scene:
    photos: tuple[Photo, ...]  # sorted by name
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

    def summary(self) -> str:
        sources = [photo.source for photo in self.photos]
        sizes = Counter(f"{photo.camera.width}×{photo.camera.height}" for photo in self.photos)
        lenses = {source.lens for source in sources}
        models = Counter(lens.model + (", undistorted" if lens.distorts else "") for lens in lenses)
        unused = len(self.photos) - len(self.train_ids) - len(self.test_ids)
        rows = {
            "scene": str(self.reconstruction),
            "photos": f"{len(self.photos):,} used, {len(self.skipped):,} skipped; at "
            + listing([size for size, _ in sizes.most_common()]),
            "cameras": "; ".join(f"{count:,} {model}" for model, count in sorted(models.items())),
            "points": f"{len(self.points):,}" + (", random" if self.points_are_random else ""),
            "masks": f"{counted(sum(source.has_mask for source in sources), 'photo')} masked, "
            f"{sum(source.has_alpha for source in sources):,} with alpha, "
            f"{sum(source.depth is not None for source in sources):,} with depth",
            "split": f"{len(self.train_ids):,} train, {len(self.test_ids):,} held out"
            + (f", {unused:,} set aside" if unused else ""),
        }
        return "\n".join(f"{label:<8} {text}" for label, text in rows.items())
