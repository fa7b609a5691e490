"""The map between a scene's own coordinates and the ones that training uses."""

from dataclasses import dataclass

import numpy as np

_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class WorldFrame:
    """training = (input - origin) * scale. It never rotates, so SH need no rotation either."""

    origin: np.ndarray  # [3] float64, in input coordinates
    scale: float

    def to_training(self, points: np.ndarray) -> np.ndarray:
        return (np.asarray(points, np.float64) - self.origin) * self.scale

    def to_input(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(points, np.float64) / self.scale + self.origin

    def matches(self, other: "WorldFrame") -> bool:
        """Whether they differ by no more than writing a scene's cameras as text would make them."""
        shift = np.abs(self.to_training(other.origin)).max()
        return bool(shift < _TOLERANCE and abs(other.scale / self.scale - 1) < _TOLERANCE)
