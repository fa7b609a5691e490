"""Our CUDA blending, over our binning. Its reference is `blend.py`."""

from functools import cache

from torch import Tensor

from splatlab.ops import binning, staged
from splatlab.ops.kernel import Kernel
from splatlab.ops.screen import Blend, Channels, Rendering, Weighing, check_rows

_THREADS = 128
_LAYERS = 3  # of the grid: see `Bin` in csrc/blend.cu


@cache
def blend_kernel(name: str, channels: Channels, weighs: int, batched: bool) -> Kernel:
    flags = {"WITH_DEPTH": int(channels.depth), "ABSGRAD": int(channels.absgrad)}
    flags |= {"BATCHED": 1} if batched else {}
    return Kernel("blend.cu", name, WEIGHS=weighs, **flags)


def blend(splats: Tensor, bins: binning.SortedTile, channels: Channels, batched: bool) -> Blend:
    """Render a tile from screen splats `[M, 12]`. For `batched`, see `BatchSums` in blend.cu."""
    tile, starts, order = bins
    box = tile.box
    size = (box.height, box.width)
    depth = splats.new_empty(size) if channels.depth else None
    rendering = Rendering(splats.new_empty(*size, 3), splats.new_empty(size), depth)
    overlaps = staged.argument(staged.INT, tile.total)
    inputs = (splats, starts, order, overlaps, box.x0, box.y0, box.width, box.height)

    def launch(name: str, *more: Tensor | None, weighs: int = 0) -> None:
        blocks = (*binning.bin_counts(box), _LAYERS)
        blend_kernel(name, channels, weighs, batched)(blocks, _THREADS, *inputs, *rendering, *more)

    def pullback(grad: Rendering, into: Tensor, weighing: Weighing | None = None) -> None:
        check_rows(into, splats.shape[0])
        if grad.rgb.shape != rendering.rgb.shape or grad.alpha.shape != size:
            raise ValueError(f"the gradient must be {box.width}×{box.height}, as the tile is")
        if weighing and [t.shape for t in weighing[:2]] != [(*size, 2), (splats.shape[0], 2)]:
            raise ValueError("the weighing must have two maps of the tile, and two sums a splat")
        layers = (layer if layer is None else layer.contiguous() for layer in grad)
        maps, sums, used = weighing or (None, None, 0)
        launch("blend_backward", *layers, into, maps, sums, weighs=used)

    launch("blend_forward")
    return Blend(rendering, pullback)
