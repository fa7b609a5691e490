"""NerfAcc's ops on rays. Each of the three that need CUDA has a torch reference for a CPU."""

import math

import nerfacc
import torch
from torch import Tensor

from splatlab.nerf.bounds import cross_cube
from splatlab.ops.samples import MOST_STEPS, Samples, Stepping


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
    far = torch.full_like(near, MOST_STEPS * step)  # or the kernel might never end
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
    near = near + ((enter - near).clamp(0, MOST_STEPS * step) / step).floor() * step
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
    return nerfacc.exclusive_sum(values, samples.spans(rays))


def sum_before_torch(samples: Samples, values: Tensor, rays: int) -> Tensor:
    """Through NerfAcc's batched path, with every ray padded to the longest."""
    ray_ids = samples.ray_ids
    starts, counts = samples.spans(rays).unbind(1)
    places = torch.arange(len(ray_ids), device=ray_ids.device) - starts[ray_ids]
    padded = values.new_zeros(rays, int(counts.max()))
    padded[ray_ids, places] = values
    return nerfacc.exclusive_sum(padded)[ray_ids, places]


def light(
    samples: Samples, densities: Tensor, rays: int, stepping: Stepping
) -> tuple[Tensor, Tensor]:
    """`[N]` each: the transmittance up to a sample, and its alpha."""
    sum_before = sum_before_cuda if densities.is_cuda else sum_before_torch
    log_passing = densities * -step_lengths(samples.distances, *stepping)
    return sum_before(samples, log_passing, rays).exp(), 1 - log_passing.exp()


def composite(
    samples: Samples,
    colors: Tensor,  # [N, 3]
    densities: Tensor,  # [N]
    rays: int,
    stepping: Stepping,
    with_depth: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each ray's colour `[R, 3]`, opacity `[R]` and depth `[R]`, all premultiplied."""
    weights = torch.mul(*light(samples, densities, rays, stepping))

    def summed(values: Tensor | None) -> Tensor:
        return nerfacc.accumulate_along_rays(weights, values, samples.ray_ids, rays)

    rgb, opacity = summed(colors), summed(None).squeeze(1)
    return rgb, opacity, summed(samples.distances[:, None]).squeeze(1) if with_depth else None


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
