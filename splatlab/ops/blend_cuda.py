"""Our CUDA blending, over our binning. Its twin is `blend.py`."""

from functools import cache

from torch import Tensor

from splatlab.ops import binning
from splatlab.ops.kernel import Kernel
from splatlab.ops.screen import Blend, Channels, Rendering, check_rows

_PIXELS_PER_LANE = 2  # 4 is a little quicker where splats cover many bins, and far slower elsewhere


@cache
def _kernel(name: str, channels: Channels) -> Kernel:
    flags = {"WITH_DEPTH": int(channels.depth), "ABSGRAD": int(channels.absgrad)}
    return Kernel("blend.cu", name, PIXELS=_PIXELS_PER_LANE, **flags)


def blend(splats: Tensor, bins: binning.SortedTile, channels: Channels) -> Blend:
    """Render a tile from screen splats `[M, 12]`."""
    tile, starts, order = bins
    box = tile.box
    size = (box.height, box.width)
    depth = splats.new_empty(size) if channels.depth else None
    rendering = Rendering(splats.new_empty(*size, 3), splats.new_empty(size), depth)
    inputs = (splats, starts, order, tile.overlaps, box.x0, box.y0, box.width, box.height)

    def launch(name: str, *more: Tensor | None) -> None:
        blocks, threads = binning.bin_counts(box), binning.BIN**2 // _PIXELS_PER_LANE
        _kernel(name, channels)(blocks, threads, *inputs, *rendering, *more)

    def pullback(grad: Rendering, into: Tensor) -> None:
        check_rows(into, splats.shape[0])
        if grad.rgb.shape != rendering.rgb.shape or grad.alpha.shape != size:
            raise ValueError(f"the gradient must be {box.width}×{box.height}, as the tile is")
        launch("blend_backward", *(g if g is None else g.contiguous() for g in grad), into)

    launch("blend_forward")
    return Blend(rendering, pullback)
