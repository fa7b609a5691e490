"""Densification to a budget: split the splats with the most gradient, drop those least seen."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from splatlab.distributed.shards import Shards
from splatlab.errors import NOT_NEGATIVE, require, require_within
from splatlab.geometry.rotations import quat_to_matrix
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.state import SplatState
from splatlab.splats.statistics import Statistic
from splatlab.splats.strategies.base import StepContext, Strategy

_MOST_GROWTH = 0.3  # in a round
_TEMPERATURE = 0.25  # at 0 the highest scores would be split, and at 1 each in proportion
# The halves of a split, relative to their parent:
_OFFSET = 0.8  # along its longest axis, in standard deviations
_WIDTH = 0.9  # along the other two
_OPACITY = 0.8


@dataclass
class GuidedStrategy(Strategy):
    """Works in rounds of about `refine_every` steps, which add up to whole epochs.

    A round removes transparent splats, and splits as many of those with the most absgrad as keeps
    the count on its way to the budget. The end of an epoch also removes the splats that added the
    least to its images. Now and then all opacities are halved: training restores the splats that
    many photos need, and floaters fade.
    """

    max_gaussians: int | None = 3_000_000
    init_opacity: float = 0.2
    full_at: float = 0.45  # the share of the rounds after which the budget is spent
    turnover: float = 0.02  # the share of the splats that an epoch replaces
    halve_opacity_every: int = 12  # epochs; 0 is never

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.max_gaussians is not None or self.max_per_pixel is not None,
            "strategy=guided needs a budget: set strategy.max_gaussians or strategy.max_per_pixel.",
        )
        require_within(
            self, "strategy", full_at=(0, 1), turnover=(0, 0.5), halve_opacity_every=NOT_NEGATIVE
        )

    @property
    def statistics(self) -> Collection[Statistic]:
        return Statistic.absgrad, Statistic.weight

    def setup(self, state: SplatState) -> None:
        state.add_buffer("importance")  # the blending weight, summed over the epoch so far

    def wants_statistics(self, context: StepContext) -> bool:
        return context.step < context.schedule.stretched(self.refine_stop)

    def after_step(self, state: SplatState, context: StepContext) -> None:
        done, every = context.step + 1, self.refine_every
        start, stop = map(context.schedule.stretched, (self.refine_start, self.refine_stop))
        if done > stop or done + every > context.schedule.max_steps:
            return
        # A short epoch is taken several times over, and a long one is cut into rounds.
        epoch = context.epoch_steps * max(round(every / context.epoch_steps), 1)
        rounds = max(round(epoch / every), 1)
        if done * rounds % epoch >= rounds:
            return
        ends_epoch = done % epoch == 0
        state.buffers["importance"] += state.statistics["weight"]
        if done >= start:
            self._prune(state, ends_epoch)
            rounds_left = (start + self.full_at * (stop - start) - done) * rounds / epoch
            self._grow(state, max(rounds_left, 1), context.generator)
            if self.halve_opacity_every and done % (self.halve_opacity_every * epoch) == 0:
                logits = state.params.logit_opacities
                logits.copy_((logits.sigmoid() / 2).logit(1e-6))
            if ends_epoch:
                state.sort()
        if ends_epoch:
            state.buffers["importance"].zero_()
        for values in state.statistics.values():
            values.zero_()

    def _prune(self, state: SplatState, by_importance: bool) -> None:
        shards = Shards(state.ranks)
        unwanted = state.params.logit_opacities.sigmoid() < self.min_opacity
        if by_importance:
            importance = state.buffers["importance"].masked_fill(unwanted, 0)
            unwanted |= importance <= shards.nth_smallest(
                importance, int(self.turnover * state.total)
            )
        if shards.count(~unwanted):
            state.remove(unwanted)

    def _grow(self, state: SplatState, rounds_left: float, generator: torch.Generator) -> None:
        assert self.max_gaussians is not None  # the model has turned `max_per_pixel` into it
        wanted = min((self.max_gaussians - state.total) / rounds_left, _MOST_GROWTH * state.total)
        if count := state.make_room(max(int(wanted), 0)):
            shards, absgrad = Shards(state.ranks), state.statistics["absgrad"]
            draws = shards.draw(absgrad, state.total, lambda x: x.exponential_(generator=generator))
            scores = absgrad / draws.clamp_min_(1e-12) ** _TEMPERATURE
            _split(state, shards.largest(scores, count))


def _split(state: SplatState, rows: Tensor) -> None:
    """Cut each of `rows [K]` across its longest axis. The pair keeps the spread along that axis."""
    shards = Shards(state.ranks)
    own = shards.local(rows)
    state.buffers["importance"][own] /= 2
    state.clear_moments(rows)
    copies = state.append(rows)
    _keep_half(state.params, own, side=1)
    _keep_half(state.params, shards.local(copies), side=-1)


def _keep_half(params: Gaussians, rows: Tensor, side: int) -> None:
    log_scales = params.log_scales[rows]
    longest = F.one_hot(log_scales.argmax(1), 3).to(log_scales.dtype)
    shift = _OFFSET * (quat_to_matrix(params.quats[rows]) * (longest * log_scales.exp())[:, None])
    along, across = math.log(1 - _OFFSET**2) / 2, math.log(_WIDTH)
    params.log_scales[rows] = log_scales + across + (along - across) * longest
    params.logit_opacities[rows] = (params.logit_opacities[rows].sigmoid() * _OPACITY).logit(1e-6)
    params.means[rows] += side * shift.sum(2)
