"""Densification to a budget: split what costs the most, and drop what shows the least."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from splatlab.geometry.rotations import quat_to_matrix
from splatlab.splats.state import SplatState
from splatlab.splats.statistics import Statistic
from splatlab.splats.strategies.base import StepContext, Strategy


@dataclass
class GuidedStrategy(Strategy):
    max_gaussians: int | None = 2_500_000
    init_opacity: float = 0.3
    full_at: float = 0.6
    max_growth: float = 0.3
    turnover: float = 0.03
    fade: float = 0.0
    halvings: int = 0
    split: str = "long"
    offset: float = 0.8
    others: float = 0.9
    thin: float = 0.7
    p_abs: float = 1.0
    p_err: float = 0.0
    p_weight: float = 0.0
    p_views: float = 0.0
    p_opacity: float = 0.0
    temperature: float = 0.0
    i_abs: float = 0.0
    keep_moments: bool = False

    @property
    def statistics(self) -> Collection[Statistic]:
        return (Statistic.absgrad, Statistic.weight, *([Statistic.error] if self.p_err else []))

    def setup(self, state: SplatState) -> None:
        state.add_buffer("importance")

    def wants_statistics(self, context: StepContext) -> bool:
        return context.step < context.schedule.stretched(self.refine_stop)

    def after_step(self, state: SplatState, context: StepContext) -> None:
        done, every = context.step + 1, self.refine_every
        start, stop = map(context.schedule.stretched, (self.refine_start, self.refine_stop))
        if done > stop or done + every > context.schedule.max_steps:
            return
        epochs = context.epoch_steps * max(round(every / context.epoch_steps), 1)
        parts = max(round(epochs / every), 1)
        if done % epochs * parts % epochs >= parts:
            return
        s = state.statistics
        state.buffers["importance"] += s["weight"] ** (1 - self.i_abs) * s["absgrad"] ** self.i_abs
        if done >= start:
            span = (done - start) / max(stop - start, 1)
            self._prune(state, done % epochs == 0, span)
            rounds = max((start + self.full_at * (stop - start) - done) * parts / epochs, 1)
            room = (self.max_gaussians or 2 * state.count) - state.count
            wanted = int(min(room / rounds, self.max_growth * state.count))
            self._grow(state, max(wanted, 0), context)
            logits = state.params.logit_opacities
            keep = 1 - self.fade
            n = self.halvings
            before = (done - epochs / parts - start) / max(stop - start, 1)
            if n and before > 0 and int(span * (n + 0.6)) > int(before * (n + 0.6)):
                keep *= 0.5
            if keep < 1:
                logits.copy_((logits.sigmoid() * keep).logit(1e-6))
        if done % epochs == 0:
            state.buffers["importance"].zero_()
        for values in state.statistics.values():
            values.zero_()

    def _prune(self, state: SplatState, by_importance: bool, span: float) -> None:
        unwanted = state.params.logit_opacities.sigmoid() < self.min_opacity
        if by_importance:
            importance = state.buffers["importance"].masked_fill(unwanted, 0)
            least = importance.sort().values[int(self.turnover * state.count)]
            unwanted |= importance <= least
        if not unwanted.all():
            state.remove(unwanted)

    def _scores(self, state: SplatState, context: StepContext) -> Tensor:
        s = state.statistics
        score = (
            self.p_abs * (s["absgrad"] + 1e-30).log() - self.p_views * s["views"].clamp_min(1).log()
        )
        score += self.p_weight * (s["weight"] + 1e-12).log()
        if self.p_err:
            score += self.p_err * (s["error"] + 1e-30).log()
        score += self.p_opacity * state.params.logit_opacities.sigmoid().log()
        if self.temperature:
            score -= (
                self.temperature
                * torch.empty_like(score).exponential_(generator=context.generator).log()
            )
        return score

    def _grow(self, state: SplatState, wanted: int, context: StepContext) -> None:
        count = state.make_room(wanted)
        if count == 0:
            return
        rows = state.ranks.agreed(self._scores(state, context).topk(count).indices.sort().values)
        p = state.params
        scales, turn = p.log_scales[rows], quat_to_matrix(p.quats[rows])
        if self.split == "long":
            longest = torch.nn.functional.one_hot(scales.argmax(1), 3).to(scales.dtype)
            shift = (turn * (self.offset * longest * scales.exp())[:, None]).sum(2)
            along = math.log(1 - self.offset**2) / 2
            p.log_scales[rows] = scales + math.log(self.others) * (1 - longest) + along * longest
            p.logit_opacities[rows] = (p.logit_opacities[rows].sigmoid() * self.thin).logit(1e-6)
            state.buffers["importance"][rows] /= 2
            copies = state.append(rows)
            state.params.means[rows] += shift
            state.params.means[copies] -= shift
            if self.keep_moments:
                for v in state.exp_avg_sq:
                    v[rows] /= 4
                    v[copies] = v[rows]
            else:
                state.clear_moments(rows)
            return
        copies = state.append(rows)
        p = state.params
        for part in (copies,) if self.split == "child" else (rows, copies):
            noise = torch.empty_like(scales).normal_(generator=context.generator)
            p.means[part] += (turn * (scales.exp() * noise)[:, None]).sum(2)
            p.log_scales[part] -= math.log(1.6)
            state.clear_moments(part)
