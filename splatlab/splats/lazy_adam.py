"""Adam for a state that is compact or lazy. The reference of that in `csrc/splat_update.cu`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from splatlab.splats import compact
from splatlab.splats.backend import ADAM_EPS, Update, mean_scales
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.state import SplatState

MAX_SKIPPED = 31  # in a row: so the rates at which steps are made up differ little from their own


def caught_up(state: SplatState, update: Update) -> Gaussians:
    """The splats as the skipped steps would have left them, but for the higher SH."""
    assert state.skipped_steps is not None
    skipped, rates = state.skipped_steps.long(), _rates(state, update)
    fields = zip(state.params[:-1], state.exp_avg, state.exp_avg_sq, rates, strict=False)
    moved = (p - _coasted(m.to(p), v.to(p), rate, skipped, update) for p, m, v, rate in fields)
    return Gaussians._make([*moved, state.params.sh_rest])


def step_in_torch(
    state: SplatState,
    grads: Gaussians,
    seen: Tensor,  # [N]: false where the gradient is zero, so that a lazy state may wait
    bases: int,  # the first so many of the higher SH have a gradient
    update: Update,
) -> None:
    generator = torch.Generator(seen.device).manual_seed(update.number)
    on_time = owed = torch.zeros_like(seen, dtype=torch.int64)  # -1 where a splat waits
    if state.skipped_steps is not None:
        waits = ~seen & (state.skipped_steps < MAX_SKIPPED)
        if update.waits_whole:
            for param, moved in zip(state.params, caught_up(state, update), strict=True):
                param[~waits] = moved[~waits]
        owed = state.skipped_steps.long().masked_fill_(waits, -1)
        state.skipped_steps.add_(1).mul_(waits)

    rates = _rates(state, update)
    *base, of_sh = zip(state.params, state.exp_avg, state.exp_avg_sq, grads, rates, strict=True)
    for *stored, grad, rate in base:
        lag = owed if update.waits_whole else on_time
        due = lag >= 0
        values = [tensor[due].to(grad.dtype) for tensor in stored]
        _step(values, grad[due], grad[due].square(), rate[due], lag[due], update)
        for tensor, new in zip(stored, values, strict=True):
            is_narrow = tensor.dtype == compact.MOMENT_DTYPE
            tensor[due] = compact.rounded(new, tensor.dtype, generator) if is_narrow else new
    if not bases:
        return

    *stored, grad, rate = of_sh
    due = owed >= 0
    param, exp_avg, exp_avg_sq = (tensor[due].to(grad.dtype) for tensor in stored)
    squares = grad[due].square()
    if state.exp_avg_scale is not None:
        exp_avg *= state.exp_avg_scale[due]
        squares = squares[:, :bases].mean((1, 2), keepdim=True)
    param -= _coasted(exp_avg, exp_avg_sq, rate[due], owed[due], update)
    _step((param, exp_avg, exp_avg_sq), grad[due], squares, rate[due], owed[due], update)
    if state.exp_avg_scale is not None:
        param = compact.rounded(param, compact.SH_DTYPE, generator)
        exp_avg, state.exp_avg_scale[due] = compact.encode(exp_avg, generator)
    for tensor, new in zip(stored, (param, exp_avg, exp_avg_sq), strict=True):
        tensor[due] = new


def _step(
    values: Sequence[Tensor],  # a parameter and its moments: [K, ...], as are the next two
    grad: Tensor,
    squares: Tensor,
    rates: Tensor,  # [K]
    skipped: Tensor,  # [K]: steps without a gradient, by which the moments age first
    update: Update,
) -> None:
    (param, exp_avg, exp_avg_sq), (beta1, beta2) = values, update.betas
    steps = _by_row(skipped, param).to(param)
    exp_avg.mul_(beta1**steps).lerp_(grad, 1 - beta1)
    exp_avg_sq.mul_(beta2**steps).lerp_(squares, 1 - beta2)
    param -= _move(exp_avg, exp_avg_sq, rates, update)


def _coasted(
    exp_avg: Tensor, exp_avg_sq: Tensor, rates: Tensor, skipped: Tensor, update: Update
) -> Tensor:
    """Without a gradient, each step is a fixed share of the one before."""
    beta1, beta2 = update.betas
    slowing = beta1 / math.sqrt(beta2) if beta1**2 < beta2 else 1.0
    travels = (slowing ** torch.arange(MAX_SKIPPED + 1).to(exp_avg)).cumsum(0) - 1
    return _by_row(travels[skipped], exp_avg) * _move(exp_avg, exp_avg_sq, rates, update)


def _move(exp_avg: Tensor, exp_avg_sq: Tensor, rates: Tensor, update: Update) -> Tensor:
    filled1, filled2 = (1 - beta**update.number for beta in update.betas)
    direction = exp_avg / filled1 / ((exp_avg_sq / filled2).sqrt() + ADAM_EPS)
    return _by_row(rates, exp_avg) * direction


def _rates(state: SplatState, update: Update) -> list[Tensor]:
    """`[N]` for each field."""
    sizes = mean_scales(state.params)
    rates = [torch.full_like(sizes, rate) for rate in update.learning_rates]
    rates[0] += update.means_per_size * sizes
    return rates


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1))
