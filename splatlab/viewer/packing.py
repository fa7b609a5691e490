"""Splats as viser's page draws them: in base colour, and no more than a browser can sort."""

from typing import NamedTuple

import numpy as np
import torch

from splatlab.geometry import sh
from splatlab.geometry.bearings import Bearings
from splatlab.geometry.rotations import quat_to_matrix
from splatlab.ops.screen import MIN_ALPHA
from splatlab.splats.gaussians import Gaussians

# viser keeps covariances as float16, which would lose fine splats in a scene of size 1.
_MAGNIFICATION = 32
_WIDEST = 250  # its square still fits
# It sorts by 16 bits of depth, so one stray splat could take all the precision. Splats beyond this
# many overview distances are drawn nearer and smaller, which looks the same from within the scene.
_HORIZON = 16


class PackedSplats(NamedTuple):
    """The arguments of viser's `add_gaussian_splats`."""

    centers: np.ndarray  # [N, 3]
    covariances: np.ndarray  # [N, 3, 3]
    rgbs: np.ndarray  # [N, 3] uint8
    opacities: np.ndarray  # [N, 1] uint8
    position: np.ndarray  # [3]; scene = position + scale * centers
    scale: float


@torch.no_grad()
def pack(gaussians: Gaussians, bearings: Bearings, limit: int) -> PackedSplats:
    """Of more than `limit` splats, those that cover the most. Works on their device."""
    offsets = (gaussians.means - gaussians.means.new_tensor(bearings.focus)) / bearings.distance
    sizes = gaussians.log_scales.exp() / bearings.distance
    opacities, distances = gaussians.logit_opacities.sigmoid(), offsets.norm(dim=1)

    total = distances + sizes.sum(1) + gaussians.quats.sum(1) + gaussians.sh_dc.sum((1, 2))
    rows = (total.isfinite() & (opacities >= MIN_ALPHA)).nonzero()[:, 0]
    if len(rows) > limit:
        areas = (sizes * sizes.roll(1, 1)).sum(1) / distances.clamp_min(1).square()
        rows = rows[(opacities * areas)[rows].topk(limit, sorted=False).indices]

    nearness = (_HORIZON / distances[rows, None]).clamp_max(1)
    factors = _MAGNIFICATION * nearness * (2 - nearness)
    sizes = (sizes[rows] * factors).clamp_max(_WIDEST)
    axes = quat_to_matrix(gaussians.quats[rows]) * sizes[:, None]
    covariances = torch.stack([(axes * axes[:, i, None]).sum(2).half() for i in range(3)], 1)
    colors = torch.column_stack([0.5 + sh.DC * gaussians.sh_dc[rows, 0], opacities[rows]])
    rgba = (255 * colors).round().clamp(0, 255).byte().cpu().numpy()
    return PackedSplats(
        (offsets[rows] * factors).float().cpu().numpy(),
        covariances.cpu().numpy(),
        rgba[:, :3],
        rgba[:, 3:],
        bearings.focus,
        bearings.distance / _MAGNIFICATION,
    )
