"""Empty space around the training cameras, where fog would otherwise settle."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree
from torch import Tensor

from splatlab.geometry.camera import Camera
from splatlab.ops.ball_distance import distances_cuda, distances_torch
from splatlab.splats.gaussians import Gaussians

_NEIGHBOURS = 4  # cameras that a ball may reach
_STRAYS = 2  # points that are not taken for a surface
_TRANSPARENT = -12.0  # a logit that any strategy prunes


def clear_balls(cameras: Sequence[Camera], points: np.ndarray, share: float) -> np.ndarray:
    """`[B, 4]`, as centre and radius: a ball around each camera, and one just ahead of it.

    The photographer walked between the cameras, so that space is empty. A radius is still at most
    `share` of the distance to the scene's `points [N, 3]`.
    """
    centers = np.stack([camera.center for camera in cameras])
    forwards = np.stack([camera.cam_to_world[:3, 2] for camera in cameras])
    places = np.unique(centers.round(6), axis=0)  # the views of a panorama share one
    spacings = _distances(KDTree(places), centers, skipped=_NEIGHBOURS)
    surfaces = KDTree(points)

    def balls(at: np.ndarray) -> np.ndarray:
        radii = np.minimum(spacings, share * _distances(surfaces, at, skipped=_STRAYS))
        return np.column_stack([at, radii])

    around = balls(centers)
    ahead = balls(centers + around[:, 3:] * forwards)
    return np.unique(np.concatenate([around, ahead]), axis=0)


def keep_clear(gaussians: Gaussians, balls: Tensor, largest: float | None, use_cuda: bool) -> None:
    """Hide the splats inside `balls [B, 4]`, and shrink those that reach into one.

    A scale becomes at most `largest` times the distance to the nearest ball. A splat that reaches
    around a camera is drawn over its whole image, even from the side. It then hides the scene,
    which gets no gradient and is pruned.
    """
    distances = (distances_cuda if use_cuda else distances_torch)(gaussians.means, balls)
    gaussians.logit_opacities.masked_fill_(distances < 0, _TRANSPARENT)
    if largest:
        gaussians.log_scales.clamp_(max=distances.mul_(largest).clamp_min_(1e-5).log_()[:, None])


def _distances(tree: KDTree, at: np.ndarray, skipped: int) -> np.ndarray:
    """To the nearest point of `tree` after so many, or to its farthest."""
    return tree.query(at, k=[min(skipped + 1, tree.n)])[0][:, 0]
