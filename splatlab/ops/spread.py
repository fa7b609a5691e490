"""What each sample takes from its ray: in torch, and as one kernel.

Both take `origins [R, 3]`, `directions [R, 3]` and the directions' harmonics `views [R, 16]`. They
return the samples' positions `[N, 3]` and views `[N, 16]`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from splatlab.errors import require
from splatlab.ops.field_mlps import HARMONICS
from splatlab.ops.kernel import Kernel
from splatlab.ops.samples import Samples

_THREADS = 256
_KERNEL = Kernel("spread.cu", "spread")


def spread_torch(
    samples: Samples, origins: Tensor, directions: Tensor, views: Tensor
) -> tuple[Tensor, Tensor]:
    return samples.positions(origins, directions), views.index_select(0, samples.ray_ids)


def spread_cuda(
    samples: Samples, origins: Tensor, directions: Tensor, views: Tensor
) -> tuple[Tensor, Tensor]:
    require(
        (views.shape[1:], views.dtype) == ((HARMONICS,), torch.float16),
        f"Spreading takes float16 views [R, {HARMONICS}].",
    )
    inputs = samples.ray_ids, samples.distances, origins, directions, views
    return _Spread.apply(*(tensor.contiguous() for tensor in inputs))


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ray_ids: Tensor, distances: Tensor, *of_rays: Tensor
    ) -> tuple[Tensor, Tensor]:
        origins, _, views = of_rays
        ctx.save_for_backward(ray_ids, distances)
        ctx.rays, count = len(origins), len(ray_ids)
        spread = origins.new_empty(count, 3), views.new_empty(count, HARMONICS)
        _KERNEL(-(-count // _THREADS), _THREADS, count, ray_ids, distances, *of_rays, *spread)
        return spread

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_positions: Tensor, d_views: Tensor) -> tuple[Tensor | None, ...]:
        """Only pose refinement gets here, so it has no kernel."""
        ray_ids, distances = ctx.saved_tensors
        sums = (
            pull.new_zeros(ctx.rays, pull.shape[1]).index_add_(0, ray_ids, pull)
            for pull in (d_positions, d_positions * distances[:, None], d_views)
        )
        return None, None, *sums
