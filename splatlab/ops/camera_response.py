"""A photo's exposure and its lens's vignetting: in torch, and as one kernel each way.

An exposure row holds three log gains and a tone t. A lens row holds the weights of two radial
functions, whose mean over the photo is about zero. A colour c becomes

    exp(log gain + falloff) × c × (1 + t (0.5 − min(c, 1)))

and at most 1 where the photo is saturated, since anything brighter would have looked the same.

A photo is visited too seldom for Adam, so the update is a Newton step for an L1 loss. With g the
loss's gradient at a pixel, J the pixel's slope in a parameter and e its error, the parameter is
off by about Σ g J / Σ |g J| × Σ |g J e| / Σ |g J J|: how one-sided the errors are, times their
size. Those are the four sums that the backward pass gathers for each parameter.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from splatlab.ops import staged
from splatlab.ops.bilagrid.reference import Window
from splatlab.ops.kernel import Kernel, address_of

WIDTH, SUMS = 4, 4
_SATURATED = 253  # JPEG leaves clipped areas a little below 255
_LARGEST_MOVE = 0.25

_THREADS, _MOST_BLOCKS = 256, 1024
ROWS, RATES = struct.Struct("2i"), struct.Struct("4f")
INPUTS = struct.Struct("5P16s4i")  # as in csrc/camera_response.cuh
_FORWARD = Kernel("camera_response.cu", "response_forward")
_BACKWARD = Kernel("camera_response.cu", "response_backward")
_UPDATE = Kernel("camera_response.cu", "response_update")


class Row(NamedTuple):
    """Both are None for a part that is off."""

    values: Tensor | None = None  # [WIDTH]
    sums: Tensor | None = None  # [WIDTH, SUMS]


class Rates(NamedTuple):
    """A rate is the share of the Newton step.

    A pull moves a value towards zero by rate × pull, which for a lens is a share of the value.
    """

    exposure: float
    exposure_pull: float
    lens: float
    lens_pull: float


class Inputs(NamedTuple):
    """What corrects one tile."""

    photo: Tensor  # [h, w, 3] uint8, contiguous
    exposure: Row
    lens: Row
    window: Window
    # [2] int32. In CUDA, take the rows that lie so many after those two.
    rows: Tensor | None = None

    def packed(self, rgb: Tensor) -> bytes:
        """For a kernel that corrects `rgb [h, w, 3]`. A launch cannot check what is in a struct."""
        photo, exposure, lens = self[:3]
        if photo.shape != rgb.shape or rgb.shape[2:] != (3,):
            raise ValueError(
                f"colours {list(rgb.shape)} and photo {list(photo.shape)} must be alike"
            )
        tensors = (photo, exposure.values, lens.values, exposure.sums, lens.sums)
        for tensor in tensors:
            kind = (torch.uint8 if tensor is photo else torch.float32, rgb.device, True)
            if tensor is not None and (tensor.dtype, tensor.device, tensor.is_contiguous()) != kind:
                raise ValueError(f"a response needs contiguous {kind[0]} tensors on {rgb.device}")
        rows = staged.argument(ROWS, (0, 0) if self.rows is None else self.rows)
        return INPUTS.pack(*map(address_of, tensors), rows, *self.window)


def radial_basis(window: Window, width: int, height: int, like: Tensor) -> Tensor:
    """`[height, width, 2]`, for the crop of that size whose corner `window` gives."""
    columns, rows = (torch.arange(n, device=like.device, dtype=like.dtype) for n in (width, height))
    x = 2 * (window.x0 + columns) + 1 - window.width
    y = 2 * (window.y0 + rows) + 1 - window.height
    u = (x * x + (y * y)[:, None]) / (window.width**2 + window.height**2)
    # Nearly orthogonal over any photo, so that the two weights can be stepped apart.
    return torch.stack([u - 1 / 3, 4 * (u * (u - 0.8) + 0.107)], -1)


def apply_torch(rgb: Tensor, inputs: Inputs) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The corrected colours `[h, w, 3]`, and a pullback that also adds to the rows' sums."""
    photo, exposure, lens, window, _ = inputs
    own, shared = (rgb.new_zeros(WIDTH) if r.values is None else r.values for r in (exposure, lens))
    radial = radial_basis(window, rgb.shape[1], rgb.shape[0], rgb)
    gain = (own[:3] + (radial * shared[:2]).sum(-1, keepdim=True)).exp()
    below_middle = 0.5 - rgb.clamp(max=1)
    toned = 1 + own[3] * below_middle
    value = gain * rgb * toned
    clipped = (photo >= _SATURATED) & (value > 1)

    def pullback(grad: Tensor) -> Tensor:
        grad = grad.masked_fill(clipped, 0)
        error = (value - photo.to(rgb.dtype) / 255).abs()

        def sums(slope: Tensor) -> Tensor:
            """`[3, SUMS]`, by channel."""
            size = (grad * slope).abs()
            terms = (grad * slope, size, size * error, size * slope.abs())
            return torch.stack([term.sum((0, 1)) for term in terms], 1)

        if exposure.sums is not None:
            exposure.sums[:3] += sums(value)
            exposure.sums[3] += sums(gain * rgb * below_middle).sum(0)
        if lens.sums is not None:
            for index in range(2):
                lens.sums[index] += sums(value * radial[..., index, None]).sum(0)
        return grad * gain * (toned - own[3] * rgb * (rgb <= 1))

    return value.masked_fill(clipped, 1), pullback


def apply_cuda(rgb: Tensor, inputs: Inputs) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    rgb, pixels = rgb.contiguous(), rgb.shape[0] * rgb.shape[1]
    blocks, sizes = min(-(-pixels // _THREADS), _MOST_BLOCKS), (rgb.shape[1], pixels)
    corrected = torch.empty_like(rgb)
    _FORWARD(blocks, _THREADS, rgb, inputs.packed(rgb), *sizes, corrected)

    def pullback(grad: Tensor) -> Tensor:
        if grad.shape != rgb.shape:
            raise ValueError(f"a gradient {list(grad.shape)} does not fit {list(rgb.shape)}")
        d_rgb = torch.empty_like(rgb)
        _BACKWARD(blocks, _THREADS, rgb, inputs.packed(rgb), *sizes, grad.contiguous(), d_rgb)
        return d_rgb

    return corrected, pullback


def update_torch(values: Tensor, sums: Tensor, photos: int, skip: Tensor, rates: Rates) -> None:
    """Step `values [R, WIDTH]` by `sums [R, WIDTH, SUMS]`, and clear those.

    The first `photos` rows are exposures, whose mean is held at zero. The rest are lenses.
    """
    is_exposure = (torch.arange(len(values), device=values.device) < photos)[:, None]
    rate = values.new_full((), rates.exposure).where(is_exposure, rates.lens)
    miss = sums[..., 0] / sums[..., 1] * (sums[..., 2] / sums[..., 3])
    moved = values - rate * miss.clamp(-_LARGEST_MOVE, _LARGEST_MOVE)
    pull = rate * (rates.lens_pull * moved.abs()).masked_fill(is_exposure, rates.exposure_pull)
    moved = (moved - moved.clamp(-pull, pull)).where(miss.isfinite(), values)
    moved[:photos] -= moved[:photos].mean(0)
    values.copy_(values.where(skip.reshape(()) != 0, moved))
    sums.zero_()


def update_cuda(
    values: Tensor, sums: Tensor, photos: int, skip: Tensor, rates: Rates | Tensor
) -> None:
    packed = staged.argument(RATES, rates)
    _UPDATE(1, _THREADS, values, sums, photos, values.shape[0], skip, packed, _LARGEST_MOVE)
