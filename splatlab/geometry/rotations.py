"""Rotations and directions in torch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def quat_to_matrix(quats: Tensor) -> Tensor:
    """Quaternions `[..., 4]` (wxyz, of any length) to rotation matrices `[..., 3, 3]`."""
    w, x, y, z = F.normalize(quats, dim=-1).unbind(-1)
    entries = [
        *(1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
        *(2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
        *(2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
    ]
    return torch.stack(entries, -1).unflatten(-1, (3, 3))


def sphere_points(count: int) -> Tensor:
    """Unit vectors `[count, 3]` float64, spread evenly over the sphere."""
    height = torch.linspace(-1, 1, count, dtype=torch.float64)
    angle = torch.arange(count, dtype=torch.float64) * math.pi * (3 - math.sqrt(5))
    radius = (1 - height**2).sqrt()
    return torch.column_stack([radius * angle.cos(), radius * angle.sin(), height])
