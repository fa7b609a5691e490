"""Front-to-back alpha blending in plain torch, equal to gsplat's within rounding.

The image is cut into small bins. Each (splat, bin) pair that overlaps is one row of a dense
`[pairs, pixels of a bin]` table, so the cost follows the overlaps and not splats × pixels.
"""

import torch
from torch import Tensor

from splatlab.geometry.camera import Box
from splatlab.ops import screen
from splatlab.ops.screen import Blend, Channels, Rendering

BIN = 4


def blend(splats: Tensor, box: Box, channels: Channels) -> Blend:
    """Render the pixels in `box` from screen splats `[M, 12]`."""
    columns, rows = -(-box.width // BIN), -(-box.height // BIN)
    ids, bins = _overlaps(splats, box, columns, rows)
    sizes = torch.bincount(bins, minlength=columns * rows)
    ends = sizes.cumsum(0)
    first, last = (ends - sizes)[bins], ends[bins] - 1

    pairs = splats.index_select(0, ids)
    x, y, xx, xy, yy, opacity = pairs[:, :6, None].unbind(1)
    inside = torch.arange(BIN * BIN, device=splats.device)
    dx = (x - (bins % columns * BIN + box.x0 + 0.5)[:, None]) - (inside % BIN).to(x.dtype)
    dy = (y - (bins // columns * BIN + box.y0 + 0.5)[:, None]) - (inside // BIN).to(y.dtype)
    slope_x, slope_y = torch.addcmul(xx * dx, xy, dy), torch.addcmul(yy * dy, xy, dx)
    distance = torch.addcmul(slope_x * dx, slope_y, dy)
    # The cap keeps exp() away from denormals, which are slow.
    raw_alpha = distance.clamp(max=40).mul_(-0.5).exp_().mul_(opacity)
    alpha = raw_alpha.clamp(max=screen.MAX_ALPHA).mul_(raw_alpha >= screen.MIN_ALPHA)

    remaining = _running_sums(torch.log1p(-alpha), first).clamp_(min=-20).exp_()
    odds = (alpha / (1 - alpha)).mul_(remaining > screen.MIN_TRANSMITTANCE)
    weights = odds * remaining

    values = pairs[:, screen.RGB_DEPTH if channels.depth else screen.RGB]
    values = torch.cat([values, torch.ones_like(opacity)], 1)
    binned = splats.new_zeros(columns * rows, values.shape[1], BIN * BIN)
    binned.index_add_(0, bins, values[:, :, None] * weights[:, None, :])
    image = binned.view(rows, columns, -1, BIN, BIN).permute(0, 3, 1, 4, 2)
    image = image.reshape(rows * BIN, columns * BIN, -1)[: box.height, : box.width]

    def pullback(grad: Rendering, into: Tensor) -> None:
        padded = splats.new_zeros(rows * BIN, columns * BIN, values.shape[1])
        d_image = padded[: box.height, : box.width]
        d_image[..., :3], d_image[..., -1] = grad.rgb, grad.alpha
        if grad.depth is not None:
            d_image[..., 3] = grad.depth
        d_binned = padded.view(rows, BIN, columns, BIN, -1).permute(0, 2, 4, 1, 3)
        d_pixels = d_binned.reshape(binned.shape).index_select(0, bins)

        gains = (d_pixels * values[:, :, None]).sum(1).mul_(weights)
        so_far = _running_sums(gains, first)
        behind = so_far.index_select(0, last).sub_(so_far)
        d_log_alpha = gains.addcmul_(behind, odds, value=-1).mul_(raw_alpha <= screen.MAX_ALPHA)

        d_x, d_y = d_log_alpha * slope_x, d_log_alpha * slope_y
        along_x = d_log_alpha * dx
        d_pairs = torch.zeros_like(pairs)
        d_pairs[:, 0], d_pairs[:, 1] = -d_x.sum(1), -d_y.sum(1)
        d_pairs[:, 2] = -0.5 * (along_x * dx).sum(1)
        d_pairs[:, 3] = -(along_x * dy).sum(1)
        d_pairs[:, 4] = -0.5 * (d_log_alpha * dy * dy).sum(1)
        d_pairs[:, screen.OPACITY] = d_log_alpha.sum(1) / opacity[:, 0]
        d_values = d_pixels.mul_(weights[:, None, :]).sum(2)[:, :-1]
        d_pairs[:, screen.RGB_DEPTH if channels.depth else screen.RGB] = d_values
        if channels.absgrad:
            d_pairs[:, screen.ABS_MEAN] = torch.stack([d_x.abs().sum(1), d_y.abs().sum(1)], 1)
        into.index_add_(0, ids, d_pairs)

    depth = image[..., 3] if channels.depth else None
    return Blend(Rendering(image[..., :3], image[..., -1], depth), pullback)


def _overlaps(splats: Tensor, box: Box, columns: int, rows: int) -> tuple[Tensor, Tensor]:
    """Splat and bin `[P]` of each overlap, sorted by bin and then front to back."""
    ids = screen.touching(splats, box)
    ids = ids[splats[ids, screen.DEPTH].argsort(stable=True)]
    near = splats.index_select(0, ids)
    centers = near[:, screen.MEAN] - near.new_tensor([box.x0, box.y0])
    # The radii are rounded up, and pixel centres lie half a pixel inside their bin.
    reach = near[:, screen.RADII] - 0.5
    limit = near.new_tensor([columns, rows])
    low = ((centers - reach) / BIN).floor().clamp_min(0).minimum(limit).long()
    span = ((centers + reach) / BIN).ceil().clamp_min(0).minimum(limit).long() - low

    counts = span[:, 0] * span[:, 1]
    owner = torch.repeat_interleave(counts)
    nth = torch.arange(len(owner), device=ids.device) - (counts.cumsum(0) - counts)[owner]
    width = span[owner, 0]
    bins = (low[:, 1] * columns + low[:, 0])[owner] + nth // width * columns + nth % width
    bins, order = bins.sort(stable=True)
    return ids[owner[order]], bins


def _running_sums(values: Tensor, first: Tensor) -> Tensor:
    """Inclusive sums down `values [P, K]` that restart at each row's `first [P]`."""
    # One sum over all bins, in float64 so that subtracting the earlier bins loses nothing.
    totals = values.new_zeros(len(values) + 1, values.shape[1], dtype=torch.float64)
    torch.cumsum(values, 0, dtype=torch.float64, out=totals[1:])
    return (totals[1:] - totals.index_select(0, first)).to(values.dtype)
