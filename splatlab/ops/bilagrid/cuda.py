"""Launches the bilateral-grid kernels on contiguous float32 tensors. The caller checks shapes.

Shapes and meanings are those of the references. A pixel whose grid index is out of range, or whose
patch leaves the photo, comes out as NaN and adds nothing to the grids' gradient.
"""

import math
from functools import cache

import torch
from torch import Tensor

from splatlab.ops import staged
from splatlab.ops.bilagrid import reference
from splatlab.ops.bilagrid.launch import Launch, Problem, plan
from splatlab.ops.bilagrid.reference import AdamRates, AdamState, Window
from splatlab.ops.camera_response import INPUTS, Inputs
from splatlab.ops.kernel import Kernel

_SCATTERED_THREADS = 128
_VARIATION_THREADS = 256
_NO_RESPONSE = bytes(INPUTS.size)
_POINTS_PER_NODE = 128  # that one copy of the scattered gradient takes


@cache
def _kernel(file: str, name: str, **defines: int) -> Kernel:
    return Kernel(f"bilagrid_{file}.cu", name, **defines)


def slice_forward(
    grids: Tensor,
    rgb: Tensor,
    index: Tensor | None,
    xy: Tensor | None,
    offsets: Tensor | None,
    window: Window,
) -> Tensor:
    """With no `xy`, pixels lie on the lattice of `window`. With no `index`, image i has grid i."""
    out = torch.empty_like(rgb)
    if launches := lattice_launches(grids, rgb, index, xy, offsets, window):
        lattice_forward(launches[0], grids, rgb, out, index, offsets)
    elif rgb.numel():
        points = _Points(grids, rgb, index, xy, offsets, window)
        points.launch("scattered_forward", out)
    return out


def slice_backward(
    grids: Tensor,
    rgb: Tensor,
    index: Tensor | None,
    xy: Tensor | None,
    offsets: Tensor | None,
    window: Window,
    d_out: Tensor,
    d_grids: Tensor,
    d_xy: Tensor | None = None,
) -> Tensor:
    """Adds to `d_grids`, writes `d_xy` if it is given, and returns the gradient of `rgb`."""
    d_rgb = torch.empty_like(rgb)
    if launches := lattice_launches(grids, rgb, index, xy, offsets, window):
        lattice_backward(launches[1], grids, rgb, d_out, d_grids, d_rgb, index, offsets)
    elif rgb.numel():
        points = _Points(grids, rgb, index, xy, offsets, window)
        copies = max(points.count // (points.nodes.numel() // 12 * _POINTS_PER_NODE), 1)
        d_nodes = grids.new_zeros(copies, *points.nodes.shape)
        points.launch("scattered_backward", d_out, d_nodes, d_rgb, d_xy, copies)
        d_used = (d_nodes.sum(0) if copies > 1 else d_nodes[0]).permute(0, 4, 1, 2, 3)
        if points.used is None:
            d_grids.add_(d_used)
        else:
            d_grids.index_add_(0, points.used, d_used)
    return d_rgb


def lattice_forward(
    launch: Launch,
    grids: Tensor,
    rgb: Tensor,
    *tensors: Tensor | None,
    response: Inputs | None = None,
) -> None:
    """`tensors` are out, index and offsets. For `response`, see `slice_tile`."""
    _launch_lattice("lattice_forward", launch, grids, rgb, tensors, response)


def lattice_backward(
    launch: Launch,
    grids: Tensor,
    rgb: Tensor,
    *tensors: Tensor | None,
    d_index: Tensor | None = None,
    response: Inputs | None = None,
    tensor_cores: bool = False,
) -> None:
    """`tensors` are d_out, d_grids, d_rgb, index and offsets. For the rest, see `slice_tile`."""
    _launch_lattice(
        "lattice_backward", launch, grids, rgb, (*tensors, d_index), response, tensor_cores
    )


def total_variation(grids: Tensor) -> Tensor:
    kernel, blocks, sizes = _variation_launch("variation_forward", grids)
    sums = grids.new_empty(blocks)
    kernel(blocks, _VARIATION_THREADS, grids, sums, *sizes)
    return sums.sum()


def total_variation_backward(grids: Tensor, d_total: Tensor) -> Tensor:
    kernel, blocks, sizes = _variation_launch("variation_backward", grids)
    d_grids = torch.empty_like(grids)
    kernel(blocks, _VARIATION_THREADS, grids, d_total, d_grids, *sizes)
    return d_grids


def adam_step(
    state: AdamState,
    first: int | Tensor,
    gradient: Tensor,
    rates: AdamRates,
    skip: Tensor,
    total: Tensor,
    lr: Tensor | None = None,  # on the device, in place of that in `rates`
) -> None:
    """As the reference, but it overwrites `gradient`."""
    count, channels, *volume = gradient.shape
    # Blocks of different grids would read the drift while others add to it.
    old_drift = state.drift if count == 1 else state.drift.clone()
    tensors = (*state, old_drift, gradient, total, skip, staged.argument(staged.INT, first))
    weights = _pair_weights(rates.tv_weight / channels, *volume)
    rate = staged.argument(staged.FLOAT, rates.lr if lr is None else lr)
    adam = (rate, rates.log_beta1, rates.log_beta2, reference.ADAM_EPS)
    threads = min(32 * math.ceil(math.prod(volume) / 32), 1024 if count == 1 else 256)
    _kernel("variation", "adam_step", RUN=4)(
        count * channels, threads, *tensors, state.grids.shape[0], *volume, *weights, *adam
    )


def lattice_launches(
    grids: Tensor,
    rgb: Tensor,
    index: Tensor | None,
    xy: Tensor | None,
    offsets: Tensor | None,
    window: Window,
) -> tuple[Launch, Launch] | None:
    if xy is not None or (index is not None and index.dim() > 1):
        return None
    _, _, levels, nodes_y, nodes_x = grids.shape
    images, height, width, _ = rgb.shape
    grid = (levels, nodes_y, nodes_x)
    return plan(Problem(grid, images, height, width, window, offsets is not None), rgb.device)


def _launch_lattice(
    name: str,
    launch: Launch,
    grids: Tensor,
    rgb: Tensor,
    tensors: tuple,
    response: Inputs | None,
    tensor_cores: bool = False,
) -> None:
    count, _, levels, _, _ = grids.shape
    kernel = _kernel(
        "lattice", name, LEVELS=levels, RESPONSE=bool(response), TENSOR_CORES=tensor_cores
    )
    arguments = (grids, rgb, *tensors, response.packed(rgb) if response else _NO_RESPONSE, count)
    kernel(launch.blocks, launch.threads, *arguments, *launch.sizes, shared=launch.shared)


class _Points:
    """A slice as the scattered kernels take it: explicit coordinates, and channel-last grids."""

    def __init__(
        self,
        grids: Tensor,
        rgb: Tensor,
        index: Tensor | None,
        xy: Tensor | None,
        offsets: Tensor | None,
        window: Window,
    ) -> None:
        images, height, width, _ = rgb.shape
        if index is None:
            index = torch.arange(images, device=rgb.device)
        if offsets is not None:
            inside = reference.patches_inside(rgb, window, offsets)
            index = index.where(inside.view(-1, *[1] * (index.dim() - 1)), -1)
        self.used: Tensor | None = None
        if index.numel() < len(grids):  # then copy only the grids in use
            index = index.flatten()
            self.used = index.clamp(0, len(grids) - 1)
            index = torch.arange(len(index), device=rgb.device).where(index == self.used, -1)
            grids = grids.index_select(0, self.used)
        self.nodes = grids.permute(0, 2, 3, 4, 1).contiguous()
        self.count = images * height * width
        self._rgb, self._index = rgb, index
        self._xy = reference.lattice(rgb, window, offsets) if xy is None else xy

    def launch(self, name: str, *own_arguments: Tensor | int | None) -> None:
        blocks = math.ceil(self.count / _SCATTERED_THREADS)
        sizes = (self.count // self._index.numel(), self.count, *self.nodes.shape[:4])
        arguments = (self.nodes, self._rgb, self._xy, *own_arguments, self._index, *sizes)
        _kernel("scattered", name)(blocks, _SCATTERED_THREADS, *arguments)


def _variation_launch(name: str, grids: Tensor) -> tuple[Kernel, int, tuple[float, ...]]:
    count, channels, levels, height, width = grids.shape
    volumes = count * channels
    run = 4 if width % 4 == 0 and grids.data_ptr() % 16 == 0 else 1
    blocks = math.ceil(volumes * height * width / (run * _VARIATION_THREADS))
    weights = _pair_weights(1 / max(volumes, 1), levels, height, width)
    return _kernel("variation", name, RUN=run), blocks, (volumes, levels, height, width, *weights)


def _pair_weights(scale: float, *volume: int) -> list[float]:
    """For each axis, `scale` over the number of neighbouring pairs in one volume."""
    nodes = math.prod(volume)
    return [scale * size / max(nodes * (size - 1), 1) for size in volume]
