"""Shrinking a photo on the GPU. Its reference is `resized` in `data/coarse.py`."""

from torch import Tensor

from splatlab.ops.kernel import Kernel

_THREADS = 256
_SHRINK = Kernel("shrink.cu", "shrink")


def shrink(
    rgb: Tensor,  # [H, W, 3] uint8
    alpha: Tensor | None,  # [H, W] uint8, which weighs the colours
    mask: Tensor | None,  # [H, W] bool; a new pixel is masked if any under it is
    depth: Tensor | None,  # [H, W] float32, which is sampled and not averaged
    size: tuple[int, int],  # the new width and height
) -> list[Tensor | None]:
    layers, (height, width) = (rgb, alpha, mask, depth), rgb.shape[:2]
    if any(layer is not None and layer.shape != (height, width) for layer in layers[1:]):
        raise ValueError(f"the photo's layers must all be {width}×{height}")
    shrunk = [t if t is None else t.new_empty(size[1], size[0], *t.shape[2:]) for t in layers]
    blocks = -(-size[0] * size[1] // _THREADS)
    _SHRINK(blocks, _THREADS, *layers, width, height, *size, *shrunk)
    return shrunk
