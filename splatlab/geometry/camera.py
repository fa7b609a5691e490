"""Pinhole cameras and pixel rectangles.

Axes follow OpenCV and COLMAP: x right, y down, z forward. The image's top-left corner is
(0, 0), so the first pixel's centre is (0.5, 0.5).
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor


class Box(NamedTuple):
    """The pixels with x0 <= x < x1 and y0 <= y < y1."""

    x0: int
    y0: int
    x1: int
    y1: int

    @property
    def width(self) -> int:
        return self.x1 - self.x0

    @property
    def height(self) -> int:
        return self.y1 - self.y0

    @property
    def area(self) -> int:
        return self.width * self.height

    @property
    def slices(self) -> tuple[slice, slice]:
        """Rows and columns, to index an image `[H, W, ...]`."""
        return slice(self.y0, self.y1), slice(self.x0, self.x1)

    def grown(self, margin: int, within: "Box") -> "Box":
        return Box(
            max(self.x0 - margin, within.x0),
            max(self.y0 - margin, within.y0),
            min(self.x1 + margin, within.x1),
            min(self.y1 + margin, within.y1),
        )

    def relative_to(self, other: "Box") -> "Box":
        return Box(self.x0 - other.x0, self.y0 - other.y0, self.x1 - other.x0, self.y1 - other.y0)


@dataclass(frozen=True, eq=False)
class Camera:
    """An undistorted camera. Focal lengths and principal point are in pixels."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    cam_to_world: np.ndarray  # [4, 4] float64, rigid

    @property
    def frame(self) -> Box:
        return Box(0, 0, self.width, self.height)

    @property
    def center(self) -> np.ndarray:
        return self.cam_to_world[:3, 3]

    @property
    def world_to_cam(self) -> np.ndarray:
        return np.linalg.inv(self.cam_to_world)

    def cropped(self, box: Box) -> Self:
        """The camera that sees only `box`: same pose and focal length, a narrower view."""
        return replace(
            self, width=box.width, height=box.height, cx=self.cx - box.x0, cy=self.cy - box.y0
        )

    def resized(self, width: int, height: int) -> Self:
        sx, sy = width / self.width, height / self.height
        fx, fy, cx, cy = self.fx * sx, self.fy * sy, self.cx * sx, self.cy * sy
        return replace(self, width=width, height=height, fx=fx, fy=fy, cx=cx, cy=cy)

    def project(self, points: np.ndarray) -> np.ndarray:
        """World points `[N, 3]` to pixel coordinates `[N, 2]`."""
        x, y, _ = pixels_and_depths(self, points)
        return np.column_stack([x, y])


def pixels_and_depths(camera: Camera, points: np.ndarray) -> tuple[np.ndarray, ...]:
    """World points `[N, 3]` to pixel x, pixel y and depth along z, each `[N]`."""
    offsets = np.subtract(np.transpose(points), camera.center[:, None], order="C")  # rows are fast
    x, y, depths = camera.cam_to_world[:3, :3].T @ offsets
    return x / depths * camera.fx + camera.cx, y / depths * camera.fy + camera.cy, depths


class Poses(NamedTuple):
    """The poses of a step's cameras on the device, or the gradient with respect to them.

    The two fields say the same, but reach the loss by separate ways: `world_to_cam` through the
    projection and `centers` through the view direction.
    """

    world_to_cam: Tensor  # [B, 4, 4]
    centers: Tensor  # [B, 3]

    @classmethod
    def from_cam_to_world(cls, cam_to_world: np.ndarray, like: Tensor) -> "Poses":
        """From rigid `[B, 4, 4]` matrices, with the dtype and device of `like`."""
        fields = (np.linalg.inv(cam_to_world), cam_to_world[:, :3, 3])
        return cls(*(like.new_tensor(np.ascontiguousarray(field)) for field in fields))
