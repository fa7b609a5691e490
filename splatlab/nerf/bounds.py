"""The part of space that a field resolves: a box, and beyond it a contracted shell."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splatlab.data.scene import Scene
from splatlab.data.world import subject_depths

_MARGIN = 1.05


class SceneBox(NamedTuple):
    """A cube in the training frame. In a field's own coordinates it is [-1, 1]³."""

    center: np.ndarray  # [3]
    half_side: float
    bounded: bool  # nothing lies outside it


def fit_box(scene: Scene, bounded: bool | None = None, scale: float = 1.0) -> SceneBox:
    """Around the point that the cameras face, if there is one.

    An object fits in its photos, so a bounded box is as wide as they are at that point. An
    unbounded one reaches the median camera or the median point, whichever is farther.
    """
    cameras = [scene.photos[index].camera for index in scene.train_ids]
    poses = np.stack([camera.cam_to_world for camera in cameras])
    centers, depths = poses[:, :3, 3], subject_depths(poses)
    center = np.zeros(3)
    if depths is not None:
        center = np.median(centers + depths[:, None] * poses[:, :3, 2], axis=0)
    if bounded is None:
        bounded = scene.has_alpha and depths is not None
    if bounded and depths is not None:
        slopes = [max(c.width / c.fx, c.height / c.fy) / 2 for c in cameras]
        half_side = _MARGIN * np.median(depths * slopes)
    else:
        distances = (np.linalg.norm(points - center, axis=1) for points in (centers, scene.points))
        half_side = max(map(np.median, distances))
    return SceneBox(center, scale * float(half_side), bounded)


def contract(positions: Tensor) -> Tensor:
    """All of space `[..., 3]` into [-1, 1]³, of which the box takes the inner half."""
    inverse = positions.abs().amax(-1, keepdim=True).clamp_min(1).reciprocal()
    return positions * torch.addcmul(inverse, inverse, inverse, value=-0.5)


def cross_cube(origins: Tensor, directions: Tensor, half_side: float) -> tuple[Tensor, Tensor]:
    """The distances `[R]` at which rays enter and leave a centred cube. A miss leaves first."""
    inverse = directions.reciprocal().nan_to_num(posinf=1e20, neginf=-1e20)
    middle, reach = -origins * inverse, half_side * inverse.abs()
    return (middle - reach).amax(1), (middle + reach).amin(1)
