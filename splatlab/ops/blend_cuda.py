"""Our CUDA blending, over our binning. Its reference is `blend.py`."""

from functools import cache

from torch import Tensor

from splatlab.ops import binning, staged
from splatlab.ops.kernel import Kernel
from splatlab.ops.screen import Blend, Channels, Rendering, Weighing, check_rows

_PIXELS_PER_LANE = 2  # 4 is a little quicker where splats cover many bins, and far slower elsewhere


@cache
def blend_kernel(name: str, channels: Channels, weighs: bool, batched: bool) -> Kernel:
    flags = {"WITH_DEPTH": int(channels.depth), "ABSGRAD": int(channels.absgrad)}
    flags |= {"BATCHED": 1} if batched else {}
    return Kernel("blend.cu", name, PIXELS=_PIXELS_PER_LANE, WEIGHS=int(weighs), **flags)


def blend(splats: Tensor, bins: binning.SortedTile, channels: Channels, batched: bool) -> Blend:
    """Render a tile from screen splats `[M, 12]`. For `batched`, see `Batch` in csrc/blend.cu."""
    tile, starts, order = bins
    box = tile.box
    size = (box.height, box.width)
    depth = splats.new_empty(size) if channels.depth else None
    rendering = Rendering(splats.new_empty(*size, 3), splats.new_empty(size), depth)
    overlaps = staged.argument(staged.INT, tile.total)
    inputs = (splats, starts, order, overlaps, box.x0, box.y0, box.width, box.height)

    def launch(name: str, *more: Tensor | None, weighs: bool = False) -> None:
        blocks, threads = binning.bin_counts(box), binning.BIN**2 // _PIXELS_PER_LANE
        blend_kernel(name, channels, weighs, batched)(blocks, threads, *inputs, *rendering, *more)

    def pullback(grad: Rendering, into: Tensor, weighing: Weighing | None = None) -> None:
        check_rows(into, splats.shape[0])
        if grad.rgb.shape != rendering.rgb.shape or grad.alpha.shape != size:
            raise ValueError(f"the gradient must be {box.width}×{box.height}, as the tile is")
        if weighing and [t.shape for t in weighing] != [(*size, 2), (splats.shape[0], 2)]:
            raise ValueError("the weighing must have two maps of the tile, and two sums a splat")
        layers = (layer if layer is None else layer.contiguous() for layer in grad)
        launch("blend_backward", *layers, into, *(weighing or (None, None)), weighs=bool(weighing))

    launch("blend_forward")
    return Blend(rendering, pullback)
