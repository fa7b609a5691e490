"""How well a photo matches another that is warped onto it, through planes of several depths."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from splatlab.ops.kernel import Kernel

# plane_sweep.cu has these four too.
CELL = 3  # there is one score for each CELL × CELL pixels
_WINDOWS = (3, 7)  # in cells: the wide one finds soft textures, and the narrow one edges
_NOISE_VARIANCE = 1e-5  # a flatter window matches nothing
_BLOCK = (32, 16)

_SAMPLES_AT_ONCE = 1 << 22  # bounds the reference's memory
_KERNEL = Kernel("plane_sweep.cu", "plane_correlation")


def correlation_torch(
    grey: Tensor,  # [H, W], around zero
    source: Tensor,  # likewise, of any size
    warp: np.ndarray,  # [4, 3]: from (x, y, 1, inverse depth) to homogeneous −1..1 in the source
    inverse_depths: Tensor,  # [planes]
) -> Tensor:
    """The normalised cross-correlation `[planes, H / CELL, W / CELL]`; zero outside the source."""
    by_x, by_y, corner, shift = grey.new_tensor(warp)[..., None, None]
    y, x = (torch.arange(size, device=grey.device) + 0.5 for size in grey.shape)
    rays = by_x * x + by_y * y[:, None] + corner
    own_mean, own_square = _window_means(grey[None, None], (grey * grey)[None, None])
    own_variance = (own_square - own_mean * own_mean).clamp_min(0) + _NOISE_VARIANCE

    scores = []
    for chunk in inverse_depths.split(max(_SAMPLES_AT_ONCE // grey.numel(), 1)):
        places = torch.addcmul(rays, shift, chunk[:, None, None, None])
        grid = (places[:, :2] / places[:, 2:].clamp_min(1e-6)).permute(0, 2, 3, 1)
        warped = F.grid_sample(
            source.expand(len(grid), 1, -1, -1), grid, "bilinear", "border", False
        )
        mean, square, product = _window_means(warped, warped * warped, warped * grey)
        variance = (square - mean * mean).clamp_min(0) + _NOISE_VARIANCE
        correlation = ((product - mean * own_mean) * (variance * own_variance).rsqrt()).mean(0)
        centers = grid[:, CELL // 2 :: CELL, CELL // 2 :: CELL]
        scores.append(correlation * (centers.abs().amax(-1) < 1))
    return torch.cat(scores)


def correlation_cuda(
    grey: Tensor, source: Tensor, warp: np.ndarray, inverse_depths: Tensor
) -> Tensor:
    (height, width), (rows, columns) = source.shape, (side // CELL for side in grey.shape)
    scores = grey.new_empty(len(inverse_depths), rows, columns)
    across, down = (side - max(_WINDOWS) + 1 for side in _BLOCK)  # the cells inside a block's rim
    blocks = (-(-columns // across), -(-rows // down), len(scores))
    table = warp.astype(np.float32).tobytes()
    _KERNEL(
        blocks, _BLOCK, grey, columns, rows, source, width, height, table, inverse_depths, scores
    )
    return scores


def _window_means(*images: Tensor) -> tuple[Tensor, ...]:
    """For each image `[B, 1, H, W]`, `[windows, B, H / CELL, W / CELL]`."""
    cells = F.avg_pool2d(torch.cat(images, 1), CELL)
    pooled = [F.avg_pool2d(cells, side, 1, side // 2, count_include_pad=False) for side in _WINDOWS]
    return torch.stack(pooled).unbind(2)
