"""Densification as Markov chain Monte Carlo, from Kheradmand et al. 2024."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from splatlab.distributed.shards import Shards
from splatlab.errors import NOT_NEGATIVE, require_within
from splatlab.splats.state import SplatState
from splatlab.splats.strategies.base import StepContext, Strategy

_MAX_COPIES = 51


@dataclass
class MCMCStrategy(Strategy):
    """Move dead splats onto live ones, add more up to the cap, and let faint ones wander."""

    max_gaussians: int | None = 1_000_000
    refine_stop: int = 25_000
    init_opacity: float = 0.5
    init_scale: float = 0.1
    opacity_regularizer: float = 0.01
    scale_regularizer: float = 0.01
    growth: float = 0.05
    noise_lr: float = 5e5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(self, "strategy", growth=NOT_NEGATIVE, noise_lr=NOT_NEGATIVE)

    def noise_scale(self, means_lr: float) -> float:
        return self.noise_lr * means_lr

    def after_step(self, state: SplatState, context: StepContext) -> None:
        if self.refines_at(context):
            self._relocate(state, context.generator)
            self._add(state, context.generator)

    def _relocate(self, state: SplatState, generator: torch.Generator) -> None:
        shards, opacities = Shards(state.ranks), state.params.logit_opacities.sigmoid()
        is_dead = opacities <= self.min_opacity
        dead = shards.rows_where(is_dead)
        if 0 < len(dead) < state.total:
            sources = shards.sample(opacities.masked_fill_(is_dead, 0), len(dead), generator)
            self._share(state, sources)
            state.copy(sources, dead)
            state.clear_moments(sources)

    def _add(self, state: SplatState, generator: torch.Generator) -> None:
        wanted = math.ceil(self.growth * state.total)
        if self.max_gaussians is not None:
            wanted = min(wanted, max(self.max_gaussians - state.total, 0))
        if granted := state.make_room(wanted):
            opacities = state.params.logit_opacities.sigmoid()
            sources = Shards(state.ranks).sample(opacities, granted, generator)
            self._share(state, sources)
            state.append(sources)

    def _share(self, state: SplatState, sources: Tensor) -> None:
        """Thin each source so that, with its coming copies, it renders as it did alone."""
        rows, copies = Shards(state.ranks).local(sources).unique(return_counts=True)
        if not len(rows):
            return
        params = state.params
        opacities = params.logit_opacities[rows].double().sigmoid().clamp(1e-12, 1 - 1e-7)
        shared, shrink = shared_opacity_and_scale(opacities, copies + 1)
        dtype = params.means.dtype
        params.logit_opacities[rows] = shared.clamp_min(self.min_opacity).logit().to(dtype)
        params.log_scales[rows] += shrink.log().to(dtype)[:, None]


def shared_opacity_and_scale(opacities: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Opacity and scale factor `[K]` for `counts [K]` splats in place of one (the paper's eq. 9).

    Its double sum collapses, since the sum over i <= n of C(i - 1, k - 1) is C(n, k).
    """
    counts = counts.clamp(max=_MAX_COPIES).to(opacities.dtype)
    shared = 1 - (1 - opacities) ** (1 / counts)
    term, total = -torch.ones_like(shared), torch.zeros_like(shared)
    for k in range(1, int(counts.max()) + 1):
        term *= shared * (k - 1 - counts) / k
        total += term / math.sqrt(k)
    return shared, opacities / total
