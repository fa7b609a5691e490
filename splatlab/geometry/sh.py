"""Real spherical harmonics up to degree 3, in the order and signs of the Inria PLY."""

import torch
import torch.nn.functional as F
from torch import Tensor

from splatlab.geometry.rotations import sphere_points

MAX_DEGREE = 3
DC = 0.28209479177387814


def basis_count(degree: int) -> int:
    return (degree + 1) ** 2


def rgb_to_dc(rgb: Tensor) -> Tensor:
    return (rgb - 0.5) / DC


def evaluate(degree: int, directions: Tensor, coefficients: Tensor) -> Tensor:
    """Sum `coefficients [N, K, 3]` up to `degree` along `directions [N, 3]` of any length."""
    values = basis(degree, directions)
    return (values[..., None] * coefficients[:, : values.shape[-1]]).sum(1)


def basis(degree: int, directions: Tensor) -> Tensor:
    """The functions up to `degree` along `directions [N, 3]` of any length, as `[N, K]`."""
    x, y, z = F.normalize(directions, dim=-1).unbind(-1)
    terms = [torch.full_like(x, DC)]
    if degree >= 1:
        terms += [-0.4886025119029199 * y, 0.4886025119029199 * z, -0.4886025119029199 * x]
    if degree >= 2:
        xx, yy, zz = x * x, y * y, z * z
        terms += [
            1.0925484305920792 * x * y,
            -1.0925484305920792 * y * z,
            0.31539156525252005 * (3 * zz - 1),
            -1.0925484305920792 * x * z,
            0.5462742152960396 * (xx - yy),
        ]
    if degree >= 3:
        terms += [
            -0.5900435899266435 * y * (3 * xx - yy),
            2.890611442640554 * x * y * z,
            -0.4570457994644658 * y * (5 * zz - 1),
            0.3731763325901154 * z * (5 * zz - 3),
            -0.4570457994644658 * x * (5 * zz - 1),
            1.445305721320277 * z * (xx - yy),
            -0.5900435899266435 * x * (xx - 3 * yy),
        ]
    return torch.stack(terms, -1)


def rotation_matrix(degree: int, rotation: Tensor) -> Tensor:
    """`[K, K]`: times a function's coefficients, those of the function turned by `rotation`."""
    # Rotation maps each degree to itself, so a fit on enough directions is exact.
    directions = sphere_points(64).to(rotation)
    return torch.linalg.pinv(basis(degree, directions @ rotation.T)) @ basis(degree, directions)
