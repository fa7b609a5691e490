"""The splats that training starts from."""

import math

import numpy as np
import torch
from scipy.spatial import KDTree

from splatlab.geometry import sh
from splatlab.splats.gaussians import Gaussians

_NEIGHBOURS = 3
_LONE_SIZE = 0.01  # for a point with no neighbour, in training units


def seed_gaussians(
    points: np.ndarray,  # [N, 3]
    colors: np.ndarray,  # [N, 3] uint8
    sh_degree: int,
    opacity: float,
    scale: float,
    seed: int,
) -> Gaussians:
    """A round splat at each point, `scale` times as wide as the RMS distance to its neighbours."""
    count = len(points)
    sizes = torch.from_numpy(_neighbour_distances(points) * scale).float()
    return Gaussians(
        means=torch.tensor(points, dtype=torch.float32),
        log_scales=sizes.log()[:, None].repeat(1, 3),
        quats=torch.rand(count, 4, generator=torch.Generator().manual_seed(seed)),
        logit_opacities=torch.full((count,), math.log(opacity / (1 - opacity))),
        sh_dc=sh.rgb_to_dc(torch.tensor(colors) / 255)[:, None, :],
        sh_rest=torch.zeros(count, sh.basis_count(sh_degree) - 1, 3),
    )


def _neighbour_distances(points: np.ndarray) -> np.ndarray:
    # Repeated points would be each other's neighbours, at distance zero.
    distinct, inverse = np.unique(points, axis=0, return_inverse=True)
    neighbours = min(_NEIGHBOURS, len(distinct) - 1)
    if neighbours == 0:
        return np.full(len(points), _LONE_SIZE)
    distances, _ = KDTree(distinct).query(distinct, k=neighbours + 1, workers=-1)
    return np.sqrt(np.square(distances[:, 1:]).mean(1)).clip(min=1e-7)[inverse.reshape(-1)]
