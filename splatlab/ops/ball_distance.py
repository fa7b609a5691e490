"""How far points are from the nearest of some balls."""

import torch
from torch import Tensor

from splatlab.ops.kernel import Kernel

_THREADS = 256
_PAIRS_AT_ONCE = 1 << 22  # bounds the reference's memory
_KERNEL = Kernel("ball_distance.cu", "ball_distance")


def distances_torch(points: Tensor, balls: Tensor) -> Tensor:
    """`[N]` from `points [N, 3]` and `balls [B, 4]`, as centre and radius. Negative inside one."""
    chunks = points.split(1 + _PAIRS_AT_ONCE // len(balls))
    return torch.cat([torch.cdist(balls[:, :3], c).sub_(balls[:, 3:]).amin(0) for c in chunks])


def distances_cuda(points: Tensor, balls: Tensor) -> Tensor:
    count = len(points)
    distances = points.new_empty(count)
    _KERNEL(-(-count // _THREADS), _THREADS, points, count, balls, len(balls), distances)
    return distances
