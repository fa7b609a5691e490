"""Our CUDA blending, over our binning. Its reference is `blend.py`."""

from functools import cache
from typing import NamedTuple

from torch import Tensor

from splatlab.geometry.camera import Box
from splatlab.ops import binning, staged
from splatlab.ops.kernel import Kernel, sm_count
from splatlab.ops.screen import Blend, Channels, Rendering, Weighing, check_rows

_THREADS, _PATCH = 32, 8
_BIN_SIDE = binning.BIN // _PATCH  # in patches
_LAYERS = 3  # of the grid: see `Bin` in csrc/blend_walk.cuh
# A warp that takes two patches does less work for each. But the most crowded one then takes
# longer, which costs more unless there are about so many patches for each multiprocessor.
_LEAST_PATCHES_TO_PAIR = 160


class Backward(NamedTuple):
    """What the backward pass may save on, as the keys of `kernels` say."""

    tensor_cores: bool = False
    skip_hidden: bool = False


@cache
def blend_kernel(
    name: str, channels: Channels, weighs: int, backward: Backward, patches: int
) -> Kernel:
    flags = {"WITH_DEPTH": channels.depth, "ABSGRAD": channels.absgrad}
    flags |= {"TENSOR_CORES": backward.tensor_cores, "SKIP_HIDDEN": backward.skip_hidden}
    return Kernel("blend.cu", name, WEIGHS=weighs, PIXELS=2 * patches, **flags)


def binned_box(box: Box) -> Box:
    """What to bin for a tile. It begins on the lattice of patches: see csrc/blend_patch.cuh."""
    return box._replace(x0=box.x0 - box.x0 % _PATCH, y0=box.y0 - box.y0 % _PATCH)


def blend(
    splats: Tensor, box: Box, bins: binning.SortedTile, channels: Channels, backward: Backward
) -> Blend:
    """Render a tile from screen splats `[M, 12]`."""
    tile, starts, order = bins
    size = (box.height, box.width)
    depth = splats.new_empty(size) if channels.depth else None
    rendering = Rendering(splats.new_empty(*size, 3), splats.new_empty(size), depth)
    overlaps = staged.argument(staged.INT, tile.total)
    reached = order.new_empty(len(order) // 32 + starts.numel(), _BIN_SIDE**2)
    inputs = (splats, starts, order, reached, overlaps, box.x0, box.y0, box.width, box.height)
    are_paired = box.area >= _LEAST_PATCHES_TO_PAIR * _PATCH**2 * sm_count(splats.device)
    patches, (columns, rows) = 1 + are_paired, binning.bin_counts(tile.box)
    blocks = (columns * _BIN_SIDE // patches, rows * _BIN_SIDE, _LAYERS)

    def launch(name: str, *more: Tensor | None, weighs: int = 0) -> None:
        kernel = blend_kernel(name, channels, weighs, backward, patches)
        kernel(blocks, _THREADS, *inputs, *rendering, *more)

    def pullback(grad: Rendering, into: Tensor, weighing: Weighing | None = None) -> None:
        check_rows(into, splats.shape[0])
        if grad.rgb.shape != rendering.rgb.shape or grad.alpha.shape != size:
            raise ValueError(f"the gradient must be {box.width}×{box.height}, as the tile is")
        maps, sums, weighs = (*weighing, weighing.maps.shape[-1]) if weighing else (None, None, 0)
        shapes = [(*size, min(weighs, 2)), (splats.shape[0], 2)]
        if weighing and [part.shape for part in weighing] != shapes:
            raise ValueError("a weighing has one or two maps of the tile, and two sums a splat")
        layers = (layer if layer is None else layer.contiguous() for layer in grad)
        launch("blend_backward", *layers, into, maps, sums, weighs=weighs)

    launch("blend_forward")
    return Blend(rendering, pullback)
