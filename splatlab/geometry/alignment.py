"""Aligns two sets of cameras by a similarity. Poses are `[P, 4, 4]`, camera to world."""

from dataclasses import dataclass

import numpy as np

from splatlab.errors import SplatlabError
from splatlab.geometry.frame import WorldFrame


@dataclass(frozen=True, eq=False)
class Similarity:
    """x -> scale * rotation @ x + translation."""

    rotation: np.ndarray  # [3, 3]
    translation: np.ndarray  # [3]
    scale: float

    def __matmul__(self, first: "Similarity") -> "Similarity":
        translation = self.move_points(first.translation)
        return Similarity(self.rotation @ first.rotation, translation, self.scale * first.scale)

    def inverse(self) -> "Similarity":
        translation = -self.rotation.T @ self.translation / self.scale
        return Similarity(self.rotation.T, translation, 1 / self.scale)

    def move_points(self, points: np.ndarray) -> np.ndarray:
        """`[..., 3]`."""
        return self.scale * points @ self.rotation.T + self.translation

    def move_frame(self, frame: WorldFrame) -> WorldFrame:
        """The frame of the moved scene, whose training coordinates are the old ones rotated."""
        return WorldFrame(self.move_points(frame.origin), frame.scale / self.scale)

    def apply(self, cam_to_world: np.ndarray) -> np.ndarray:
        """Move and turn poses `[..., 4, 4]`. They stay rigid."""
        moved = np.array(cam_to_world, np.float64)
        moved[..., :3, :] = self.rotation @ moved[..., :3, :]
        moved[..., :3, 3] = self.scale * moved[..., :3, 3] + self.translation
        return moved


IDENTITY = Similarity(np.eye(3), np.zeros(3), 1.0)


def align_cameras(source: np.ndarray, target: np.ndarray) -> Similarity:
    """The similarity that takes the `source` poses closest to the `target` poses.

    This is Umeyama's fit to the centres, with the orientations added, since centres on a line
    leave a turn about it open. An error of one radian weighs as much as one of the centres' RMS
    spread. Where the centres say nothing of scale, it is 1.
    """
    source, target = np.asarray(source, np.float64), np.asarray(target, np.float64)
    if source.shape != target.shape or source.shape[1:] != (4, 4) or len(source) == 0:
        raise SplatlabError(f"Cannot align poses of shapes {source.shape} and {target.shape}")
    if not (np.isfinite(source).all() and np.isfinite(target).all()):
        raise SplatlabError("Cannot align poses that are not finite")
    source_mean, source_spread, source_offsets = _standardized(source[:, :3, 3])
    target_mean, target_spread, target_offsets = _standardized(target[:, :3, 3])
    of_centers = target_offsets.T @ source_offsets / len(source)
    of_axes = (target[:, :3, :3] @ source[:, :3, :3].mT).mean(0)

    u, _, vt = np.linalg.svd(of_centers + of_axes / 2)
    rotation = u @ np.diag([1, 1, np.sign(np.linalg.det(u @ vt))]) @ vt
    correlation = (rotation * of_centers).sum()
    scale = float(correlation * target_spread / source_spread) if correlation > 0 else 1.0
    return Similarity(rotation, target_mean - scale * rotation @ source_mean, scale)


def _standardized(centers: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
    """Their mean, RMS spread, and offsets in units of it: zero if they differ only by rounding."""
    mean = centers.mean(0)
    spread = float(np.sqrt(centers.var(0).sum()))
    if spread <= 1e-12 * np.abs(centers).max():
        return mean, 0.0, np.zeros_like(centers)
    return mean, spread, (centers - mean) / spread
