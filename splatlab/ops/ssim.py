"""Structural similarity in torch: an 11×11 Gaussian window of sigma 1.5, values in 0..1."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

WINDOW = 11
RADIUS = WINDOW // 2
C1, C2 = 0.01**2, 0.03**2


@cache
def _taps(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a cached tensor may meet autograd later
        offsets = torch.arange(WINDOW, dtype=torch.float64) - RADIUS
        return torch.softmax(-offsets.square() / (2 * 1.5**2), 0).to(device, dtype)


def _blur(planes: Tensor) -> Tensor:
    count = planes.shape[0]
    taps = _taps(planes.dtype, planes.device).expand(count, 1, WINDOW)
    rows = F.conv2d(planes[None], taps[:, :, None, :], groups=count)
    return F.conv2d(rows, taps[:, :, :, None], groups=count)[0]


def ssim_map(a: Tensor, b: Tensor) -> Tensor:
    """SSIM of each whole window of two images `[H, W, C]`, as `[H - 10, W - 10]`."""
    a, b = a.permute(2, 0, 1), b.permute(2, 0, 1)
    moments = _blur(torch.cat([a, b, a * a + b * b, a * b]).contiguous())
    mean_a, mean_b, squares, products = moments.chunk(4)
    mean_product, mean_squares = mean_a * mean_b, mean_a.square() + mean_b.square()
    similarity = (2 * mean_product + C1) * (2 * (products - mean_product) + C2)
    return (similarity / ((mean_squares + C1) * (squares - mean_squares + C2))).mean(0)


def whole_windows(mask: Tensor) -> Tensor:
    """Which windows of a mask `[H, W]` hold no masked pixel, as `[H - 10, W - 10]`."""
    return mask.unfold(0, WINDOW, 1).all(-1).unfold(1, WINDOW, 1).all(-1)
