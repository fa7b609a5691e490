"""What the user can say about loading rays."""

from dataclasses import dataclass, field
from enum import Enum

from splatlab.errors import require
from splatlab.settings import FIXED

MOST_WORKERS = 16


class RaySource(Enum):
    auto = "auto"  # the first of the others that the photos fit
    resident = "resident"  # pixels on the training device, where the rays are generated
    generated = "generated"  # pixels in RAM; workers generate the rays
    precomputed = "precomputed"  # rays in a file; workers read them


class Sampling(Enum):
    uniform = "uniform"
    balanced = "balanced"
    adaptive = "adaptive"


@dataclass
class AdaptiveOptions:
    cells: int = field(default=32, metadata=FIXED)  # a side of each photo's error map
    uniform_share: float = 0.3  # of the draws, which bounds a ray's weight by its inverse
    rate: float = 0.3  # of the way that a visit moves a cell's error

    def __post_init__(self) -> None:
        require(1 <= self.cells <= 1024, "data.rays.adaptive.cells must be from 1 to 1,024.")
        for name in ("uniform_share", "rate"):
            require(0 < getattr(self, name) <= 1, f"data.rays.adaptive.{name} must be in (0, 1].")


@dataclass
class RayOptions:
    source: RaySource = RaySource.auto
    sampler: Sampling = field(default=Sampling.uniform, metadata=FIXED)
    batch_size: int = 65_536  # loaded for each scene and step; the model takes what it needs
    workers: int | None = None  # None: half of the cores, up to 8
    pin_memory: bool = True
    adaptive: AdaptiveOptions = field(default_factory=AdaptiveOptions)

    def __post_init__(self) -> None:
        require(1 <= self.batch_size <= 2**22, "data.rays.batch_size must be from 1 to 4,194,304.")
        require(
            0 <= (self.workers or 0) <= MOST_WORKERS,
            f"data.rays.workers must be from 0 to {MOST_WORKERS}, not {self.workers}.",
        )
