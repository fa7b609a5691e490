"""Adaptive density control, from Kerbl et al. 2023, with AbsGS's gradient as an option."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from splatlab.distributed.shards import Shards
from splatlab.errors import NOT_NEGATIVE, require, require_within
from splatlab.geometry.rotations import quat_to_matrix
from splatlab.splats.state import SplatState
from splatlab.splats.strategies.base import StepContext, Strategy

_SPLIT_SHRINK = 1.6


@dataclass
class DefaultStrategy(Strategy):
    """Clone small splats and split large ones where the screen gradient is high; prune."""

    absgrad: bool = False
    grow_gradient: float | None = None  # by default 0.0002, or 0.0008 with absgrad
    paced: bool = False  # share out `max_gaussians` evenly over the rounds of growth
    split_size: float = 0.01  # of the scene's scale
    prune_size: float = 0.1
    reset_opacity: bool = True
    reset_every: int = 3000

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.reset_every >= 1, "strategy.reset_every must be at least 1.")
        for name in ("split_size", "prune_size"):
            require(getattr(self, name) > 0, f"strategy.{name} must be above 0.")
        require_within(self, "strategy", grow_gradient=NOT_NEGATIVE)

    @property
    def uses_absgrad(self) -> bool:
        return self.absgrad

    def wants_statistics(self, context: StepContext) -> bool:
        return context.step < context.schedule.stretched(self.refine_stop)

    def after_step(self, state: SplatState, context: StepContext) -> None:
        if not self.wants_statistics(context):
            return
        step, reset_every = context.step, context.schedule.stretched(self.reset_every)
        if self.refines_at(context):
            self._grow(state, self._candidates(state, context), context)
            self._prune(state, context, large_too=step > reset_every)
            state.stats.zero_()
        recovers = step + reset_every // 3 < context.schedule.max_steps
        if self.reset_opacity and step > 0 and step % reset_every == 0 and recovers:
            state.params.logit_opacities.clamp_(max=_logit(min(2 * self.min_opacity, 0.5)))
            state.exp_avg.logit_opacities.zero_()
            state.exp_avg_sq.logit_opacities.zero_()

    def _allowance(self, count: int, context: StepContext) -> int:
        """How many splats this round may add."""
        if self.max_gaussians is None:
            return count
        room = max(self.max_gaussians - count, 0)
        if not self.paced:
            return room
        steps_left = context.schedule.stretched(self.refine_stop) - context.step
        return room // math.ceil(steps_left / context.schedule.stretched(self.refine_every))

    def _candidates(self, state: SplatState, context: StepContext) -> Tensor:
        """Rows above the threshold; the highest of them where not all fit."""
        threshold = self.grow_gradient
        if threshold is None:
            threshold = 0.0008 if self.absgrad else 0.0002
        gradients = state.stats[:, 0] / state.stats[:, 1].clamp_min(1)
        shards, is_steep = Shards(state.ranks), gradients > threshold
        steep = shards.count(is_steep)
        granted = state.make_room(min(steep, self._allowance(state.total, context)))
        return (
            shards.largest(gradients, granted) if granted < steep else shards.rows_where(is_steep)
        )

    def _grow(self, state: SplatState, rows: Tensor, context: StepContext) -> None:
        shards = Shards(state.ranks)
        is_large = _log_sizes(state) > math.log(self.split_size * context.scene_scale)
        large = shards.is_set(is_large, rows)
        copies = state.append(rows)
        halves = torch.cat([rows[large], copies[large]])
        params, own = state.params, shards.local(halves)
        draws = params.log_scales.new_empty(len(halves), 3).normal_(generator=context.generator)
        offsets = params.log_scales[own].exp() * draws[shards.holds(halves)]
        params.means[own] += (quat_to_matrix(params.quats[own]) * offsets[:, None]).sum(2)
        params.log_scales[own] -= math.log(_SPLIT_SHRINK)
        state.clear_moments(halves)

    def _prune(self, state: SplatState, context: StepContext, large_too: bool) -> None:
        unwanted = state.params.logit_opacities < _logit(self.min_opacity)
        if large_too:
            unwanted |= _log_sizes(state) > math.log(self.prune_size * context.scene_scale)
        if Shards(state.ranks).count(~unwanted):  # nothing could grow back from no splats
            state.remove(unwanted)


def _log_sizes(state: SplatState) -> Tensor:
    return state.params.log_scales.amax(1)


def _logit(probability: float) -> float:
    return math.log(probability / (1 - probability))
