"""Front-to-back alpha blending in plain torch, equal to gsplat's within rounding.

The image is cut into small bins. Each (splat, bin) pair that overlaps is one column of a dense
`[pixels of a bin, pairs]` table, so the cost follows the overlaps and not splats × pixels.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from splatlab.geometry.camera import Box
from splatlab.ops import screen
from splatlab.ops.screen import Blend, Channels, Rendering, Weighing

BIN = 4


def blend(splats: Tensor, box: Box, channels: Channels, skip_hidden: bool = False) -> Blend:
    """Render the pixels in `box` from screen splats `[M, 12]`.

    With `skip_hidden`, the pullback adds nothing for a splat in the pixels where it is hidden.
    """
    columns, rows = -(-box.width // BIN), -(-box.height // BIN)
    ids, bins = _overlaps(splats, box, columns, rows)
    sizes = torch.bincount(bins, minlength=columns * rows)
    ends = sizes.cumsum(0)
    bins = bins.expand(BIN * BIN, -1)

    pairs = splats.index_select(0, ids).T.contiguous()
    x, y, xx, xy, yy, opacity = pairs[:6]
    inside = torch.arange(BIN, device=splats.device, dtype=splats.dtype) + 0.5
    dx = (x - (bins[0] % columns * BIN + box.x0)) - inside[None, :, None]
    dy = (y - (bins[0] // columns * BIN + box.y0)) - inside[:, None, None]
    power = torch.addcmul(opacity.log() - 0.5 * xx * dx * dx, xy * dx, dy, value=-1)
    # The floors keep exp() away from denormals, which are slow.
    raw_alpha = power.sub_(0.5 * yy * dy * dy).clamp_(min=-20).exp_().flatten(0, 1)
    alpha = raw_alpha.clamp(max=screen.MAX_ALPHA).mul_(raw_alpha >= screen.MIN_ALPHA)
    clear = 1 - alpha
    remaining = _sums_since(clear.log(), ends - sizes, bins).clamp_(min=-20).exp_()
    odds = alpha.div_(clear).mul_(remaining > screen.MIN_TRANSMITTANCE)
    shows = remaining > screen.HIDDEN_TRANSMITTANCE * clear if skip_hidden else None
    weights = remaining.mul_(odds)

    blended = screen.RGB_DEPTH if channels.depth else screen.RGB
    values = pairs[blended]
    binned = splats.new_zeros(1 + len(values), BIN * BIN, rows * columns)
    binned[0].scatter_add_(1, bins, weights)
    for plane, value in zip(binned[1:], values, strict=True):
        plane.scatter_add_(1, bins, weights * value)
    image = binned.view(-1, BIN, BIN, rows, columns).permute(3, 1, 4, 2, 0)
    image = image.reshape(rows * BIN, columns * BIN, -1)[: box.height, : box.width]

    def weighted(layers: Tensor) -> Iterator[Tensor]:
        """For each layer of `[H, W, C]`, its values times the pairs' weights."""
        padded = F.pad(layers, (0, 0, 0, columns * BIN - box.width, 0, rows * BIN - box.height))
        planes = padded.view(rows, BIN, columns, BIN, -1).permute(4, 1, 3, 0, 2)
        return (plane.gather(1, bins).mul_(weights) for plane in planes.flatten(3).flatten(1, 2))

    def shown(terms: Tensor) -> Tensor:
        return terms if shows is None else terms * shows

    def pullback(grad: Rendering, into: Tensor, weighing: Weighing | None = None) -> None:
        if weighing is not None:
            sums = [shown(share).sum(0) for share in weighted(weighing.maps)]
            weighing.add(ids, torch.stack(sums, 1))
        d_layers = [grad.alpha[..., None], grad.rgb]
        if channels.depth:
            d_layers.append((0 * grad.alpha if grad.depth is None else grad.depth)[..., None])
        shares = weighted(torch.cat(d_layers, -1))

        d_pairs, gains = torch.zeros_like(pairs), next(shares)
        for d_value, value, share in zip(d_pairs[blended], values, shares, strict=True):
            torch.sum(shown(share), 0, out=d_value)
            gains.addcmul_(share, value)
        minus_behind = _sums_since(gains, ends, bins)
        d_power = gains.addcmul_(minus_behind, odds).mul_(raw_alpha <= screen.MAX_ALPHA)
        d_power = shown(d_power).unflatten(0, (BIN, BIN))

        by_dx, by_row = d_power.sum(0) * dx[0], d_power.sum(1)
        by_dy = by_row * dy[:, 0]
        sum_dx, sum_dy = by_dx.sum(0), by_dy.sum(0)
        d_pairs[0], d_pairs[1] = -(xx * sum_dx + xy * sum_dy), -(yy * sum_dy + xy * sum_dx)
        d_pairs[2], d_pairs[4] = -0.5 * (by_dx * dx[0]).sum(0), -0.5 * (by_dy * dy[:, 0]).sum(0)
        d_pairs[3] = -((d_power * dx).sum(1) * dy[:, 0]).sum(0)
        d_pairs[screen.OPACITY] = by_row.sum(0) / opacity
        if channels.absgrad:
            slopes = torch.stack([xx * dx + xy * dy, yy * dy + xy * dx])
            d_pairs[screen.ABS_MEAN] = slopes.mul_(d_power).abs_().sum((1, 2))
        into.T.index_add_(1, ids, d_pairs)

    depth = image[..., 4] if channels.depth else None
    return Blend(Rendering(image[..., 1:4], image[..., 0], depth), pullback)


def _overlaps(splats: Tensor, box: Box, columns: int, rows: int) -> tuple[Tensor, Tensor]:
    """Splat and bin `[P]` of each overlap, sorted by bin and then front to back."""
    ids = screen.touching(splats, box)
    ids = ids[splats[ids, screen.DEPTH].argsort(stable=True)]
    near = splats.index_select(0, ids)
    y, reach = near[:, 1] - box.y0, near[:, screen.RADII.start + 1]
    owner, row = _bins_between(y - reach, y + reach, rows)

    # In each row of bins, the stretch of the ellipse within which alpha reaches MIN_ALPHA.
    x, y, xx, xy, yy, opacity = near.index_select(0, owner)[:, :6].double().unbind(1)
    limit = 2 * (opacity / screen.MIN_ALPHA).log().clamp_min(0) + 0.01
    determinant = (xx * yy - xy * xy).clamp_min(1e-300)
    top = row * BIN + box.y0 + 0.5 - y
    edges = []
    for side in (-1, 1):
        dy = (-side * xy * (limit / (yy * determinant)).sqrt()).clamp(top, top + BIN - 1)
        half_chord = (limit * xx - determinant * dy * dy).clamp_min(0).sqrt()
        edges.append(x - box.x0 + (side * half_chord - xy * dy) / xx)
    stretch, column = _bins_between(edges[0], edges[1], columns)

    bins, order = (row.index_select(0, stretch) * columns + column).sort(stable=True)
    return ids[owner].index_select(0, stretch.index_select(0, order)), bins


def _bins_between(low: Tensor, high: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Which interval and which bin `[P]`, for each bin with a pixel centre in an interval `[K]`."""
    first = ((low + 0.5) / BIN).floor().nan_to_num(0).clamp(0, count).long()
    stop = ((high - 0.5) / BIN).ceil().nan_to_num(0).clamp(0, count).long()
    sizes = (stop - first).clamp_min(0)
    interval = torch.repeat_interleave(sizes)
    shift = (first + sizes - sizes.cumsum(0)).index_select(0, interval)
    return interval, torch.arange(len(interval), device=low.device) + shift


def _sums_since(values: Tensor, marks: Tensor, bins: Tensor) -> Tensor:
    """The running sum of `values [K, P]`, minus what it was before the pair `marks[bin]`."""
    # One sum over all bins, in float64 so that subtracting the earlier bins loses nothing.
    totals = values.to(torch.float64, copy=True).cumsum_(1)
    if totals.numel():
        totals -= (totals.index_select(1, (marks - 1).clamp_min(0)) * (marks > 0)).gather(1, bins)
    return totals.to(values.dtype)
