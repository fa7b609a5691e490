"""Fitting a photo's pose to frozen splats, for `psnr_pose_fitted`."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from splatlab.corrections.base import Correction, Crop, Pullback, StepEnd
from splatlab.corrections.poses import PoseConfig, PoseRefiner, image_directions
from splatlab.data.tiles import View
from splatlab.geometry.camera import Box, Camera
from splatlab.ops.photometric import Color
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.step import Request, TiledStep

_STEPS = 200
_RATES = PoseConfig(image_lr=1e-3, final_lr_fraction=0.02)


class _Lens(Correction):
    def __init__(self, gain_of: Callable[[Box], Tensor | None]) -> None:
        self._gain_of = gain_of

    def apply(self, slot: int, rgb: Tensor, crop: Crop) -> tuple[Tensor, Pullback]:
        gain = self._gain_of(crop.box)
        if gain is None:
            return super().apply(slot, rgb, crop)
        return rgb * gain, gain.mul


@torch.no_grad()
def fit_pose(
    step: TiledStep,
    gaussians: Gaussians,
    sh_degree: int,
    view: View,  # of a whole photo
    points: np.ndarray,  # [N, 3], the scene's
    background: Color,
    lens_gain: Callable[[View, Box], Tensor | None],
    use_cuda: bool,
) -> Camera:
    """The camera that lowers L1 and SSIM the most, from `view.camera` on."""
    like = gaussians.means
    lens = _Lens(lru_cache(maxsize=1)(lambda box: lens_gain(view, box)))
    step = replace(step, losses=step.losses[:1], corrections=[lens])
    view = view.pin_memory() if like.is_cuda else view
    directions = like.new_tensor(image_directions(view.camera, points)[None])
    start = like.new_tensor(view.camera.cam_to_world[None])
    refiner = PoseRefiner(start, _RATES, use_cuda, directions)
    refiner.begin([0])
    request = Request(pose_gradient=True)
    for number in range(_STEPS):
        poses = refiner.poses([0])
        result = step.differentiate(gaussians, [view], poses, [background], sh_degree, request)
        grads = result.projection.pose_gradient()
        step.ranks.all_reduce(grads)
        refiner.update(StepEnd(number, number / _STEPS, result.skip, pose_grads=grads))
    return replace(view.camera, cam_to_world=refiner.cam_to_world()[0].double().cpu().numpy())
