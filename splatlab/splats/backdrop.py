"""Seeds for what neither SfM nor stereo can place: sky, blank walls, a blurred background.

With nothing there, training would paint those pixels with whatever is near, which makes fog. So
each such pixel gets a seed, as far away as the other photos' colours allow.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from splatlab.splats.stereo import DepthMaps, Seeds

_ACROSS = 40  # seeds along a photo's longer side
_DEPTHS = 32  # tried for each
_OTHER_COLOR = 0.2  # the difference that counts as a whole mismatch
_UNSEEN_COST, _UNSEEN_VIEWS = 0.5, 2  # what is assumed of a place before any photo is asked
NEARNESS_COST = 0.15
NEAREST = 0.8


def backdrop_seeds(
    maps: DepthMaps,  # with the depths that are known
    typical_depths: Tensor,  # [V]
    farthest: float,
    generator: torch.Generator,
) -> Seeds:
    stride = max(round(max(maps.depths.shape[1:]) / _ACROSS), 1)
    known = (~maps.depths.isnan()).float()
    is_open = maps.usable & (F.avg_pool2d(known, 2 * stride + 1, 1, stride, False, False) < 0.1)
    draws = torch.empty_like(known).uniform_(generator=generator)
    cells = (is_open & (draws * stride**2 < 1)).flatten().nonzero()[:, 0]
    # The nearest known surface around each cell, so that the holes in one hide what is behind too.
    nearest = -F.max_pool2d(-maps.depths.nan_to_num(math.inf, math.inf), 3, 1, 1)
    surfaces = nearest.where(nearest.isfinite() | maps.depths.isinf(), math.nan)

    nearness = torch.linspace(0, 1, _DEPTHS, device=cells.device)
    parts = []
    for chunk in cells.split(max(len(maps.chunks(cells.new_empty(1 << 22, 0))[0]) // _DEPTHS, 1)):
        views = chunk // maps.depths[0].numel()
        closest = (NEAREST * typical_depths[views]).clamp(max=farthest)[:, None]
        depths = 1 / ((1 - nearness) / farthest + nearness / closest)
        tried = maps.unproject(chunk.repeat_interleave(_DEPTHS), depths.flatten())
        there, depth, seen = maps.locate(tried.points)
        ratio = depth / surfaces.take(there)
        seen &= ~(ratio > 1.05)
        seen.scatter_(0, views.repeat_interleave(_DEPTHS)[None], False)
        difference = (maps.colors.view(-1, 3)[there] - tried.colors).abs().mean(-1)
        mismatch = (difference / _OTHER_COLOR).clamp(max=1).masked_fill(ratio < 0.9, 2)
        total = (mismatch * seen).sum(0) + _UNSEEN_COST * _UNSEEN_VIEWS
        cost = (total / (seen.sum(0) + _UNSEEN_VIEWS)).view(-1, _DEPTHS) + NEARNESS_COST * nearness
        best = cost.argmin(1) + torch.arange(len(chunk), device=chunk.device) * _DEPTHS
        # Every photo that is open there proposes a seed of its own.
        proposals = 1 + (seen & is_open.take(there)).sum(0)[best]
        draws = torch.empty_like(cost[:, 0]).uniform_(generator=generator)
        parts.append(tried.select(best[draws * proposals < 2]))
    seeds = Seeds.joined(parts)
    return seeds._replace(spacings=seeds.spacings * stride)
