"""Summing a step's gradients over the ranks, in one message."""

from collections.abc import Sequence

import torch
from torch import Tensor

from splatlab.distributed.ranks import Ranks
from splatlab.ops import screen
from splatlab.ops.screen import Channels
from splatlab.splats.backend import Projection


def exchange(
    ranks: Ranks,
    projection: Projection,
    channels: Channels,
    weighed: Sequence[Tensor],
    dense: Sequence[Tensor],
) -> None:
    """Sum the screen gradients, each view's `weighed [M, 2]` if any, and `dense`, in place.

    Every rank has projected the same splats, so which rows are visible need not be sent.
    """
    spans = [slice(0, (screen.RGB_DEPTH if channels.depth else screen.RGB).stop)]
    if channels.absgrad:
        spans.append(screen.ABS_MEAN)
    sparse: list[tuple[Tensor, Tensor]] = []
    for view, (splats, grads) in enumerate(zip(projection.splats, projection.grads, strict=True)):
        visible = (splats[:, screen.RADII.start] > 0).nonzero()[:, 0]
        sparse += [(grads[:, span], visible) for span in spans]
        sparse += [(sums, visible) for sums in weighed[view : view + 1]]

    shapes = [(len(rows), table.shape[1]) for table, rows in sparse]
    sizes = [rows * columns for rows, columns in shapes] + [tensor.numel() for tensor in dense]
    message = projection.grads[0].new_empty(sum(sizes))
    pieces = message.split(sizes)
    packed = [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=False)]
    whole = list(zip(dense, pieces[len(sparse) :], strict=True))

    for (table, rows), values in zip(sparse, packed, strict=True):
        torch.index_select(table, 0, rows, out=values)
    for tensor, values in whole:
        values.copy_(tensor.flatten())
    ranks.all_reduce(message)
    for (table, rows), values in zip(sparse, packed, strict=True):
        table.index_copy_(0, rows, values)
    for tensor, values in whole:
        tensor.copy_(values.view_as(tensor))
