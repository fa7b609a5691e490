"""A densification strategy with its own error map, per-splat buffer and counter.

PYTHONPATH=examples splatlab train strategy._target_=error_strategy.ErrorStrategy
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from splatlab import SplatState, Statistic, StepContext, Strategy


@dataclass
class ErrorStrategy(Strategy):
    """Splits the splats that have carried the most squared error over the last rounds."""

    growth: float = 0.2  # of the count, in each round
    rounds = 0  # attributes that change are saved with the run

    @property
    def statistics(self) -> list[Statistic]:
        return [Statistic.error]

    def setup(self, state: SplatState) -> None:
        state.add_buffer("blame")  # [N]; it follows the splats as they are added and removed

    def error_map(self, rendered: Tensor, photo: Tensor) -> Tensor:
        return (rendered - photo).square().mean(-1)

    def after_step(self, state: SplatState, context: StepContext) -> None:
        if not self.refines_at(context):
            return
        self.rounds += 1
        state.buffers["blame"].lerp_(state.statistics["error"], 1 / self.rounds)
        state.statistics["error"].zero_()

        wanted = round(self.growth * state.count)
        if self.max_gaussians is not None:
            wanted = min(wanted, self.max_gaussians - state.count)
        rows = state.buffers["blame"].topk(state.make_room(wanted)).indices
        state.buffers["blame"][rows] /= 2
        halves = torch.cat([rows, state.append(rows)])
        sizes = state.params.log_scales[halves].exp().mean(1, keepdim=True)
        noise = sizes.new_empty(len(halves), 3).normal_(generator=context.generator)
        state.params.means[halves] += sizes * noise
        state.params.log_scales[halves] -= 0.4
        state.clear_moments(halves)
