"""The settings of the radiance field. Lengths are in half sides of the scene's box.

Most defaults are those of NerfAcc's Instant NGP examples.
"""

import math
from dataclasses import dataclass, field
from enum import Enum

from splatlab.errors import NOT_NEGATIVE, require, require_within
from splatlab.settings import FIXED


class Marching(Enum):
    auto = "auto"  # `occupancy` for a bounded scene, else `proposal`
    occupancy = "occupancy"
    proposal = "proposal"


_COUNT, _SHARE, _RESOLUTION = (1, math.inf), (0, 1), (1, 2**16)


@dataclass
class FieldConfig:
    levels: int = 16
    coarsest: int = 16  # cells a side
    finest: int = 4096
    log2_entries: int = 19  # of each level's table
    width: int = 64  # of the hidden layers

    def __post_init__(self) -> None:
        require_within(self, "nerf.field", levels=(1, 32), log2_entries=(4, 24), width=_COUNT)
        require_within(self, "nerf.field", coarsest=_RESOLUTION, finest=_RESOLUTION)


@dataclass
class OccupancyConfig:
    resolution: int = field(default=128, metadata=FIXED)
    step: float = 1 / 300
    threshold: float = 0.01  # the opacity of one step from which a cell counts as occupied
    decay: float = 0.95  # of a cell's value, each time that it is probed
    every: int = 16  # steps between updates of the grid
    warmup_steps: int = 256  # in which each update probes every cell
    least_transmittance: float = 1e-4  # samples that less light reaches are dropped
    # For unbounded scenes:
    cascades: int = field(default=5, metadata=FIXED)  # grids, each twice as wide as the one before
    cone_angle: float = 0.004  # a step is at least this share of its distance
    least_alpha: float = 0.01  # fainter samples are dropped

    def __post_init__(self) -> None:
        require_within(self, "nerf.occupancy", resolution=(2, 512), step=(1e-4, 1), every=_COUNT)
        require_within(self, "nerf.occupancy", warmup_steps=_COUNT, cascades=(1, 8))
        shares = ("threshold", "decay", "least_transmittance", "cone_angle", "least_alpha")
        require_within(self, "nerf.occupancy", **dict.fromkeys(shares, _SHARE))


@dataclass
class ProposalConfig:
    """Each round samples one small density field, and tells the next where to look."""

    samples: list[int] = field(default_factory=lambda: [256, 96])  # of each round, a ray
    # Of each round's hash grid.
    finest: list[int] = field(default_factory=lambda: [128, 256], metadata=FIXED)
    final_samples: int = 48  # of the radiance field
    levels: int = field(default=4, metadata=FIXED)
    log2_entries: int = field(default=17, metadata=FIXED)
    every: int = 4  # steps between updates of the proposals
    warmup_steps: int = 1000  # in which every step updates them
    distortion_weight: float = 0.002

    def __post_init__(self) -> None:
        require(
            len(self.samples) == len(self.finest) > 0,
            "nerf.proposal.samples and .finest must each have one entry for every round.",
        )
        require_within(self, "nerf.proposal", samples=(2, 4096), final_samples=(2, 4096))
        require_within(self, "nerf.proposal", finest=_RESOLUTION, levels=(1, 32), every=_COUNT)
        require_within(self, "nerf.proposal", log2_entries=(4, 24), warmup_steps=NOT_NEGATIVE)
        require_within(self, "nerf.proposal", distortion_weight=NOT_NEGATIVE)


@dataclass
class AdamConfig:
    lr: float = 0.01
    warmup_steps: int = 100
    final_lr_fraction: float = 0.01  # reached along half a cosine
    beta2: float = 0.999
    weight_decay: float = 2e-9  # enough to clear the entries that no ray reaches

    def __post_init__(self) -> None:
        require_within(
            self, "nerf.adam", lr=NOT_NEGATIVE, warmup_steps=NOT_NEGATIVE, weight_decay=NOT_NEGATIVE
        )
        require_within(self, "nerf.adam", final_lr_fraction=_SHARE, beta2=(0, 0.99999))

    def rate(self, step: int, progress: float) -> float:
        warmth = min((step + 1) / max(self.warmup_steps, 1), 1)
        remaining, floor = (1 + math.cos(math.pi * progress)) / 2, self.final_lr_fraction
        return self.lr * warmth * (floor + (1 - floor) * remaining)


@dataclass
class NerfConfig:
    marching: Marching = field(default=Marching.auto, metadata=FIXED)
    samples_per_step: int = 2**18  # of each scene's field; the ray count adapts to this
    # None: if the photos have alpha and the cameras face one object.
    bounded: bool | None = field(default=None, metadata=FIXED)
    box_scale: float = field(default=1.0, metadata=FIXED)  # of the box that the cameras suggest
    near: float = 0.1
    far: float = 1000.0  # of an unbounded scene's proposals
    half_precision: bool | None = None  # None: on a GPU
    mask_weight: float = 0.0  # of the squared difference between a ray's opacity and its alpha
    render_rays: int | None = None  # at once in evaluation; None: 131,072 on a GPU, 2,048 on a CPU
    occupancy: OccupancyConfig = field(default_factory=OccupancyConfig)
    proposal: ProposalConfig = field(default_factory=ProposalConfig)
    adam: AdamConfig = field(default_factory=AdamConfig)
    # Last, since it hides `field` here.
    field: FieldConfig = field(default_factory=FieldConfig, metadata=FIXED)

    def __post_init__(self) -> None:
        require_within(self, "nerf", samples_per_step=_COUNT, render_rays=_COUNT)
        require_within(self, "nerf", box_scale=(0.01, 100), mask_weight=NOT_NEGATIVE)
        require_within(self, "nerf", near=NOT_NEGATIVE, far=(0, 1e5))
        require(self.near < self.far, "nerf.near must be less than nerf.far.")
