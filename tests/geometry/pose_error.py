"""How far estimated poses `[P, 4, 4]` are from the true ones."""

from typing import NamedTuple

import numpy as np

from splatlab.geometry.alignment import align_cameras


class PoseError(NamedTuple):
    position: float  # mean distance, in the true poses' units
    rotation_degrees: float  # mean angle


def pose_error(estimated: np.ndarray, true: np.ndarray) -> PoseError:
    """The error that remains once `estimated` is aligned to `true`."""
    true = np.asarray(true, np.float64)
    difference = align_cameras(estimated, true).apply(np.asarray(estimated)) - true
    # Unlike the arccosine of a trace, the chord stays accurate for small angles.
    half_sines = np.linalg.norm(difference[:, :3, :3], axis=(1, 2)) / np.sqrt(8)
    angles = np.degrees(2 * np.arcsin(half_sines.clip(max=1)))
    return PoseError(
        float(np.linalg.norm(difference[:, :3, 3], axis=1).mean()), float(angles.mean())
    )
