"""The demo's objects, and a ray tracer for them.

The ground is the plane y = 0 and up is -y, as splat viewers expect. Vectors are columns, `[3, N]`,
and colours are linear. Every texture is smooth, so that small photos do not alias.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from splatlab.data.demo.solids import Ball, Column, Cube, Solid, dot, normals, unit

GAMMA = 2.2
_GROUND_RADIUS = 2.7  # the light fades to black here
_TABLE_RADIUS = 1.35  # before a backdrop, the ground ends here
BACKDROP_RADIUS = 15.0
_TO_SUN = (0.48, -0.8, -0.36)
_AMBIENT, _SUN = 0.42, 0.62

_Rgb = tuple[float, float, float]
_CREAM, _SAND, _SLATE = (0.93, 0.90, 0.82), (0.80, 0.70, 0.56), (0.50, 0.64, 0.70)
_CORAL, _GOLD, _TEAL = (0.92, 0.38, 0.30), (0.95, 0.74, 0.26), (0.16, 0.62, 0.60)
_BLUE, _PLUM, _LEAF = (0.24, 0.42, 0.82), (0.62, 0.36, 0.66), (0.50, 0.74, 0.36)


def _column(values: tuple[float, float, float], like: Tensor) -> Tensor:
    """`like.new_tensor` would wait for the GPU, which is slow while other programs use it."""
    return torch.tensor(values, dtype=like.dtype)[:, None].to(like.device, non_blocking=True)


def _smoothstep(x: Tensor, start: float, end: float) -> Tensor:
    t = ((x - start) / (end - start)).clamp(0, 1)
    return t * t * (3 - 2 * t)


def _two_tone(low: _Rgb, high: _Rgb, wave: Tensor, softness: float = 0.6) -> Tensor:
    blend = _smoothstep(wave, -softness, softness)
    return torch.lerp(_column(low, wave), _column(high, wave), blend)


def _tiles(p: Tensor) -> Tensor:
    x, _, z = p
    rings = _two_tone(_SAND, _SLATE, torch.sin(3.6 * torch.hypot(x - 0.3, z + 0.2)), 0.9)
    chequer = _smoothstep(torch.sin(5.5 * x) * torch.sin(5.5 * z), -0.45, 0.45)
    return torch.lerp(rings, _column(_CREAM, p), chequer)


def _gores(p: Tensor) -> Tensor:
    x, y, z = unit(p)
    return _two_tone(_CORAL, _CREAM, torch.sin(4 * torch.atan2(z, x) + 2 * y) * torch.hypot(x, z))


def _spots(p: Tensor) -> Tensor:
    return _two_tone(_GOLD, _PLUM, torch.cos(9 * p).sum(0) + 0.4)


def _spiral(p: Tensor) -> Tensor:
    x, y, z = p
    return _two_tone(_TEAL, _CREAM, torch.sin(15 * y + 5 * x + 3 * z) - 0.2)


def _clouds(p: Tensor) -> Tensor:
    x, y, z = unit(p)
    wave = torch.sin(7 * x + 2 * torch.sin(5 * z)) + torch.sin(6 * z + 2 * torch.sin(4 * y + 3 * x))
    return _two_tone(_SLATE, _CREAM, wave, 2.5)


def _plain(color: _Rgb) -> Callable[[Tensor], Tensor]:
    return lambda p: _column(color, p).expand_as(p)


class _Prop(NamedTuple):
    solid: Solid
    center: tuple[float, float, float]
    paint: Callable[[Tensor], Tensor]  # points about the centre to gamma-encoded colours
    gloss: float = 0.0


_PROPS = (
    _Prop(Ball(0.46), (0.52, -0.46, 0.42), _plain(_BLUE), gloss=0.9),
    _Prop(Ball(0.38), (-0.66, -0.38, -0.52), _gores, gloss=0.1),
    _Prop(Cube(0.3), (0.55, -0.3, -0.66), _spots),
    _Prop(Column(0.27, 0.42), (-0.55, -0.42, 0.6), _spiral),
    _Prop(Ball(0.18), (0.55, -0.78, -0.66), _plain(_LEAF), gloss=0.4),
)


def trace(origin: Tensor, directions: Tensor, backdrop: bool = False) -> tuple[Tensor, Tensor]:
    """Follow unit `directions [3, N]` from `origin [3, 1]`, which is outside every solid.

    Returns the light `[3, N]` that comes back, and the points `[3, N]` that it comes from. With
    `backdrop`, the ground is a round table inside a distant painted sphere.
    """
    # Rays that never descend end far outside the lit ground, and so are black.
    depth = -origin[1] / directions[1].clamp_min(1e-3)
    nearest = torch.full_like(depth, -1)
    for index, prop in enumerate(_PROPS):
        enter, leave = prop.solid.span(origin - _column(prop.center, origin), directions)
        hit = (enter > 0) & (enter < leave) & (enter < depth)
        depth, nearest = enter.where(hit, depth), nearest.masked_fill(hit, index)
    points = origin + depth * directions

    light = _shade_ground(points)
    if backdrop:
        beyond = (nearest < 0) & (dot(points, points) > _TABLE_RADIUS**2)
        far = origin + Ball(BACKDROP_RADIUS).span(origin, directions)[1] * directions
        light, points = (_clouds(far) ** GAMMA).where(beyond, light), far.where(beyond, points)
    for index, prop in enumerate(_PROPS):
        (rays,) = torch.where(nearest == index)
        light[:, rays] = _shade_prop(prop, points[:, rays], directions[:, rays])
    return light, points


def _shade_ground(points: Tensor) -> Tensor:
    sun, sky = _exposure(points, None)
    pool = _smoothstep(torch.hypot(points[0], points[2]), _GROUND_RADIUS, 0.55 * _GROUND_RADIUS)
    return (pool * _tiles(points)) ** GAMMA * (_AMBIENT * sky - _SUN * _TO_SUN[1] * sun)


def _shade_prop(prop: _Prop, points: Tensor, directions: Tensor) -> Tensor:
    local = points - _column(prop.center, points)
    normal, to_sun = normals(prop.solid, local), _column(_TO_SUN, points)
    sun, sky = _exposure(points, prop)
    diffuse = _AMBIENT * sky * (1 - 0.25 * normal[1]) + _SUN * sun * dot(normal, to_sun).relu()
    facing = -dot(normal, directions)
    mirrored = directions + 2 * facing * normal
    shine = sun * dot(mirrored, to_sun).relu() ** 10 + 0.3 * (1 - facing).relu() ** 3
    return prop.paint(local) ** GAMMA * diffuse + prop.gloss * shine


def _exposure(points: Tensor, own: _Prop | None) -> tuple[Tensor, Tensor]:
    """The shares `[N]` of the sun and of the sky that the other props leave visible."""
    to_sun = _column(_TO_SUN, points)
    sun, sky = torch.ones_like(points[0]), torch.ones_like(points[0])
    for prop in _PROPS:
        if prop is not own:
            local = points - _column(prop.center, points)
            # The penumbra follows the angle by which the sunbeam misses the prop.
            reach = (-dot(local, to_sun)).clamp_min(1e-3)
            miss = prop.solid.distance(local + reach * to_sun) / reach
            sun = sun * _smoothstep(miss, -0.2, 0.2)
            sky = sky * (1 - 0.5 * torch.exp(-7 * prop.solid.distance(local).relu()))
    return sun, sky
