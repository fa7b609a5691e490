"""Where a circular fisheye's picture ends. The black corners show nothing of the scene."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from splatlab.data.cuts import field_of_view, is_wide
from splatlab.data.decode import Source, read_layers
from splatlab.data.lens import physical_cameras
from splatlab.data.parallel import map_photos

log = logging.getLogger(__name__)

_SAMPLED_PHOTOS = 12
_SIDE = 256  # of the copies that are compared
_BLACK = 20  # of 255, above a dark sensor's noise and flare
_SMALLEST = 0.4  # of the shorter side. A smaller disc is an object before a black background
_SAFE = 0.98  # the rim is soft, and its centre is not quite the principal point


def with_image_circles(sources: Sequence[Source], degrees: float | None) -> list[Source]:
    """Limit fisheyes to `degrees`, or else the wide ones to the circle that their photos show."""
    if degrees is not None:
        return [_limited(s, s.lens.radius_at(math.radians(degrees / 2))) for s in sources]
    fisheyes = [source.stated_lens for source in sources if source.lens.is_fisheye]
    wide = [lens for lens in fisheyes if lens.circle is None and is_wide(lens)]
    camera_ids = physical_cameras(wide, [])
    radii = {}
    for camera in set(camera_ids.values()):
        own = [source for source in sources if camera_ids.get(source.stated_lens) == camera]
        radii[camera] = radius = _lit_radius(own[:: math.ceil(len(own) / _SAMPLED_PHOTOS)])
        if radius is not None:
            log.info(
                "%s and others are black outside a circle, so %.0f° of them are used. "
                "data.fisheye_fov=DEGREES sets another limit.",
                own[0].color.path.name,
                max(field_of_view(replace(own[0].stated_lens, circle=radius))),
            )
    return [_limited(s, radii.get(camera_ids.get(s.stated_lens, -1))) for s in sources]


def _limited(source: Source, radius: float | None) -> Source:
    if radius is None or not source.lens.is_fisheye:
        return source
    stated, lens = (replace(lens, circle=radius) for lens in (source.stated_lens, source.lens))
    return replace(source, stated_lens=stated, lens=lens)


def _lit_radius(sources: Sequence[Source]) -> float | None:
    """In focal lengths; None if the photos are lit up to their corners."""
    stated = sources[0].stated_lens
    shrink = min(_SIDE / min(stated.width, stated.height), 1)
    lens = stated.resized(round(shrink * stated.width), round(shrink * stated.height))

    def brightness(source: Source) -> np.ndarray:
        small = replace(source, lens=lens, mask=None, depth=None)
        return read_layers(small).color[..., :3].max(2)

    is_lit = np.quantile(map_photos(brightness, sources, "Measuring the lens"), 0.75, 0) > _BLACK
    y, x = np.mgrid[: lens.height, : lens.width] + 0.5
    rings = np.hypot(x - lens.cx, (y - lens.cy) * lens.fx / lens.fy).astype(int).ravel()
    lit_rings = np.flatnonzero(np.bincount(rings, is_lit.ravel()) > np.bincount(rings) / 4)
    radius = int(lit_rings.max(initial=0))
    if not _SMALLEST * min(lens.width, lens.height) < radius < 0.97 * rings.max():
        return None
    return _SAFE * radius / lens.fx
