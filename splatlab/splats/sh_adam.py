"""Adam for higher SH that are compact or lazy. The reference of `csrc/shading_adam.cuh`."""

import math

import torch
from torch import Tensor

from splatlab.splats import compact
from splatlab.splats.backend import ADAM_EPS, Update
from splatlab.splats.state import SplatState

MAX_SKIPPED = 31  # in a row: so the rates at which steps are made up differ little from their own


def step_sh(
    state: SplatState,
    grad: Tensor,  # [N, K, 3]
    seen: Tensor,  # [N]: false where the gradient is zero, so that a lazy state may wait
    bases: int,  # the first so many have a gradient
    update: Update,
    generator: torch.Generator,
) -> None:
    if not bases:
        return
    due, skipped = torch.ones_like(seen), torch.zeros_like(seen, dtype=torch.int64)
    if state.skipped_steps is not None:
        skipped = state.skipped_steps.long()
        due = seen | (skipped >= MAX_SKIPPED)
        state.skipped_steps.add_(1).masked_fill_(due, 0)
    grad, skipped = grad[due], skipped[due]
    stored = (state.params.sh_rest, state.exp_avg.sh_rest, state.exp_avg_sq.sh_rest)
    param, exp_avg, exp_avg_sq = (values[due].to(grad.dtype) for values in stored)
    squares = grad.square()
    if state.exp_avg_scale is not None:
        exp_avg *= state.exp_avg_scale[due]
        squares = squares[:, :bases].mean((1, 2), keepdim=True)

    beta1, beta2 = update.betas
    rate = update.learning_rates[-1] / (1 - beta1**update.number)
    root_correction = math.sqrt(1 - beta2**update.number)

    def move() -> Tensor:
        return rate * exp_avg / (exp_avg_sq.sqrt() / root_correction + ADAM_EPS)

    # Without a gradient, each step is a fixed share of the one before.
    slowing = beta1 / math.sqrt(beta2) if beta1**2 < beta2 else 1.0
    steps = torch.arange(MAX_SKIPPED + 1).to(grad)[:, None, None]
    param -= ((slowing**steps).cumsum(0) - 1)[skipped] * move()
    exp_avg.mul_((beta1**steps)[skipped]).lerp_(grad, 1 - beta1)
    exp_avg_sq.mul_((beta2**steps)[skipped]).lerp_(squares, 1 - beta2)
    param -= move()

    if state.exp_avg_scale is not None:
        param = compact.rounded(param, compact.SH_DTYPE, generator)
        exp_avg, state.exp_avg_scale[due] = compact.encode(exp_avg, generator)
    for values, new in zip(stored, (param, exp_avg, exp_avg_sq), strict=True):
        values[due] = new
