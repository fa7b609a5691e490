"""The differentiable bilateral-grid ops: kernels for float32 on CUDA, and torch for the rest.

`torch.compile` sees the ops registered as `torch.ops.splatlab.bilagrid_*`. Eager calls reach the
same code through a plain `autograd.Function`, since the dispatcher costs more than the kernels.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from splatlab.errors import SplatlabError
from splatlab.ops.bilagrid import cuda, reference
from splatlab.ops.bilagrid.reference import Window


class BilagridError(SplatlabError, ValueError):
    """Arguments that do not fit. It is a ValueError too, for trainers other than ours."""


def slice_grids(
    grids: Tensor,
    rgb: Tensor,
    index: Tensor,
    xy: Tensor | None,
    offsets: Tensor | None,
    photo_width: int,
    photo_height: int,
) -> Tensor:
    """Correct rgb `[B, h, w, 3]` with grids `[N, 12, L, H, W]`, at xy `[B, h, w, 2]`.

    `index` is `[B]` or `[B, h, w]`. With no `xy`, images are crops of a photo of the given size,
    at (x, y) `offsets` `[B, 2]`, or at its origin. Integers are int64; the rest share one dtype.
    """
    if torch.compiler.is_compiling():
        return slice_op(grids, rgb, index, xy, offsets, photo_width, photo_height)
    inputs = _contiguous(grids, rgb, index, xy, offsets)
    inputs.append(Window(photo_width, photo_height))
    _check_slice(*inputs)
    return _Slice.apply(*inputs) if uses_kernels(grids) else _slice_reference(*inputs)


def total_variation(grids: Tensor) -> Tensor:
    """For `[N, C, ...]`, the mean squared difference of neighbours, added over the later axes."""
    if grids.dim() != 5 or not uses_kernels(grids):
        return reference.total_variation(grids)
    return variation_op(grids) if torch.compiler.is_compiling() else _Variation.apply(grids)


def uses_kernels(grids: Tensor) -> bool:
    return grids.is_cuda and grids.dtype == torch.float32


def check_index(index: Tensor, count: int) -> None:
    """Reads the values, so it is for indices on the CPU."""
    wrong = index[(index < 0) | (index >= count)]
    if len(wrong):
        raise BilagridError(f"The grid index {int(wrong[0])} is not from 0 to {count - 1}.")


def _check_slice(
    grids: Tensor,
    rgb: Tensor,
    index: Tensor,
    xy: Tensor | None,
    offsets: Tensor | None,
    window: Window,
) -> None:
    shape, pixels = tuple(grids.shape), tuple(rgb.shape)[:-1]  # plain tuples are quicker
    if len(shape) != 5 or shape[0] < 1 or shape[1] != 12 or min(shape[2:]) < 2:
        raise BilagridError(f"Grids must be [N, 12, L, H, W] from 2×2×2 up, not {list(shape)}.")
    if len(pixels) != 3 or rgb.shape[3] != 3:
        raise BilagridError(f"rgb must be [B, h, w, 3], not {list(rgb.shape)}.")
    if index.shape != pixels[:1] and index.shape != pixels:
        raise BilagridError(f"Indices {list(index.shape)} do not fit rgb {list(rgb.shape)}.")
    if xy is not None and xy.shape != (*pixels, 2):
        raise BilagridError(f"xy {list(xy.shape)} does not fit rgb {list(rgb.shape)}.")
    if offsets is not None and offsets.shape != (pixels[0], 2):
        raise BilagridError(f"Offsets {list(offsets.shape)} do not fit rgb {list(rgb.shape)}.")
    if xy is None and (pixels[1] > window.height or pixels[2] > window.width):
        raise BilagridError(
            f"A {pixels[2]}×{pixels[1]} patch is larger than its photo of "
            f"{window.width}×{window.height}."
        )
    if index.is_cpu:
        check_index(index, shape[0])
        if offsets is not None and not reference.patches_inside(rgb, window, offsets).all():
            raise BilagridError(f"A patch leaves its photo of {window.width}×{window.height}.")


def _contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _slice_reference(
    grids: Tensor,
    rgb: Tensor,
    index: Tensor,
    xy: Tensor | None,
    offsets: Tensor | None,
    window: Window,
) -> Tensor:
    xy = reference.lattice(rgb, window, offsets) if xy is None else xy
    return reference.slice_grids(grids, rgb, index, xy)


def _kernel_gradients(
    tensors: Sequence[Any], window: Window, d_out: Tensor, needs_xy: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    grids, rgb, index, xy, offsets = tensors
    d_grids, d_xy = torch.zeros_like(grids), torch.empty_like(xy) if needs_xy else None
    d_out = d_out.contiguous()
    d_rgb = cuda.slice_backward(grids, rgb, index, xy, offsets, window, d_out, d_grids, d_xy)
    return d_grids, d_rgb, d_xy


def _first_order(backward: Callable) -> Callable:
    """`once_differentiable`, at no cost unless the backward pass is being recorded."""
    guarded = once_differentiable(backward)
    return lambda ctx, d_out: (guarded if torch.is_grad_enabled() else backward)(ctx, d_out)


class _Slice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, ctx.window = inputs
        ctx.save_for_backward(*tensors)
        return cuda.slice_forward(*inputs)

    @staticmethod
    @_first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        needs_xy = ctx.needs_input_grad[3]
        d_grids, d_rgb, d_xy = _kernel_gradients(ctx.saved_tensors, ctx.window, d_out, needs_xy)
        return d_grids, d_rgb, None, d_xy, None, None


@torch.library.custom_op("splatlab::bilagrid_slice", mutates_args=())
def slice_op(
    grids: Tensor,
    rgb: Tensor,
    index: Tensor,
    xy: Tensor | None,
    offsets: Tensor | None,
    photo_width: int,
    photo_height: int,
) -> Tensor:
    inputs = _contiguous(grids, rgb, index, xy, offsets)
    inputs.append(Window(photo_width, photo_height))
    _check_slice(*inputs)
    return cuda.slice_forward(*inputs) if uses_kernels(grids) else _slice_reference(*inputs)


@torch.library.custom_op("splatlab::bilagrid_slice_backward", mutates_args=())
def slice_backward_op(
    d_out: Tensor,
    needs_xy: bool,
    grids: Tensor,
    rgb: Tensor,
    index: Tensor,
    xy: Tensor | None,
    offsets: Tensor | None,
    photo_width: int,
    photo_height: int,
) -> list[Tensor]:
    """The gradients of grids, rgb and, if `needs_xy`, xy."""
    window = Window(photo_width, photo_height)
    _check_slice(grids, rgb, index, xy, offsets, window)
    if d_out.shape != rgb.shape or (needs_xy and xy is None):
        raise BilagridError("The gradient does not fit the arguments of the slice.")
    if uses_kernels(grids):
        tensors = _contiguous(grids, rgb, index, xy, offsets)
        gradients = _kernel_gradients(tensors, window, d_out, needs_xy)
    else:
        at = reference.lattice(rgb, window, offsets) if xy is None else xy
        vjp = torch.func.vjp(lambda g, c, p: reference.slice_grids(g, c, index, p), grids, rgb, at)
        gradients = vjp[1](d_out)
    return _contiguous(*gradients[: 2 + needs_xy])


def _save_slice(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.photo_size = inputs[5:]


def _pull_slice(ctx: Any, d_out: Tensor) -> tuple:
    needs_xy = ctx.needs_input_grad[3]
    d_grids, d_rgb, *d_xy = slice_backward_op(d_out, needs_xy, *ctx.saved_tensors, *ctx.photo_size)
    return d_grids, d_rgb, None, d_xy[0] if needs_xy else None, None, None, None


slice_op.register_autograd(_pull_slice, setup_context=_save_slice)
slice_op.register_fake(lambda grids, rgb, *_: rgb.new_empty(rgb.shape))
slice_backward_op.register_fake(
    lambda d_out, needs_xy, grids, rgb, index, xy, *_: [
        tensor.new_empty(tensor.shape) for tensor in (grids, rgb, xy)[: 2 + needs_xy]
    ]
)


def _variation_forward(grids: Tensor) -> Tensor:
    if grids.dim() == 5 and grids.numel() and uses_kernels(grids):
        return cuda.total_variation(grids.contiguous())
    return reference.total_variation(grids)


def _variation_backward(d_total: Tensor, grids: Tensor) -> Tensor:
    if grids.dim() == 5 and grids.numel() and uses_kernels(grids):
        return cuda.total_variation_backward(grids.contiguous(), d_total.view(()))
    return d_total * reference.total_variation_gradient(grids.contiguous())


class _Variation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grids: Tensor) -> Tensor:
        ctx.save_for_backward(grids)
        return _variation_forward(grids)

    @staticmethod
    @_first_order
    def backward(ctx: Any, d_total: Tensor) -> Tensor:
        return _variation_backward(d_total, *ctx.saved_tensors)


variation_op = torch.library.custom_op(
    "splatlab::bilagrid_variation", _variation_forward, mutates_args=()
)
variation_backward_op = torch.library.custom_op(
    "splatlab::bilagrid_variation_backward", _variation_backward, mutates_args=()
)
variation_op.register_autograd(
    lambda ctx, d_total: variation_backward_op(d_total, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
variation_op.register_fake(lambda grids: grids.new_empty(()))
variation_backward_op.register_fake(lambda d_total, grids: grids.new_empty(grids.shape))
