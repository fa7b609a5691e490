"""Rotating splats, with their view-dependent colour."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from splatlab.geometry import sh
from splatlab.splats.gaussians import Gaussians

_CHUNK_ROWS = 2**16  # bounds the temporary copies of the SH


def rotated(gaussians: Gaussians, rotation: np.ndarray) -> Gaussians:
    """About the origin, by `rotation [3, 3]`."""
    if np.array_equal(rotation, np.eye(3)):
        return gaussians
    x, y, z, w = Rotation.from_matrix(rotation).as_quat()
    left_product = [[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]]
    of_sh = sh.rotation_matrix(gaussians.sh_degree, torch.tensor(rotation))[1:, 1:]
    means, quats, rest = gaussians.means, gaussians.quats, gaussians.sh_rest
    turned = gaussians.sh_dc.new_empty(rest.shape)
    for start in range(0, gaussians.rows, _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        turned[rows] = (rest[rows].to(turned).mT @ of_sh.to(turned).T).mT
    return gaussians._replace(
        means=means @ means.new_tensor(rotation).T,
        quats=quats @ quats.new_tensor(left_product).T,
        sh_rest=turned,
    )
