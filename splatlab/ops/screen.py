"""Screen splats: what projection hands to blending, one row of 12 floats a splat.

Their gradient has the same columns, except that the last two hold the sum over pixels of the
absolute gradient of `MEAN`, for absgrad. `csrc/screen.cuh` mirrors this layout.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from splatlab.geometry.camera import Box

COLUMNS = 12
ROW_BYTES = 2 * 4 * COLUMNS  # of a splat that a step sees, with its gradient
MEAN = slice(0, 2)  # pixels
CONIC = slice(2, 5)  # xx, xy, yy of the inverse covariance
OPACITY = 5
RGB = slice(6, 9)
DEPTH = 9
RGB_DEPTH = slice(6, 10)
RADII = slice(10, 12)  # half the bounding box in pixels; zero for a splat that is not seen
ABS_MEAN = RADII

# gsplat's constants, which every renderer here shares.
NEAR_PLANE = 0.01
DILATION = 0.3
MIN_ALPHA = 1 / 255
MAX_ALPHA = 0.999
MIN_TRANSMITTANCE = 1e-4

# Splats that get no more light than this are hidden: together they add at most a level in 255.
HIDDEN_TRANSMITTANCE = 1 / 255


class Rendering(NamedTuple):
    """Blended splats with no background behind them, or the gradient of a loss on them."""

    rgb: Tensor  # [H, W, 3], premultiplied by alpha
    alpha: Tensor  # [H, W]
    depth: Tensor | None = None  # [H, W], premultiplied by alpha


class Weighing(NamedTuple):
    """Asks a pullback to also sum each splat's blending weight times one or two maps."""

    maps: Tensor  # [H, W, C]
    into: Tensor  # [M, 2], to add to the first C columns of

    def add(self, rows: Tensor, sums: Tensor) -> None:
        """`sums [K, C]` for the screen splats `rows [K]`."""
        self.into[:, : sums.shape[1]].index_add_(0, rows, sums)


class Pullback(Protocol):
    def __call__(self, grad: Rendering, into: Tensor, weighing: Weighing | None = None) -> None:
        """Add what the rendering's gradient implies to the screen gradients `into [M, 12]`."""


class Blend(NamedTuple):
    rendering: Rendering
    pullback: Pullback


class Channels(NamedTuple):
    """What a rasterizer computes beyond colour, alpha and their plain gradients."""

    depth: bool = False
    absgrad: bool = False


def touching(splats: Tensor, box: Box) -> Tensor:
    """The rows `[K]` of screen splats `[M, 12]` whose bounding box meets `box`."""
    low, high = splats[:, MEAN] - splats[:, RADII], splats[:, MEAN] + splats[:, RADII]
    meets_x = (high[:, 0] > box.x0) & (low[:, 0] < box.x1)
    meets_y = (high[:, 1] > box.y0) & (low[:, 1] < box.y1)
    return (meets_x & meets_y & (splats[:, RADII.start] > 0)).nonzero()[:, 0]


def check_rows(splats: Tensor, rows: int | None = None) -> None:
    """Kernels trust these shapes."""
    if splats.shape[1:] != (COLUMNS,) or rows not in (None, splats.shape[0]):
        wanted = f"[{'M' if rows is None else rows}, {COLUMNS}]"
        raise ValueError(f"screen splats must be {wanted}, not {list(splats.shape)}")
