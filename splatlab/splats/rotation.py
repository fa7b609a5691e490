"""Rotating splats, with their view-dependent colour."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from splatlab.geometry import sh
from splatlab.splats.gaussians import Gaussians


def rotated(gaussians: Gaussians, rotation: np.ndarray) -> Gaussians:
    """About the origin, by `rotation [3, 3]`."""
    if np.array_equal(rotation, np.eye(3)):
        return gaussians
    x, y, z, w = Rotation.from_matrix(rotation).as_quat()
    left_product = [[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]]
    of_sh = sh.rotation_matrix(gaussians.sh_degree, torch.tensor(rotation))[1:, 1:]
    means, quats, rest = gaussians.means, gaussians.quats, gaussians.widened().sh_rest
    return gaussians._replace(
        means=means @ means.new_tensor(rotation).T,
        quats=quats @ quats.new_tensor(left_product).T,
        sh_rest=(rest.mT @ of_sh.to(rest).T).mT.contiguous(),
    )
