"""How the compact state stores a splat, and converting between it and the plain state.

The higher SH are float16. Their first moment is a signed byte each, times one scale for the splat,
and they share one second moment. The other parameters stay float32, with bfloat16 moments.
Everything is rounded at random, since a step often changes a value by less than it resolves.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

SH_DTYPE, CODE_DTYPE, MOMENT_DTYPE = torch.float16, torch.int8, torch.bfloat16
# Names of buffers in a `SplatState`:
SH, EXP_AVG, EXP_AVG_SQ = "params.sh_rest", "exp_avg.sh_rest", "exp_avg_sq.sh_rest"
SCALE = "exp_avg_scale"
_LARGEST_CODE = 127


def rounded(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """To one of the two nearest values of a 16-bit `dtype`, without bias."""
    dropped = round(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)  # 2 ** lost bits
    bits = values.float().view(torch.int32)
    dither = torch.empty_like(bits).random_(dropped, generator=generator)
    return (bits + dither).bitwise_and_(-dropped).view(torch.float32).to(dtype)


def encode(exp_avg: Tensor, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
    """`[N, K, 3]` as codes `[N, K, 3]` and scales `[N, 1, 1]`. Rounds to nearest by default."""
    if not exp_avg.numel():
        return exp_avg.to(CODE_DTYPE), exp_avg.new_zeros(len(exp_avg), 1, 1)
    scales = exp_avg.abs().amax((1, 2), keepdim=True) / _LARGEST_CODE
    exact = (exp_avg / scales).nan_to_num_(0, 0, 0)
    chance = 0.5 if generator is None else torch.empty_like(exact).uniform_(generator=generator)
    return (exact + chance).floor_().clamp_(-_LARGEST_CODE, _LARGEST_CODE).to(CODE_DTYPE), scales


def halved(sh_rest: Tensor) -> Tensor:
    limit = torch.finfo(SH_DTYPE).max
    return sh_rest.to(SH_DTYPE).clamp(-limit, limit)


def converted(rows: Mapping[str, Tensor], compact: bool) -> dict[str, Tensor]:
    """Saved rows of either kind, such that copying them gives the buffers of one kind."""
    if compact == (SCALE in rows):
        return dict(rows)
    if not compact:  # the second moment broadcasts
        return {**rows, EXP_AVG: rows[EXP_AVG] * rows[SCALE]}
    codes, scales = encode(rows[EXP_AVG].float())
    squares = rows[EXP_AVG_SQ].float()
    active = squares.count_nonzero((1, 2)).clamp_min(1)  # bands yet to start have none
    shared = (squares.sum((1, 2)) / active)[:, None, None]
    return {**rows, SH: halved(rows[SH]), EXP_AVG: codes, SCALE: scales, EXP_AVG_SQ: shared}
