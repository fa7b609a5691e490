"""Convex solids, each about its own origin. Vectors are columns: `[3, N]`."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(0)


def unit(vectors: Tensor) -> Tensor:
    return vectors * dot(vectors, vectors).clamp_min(1e-20).rsqrt()


class Solid(Protocol):
    def span(self, origin: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Where rays from `origin [3, 1]` enter and leave. They hit if enter < leave."""

    def distance(self, points: Tensor) -> Tensor:
        """A signed distance `[N]` to the surface, negative inside."""


@dataclass(frozen=True)
class Ball:
    radius: float

    def span(self, origin: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        return _round_span(origin, directions, self.radius)

    def distance(self, points: Tensor) -> Tensor:
        return dot(points, points).sqrt() - self.radius


@dataclass(frozen=True)
class Cube:
    half_side: float

    def span(self, origin: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        enter, leave = _slab_span(origin, directions, self.half_side)
        return enter.amax(0), leave.amin(0)

    def distance(self, points: Tensor) -> Tensor:
        return points.abs().amax(0) - self.half_side


@dataclass(frozen=True)
class Column:
    """A cylinder along y."""

    radius: float
    half_height: float

    def span(self, origin: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        side = _round_span(origin[::2], directions[::2], self.radius)
        caps = _slab_span(origin[1], directions[1], self.half_height)
        return torch.maximum(side[0], caps[0]), torch.minimum(side[1], caps[1])

    def distance(self, points: Tensor) -> Tensor:
        side = dot(points[::2], points[::2]).sqrt() - self.radius
        return torch.maximum(side, points[1].abs() - self.half_height)


def normals(solid: Solid, points: Tensor) -> Tensor:
    """The distance's slope. The wide step shades sharp edges as if they were bevelled."""
    steps = 0.015 * torch.eye(3, device=points.device)[..., None]
    ahead, behind = points[:, None] + steps, points[:, None] - steps
    return unit(solid.distance(ahead) - solid.distance(behind))


def _round_span(origin: Tensor, directions: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    a, b = dot(directions, directions), dot(origin, directions)
    root = (b * b - a * (dot(origin, origin) - radius**2)).clamp_min(0).sqrt()
    return (-b - root) / a, (-b + root) / a


def _slab_span(origin: Tensor, directions: Tensor, half_width: float) -> tuple[Tensor, Tensor]:
    low, high = (-half_width - origin) / directions, (half_width - origin) / directions
    return torch.minimum(low, high), torch.maximum(low, high)
