"""Adaptive sampling: the model picks, from a uniform batch, more of the rays that it gets wrong."""

import torch
from torch import Tensor, nn

from splatlab.data.rays.batch import RayBatch
from splatlab.data.rays.options import AdaptiveOptions


class ErrorMap(nn.Module):
    """The recent error in each cell of each training photo. Nothing here waits for the device."""

    errors: Tensor

    def __init__(self, photos: int, options: AdaptiveOptions) -> None:
        super().__init__()
        self._options = options
        self.register_buffer("errors", torch.ones(photos * options.cells**2))

    def resample(self, rays: RayBatch, count: int) -> tuple[RayBatch, Tensor]:
        """`count` of the rays, and weights under which their mean estimates that of all, unbiased.

        One random offset places all the draws, so a ray repeats only if it is due more than once.
        """
        errors = self.errors[self._cells(rays)].double() + 1e-12
        share = self._options.uniform_share
        odds = errors * ((1 - share) / errors.mean()) + share  # their mean is 1
        offset = torch.rand((), dtype=odds.dtype, device=odds.device)
        marks = (torch.arange(count, device=odds.device) + offset) * (len(rays) / count)
        chosen = torch.searchsorted(odds.cumsum(0), marks).clamp_max_(len(rays) - 1)
        return rays[chosen], odds[chosen].reciprocal().float()

    @torch.no_grad()
    def record(self, rays: RayBatch, errors: Tensor) -> None:
        """Move the rays' cells towards `errors [R]`, but for those that are not finite."""
        cells = self._cells(rays)
        old = self.errors[cells]
        new = old.lerp(errors, self._options.rate).where(errors.isfinite(), old)
        self.errors.scatter_reduce_(0, cells, new, "mean", include_self=False)

    def _cells(self, rays: RayBatch) -> Tensor:
        side = self._options.cells
        column, row = (rays.xy * side).long().clamp_max_(side - 1).unbind(1)
        return (rays.image_ids * side + row) * side + column
