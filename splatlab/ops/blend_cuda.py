"""Our CUDA blending, over our binning. Its reference is `blend.py`."""

from functools import cache

from torch import Tensor

from splatlab.ops import binning, staged
from splatlab.ops.kernel import Kernel
from splatlab.ops.screen import Blend, Channels, Rendering, Weighing, check_rows

_THREADS = 128
_LAYERS = 3  # of the grid: see `Bin` in csrc/blend_patch.cuh


@cache
def blend_kernel(name: str, channels: Channels, weighs: int, tensor_cores: bool) -> Kernel:
    flags = {"WITH_DEPTH": int(channels.depth), "ABSGRAD": int(channels.absgrad)}
    flags |= {"TENSOR_CORES": 1} if tensor_cores else {}
    return Kernel("blend.cu", name, WEIGHS=weighs, **flags)


def blend(
    splats: Tensor, bins: binning.SortedTile, channels: Channels, tensor_cores: bool
) -> Blend:
    """Render a tile from screen splats `[M, 12]`. For `tensor_cores`, see blend_sums.cuh."""
    tile, starts, order = bins
    box = tile.box
    size = (box.height, box.width)
    depth = splats.new_empty(size) if channels.depth else None
    rendering = Rendering(splats.new_empty(*size, 3), splats.new_empty(size), depth)
    overlaps = staged.argument(staged.INT, tile.total)
    reached = order.new_empty(len(order) // 32 + starts.numel(), _THREADS // 32)
    inputs = (splats, starts, order, reached, overlaps, box.x0, box.y0, box.width, box.height)

    def launch(name: str, *more: Tensor | None, weighs: int = 0) -> None:
        blocks = (*binning.bin_counts(box), _LAYERS)
        blend_kernel(name, channels, weighs, tensor_cores)(
            blocks, _THREADS, *inputs, *rendering, *more
        )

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
