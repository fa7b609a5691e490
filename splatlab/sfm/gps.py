"""From GPS tags to a scene in metres, with x east, y north and z up."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from splatlab.geometry.alignment import Similarity
from splatlab.geometry.camera import Camera
from splatlab.geometry.upright import find_upright
from splatlab.sfm.tags import Position

GEOREFERENCE = "georeference.json"

_RADIUS, _ECCENTRICITY_SQUARED = 6378137.0, 6.69437999014e-3  # WGS 84
_FEWEST_TAGS = 5
_CLEAR = 5  # a spread of this many times the tags' error fixes a scale or a direction
_TRIALS = 200


class Sites(NamedTuple):
    """Where photos were taken."""

    origin: Position
    metres: np.ndarray  # [P, 3] east, north and up from the origin; NaN without a tag


class Georeference(NamedTuple):
    to_metres: Similarity
    error: float  # the median distance between a camera and its tag, in metres
    is_levelled_by_gps: bool  # or else in part by how the cameras were held


def find_sites(positions: Sequence[Position | None]) -> Sites | None:
    """None if too few photos have tags. A missing altitude is taken for the typical one."""
    tagged = [index for index, position in enumerate(positions) if position]
    if len(tagged) < _FEWEST_TAGS:
        return None
    geodetic = np.array([positions[index] for index in tagged])
    has_altitude = np.isfinite(geodetic[:, 2])
    geodetic[~has_altitude, 2] = np.median(geodetic[has_altitude, 2]) if has_altitude.any() else 0

    latitude, longitude = np.radians(geodetic[:, :2]).T
    ups = np.column_stack(
        [
            np.cos(latitude) * np.cos(longitude),
            np.cos(latitude) * np.sin(longitude),
            np.sin(latitude),
        ]
    )
    curvature = _RADIUS / np.sqrt(1 - _ECCENTRICITY_SQUARED * ups[:, 2:] ** 2)
    earth = ups * (curvature * (1, 1, 1 - _ECCENTRICITY_SQUARED) + geodetic[:, 2:])
    middle = np.linalg.norm(earth - np.median(earth, axis=0), axis=1).argmin()
    east = np.array([-np.sin(longitude[middle]), np.cos(longitude[middle]), 0])
    axes = np.column_stack([east, np.cross(ups[middle], east), ups[middle]])

    metres = np.full((len(positions), 3), np.nan)
    metres[tagged] = (earth - earth[middle]) @ axes
    return Sites(tuple(geodetic[middle].tolist()), metres)


def georeference(cameras: Sequence[Camera], metres: np.ndarray) -> Georeference | None:
    """`metres [P, 3]` are the cameras' sites. None where they are too rough to give a scale."""
    is_tagged = np.isfinite(metres[:, 0])
    if is_tagged.sum() < _FEWEST_TAGS:
        return None
    centers = np.stack([camera.center for camera in cameras])[is_tagged]
    agrees = _agreeing(centers, metres[is_tagged])
    centers, metres = centers[agrees], metres[is_tagged][agrees]
    fit = _fit(centers, metres)
    error = float(np.median(_misses(fit, centers, metres)))

    _, spreads, directions = np.linalg.svd(metres - metres.mean(0), full_matrices=False)
    is_clear = spreads / np.sqrt(len(metres)) > _CLEAR * max(error, 0.01)
    if not is_clear[0]:
        return None
    if not is_clear[1]:  # along one line, which leaves the turn about it open
        line = directions[0]
        along = fit.rotation.T @ line
        turn = Rotation.align_vectors([line, (0, 0, 1)], [along, _up(cameras, along)], [np.inf, 1])
        fit = _fit(centers, metres, turn[0].as_matrix())
    return Georeference(fit, error, bool(is_clear[1]))


def write_georeference(folder: Path, origin: Position, error: float) -> None:
    facts = {
        "origin": dict(zip(("latitude", "longitude", "altitude"), origin, strict=True)),
        "axes": ["east", "north", "up"],
        "unit": "metre",
        "median_gps_error": round(error, 3),
    }
    (folder / GEOREFERENCE).write_text(json.dumps(facts, indent=2) + "\n")


def _up(cameras: Sequence[Camera], along: np.ndarray) -> np.ndarray:
    """Cameras that travel towards the top or bottom of their picture are looking down."""
    up = find_upright(cameras).up
    if abs(up @ along) < 0.7:
        return up
    return -np.mean([camera.cam_to_world[:3, 2] for camera in cameras], axis=0)


def _agreeing(centers: np.ndarray, metres: np.ndarray) -> np.ndarray:
    """Which tags to trust, by least median of squares: a receiver's first fixes can be far off."""
    random = np.random.default_rng(0)
    samples = (random.choice(len(centers), 3, replace=False) for _ in range(_TRIALS))
    trials = (_misses(_fit(centers[few], metres[few]), centers, metres) for few in samples)
    misses = min(trials, key=lambda misses: np.quantile(misses, 0.7))
    return misses <= 3 * np.quantile(misses, 0.7) + 0.01


def _fit(source: np.ndarray, target: np.ndarray, rotation: np.ndarray | None = None) -> Similarity:
    """Umeyama's, of points `[P, 3]`."""
    ours, theirs = source - source.mean(0), target - target.mean(0)
    if rotation is None:
        u, _, vt = np.linalg.svd(theirs.T @ ours)
        rotation = u @ np.diag([1, 1, np.sign(np.linalg.det(u @ vt))]) @ vt
    scale = float((theirs * (ours @ rotation.T)).sum() / max((ours**2).sum(), 1e-30))
    return Similarity(rotation, target.mean(0) - scale * rotation @ source.mean(0), scale)


def _misses(fit: Similarity, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    return np.linalg.norm(fit.move_points(source) - target, axis=1)
