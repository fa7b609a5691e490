"""Check the depth maps' unit against the rest of the scene."""

import logging
import math
from dataclasses import replace

import numpy as np

from splatlab.data.checks import points_in_view
from splatlab.data.decode import decode
from splatlab.data.scene import Photo, Scene
from splatlab.geometry.sampling import thinned

log = logging.getLogger(__name__)

_SAMPLED_PHOTOS = 4
_SAMPLED_POINTS = 50_000
_NEARLY = 1.5  # as a factor, against the points
_ROUGHLY = 30.0  # against the cameras' distance, where there are no points


def with_checked_depth(scene: Scene) -> Scene:
    """Floats that Nerfstudio would take for millimetres become scene units if only that fits."""
    photos = [p for i in scene.train_ids if (p := scene.photos[i]).source.depth]
    sample = thinned(photos, _SAMPLED_PHOTOS)
    ratios = np.concatenate([np.empty(0), *(_ratios(photo, scene) for photo in sample)])
    if not len(ratios):
        if photos:
            log.warning("The depth maps seem empty: %s has no depth to check.", sample[0].name)
        return scene
    # A hidden point lies behind the surface, so the larger ratios are the visible points'.
    ratio = float(np.quantile(ratios, 0.5 if scene.points_are_random else 0.75))
    slack = math.log(_ROUGHLY if scene.points_are_random else _NEARLY)
    if abs(math.log(ratio)) < slack:
        return scene
    if sample[0].source.depth_is_guessed and abs(math.log(1000 * ratio)) < slack:
        log.warning(
            "The depth maps fit the scene with data.depth_unit=1, which is used. Nerfstudio would "
            "take them for millimetres."
        )
        return replace(scene, photos=tuple(_scaled(photo, 1000) for photo in scene.photos))
    log.warning(
        "The depth maps give %.3g times the distances of the %s. data.depth_unit=%.3g would fit; "
        "maps of relative depth cannot be used.",
        ratio,
        "cameras from their focus" if scene.points_are_random else "scene's points",
        sample[0].source.depth_scale / scene.frame.scale / ratio,
    )
    return scene


def _ratios(photo: Photo, scene: Scene) -> np.ndarray:
    """The map's depths over the points'; without points, over the median camera's distance of 1."""
    depth = np.asarray(decode(photo.source).depth)
    if scene.points_are_random:
        ratios = thinned(depth.ravel(), _SAMPLED_POINTS)
    else:
        points = thinned(scene.points, _SAMPLED_POINTS)
        x, y, z = points_in_view(photo.camera, points).T
        ratios = depth[y.astype(int), x.astype(int)] / z
    return ratios[(ratios > 0) & np.isfinite(ratios)]


def _scaled(photo: Photo, factor: float) -> Photo:
    if not photo.source.depth_is_guessed:
        return photo
    source = replace(photo.source, depth_scale=factor * photo.source.depth_scale)
    return replace(photo, source=source)
