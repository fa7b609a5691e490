"""A limit on how large a splat may look from the cameras."""

import torch
from torch import Tensor

from splatlab.splats.gaussians import Gaussians

_PAIRS_AT_ONCE = 1 << 22  # bounds the memory


def limit_angular_size(gaussians: Gaussians, centers: Tensor, largest: float) -> None:
    """Shrink each scale to at most `largest` times the distance to the nearest of `centers [P, 3]`.

    A splat that reaches around a camera is drawn over its whole image, even from the side. It then
    hides the scene, which gets no gradient and is pruned.
    """
    rows = 1 + _PAIRS_AT_ONCE // len(centers)
    distances = [torch.cdist(centers, means).amin(0) for means in gaussians.means.split(rows)]
    limits = torch.cat(distances).mul_(largest).clamp_min_(1e-7).log_()
    gaussians.log_scales.clamp_(max=limits[:, None])
