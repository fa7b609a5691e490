"""Marching through an occupancy grid to the samples that light reaches, in two kernels.

The reference is `OccupancyMarcher` in `splatlab.nerf.occupancy`, which probes every occupied step
and then drops the hidden ones. This stops where a ray's light is spent, and keeps the same samples.
"""

import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from splatlab.ops.field_mlps import MlpSizes, sized_kernel
from splatlab.ops.kernel import sm_count
from splatlab.ops.samples import MOST_STEPS, Samples, Stepping

_THREADS, _BLOCKS_PER_SM = 128, 8  # a warp takes a ray


class Density(NamedTuple):
    """A hash grid and a float16 MLP with one hidden layer, as the kernel evaluates them."""

    table: Tensor  # [entries, 2]
    levels: Tensor  # [L, 3], of `plan_levels`
    weights: Tensor  # float32, flat: `[width, 2 L]`, then the output's rows
    width: int
    contracts: bool  # positions, as for an unbounded scene


def march_cuda(
    origins: Tensor,  # [R, 3]
    directions: Tensor,  # [R, 3] of length 1
    near: Tensor,  # [R]
    binaries: Tensor,  # bool [cascades, S, S, S]; the first spans [-1, 1]³, and each next one twice
    stepping: Stepping,
    density: Density,
    least_transmittance: float,
    least_alpha: Tensor | None,  # []
) -> tuple[Samples, int]:
    """The samples, and how many densities were evaluated. The host waits once."""
    rays, (cascades, resolution) = len(origins), binaries.shape[:2]
    words = -(-_most_steps(2**cascades * math.sqrt(3), stepping) // 32)
    first_edges, marks = torch.empty_like(near), near.new_empty(rays, words, dtype=torch.int32)
    starts, counts = packed_info = near.new_empty(2, rays, dtype=torch.int64)
    totals, blocks = counts.new_zeros(3), -(-32 * rays // _THREADS)
    sizes = MlpSizes(len(density.levels), density.width)

    sized_kernel("march.cu", "mark_steps", sizes)(
        min(blocks, _BLOCKS_PER_SM * sm_count(origins.device)),
        _THREADS,
        *(origins.contiguous(), directions.contiguous(), near, rays),
        *(binaries, struct.pack("2i", cascades, resolution), stepping.packed(), MOST_STEPS),
        *(density.table, density.levels, density.weights, density.contracts),
        *(least_transmittance, least_alpha, words, first_edges, marks, counts, totals),
    )
    torch.sub(counts.cumsum(0), counts, out=starts)
    _, count, probes = totals.tolist()
    samples = Samples(counts.new_empty(count), near.new_empty(count), packed_info.T)
    sized_kernel("march.cu", "pack_marked_steps", sizes)(
        blocks,
        _THREADS,
        *(first_edges, marks, words, starts, counts, rays, stepping.packed()),
        *(samples.ray_ids, samples.distances),
    )
    return samples, probes


def _most_steps(length: float, stepping: Stepping) -> int:
    """That any ray takes within `length`. One from distance 0 has the shortest."""
    steps, cone = length / stepping.least + 1, stepping.cone_angle
    if steps * cone > 1:
        steps = 1 / cone + math.log(steps * cone) / math.log1p(cone)
    return math.ceil(steps) + 1
