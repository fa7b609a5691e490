"""What a ray's rendering is compared with. Each function gives a term `[R]` for every ray."""

import torch
from torch import Tensor

from splatlab.data.rays.batch import RayBatch
from splatlab.nerf.marcher import Marched


def color_error(marched: Marched, rays: RayBatch, background: Tensor | None) -> Tensor:
    """The mean squared difference, with both over `background [R, 3]` or `[3]`. None is black."""
    wanted = rays.colors if rays.alpha is None else rays.colors * rays.alpha[:, None]
    difference = marched.rgb - wanted
    if background is not None:
        showing = (1 if rays.alpha is None else rays.alpha) - marched.opacity
        difference = torch.addcmul(difference, showing[:, None], background)
    return (difference * difference).mean(1)


def depth_error(marched: Marched, rays: RayBatch) -> Tensor:
    """L1 between inverse depths, as for splats, where the photo's depth is known."""
    assert marched.depth is not None and rays.depth is not None
    known = rays.depth > 0
    rendered = marched.opacity / marched.depth.clamp_min(1e-6)
    return (rendered - rays.depth.where(known, 1).reciprocal()).abs() * known


def mask_error(marched: Marched, rays: RayBatch) -> Tensor:
    """Between the ray's opacity and the photo's alpha."""
    assert rays.alpha is not None
    return (marched.opacity - rays.alpha).square()
