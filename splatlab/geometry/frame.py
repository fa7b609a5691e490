"""The map between a scene's own coordinates and the ones that training uses."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class WorldFrame:
    """training = (input - origin) * scale. It never rotates, so SH need no rotation either."""

    origin: np.ndarray  # [3] float64, in input coordinates
    scale: float

    def to_training(self, points: np.ndarray) -> np.ndarray:
        return (np.asarray(points, np.float64) - self.origin) * self.scale

    def to_input(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(points, np.float64) / self.scale + self.origin
