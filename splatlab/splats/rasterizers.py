"""The ways to bin and blend screen splats, a tile at a time."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from splatlab.geometry.camera import Box
from splatlab.ops import binning, blend, blend_cuda, screen
from splatlab.ops.blend_cuda import Backward
from splatlab.ops.screen import Blend, Channels, Rendering, Weighing
from splatlab.ops.staged import Capacity
from splatlab.ops.tile_sorter import TileSorter
from splatlab.ops.variants import Kernels, Raster
from splatlab.splats import gsplat_ops

# Takes one camera's screen splats [M, 12] and its tiles' boxes, and gives a call for each box.
# What a tile needs is allocated by its call, and freed with the `Blend`.
Rasterizer = Callable[[Tensor, Sequence[Box], Channels], Sequence[Callable[[], Blend]]]

_EXACT = Backward()


def torch_rasterizer(
    splats: Tensor, boxes: Sequence[Box], channels: Channels
) -> list[Callable[[], Blend]]:
    return [partial(blend.blend, splats, box, channels) for box in boxes]


def gsplat_rasterizer(
    splats: Tensor, boxes: Sequence[Box], channels: Channels
) -> list[Callable[[], Blend]]:
    """gsplat's binning and gsplat's blending."""

    def render(box: Box) -> Blend:
        rows = screen.touching(splats, box)
        if len(rows) == 0:
            return _nothing(splats, box, channels)
        packed = gsplat_ops.pack(splats.index_select(0, rows), box, channels.depth)
        blended = gsplat_ops.PackedBlend(packed, box)

        def pullback(grad: Rendering, into: Tensor, weighing: Weighing | None = None) -> None:
            grads = blended.differentiate(grad, channels.absgrad)
            columns = [grads.means, grads.conics, grads.opacities[:, None], grads.colors]
            if not channels.depth:
                columns.append(torch.zeros_like(columns[2]))
            columns.append(grads.means * 0 if grads.abs_means is None else grads.abs_means)
            into.index_add_(0, rows, torch.cat(columns, 1))
            if weighing:
                weighing.add(rows, blended.weigh(weighing.maps))

        return Blend(blended.rendering, pullback)

    return [partial(render, box) for box in boxes]


def binned_gsplat_rasterizer(
    splats: Tensor, boxes: Sequence[Box], channels: Channels
) -> list[Callable[[], Blend]]:
    """Our binning and gsplat's blending."""
    sorter = TileSorter(splats, boxes, packed=True)

    def render(index: int) -> Blend:
        tile, *bins = sorter.take(index)
        if tile.overlaps == 0:
            return _nothing(splats, tile.box, channels)
        rows, *fields = binning.pack(splats, tile, channels.depth)
        blended = gsplat_ops.PackedBlend(gsplat_ops.PackedTile._make([*fields, *bins]), tile.box)

        def pullback(grad: Rendering, into: Tensor, weighing: Weighing | None = None) -> None:
            with sorter.sorting_after(index):
                grads = blended.differentiate(grad, channels.absgrad)
                binning.add_packed(rows, grads, 3 + channels.depth, into)
                if weighing:
                    weighing.add(rows, blended.weigh(weighing.maps))

        return Blend(blended.rendering, pullback)

    return [partial(render, index) for index in range(len(boxes))]


def cuda_rasterizer(
    splats: Tensor, boxes: Sequence[Box], channels: Channels, backward: Backward = _EXACT
) -> list[Callable[[], Blend]]:
    """Our binning and our blending."""
    sorter = TileSorter(splats, [blend_cuda.binned_box(box) for box in boxes])

    def render(index: int) -> Blend:
        blended = blend_cuda.blend(splats, boxes[index], sorter.take(index), channels, backward)

        def pullback(grad: Rendering, into: Tensor, weighing: Weighing | None = None) -> None:
            with sorter.sorting_after(index):
                blended.pullback(grad, into, weighing)

        return Blend(blended.rendering, pullback)

    return [partial(render, index) for index in range(len(boxes))]


def bounded_rasterizer(
    capacity: Capacity,
    splats: Tensor,
    boxes: Sequence[Box],
    channels: Channels,
    backward: Backward = _EXACT,
    length: Tensor | None = None,  # as in `binning.count_within`
) -> list[Callable[[], Blend]]:
    """`cuda_rasterizer` with no wait for the GPU. Its calls may be made on different streams."""
    binned = [blend_cuda.binned_box(box) for box in boxes]
    tiles = binning.count_within(splats, binned, capacity, length)

    def render(box: Box, tile: binning.CountedTile) -> Blend:
        return blend_cuda.blend(splats, box, binning.sort(splats, tile), channels, backward)

    return [partial(render, box, tile) for box, tile in zip(boxes, tiles, strict=True)]


RASTERIZERS: dict[tuple[Raster, Raster], Rasterizer] = {
    (Raster.torch, Raster.torch): torch_rasterizer,
    (Raster.gsplat, Raster.gsplat): gsplat_rasterizer,
    (Raster.cuda, Raster.gsplat): binned_gsplat_rasterizer,
    (Raster.cuda, Raster.cuda): cuda_rasterizer,
}


def rasterizer_for(kernels: Kernels) -> Rasterizer:
    if kernels.raster is Raster.cuda:
        return partial(cuda_rasterizer, backward=kernels.backward)
    return RASTERIZERS[kernels.binning, kernels.raster]


def _nothing(splats: Tensor, box: Box, channels: Channels) -> Blend:
    alpha = splats.new_zeros(box.height, box.width)
    rgb = splats.new_zeros(box.height, box.width, 3)
    rendering = Rendering(rgb, alpha, alpha if channels.depth else None)
    return Blend(rendering, lambda grad, into, weighing=None: None)
