"""`--clean`: finding floaters, and splats that the photos barely see."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import torch
from scipy.ndimage import median_filter
from torch import Tensor
from tqdm import tqdm

from splatlab.data.coarse import shrunk
from splatlab.data.decode import decode
from splatlab.geometry.camera import Camera
from splatlab.run.saved_splats import SavedSplats
from splatlab.splats.renderer import SplatRenderer

_BARELY_SEEN = 0.25  # pixels' worth of blending weight, over all training photos together
_IN_FRONT = 0.8  # of the depth of what surrounds it in the photos
_BACKDROP = 3  # training units from the cameras; what lies farther never floats
_WITNESSES = 3  # the photos that must be worse without a splat in front, for it to stay
_COARSE_SIDE, _SURROUNDINGS = 48, 15  # a depth map's median is taken over a third of the frame


class Clutter(NamedTuple):
    barely_seen: Tensor  # [N] bool
    floaters: Tensor  # [N] bool


def find_clutter(saved: SavedSplats) -> Clutter:
    """A floater hangs in front of its surroundings, and the photos do not need it there.

    Twigs and wires hang there too, but most of the photos that see them get worse without them.
    Only the training photos are used.
    """
    renderer = saved.renderer()
    coverage, in_front = _coverage_and_placement(saved, renderer)
    barely_seen = coverage < _BARELY_SEEN
    suspects = in_front & ~barely_seen
    floaters = suspects & ~_needed(saved, renderer, suspects) if suspects.any() else suspects
    return Clutter(barely_seen.cpu(), floaters.cpu())


def _coverage_and_placement(saved: SavedSplats, renderer: SplatRenderer) -> tuple[Tensor, Tensor]:
    """Each splat's blending weight in pixels, and whether it is in front of its surroundings."""
    means = renderer.gaussians.means
    coverage, depths, relative_depths = means.new_zeros(3, len(means))
    for index, camera in _training_views(saved, renderer, "Looking for floaters"):
        depth = renderer(camera, with_depth=True).depth
        assert depth is not None
        nearness = means.new_tensor(_surrounding_inverse_depth(depth))
        ones = torch.ones_like(nearness)
        sums = renderer.blend_sums(camera, torch.stack([ones, nearness, ones], 2))
        sums *= saved.cameras[index].frame.area / camera.frame.area
        own = (means - means.new_tensor(camera.center)) @ means.new_tensor(
            camera.cam_to_world[:3, 2]
        )
        coverage += sums[:, 0]
        depths += sums[:, 0] * own
        relative_depths += sums[:, 1] * own
    return coverage, (relative_depths < _IN_FRONT * coverage) & (depths < _BACKDROP * coverage)


def _surrounding_inverse_depth(depth: np.ndarray) -> np.ndarray:
    """`[H, W]`, with 0 for empty space. On a plane, it is each pixel's own."""
    inverse = np.divide(1, depth, out=np.zeros_like(depth), where=depth > 0)
    coarse = cv2.resize(inverse, (_COARSE_SIDE, _COARSE_SIDE), interpolation=cv2.INTER_AREA)
    return cv2.resize(median_filter(coarse, _SURROUNDINGS, mode="nearest"), depth.shape[::-1])


def _needed(saved: SavedSplats, renderer: SplatRenderer, suspects: Tensor) -> Tensor:
    """`[N]` bool: the photos get worse where a splat is, once all the suspects are taken away."""
    scene, gaussians = saved.required_scene("--clean"), renderer.gaussians
    hidden = gaussians.logit_opacities.masked_fill(suspects, -100)
    without = replace(renderer, gaussians=gaussians._replace(logit_opacities=hidden))
    seen_by, helps = gaussians.means.new_zeros(2, gaussians.rows)
    for index, camera in _training_views(saved, renderer, "Checking them against the photos"):
        photo = scene.photos[index]
        _, pixels = shrunk(photo.camera, decode(photo.source), camera.width / photo.camera.width)
        camera = camera.resized(pixels.rgb.shape[1], pixels.rgb.shape[0])
        wanted, before, after = (
            torch.from_numpy(image).to(hidden.device).float()
            for image in (
                renderer.comparable_photo(pixels),
                renderer(camera).rgb,
                without(camera).rgb,
            )
        )
        harm = ((after - wanted).abs() - (before - wanted).abs()).sum(2)
        counted = torch.ones_like(harm) if pixels.mask is None else pixels.mask.to(harm)
        sums = renderer.blend_sums(camera, torch.stack([counted, counted * harm, counted], 2))
        sees = sums[:, 0] > 0
        seen_by += sees
        helps += sees & (sums[:, 1] > 0)
    witnesses = min(_WITNESSES, math.ceil(len(scene.train_ids) / 10))
    return (helps >= witnesses) & (2 * helps > seen_by)


def _training_views(
    saved: SavedSplats, renderer: SplatRenderer, label: str
) -> Iterator[tuple[int, Camera]]:
    train_ids = saved.required_scene("--clean").train_ids
    for index in tqdm(train_ids, label, unit="photo", leave=False, disable=None):
        yield index, renderer.within(saved.cameras[index], gpu_side=1600, cpu_side=320)
