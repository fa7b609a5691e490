"""Seeds for what neither SfM nor stereo can place: sky, blank walls, a blurred background.

With nothing there, training would paint those pixels with whatever is near, which makes fog. So
each such pixel gets a seed as far away as the other photos allow, and a sphere closes the scene.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from splatlab.splats.stereo import DepthMaps, Seeds

_ACROSS = 32  # seeds along a photo's longer side
_DEPTHS = 32  # tried for each
_SPHERE_POINTS = 6000
_OTHER_COLOR = 0.2  # the difference that counts as a whole mismatch
_UNSEEN_COST, _UNSEEN_VIEWS = 0.5, 2  # what is assumed of a place before any photo is asked
_HIDING_COST = 0.25  # for each photo in which a seed would hide a known surface
_NEARNESS_COST = 0.15  # where the photos cannot tell, far is safer
_NEAREST = 1.5  # as a multiple of the depth of what the photo mostly shows


def backdrop_seeds(
    maps: DepthMaps,
    points: Tensor,  # [N, 3]: the scene's own, which are known surface too
    typical_depths: Tensor,  # [V]
    farthest: float,
    generator: torch.Generator,
) -> Seeds:
    stride = max(round(max(maps.depths.shape[1:]) / _ACROSS), 1)
    surfaces = _surfaces(maps, points, stride)
    is_open = maps.usable & surfaces.isnan()
    draws = torch.empty_like(surfaces).uniform_(generator=generator)
    cells = (is_open & (draws * stride**2 < 1)).flatten().nonzero()[:, 0]

    nearness = torch.linspace(0, 1, _DEPTHS, device=cells.device)
    parts = [_sphere(maps, is_open, 1.1 * farthest)]
    for chunk in maps.chunks(cells, _DEPTHS):
        views = chunk // maps.depths[0].numel()
        closest = (_NEAREST * typical_depths[views]).clamp(max=farthest)[:, None]
        depths = 1 / ((1 - nearness) / farthest + nearness / closest)
        tried = maps.unproject(chunk.repeat_interleave(_DEPTHS), depths.flatten())
        there, depth, seen = maps.locate(tried.points)
        seen.scatter_(0, views.repeat_interleave(_DEPTHS)[None], False)
        hides = (seen & (depth < 0.9 * surfaces.take(there))).sum(0)
        seen &= is_open.take(there)
        difference = (maps.colors.view(-1, 3)[there] - tried.colors).abs().mean(-1)
        mismatch = ((difference / _OTHER_COLOR).clamp(max=1) * seen).sum(0)
        witnesses = seen.sum(0)
        cost = (mismatch + _UNSEEN_COST * _UNSEEN_VIEWS) / (witnesses + _UNSEEN_VIEWS)
        cost = (cost + _HIDING_COST * hides).view(-1, _DEPTHS) + _NEARNESS_COST * nearness
        least, best = cost.min(1)
        best += torch.arange(len(chunk), device=chunk.device) * _DEPTHS
        # Each witness proposes a seed of its own there, and about two should remain.
        draws = torch.empty_like(least).uniform_(generator=generator)
        seeds = tried.select(best[(draws * (1 + witnesses[best]) < 2) & (least < 1)])
        parts.append(seeds._replace(spacings=seeds.spacings * stride))
    return Seeds.joined(parts)


def _surfaces(maps: DepthMaps, points: Tensor, reach: int) -> Tensor:
    """The nearest known depth within `reach` cells, like `maps.depths`."""
    nearest = maps.depths.nan_to_num(math.inf, math.inf).flatten()
    for chunk in maps.chunks(points):
        cells, depth, seen = maps.locate(chunk)
        nearest.scatter_reduce_(0, cells.flatten(), depth.where(seen, math.inf).flatten(), "amin")
    nearest = -F.max_pool2d(-nearest.view_as(maps.depths), reach // 2 * 2 + 1, 1, reach // 2)
    return nearest.where(nearest.isfinite() | maps.depths.isinf(), math.nan)


def _sphere(maps: DepthMaps, is_open: Tensor, radius: float) -> Seeds:
    """Even points around the origin, where open cells see them and none shows empty space."""
    index = torch.arange(_SPHERE_POINTS, device=is_open.device) + 0.5
    z, turn = 1 - 2 * index / _SPHERE_POINTS, index * math.pi * (3 - math.sqrt(5))
    ring = (1 - z * z).sqrt()
    points = radius * torch.stack([ring * turn.cos(), ring * turn.sin(), z], 1)
    cells, _, seen = maps.locate(points)
    is_empty = (seen & maps.depths.take(cells).isinf()).any(0)
    seen &= is_open.take(cells)
    colors = (maps.colors.view(-1, 3)[cells] * seen[..., None]).sum(0) / seen.sum(0)[:, None]
    spacings = torch.full_like(z, radius * math.sqrt(4 * math.pi / _SPHERE_POINTS))
    return Seeds(points, colors, spacings).select(seen.any(0) & ~is_empty)
