"""Rotations in torch."""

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
