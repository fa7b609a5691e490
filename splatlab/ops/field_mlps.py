"""A radiance field's two MLPs and their activations, as one kernel each way on tensor cores.

`RadianceField` in `splatlab.nerf.field` is the reference.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from splatlab.errors import require
from splatlab.ops.hash_grid import FEATURES
from splatlab.ops.kernel import Kernel, sm_count

HARMONICS = 16  # of a direction
GEOMETRY = 16  # features that pass from density to colour; the first is the log density
LARGEST_LOG_DENSITY = 16.0
MOST_WIDTH = 64  # wider layers fit neither the registers nor the shared memory
_THREADS, _BLOCK_ROWS, _BLOCKS_PER_SM = 256, 128, 2


class MlpSizes(NamedTuple):
    levels: int  # of the hash grid
    width: int  # of the hidden layers


@cache
def sized_kernel(file: str, name: str, sizes: MlpSizes) -> Kernel:
    require(sizes.width <= MOST_WIDTH, f"{name} takes layers of width {MOST_WIDTH} at most.")
    return Kernel(file, name, LEVELS=sizes.levels, WIDTH=sizes.width)


def shade_cuda(
    features: Tensor,  # float16 [N, 2 levels], best column-major
    views: Tensor,  # float16 [N, 16]: the harmonics of each sample's direction
    weights: Tensor,  # float32, flat: the geometry MLP's matrices, then the colour MLP's
    width: int,
) -> tuple[Tensor, Tensor]:
    """Colours `[N, 3]` and densities `[N]`."""
    count, inputs = features.shape
    least = width * (inputs + GEOMETRY + HARMONICS + GEOMETRY + width + 3)
    require(
        (views.shape, views.dtype) == ((count, HARMONICS), torch.float16) and len(weights) >= least,
        f"The field's MLPs take float16 views [{count}, {HARMONICS}] and {least} weights or more.",
    )
    sizes = MlpSizes(inputs // FEATURES, width)
    return _Shade.apply(features.T.contiguous(), views.contiguous(), weights, sizes)


class _Shade(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, views: Tensor, weights: Tensor, sizes: MlpSizes
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(features, views, weights)
        ctx.sizes = sizes
        colors, densities = weights.new_empty(len(views), 3), weights.new_empty(len(views))
        _launch("field_mlps", sizes, features, views, weights, colors, densities)
        return colors, densities

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, d_colors: Tensor, d_densities: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor, None]:
        features, views, weights = ctx.saved_tensors
        d_views = torch.empty_like(views) if ctx.needs_input_grad[1] else None
        grads = torch.empty_like(features), d_views, torch.zeros_like(weights)
        pulls = d_colors.contiguous(), d_densities.contiguous()
        _launch("field_mlps_backward", ctx.sizes, features, views, weights, *pulls, *grads)
        return *grads, None


def _launch(name: str, sizes: MlpSizes, features: Tensor, *tensors: Tensor | None) -> None:
    """Few blocks, since each loads all the weights and adds to all their gradients."""
    kernel, count = sized_kernel("field_mlps.cu", name, sizes), features.shape[1]
    blocks = min(-(-count // _BLOCK_ROWS), _BLOCKS_PER_SM * sm_count(features.device))
    kernel(blocks, _THREADS, count, features, *tensors)
