"""What the densification strategies share."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch

from splatlab.errors import NOT_NEGATIVE, require, require_within
from splatlab.schedule import Schedule
from splatlab.splats.state import SplatState


class StepContext(NamedTuple):
    step: int  # counts from 0
    schedule: Schedule
    scene_scale: float
    generator: torch.Generator  # on the splats' device, seeded for this step


@dataclass
class Strategy(ABC):
    """Strategies keep no state of their own, and edit rows only through `SplatState`."""

    max_gaussians: int | None = None
    max_per_pixel: float | None = None  # of the training photos: lowers the cap of a small capture
    refine_start: int = 500
    refine_stop: int = 15_000
    refine_every: int = 100
    min_opacity: float = 0.005
    init_opacity: float = 0.1
    init_scale: float = 1.0
    opacity_regularizer: float = 0.0
    scale_regularizer: float = 0.0

    def __post_init__(self) -> None:
        cap = self.max_gaussians
        require(cap is None or cap >= 1, f"strategy.max_gaussians must be at least 1, not {cap}.")
        share = self.max_per_pixel
        require(share is None or 0 < share < math.inf, "strategy.max_per_pixel must be above 0.")
        require(self.refine_every >= 1, "strategy.refine_every must be at least 1.")
        require(0 < self.init_opacity < 1, "strategy.init_opacity must be between 0 and 1.")
        require(0 < self.min_opacity < 1, "strategy.min_opacity must be between 0 and 1.")
        require(0 < self.init_scale < math.inf, "strategy.init_scale must be above 0.")
        others = ("refine_start", "refine_stop", "opacity_regularizer", "scale_regularizer")
        require_within(self, "strategy", **dict.fromkeys(others, NOT_NEGATIVE))

    @property
    def uses_absgrad(self) -> bool:
        return False

    def wants_statistics(self, context: StepContext) -> bool:
        return False

    def noise_scale(self, means_lr: float) -> float:
        return 0.0

    @abstractmethod
    def after_step(self, state: SplatState, context: StepContext) -> None: ...

    def refines_at(self, context: StepContext) -> bool:
        step, stretched = context.step, context.schedule.stretched
        in_range = stretched(self.refine_start) < step < stretched(self.refine_stop)
        # Splats made by the last step would never be fitted.
        is_last = step + 1 == context.schedule.max_steps
        return in_range and not is_last and step % stretched(self.refine_every) == 0
