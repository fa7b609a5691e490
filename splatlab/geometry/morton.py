"""An order of points in which neighbours in space are mostly neighbours in the list."""

import torch
from torch import Tensor

_BITS = 21  # of a coordinate, so that three fit an int64
_SPREADS = (  # these put two zeros between any two bits
    (32, 0x001F00000000FFFF),
    (16, 0x001F0000FF0000FF),
    (8, 0x100F00F00F00F00F),
    (4, 0x10C30C30C30C30C3),
    (2, 0x1249249249249249),
)


def morton_order(cells: Tensor) -> Tensor:
    """The rows `[N]` of `cells [N, 3]`, which are whole numbers below 2²¹, along a Z curve."""
    codes = cells.new_zeros(len(cells), dtype=torch.int64)
    for axis in range(3):
        bits = cells[:, axis].to(torch.int64, copy=True)
        for shift, mask in _SPREADS:
            bits.bitwise_or_(bits << shift).bitwise_and_(mask)
        codes.add_(bits, alpha=1 << axis)
    return codes.argsort(stable=True)


def spatial_order(points: Tensor) -> Tensor:
    """`morton_order` of `points [N, 3]`, in the cube around them."""
    cells = points.nan_to_num(0, 0, 0)
    low, high = cells.aminmax()
    return morton_order(cells.sub_(low).mul_((2**_BITS - 1) / (high - low).clamp_min(1e-20)))
