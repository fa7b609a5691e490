"""Volume rendering of packed samples, as one kernel each way.

The reference is `composite` in `splatlab.nerf.nerfacc_ops`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from splatlab.errors import require
from splatlab.ops.kernel import Kernel
from splatlab.ops.samples import Samples, Stepping

_THREADS = 128  # of a block, with a warp for each ray
_FORWARD, _BACKWARD = (Kernel("composite.cu", name) for name in ("composite", "composite_backward"))


def composite_cuda(
    samples: Samples,
    colors: Tensor,  # [N, 3]
    densities: Tensor,  # [N]
    rays: int,
    stepping: Stepping,
    with_depth: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each ray's colour `[R, 3]`, opacity `[R]` and depth `[R]`, all premultiplied."""
    count = len(samples.distances)
    require(
        (colors.shape, densities.shape) == ((count, 3), (count,)),
        f"Compositing {count} samples takes colours [{count}, 3] and densities [{count}].",
    )
    inputs = colors, densities, samples.distances, *samples.spans(rays).unbind(1)
    rgb, opacity, depth = _Composite.apply(stepping, *(tensor.contiguous() for tensor in inputs))
    return rgb, opacity, depth if with_depth else None


class _Composite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stepping: Stepping, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        colors, densities, *_, counts = inputs
        rays, reaching = len(counts), torch.empty_like(densities)
        ctx.save_for_backward(*inputs, reaching)
        ctx.launch = -(-32 * rays // _THREADS), _THREADS, rays, stepping.packed()
        sums = colors.new_empty(rays, 3), colors.new_empty(rays), colors.new_empty(rays)
        _FORWARD(*ctx.launch, *inputs, reaching, *sums)
        return sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_sums: Tensor) -> tuple[Tensor | None, ...]:
        colors, densities, *_ = saved = ctx.saved_tensors
        grads = torch.empty_like(colors), torch.empty_like(densities)
        _BACKWARD(*ctx.launch, *saved, *(d_sum.contiguous() for d_sum in d_sums), *grads)
        return None, *grads, None, None, None
