"""The splats that matter most to an overview of the scene."""

import torch
from torch import Tensor

from splatlab.geometry.bearings import Bearings
from splatlab.ops.screen import MIN_ALPHA
from splatlab.splats.gaussians import Gaussians


@torch.no_grad()
def most_covering(gaussians: Gaussians, bearings: Bearings, limit: int) -> Tensor:
    """The rows `[K]` of the splats that can be drawn: of more than `limit`, the largest."""
    offsets = (gaussians.means - gaussians.means.new_tensor(bearings.focus)) / bearings.distance
    sizes = gaussians.log_scales.exp() / bearings.distance
    opacities, distances = gaussians.logit_opacities.sigmoid(), offsets.norm(dim=1)

    total = distances + sizes.sum(1) + gaussians.quats.sum(1) + gaussians.sh_dc.sum((1, 2))
    rows = (total.isfinite() & (opacities >= MIN_ALPHA)).nonzero()[:, 0]
    if len(rows) > limit:
        areas = (sizes * sizes.roll(1, 1)).sum(1) / distances.clamp_min(1).square()
        rows = rows[(opacities * areas)[rows].topk(limit, sorted=False).indices]
    return rows
