"""What a strategy can ask to know of each splat, and how a step adds to it."""

from collections.abc import Callable, Collection, Sequence
from enum import Enum

import torch
from torch import Tensor

from splatlab.ops import screen
from splatlab.splats.backend import Projection
from splatlab.splats.state import SplatState


class Statistic(Enum):
    """Each is a sum over the views since it was last cleared, but `radius` is a maximum."""

    gradient = "gradient"  # the norm of the loss's gradient in the splat's place on the screen
    absgrad = "absgrad"  # the same, with each pixel's share taken as positive
    weight = "weight"  # the splat's blending weight, as a share of the photo
    error = "error"  # that weight, times the strategy's error map
    radius = "radius"  # half the longer side of its bounding box, in pixels
    views = "views"  # 1 for each view that it lies in


def own_buffers(wanted: Collection[Statistic]) -> list[Statistic]:
    """Those that the backends' update does not gather: it sums views, and one of the gradients."""
    fused = {
        Statistic.views,
        Statistic.absgrad if Statistic.absgrad in wanted else Statistic.gradient,
    }
    return [statistic for statistic in Statistic if statistic in wanted and statistic not in fused]


def gather(
    state: SplatState,
    wanted: Collection[Statistic],
    projection: Projection,
    weighed: Sequence[Tensor],  # for each view [M, 2]: weight and error
    scales: Sequence[tuple[float, float]],
    skip: Tensor,
) -> Callable[[], None]:
    """Work out the step's share of `own_buffers`. The call that it returns adds it, in place."""
    additions = []
    for statistic in own_buffers(wanted):
        for view, rows in enumerate(projection.rows):
            if statistic is Statistic.radius:
                values = projection.splats[view][:, screen.RADII].amax(1)
            elif statistic is Statistic.gradient:
                x, y = projection.grads[view][:, screen.MEAN].unbind(1)
                values = torch.hypot(x * scales[view][0], y * scales[view][1])
            else:
                values = weighed[view][:, int(statistic is Statistic.error)]
            if rows is not None:
                values = values.new_zeros(state.count).index_copy_(0, rows, values)
            additions.append((statistic, (values * (1 - skip)).nan_to_num_(0, 0, 0)))

    def add() -> None:
        for statistic, values in additions:
            total = state.statistics[statistic.name]
            combine = torch.maximum if statistic is Statistic.radius else torch.add
            combine(total, values, out=total)

    return add
