"""L1 and SSIM between a rendering and a uint8 photo, both over one background."""

from collections.abc import Sequence
from struct import Struct
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from splatlab.errors import require
from splatlab.geometry.camera import Box
from splatlab.ops import staged
from splatlab.ops.kernel import Kernel
from splatlab.ops.screen import Rendering
from splatlab.ops.ssim import RADIUS, ssim_map, whole_windows

Color = tuple[float, float, float]

_BLOCK_SIDE, _THREADS = 32, 256
_MOST_PIXELS = 2**32 // 9  # that the kernels can index
_COLOR = Struct("3f")
_WINDOWS = Kernel("photometric.cu", "photometric_windows")
_PIXELS = Kernel("photometric.cu", "photometric_pixels")


class Photo(NamedTuple):
    rgb: Tensor  # [H, W, 3] uint8
    alpha: Tensor | None  # [H, W] uint8
    mask: Tensor | None  # [H, W] bool
    background: Color | Tensor  # in a recorded step, [3] on the device


def composite(rendering: Rendering, photo: Photo) -> tuple[Tensor, Tensor]:
    """The rendering and the photo over the photo's background, each `[H, W, 3]` in 0..1."""
    rendered, wanted = rendering.rgb, photo.rgb.to(rendering.rgb.dtype) / 255
    background = photo.background
    if not isinstance(background, Tensor):
        if photo.alpha is None and not any(background):
            return rendered, wanted
        background = torch.tensor(background, dtype=wanted.dtype)
        background = background.to(wanted.device, non_blocking=True)
    if photo.alpha is not None:
        wanted = torch.lerp(background, wanted, photo.alpha[..., None].to(wanted.dtype) / 255)
    return rendered + (1 - rendering.alpha[..., None]) * background, wanted


def pixel_terms(
    rendering: Rendering, photo: Photo, l1_weight: float, ssim_weight: float
) -> tuple[Tensor, Tensor]:
    """The reference: weighted L1 of each pixel, and 1 − SSIM of the window around it, `[H, W]`."""
    rendered, wanted = composite(rendering, photo)
    l1 = (rendered - wanted).abs().mean(-1)
    dissimilarity = 1 - ssim_map(rendered, wanted)
    if photo.mask is not None:
        l1, dissimilarity = l1 * photo.mask, dissimilarity * whole_windows(photo.mask)
    return l1_weight * l1, F.pad(ssim_weight * dissimilarity, (RADIUS,) * 4)


def differentiate(
    rendering: Rendering,
    photo: Photo,
    own: Box,
    weights: Sequence[float] | Tensor,  # [2]: of one channel's L1, and of its 1 − SSIM
    totals: Tensor,  # [2]
) -> Rendering:
    """In CUDA: add the terms of `own` to `totals`; return their gradient, zero outside `own`."""
    rgb, alpha = rendering.rgb.contiguous(), rendering.alpha.contiguous()
    height, width = alpha.shape
    planes = [plane for plane in (photo.alpha, photo.mask) if plane is not None]
    colours_fit = rgb.shape == photo.rgb.shape == (height, width, 3)
    if not colours_fit or any(plane.shape != alpha.shape for plane in planes):
        raise ValueError(f"the photo's layers must be {width}×{height}, as the rendering is")
    require(width * height <= _MOST_PIXELS, "A tile has too many pixels: raise data.grid.")
    blocks = (-(-width // _BLOCK_SIDE), -(-height // _BLOCK_SIDE))
    slopes = rgb.new_empty(3, 3, height, width)
    d_rgb, d_alpha = torch.empty_like(rgb), torch.empty_like(alpha)
    background = staged.argument(_COLOR, photo.background)
    l1_weight, ssim_weight = (staged.argument(staged.FLOAT, weight) for weight in weights)
    images = (rgb, alpha, photo.rgb, photo.alpha, photo.mask, background, width, height)
    _WINDOWS((*blocks, 3), _THREADS, *images, *own, ssim_weight, slopes, totals)
    _PIXELS(blocks, _THREADS, *images, *own, l1_weight, slopes, totals, d_rgb, d_alpha)
    return Rendering(d_rgb, d_alpha)
