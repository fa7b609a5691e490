"""Splats as viser's page draws them: in base colour, and no more than a browser can sort."""

from typing import NamedTuple

import numpy as np
import torch

from splatlab.geometry import sh
from splatlab.geometry.bearings import Bearings
from splatlab.geometry.rotations import quat_to_matrix
from splatlab.splats.coverage import most_covering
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
    rows = most_covering(gaussians, bearings, limit)
    offsets = (
        gaussians.means[rows] - gaussians.means.new_tensor(bearings.focus)
    ) / bearings.distance
    nearness = (_HORIZON / offsets.norm(dim=1, keepdim=True)).clamp_max(1)
    factors = _MAGNIFICATION * nearness * (2 - nearness)
    sizes = (gaussians.log_scales[rows].exp() / bearings.distance * factors).clamp_max(_WIDEST)
    axes = quat_to_matrix(gaussians.quats[rows]) * sizes[:, None]
    covariances = torch.stack([(axes * axes[:, i, None]).sum(2).half() for i in range(3)], 1)
    opacities = gaussians.logit_opacities[rows].sigmoid()
    colors = torch.column_stack([0.5 + sh.DC * gaussians.sh_dc[rows, 0], opacities])
    rgba = (255 * colors).round().clamp(0, 255).byte().cpu().numpy()
    return PackedSplats(
        (offsets * factors).float().cpu().numpy(),
        covariances.cpu().numpy(),
        rgba[:, :3],
        rgba[:, 3:],
        bearings.focus,
        bearings.distance / _MAGNIFICATION,
    )
