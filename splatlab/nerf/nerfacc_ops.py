"""The three NerfAcc ops that need CUDA, each beside its torch reference for a CPU."""

import math
from typing import NamedTuple

import nerfacc
import torch
from torch import Tensor

from splatlab.nerf.bounds import cross_cube

_MOST_STEPS = 2**21  # farther out, a step is lost in float32 and NerfAcc's kernel would never end


class Samples(NamedTuple):
    """Packed: sorted by ray, and along each by distance."""

    ray_ids: Tensor  # [N] int64
    distances: Tensor  # [N], to the middle of each step
    packed_info: Tensor | None = None  # [R, 2]: each ray's first sample and count, if known


def step_lengths(distances: Tensor, step: float, cone_angle: float) -> Tensor | float:
    """A step is `cone_angle` times the distance to its start, and at least `step`.

    Reading the steps' ends from NerfAcc would instead wait for the GPU twice.
    """
    return (distances * (cone_angle / (1 + cone_angle / 2))).clamp_min(step) if cone_angle else step


def traverse_cuda(
    origins: Tensor,  # [R, 3]
    directions: Tensor,  # [R, 3] of length 1
    grid: nerfacc.OccGridEstimator,  # whose first cascade is [-1, 1]³
    near: Tensor,  # [R]
    step: float,
    cone_angle: float,
) -> Samples:
    """The steps from `near` onwards whose middle lies in an occupied cell."""
    far = torch.full_like(near, _MOST_STEPS * step)
    _, samples, _ = nerfacc.traverse_grids(
        origins, directions, grid.binaries, grid.aabbs, near, far, step, cone_angle
    )
    return Samples(samples.ray_indices, samples.vals, samples.packed_info)


def traverse_torch(
    origins: Tensor,
    directions: Tensor,
    grid: nerfacc.OccGridEstimator,
    near: Tensor,
    step: float,
    cone_angle: float,
) -> Samples:
    """It looks at every step within the cascades, so it is for small grids and long steps."""
    cascades, resolution = grid.binaries.shape[:2]
    outer = 2.0 ** (cascades - 1)
    enter, leave = cross_cube(origins, directions, outer)
    near = near + ((enter - near).clamp(0, _MOST_STEPS * step) / step).floor() * step
    index = torch.arange(math.ceil(2 * math.sqrt(3) * outer / step) + 2, device=near.device)
    if cone_angle:
        even = ((step / cone_angle - near) / step).ceil().clamp_min(0)[:, None]
        growing = math.log(max(float(leave.max()) * cone_angle / step, 1)) / math.log1p(cone_angle)
        index = index[: int(even.max() + growing) + 2]
        growth = (1 + cone_angle) ** (index - even).clamp_min(0)
        edges = (near[:, None] + index.minimum(even) * step) * growth
    else:
        edges = near[:, None] + index * step

    distances = (edges[:, 1:] + edges[:, :-1]) / 2
    ray_ids, places = ((distances > enter[:, None]) & (distances < leave[:, None])).nonzero().T
    distances = distances[ray_ids, places]
    points = origins[ray_ids] + distances[:, None] * directions[ray_ids]
    cascade = points.abs().amax(1).log2().ceil().clamp(0, cascades - 1)
    cells = (
        ((points / 2 ** cascade[:, None] + 1) * (resolution / 2)).long().clamp(0, resolution - 1)
    )
    occupied = grid.binaries[cascade.long(), *cells.T]
    return Samples(ray_ids[occupied], distances[occupied])


def sum_before_cuda(samples: Samples, values: Tensor, rays: int) -> Tensor:
    """For each sample, the sum of `values [N]` over the samples before it on its ray."""
    packed_info = samples.packed_info
    if packed_info is None:
        packed_info = _pack(samples.ray_ids, rays)
    return nerfacc.exclusive_sum(values, packed_info)


def sum_before_torch(samples: Samples, values: Tensor, rays: int) -> Tensor:
    """Through NerfAcc's batched path, with every ray padded to the longest."""
    ray_ids = samples.ray_ids
    starts, counts = _pack(ray_ids, rays).unbind(1)
    places = torch.arange(len(ray_ids), device=ray_ids.device) - starts[ray_ids]
    padded = values.new_zeros(rays, int(counts.max()))
    padded[ray_ids, places] = values
    return nerfacc.exclusive_sum(padded)[ray_ids, places]


def _pack(ray_ids: Tensor, rays: int) -> Tensor:
    """As `nerfacc.pack_info`, in fewer ops, and with the contiguous columns that its scans need."""
    bounds = torch.searchsorted(ray_ids, torch.arange(rays + 1, device=ray_ids.device))
    return torch.stack([bounds[:-1], bounds.diff()]).T


def resample_cuda(edges: Tensor, cdf: Tensor, count: int, jitter: bool) -> Tensor:
    """The edges `[R, count + 1]` of intervals that share `cdf` evenly, given at `edges [R, E]`.

    The cdf runs from 0 to 1. With `jitter`, all of a ray's intervals shift by one random amount.
    """
    return nerfacc.importance_sampling(nerfacc.RayIntervals(edges), cdf, count, jitter)[0].vals


def resample_torch(edges: Tensor, cdf: Tensor, count: int, jitter: bool) -> Tensor:
    offsets = torch.rand_like(cdf[:, :1]) if jitter else torch.full_like(cdf[:, :1], 0.5)
    quantiles = (torch.arange(count, device=cdf.device) + offsets) / count
    above = torch.searchsorted(cdf, quantiles, right=True).clamp(1, cdf.shape[1] - 1)
    low, high = cdf.gather(1, above - 1), cdf.gather(1, above)
    shares = (quantiles - low) / (high - low).clamp_min(1e-10)
    centers = edges.gather(1, above - 1).lerp(edges.gather(1, above), shares)
    between = (centers[:, 1:] + centers[:, :-1]) / 2
    first = (2 * centers[:, :1] - between[:, :1]).maximum(edges[:, :1])
    last = (2 * centers[:, -1:] - between[:, -1:]).minimum(edges[:, -1:])
    return torch.cat([first, between, last], 1)
