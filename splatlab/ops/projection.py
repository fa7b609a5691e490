"""EWA projection of 3D Gaussians in plain torch, equal to gsplat's within rounding."""

from typing import NamedTuple

import torch
from torch import Tensor

from splatlab.geometry.camera import Camera
from splatlab.geometry.rotations import quat_to_matrix
from splatlab.ops.screen import DILATION, MIN_ALPHA, NEAR_PLANE

MAX_SIGMAS = 3.33
FRUSTUM_MARGIN = 0.15  # of the image's size: further out, the Jacobian stops following the mean


class Footprints(NamedTuple):
    """Splats as one camera sees them."""

    ids: Tensor | None  # [M] ascending rows of the splats seen; None if every splat has a row
    means: Tensor  # [M, 2] pixels
    conics: Tensor  # [M, 3]
    opacities: Tensor  # [M]
    depths: Tensor  # [M]
    radii: Tensor  # [M, 2] whole pixels; zero where not seen


def project(
    means: Tensor,  # [N, 3]
    quats: Tensor,  # [N, 4] wxyz
    scales: Tensor,  # [N, 3]
    opacities: Tensor,  # [N]
    world_to_cam: Tensor,  # [4, 4]; replaces the camera's own pose
    camera: Camera,
    antialiased: bool,
    packed: bool,
) -> Footprints:
    rotation = world_to_cam[:3, :3]
    local = means @ rotation.T + world_to_cam[:3, 3]
    depths = local[:, 2:].clamp_min(NEAR_PLANE)
    focal, principal, size = means.new_tensor(
        [[camera.fx, camera.fy], [camera.cx, camera.cy], [camera.width, camera.height]]
    )
    centers = local[:, :2] / depths * focal + principal

    limited = centers.clamp(-FRUSTUM_MARGIN * size, (1 + FRUSTUM_MARGIN) * size) - principal
    jacobian = (focal[:, None] * rotation[:2] - limited[..., None] * rotation[2]) / depths[:, None]
    axes = quat_to_matrix(quats) * scales[:, None, :]
    across, down = (jacobian[..., None] * axes[:, None]).sum(2).unbind(1)
    xx, xy, yy = across.square().sum(-1), (across * down).sum(-1), down.square().sum(-1)

    sharp_determinant = xx * yy - xy * xy
    xx, yy = xx + DILATION, yy + DILATION
    determinant = (xx * yy - xy * xy).clamp_min(1e-12)
    conics = torch.stack([yy, -xy, xx], -1) / determinant[:, None]
    if antialiased:
        opacities = opacities * (sharp_determinant / determinant).clamp_min(1e-12).sqrt()

    with torch.no_grad():
        sigmas = (2 * (opacities / MIN_ALPHA).log()).clamp(0, MAX_SIGMAS**2).sqrt()
        radii = (sigmas[:, None] * torch.stack([xx, yy], -1).sqrt()).ceil()
        on_screen = ((centers + radii > 0) & (centers - radii < size) & (radii > 0)).all(-1)
        seen = on_screen & (local[:, 2] >= NEAR_PLANE) & (determinant > 1e-12)
        radii = torch.where(seen[:, None], radii, 0)
    fields = (centers, conics, opacities, depths[:, 0], radii)
    if not packed:
        return Footprints(None, *fields)
    ids = seen.nonzero()[:, 0]
    return Footprints(ids, *(field.index_select(0, ids) for field in fields))
