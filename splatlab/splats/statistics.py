"""What a strategy can ask to know of each splat."""

from collections.abc import Collection
from enum import Enum


class Statistic(Enum):
    """Each is a sum over the views since it was last cleared, but `radius` is a maximum."""

    gradient = "gradient"  # the norm of the loss's gradient in the splat's place on the screen
    absgrad = "absgrad"  # the same, with each pixel's share taken as positive
    weight = "weight"  # the splat's blending weight, as a share of the photo
    error = "error"  # that weight, times the strategy's error map
    radius = "radius"  # half the longer side of its bounding box, in pixels
    views = "views"  # 1 for each view that it lies in


def own_buffers(wanted: Collection[Statistic]) -> list[Statistic]:
    """Those that `SplatState.stats` lacks: it holds the views, and one of the gradients."""
    held = {
        Statistic.views,
        Statistic.absgrad if Statistic.absgrad in wanted else Statistic.gradient,
    }
    return [statistic for statistic in Statistic if statistic in wanted and statistic not in held]
