"""What the densification strategies share."""

import copy
import math
import pickle
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from splatlab.errors import NOT_NEGATIVE, SplatlabError, require, require_within
from splatlab.schedule import Schedule
from splatlab.settings import yields_to
from splatlab.splats.state import SplatState
from splatlab.splats.statistics import Statistic


class StepContext(NamedTuple):
    step: int  # counts from 0
    schedule: Schedule
    scene_scale: float
    generator: torch.Generator  # on the splats' device, seeded for this step
    epoch_steps: int = 1  # the steps that it takes to see every training photo once


@dataclass
class Strategy(ABC):
    """Adds and removes splats, through `SplatState`.

    Attributes that change during a run are saved with it, so they must be numbers, text, tensors,
    or lists and dicts of those. What belongs to each splat goes into `SplatState.add_buffer`.
    """

    max_gaussians: int | None = None
    # Of the training photos: lowers the cap of a small capture.
    max_per_pixel: float | None = field(default=None, metadata=yields_to("max_gaussians"))
    refine_start: int = 500
    refine_stop: int = 15_000
    refine_every: int = 100
    min_opacity: float = 0.005
    init_opacity: float = 0.1
    init_scale: float = 1.0
    opacity_regularizer: float = 0.0
    scale_regularizer: float = 0.0
    # With more training photos than this, `opacity_regularizer` weakens, to 0 at twice as many.
    regularized_photos: int | None = field(
        default=None, kw_only=True, metadata=yields_to("opacity_regularizer")
    )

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
        require_within(self, "strategy", regularized_photos=(1, math.inf))

    @property
    def uses_absgrad(self) -> bool:
        return False

    @property
    def statistics(self) -> Collection[Statistic]:
        """What `state.statistics` is to hold, by name. The strategy clears them when it likes."""
        return (Statistic.absgrad,) if self.uses_absgrad else ()

    def setup(self, state: SplatState) -> None:  # noqa: B027
        """Called once, before the first step and before a checkpoint is loaded."""

    def wants_statistics(self, context: StepContext) -> bool:
        """Whether this step adds to them."""
        return bool(self.statistics)

    def error_map(self, rendered: Tensor, photo: Tensor) -> Tensor:
        """`[H, W]` from two images `[H, W, 3]` in 0..1. A pixel may look up to 10 pixels away."""
        return (rendered - photo).abs_().mean(-1)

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


class StrategyMemory:
    """Saves the attributes of a strategy that have changed since this was made.

    The others stay as the config says, also when a resumed run overrides them.
    """

    def __init__(self, strategy: Strategy) -> None:
        self._strategy, self._first = strategy, copy.deepcopy(vars(strategy))

    def state_dict(self) -> dict[str, Any]:
        saved = {}
        for name, value in vars(self._strategy).items():
            if name in self._first and pickle.dumps(value) == pickle.dumps(self._first[name]):
                continue
            try:
                saved[name] = _moved(value, torch.device("cpu"))
            except TypeError as error:
                raise SplatlabError(
                    f"{type(self._strategy).__name__}.{name} changes during the run, and a "
                    f"checkpoint cannot hold its {error}. Use numbers, tensors, lists and dicts."
                ) from None
        return saved

    def load_state_dict(self, saved: dict[str, Any], device: torch.device) -> None:
        vars(self._strategy).update(copy.deepcopy(self._first) | _moved(saved, device))


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)
    if type(value) in (list, tuple):
        return type(value)(_moved(item, device) for item in value)
    if type(value) is dict:
        return {key: _moved(item, device) for key, item in value.items()}
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(type(value).__name__)
