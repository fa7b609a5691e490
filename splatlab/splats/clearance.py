"""Keeping the space around the cameras clear, where a single splat can veil a whole view."""

import torch
from torch import Tensor

from splatlab.splats.gaussians import Gaussians

_PAIRS_AT_ONCE = 1 << 23  # bounds the memory
_SAMPLE = 10_000
_NEAREST_SHARE = 0.01


def camera_distances(
    points: Tensor,  # [N, 3]
    centers: Tensor,  # [P, 3]
    units: Tensor | None = None,  # [P]: what counts as a distance of 1 from each
) -> Tensor:
    """`[N]`: from each point to the camera that is nearest."""
    nearest = []
    for chunk in points.split(1 + _PAIRS_AT_ONCE // len(centers)):
        distances = torch.cdist(centers, chunk)
        nearest.append((distances if units is None else distances.div_(units[:, None])).amin(0))
    return torch.cat(nearest)


def subject_distances(means: Tensor, centers: Tensor) -> Tensor:
    """`[P]`: from each camera to where the scene begins, which is its nearest 1% of the splats."""
    sample = means[:: 1 + len(means) // _SAMPLE]
    rank = 1 + int(_NEAREST_SHARE * len(sample))
    chunks = centers.split(1 + _PAIRS_AT_ONCE // len(sample))
    distances = [torch.cdist(chunk, sample).kthvalue(rank).values for chunk in chunks]
    return torch.cat(distances).clamp_min_(1e-6)


def limit_angular_size(gaussians: Gaussians, centers: Tensor, largest: float) -> None:
    """Shrink every scale to at most `largest` times the splat's distance from a camera.

    A splat that reaches around a camera is drawn over its whole image, even from the side.
    """
    limits = (largest * camera_distances(gaussians.means, centers)).clamp_min_(1e-7).log_()
    gaussians.log_scales.clamp_(max=limits[:, None])
