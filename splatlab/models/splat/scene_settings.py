"""The settings that follow the scene: its number of photos, and the size of their pixels."""

import logging
from dataclasses import replace

import numpy as np

from splatlab.config.model import LearningRates
from splatlab.data.scene import Scene
from splatlab.geometry.sampling import thinned
from splatlab.splats.stereo import depths_in_view
from splatlab.splats.strategies.base import Strategy

log = logging.getLogger(__name__)

_MOST_CAMERAS, _MOST_POINTS = 32, 20_000  # to judge the size of a pixel by


def strategy_for(scene: Scene, strategy: Strategy) -> Strategy:
    return _regularized_by_photos(_capped_by_pixels(strategy, scene), scene)


def rates_for(scene: Scene, rates: LearningRates) -> LearningRates:
    if rates.means_final_pixels is None or not rates.means:
        return rates
    fraction = rates.means_final_pixels * _pixel_size(scene) / (rates.means * scene.scale)
    return replace(rates, means_final_fraction=min(fraction, rates.means_final_fraction))


def _capped_by_pixels(strategy: Strategy, scene: Scene) -> Strategy:
    if strategy.max_per_pixel is None:
        return strategy
    pixels = sum(scene.photos[i].camera.frame.area for i in scene.train_ids)
    cap = max(round(strategy.max_per_pixel * pixels), len(scene.points))
    if strategy.max_gaussians is not None and strategy.max_gaussians <= cap:
        return strategy
    log.info(
        "splats   at most %s, by strategy.max_per_pixel=%g", f"{cap:,}", strategy.max_per_pixel
    )
    return replace(strategy, max_gaussians=cap)


def _regularized_by_photos(strategy: Strategy, scene: Scene) -> Strategy:
    """It must reach zero: it is an unseen splat's only gradient, and Adam scales any weight away.

    So at any weight, a splat that waits some 60 steps for its next photo can fade for good.
    """
    if strategy.regularized_photos is None:
        return strategy
    share = min(max(2 - len(scene.train_ids) / strategy.regularized_photos, 0), 1)
    return replace(strategy, opacity_regularizer=share * strategy.opacity_regularizer)


def _pixel_size(scene: Scene) -> float:
    """The width that a training photo's pixel typically covers on a surface, in training units."""
    points = thinned(scene.points, _MOST_POINTS)
    ids = thinned(scene.train_ids, _MOST_CAMERAS)
    cameras = [scene.photos[index].camera for index in ids]
    return float(np.median([depths_in_view(camera, points)[1] / camera.fx for camera in cameras]))
