"""What the user can say about a scene."""

import math
from dataclasses import dataclass
from enum import Enum

from splatlab.data import limits
from splatlab.errors import AT_LEAST_ONE, SplatlabError, require_within


class Alpha(Enum):
    """What a transparent pixel means."""

    empty = "empty"  # nothing is there: photo and render share one background
    ignore = "ignore"  # nothing is known: the pixel is masked


@dataclass
class SceneOptions:
    path: str | None = None
    reconstruction: str | None = None  # a COLMAP model's folder or a JSON file, from `path`
    images: str | None = None  # the photos' folder, from `path`, where it is not found by itself
    downscale: int | None = None  # of the size that the cameras state; None: the largest present
    test_every: int = 8  # 0 trains on all
    val_every: int = 0  # above 0: set the test photos aside, and hold out every Nth of the rest
    alpha: Alpha = Alpha.empty
    masks: bool = True
    depths: bool = False
    depth_unit: float | None = None  # scene units per stored unit; None: 0.001, or 1 for floats
    random_points: int = 100_000  # to start from, where the scene has none
    cache_gib: float | None = None  # RAM for decoded photos; None: half of what is free
    disk_cache_gib: float = 50.0  # for all scenes together; used only when RAM is too small
    mask_folder: str | None = None  # from `path`, where it is not found by itself
    points: str | None = None  # a PLY file, from `path`, that replaces the scene's points
    fisheye_fov: float | None = None  # the degrees of a fisheye to use; None: all that it shows
    max_width: int | None = None  # in pixels: wider photos shrink to it, after `downscale`

    def __post_init__(self) -> None:
        def require(name: str, holds: bool, rule: str) -> None:
            if not holds:
                raise SplatlabError(f"data.{name} must be {rule}, not {getattr(self, name)}.")

        require_within(self, "data", downscale=AT_LEAST_ONE, max_width=AT_LEAST_ONE)
        for name in ("test_every", "val_every"):
            require(name, getattr(self, name) == 0 or getattr(self, name) >= 2, "0, or 2 or more")
        require("depth_unit", self.depth_unit is None or 0 < self.depth_unit < math.inf, "above 0")
        fov = self.fisheye_fov
        require("fisheye_fov", fov is None or 10 <= fov <= 360, "from 10 to 360 degrees")
        require(
            "random_points",
            limits.MIN_POINTS <= self.random_points <= limits.MAX_POINTS,
            f"from {limits.MIN_POINTS} to {limits.MAX_POINTS:,}",
        )
        for name in ("cache_gib", "disk_cache_gib"):
            require(name, 0 <= (getattr(self, name) or 0) < math.inf, "0 or more")
