"""Small crops around the points where tiles meet, which outlive the full renders."""

from torch import Tensor

_HALF_SIDE = 64


def seam_crops(frame: Tensor, grid: int) -> dict[int, Tensor]:
    """Square crops of `frame [H, W, 3]`, by n, each centred on (W/n, H/n).

    Four tiles meet there in every grid that n divides. All runs take n = 2 and 3, whatever their
    grid, so that a tiled run can be shown beside an untiled one.
    """
    height, width = frame.shape[:2]
    own = next((n for n in range(2, grid + 1) if grid % n == 0), 2)
    crops = {}
    for n in sorted({2, 3, own}):
        x, y = round(width / n), round(height / n)
        half = min(_HALF_SIDE, x, y, width - x, height - y)
        crops[n] = frame[y - half : y + half, x - half : x + half]
    return crops
