"""Sending screen splats to the ranks whose tiles they touch, and their gradients back."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from splatlab.distributed.ranks import Ranks
from splatlab.geometry.camera import Box
from splatlab.ops import screen
from splatlab.ops.screen import Channels
from splatlab.splats.backend import Projection

_ROW_TYPES = {torch.float32: torch.int32, torch.float64: torch.int64}


class Routed:
    """The screen splats `[K, 12]` that all ranks have for this rank's boxes of one view.

    They are in the order of one device, which decides between splats of equal depth. Make and use
    it within `ranks.sharing_out_of_memory()`.
    """

    def __init__(
        self,
        ranks: Ranks,
        splats: Tensor,  # [M, 12], of this rank's shard
        rows: Tensor | None,  # [M]: the local rows that they show; None means all
        boxes: Sequence[Sequence[Box]],  # of each rank
    ) -> None:
        self._ranks = ranks
        self._sent, self._counts = _destinations(splats, boxes)
        row_type = _ROW_TYPES[splats.dtype]
        message = splats.new_empty(len(self._sent), screen.COLUMNS + 1)
        message[:, :-1] = splats.index_select(0, self._sent)
        message.view(row_type)[:, -1] = self._sent if rows is None else rows[self._sent]
        self._expected = ranks.announce(self._counts)
        received = splats.new_empty(sum(self._expected), screen.COLUMNS + 1)
        ranks.announce()
        ranks.all_to_all(message, self._counts, received, self._expected)
        del message
        self._order = received.view(row_type)[:, -1].argsort(stable=True)
        self.splats = received[:, :-1].index_select(0, self._order)

    def send_back(self, values: Sequence[Tensor], into: Sequence[Tensor]) -> None:
        """Add each of `values [K, C]` to its `into [M, C]`, on the ranks that hold the splats."""
        widths = [table.shape[1] for table in values]
        message = values[0].new_empty(len(self._order), sum(widths))
        for columns, table in zip(message.split(widths, 1), values, strict=True):
            columns.index_copy_(0, self._order, table)
        received = message.new_empty(len(self._sent), sum(widths))
        self._ranks.announce()
        self._ranks.all_to_all(message, self._expected, received, self._counts)
        # A rank at a time: no row repeats within one, so the sums round the same way in every run.
        parts = zip(self._sent.split(self._counts), received.split(self._counts), strict=True)
        for rows, part in parts:
            for columns, table in zip(part.split(widths, 1), into, strict=True):
                table.index_add_(0, rows, columns)


class Exchange:
    """Stands in for a step's projection while this rank differentiates its tiles."""

    def __init__(
        self,
        ranks: Ranks,
        projection: Projection,
        weighed: Sequence[Tensor],  # if the step weighs splats, each view's [M, 2]
        boxes: Sequence[Sequence[Box]],  # of each view
    ) -> None:
        self._projection, self._weighed = projection, weighed
        by_view = zip(*(ranks.shares(boxes, rank) for rank in range(ranks.size)), strict=True)
        views = zip(projection.splats, projection.rows, by_view, strict=True)
        self._views = [Routed(ranks, *view) for view in views]
        self.splats = [view.splats for view in self._views]
        self.grads = [torch.zeros_like(splats) for splats in self.splats]
        self.weighed = [splats.new_zeros(len(splats), 2) for splats in self.splats if weighed]

    def send_back(self, channels: Channels) -> None:
        """Complete the projection's gradients and weights."""
        spans = [slice(0, (screen.RGB_DEPTH if channels.depth else screen.RGB).stop)]
        if channels.absgrad:
            spans.append(screen.ABS_MEAN)
        sides = ((self.grads, self.weighed), (self._projection.grads, self._weighed))
        for slot, view in enumerate(self._views):
            values, into = (
                [*(grads[slot][:, span] for span in spans), *weighed[slot : slot + 1]]
                for grads, weighed in sides
            )
            view.send_back(values, into)


def _destinations(splats: Tensor, boxes: Sequence[Sequence[Box]]) -> tuple[Tensor, list[int]]:
    """The rows of `splats` that touch each rank's boxes, rank after rank, and how many each has."""
    visible = (splats[:, screen.RADII.start] > 0).nonzero()[:, 0]
    means, radii = splats[:, screen.MEAN][visible], splats[:, screen.RADII][visible]
    low, high = means - radii, means.add_(radii)

    @cache  # the boxes of a grid share their sides
    def meets(axis: int, start: int, stop: int) -> Tensor:
        return (high[:, axis] > start) & (low[:, axis] < stop)

    rows = []
    for own in boxes:
        touches = torch.zeros_like(visible, dtype=torch.bool)
        for box in own:
            touches |= meets(0, box.x0, box.x1) & meets(1, box.y0, box.y1)
        rows.append(visible[touches])
    return torch.cat(rows), [len(each) for each in rows]
