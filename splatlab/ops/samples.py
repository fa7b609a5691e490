"""Samples along rays, packed as NerfAcc packs them."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

MOST_STEPS = 2**21  # farther out, a step is lost in float32


class Samples(NamedTuple):
    """Sorted by ray, and along each by distance."""

    ray_ids: Tensor  # [N] int64
    distances: Tensor  # [N], to the middle of each step
    packed_info: Tensor | None = None  # [R, 2]: each ray's first sample and count, if known

    def spans(self, rays: int) -> Tensor:
        """`packed_info`, in fewer ops than `nerfacc.pack_info`, and with contiguous columns."""
        if self.packed_info is not None:
            return self.packed_info
        ids = torch.arange(rays + 1, device=self.ray_ids.device)
        bounds = torch.searchsorted(self.ray_ids, ids)
        return torch.stack([bounds[:-1], bounds.diff()]).T

    def positions(self, origins: Tensor, directions: Tensor) -> Tensor:
        """`[N, 3]`. `index_select`, since indexing's backward pass is slow where ids repeat."""
        starts, headings = (rows.index_select(0, self.ray_ids) for rows in (origins, directions))
        return torch.addcmul(starts, headings, self.distances[:, None])


class Stepping(NamedTuple):
    """A step is `cone_angle` times the distance to its start, and at least `least`."""

    least: float
    cone_angle: float

    def packed(self) -> bytes:
        """As the struct of csrc/ray_steps.cuh."""
        return struct.pack("2f", *self)
