"""Our binning: for each 16×16 bin of a tile, the splats that reach it, from front to back.

Unlike gsplat's it tests a splat's ellipse and not its bounding box, sorts each bin on its own,
and waits for the GPU once for a group of tiles, or never. Its reference is in `blend.py`.
"""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from splatlab.errors import require
from splatlab.geometry.camera import Box
from splatlab.ops import staged
from splatlab.ops.kernel import Kernel
from splatlab.ops.screen import check_rows

BIN = 16

_THREADS, _SCAN_THREADS, _SORT_THREADS = 256, 1024, 256
_GROUP = 16  # tiles counted together; each costs 12 bytes for 32 splats
_MOST_LARGE_BLOCKS = 1024
_COUNT = Kernel("binning.cu", "bin_count")
_COUNT_LARGE = Kernel("binning.cu", "bin_count_large")
_ENDS = Kernel("binning.cu", "bin_ends")
_SCATTER = Kernel("binning.cu", "bin_scatter")
_SORT = Kernel("bin_sort.cu", "bin_sort")
_PACK = Kernel("packed_tile.cu", "pack_tile")
_ADD_PACKED = Kernel("packed_tile.cu", "add_packed")


class LargeSplats(NamedTuple):
    """Those that cover many bins, which so many `blocks` share out."""

    rows: Tensor  # [M] int32, of which the first `length` count
    length: Tensor  # [1] int32

    @property
    def blocks(self) -> int:
        return min(_blocks(2 * self.rows.shape[0]), _MOST_LARGE_BLOCKS)


class CountedTile(NamedTuple):
    """A tile that can be sorted, once. See `bin_count` for the tensors."""

    box: Box
    overlaps: int
    touching: int  # splats
    base: int
    large: LargeSplats
    counts: Tensor
    ends: Tensor
    marks: Tensor
    mark_ends: Tensor
    # [1] int32. With it, `overlaps` is only a bound, and the tile cannot be packed.
    true_overlaps: Tensor | None = None

    @property
    def total(self) -> int | Tensor:
        return self.overlaps if self.true_overlaps is None else self.true_overlaps

    @property
    def mark_sums(self) -> tuple[Tensor, Tensor, int]:
        return self.marks, self.mark_ends, self.base + self.overlaps


class SortedTile(NamedTuple):
    tile: CountedTile
    starts: Tensor  # [1, rows, columns] int32: where each bin begins in `order`
    order: Tensor  # [overlaps] int32


def bin_counts(box: Box) -> tuple[int, int]:
    """Columns and rows of bins."""
    return -(-box.width // BIN), -(-box.height // BIN)


def count(splats: Tensor, boxes: Sequence[Box]) -> list[Callable[[], CountedTile]]:
    """For each box, a call that counts its overlaps with screen splats `[M, 12]`."""
    check_rows(splats)
    latest: dict[int, list[CountedTile]] = {}

    def counted(index: int) -> CountedTile:
        first = index - index % _GROUP
        if first not in latest:
            latest.clear()
            latest[first] = _count_group(splats, tuple(boxes[first : first + _GROUP]))
        return latest[first][index - first]

    return [partial(counted, index) for index in range(len(boxes))]


def count_within(
    splats: Tensor,
    boxes: Sequence[Box],
    capacity: staged.Capacity,
    length: Tensor | None = None,  # [1] int32: the rows after so many are unwritten
) -> list[CountedTile]:
    """As `count`, but the host never waits. A tile that exceeds the capacity comes out empty."""
    check_rows(splats)
    tiles = []
    for first in range(0, len(boxes), _GROUP):
        group = boxes[first : first + _GROUP]
        counts, marks, large, bins = _launch_count(splats, length, group, counts_marks=False)
        ends = torch.empty_like(counts)
        _ENDS(len(group), _SCAN_THREADS, counts, bins, capacity.size, ends, capacity.needed)
        for box, own, own_ends, own_marks in zip(group, counts, ends, marks, strict=True):
            tensors = (own, own_ends, own_marks, own_ends[bins:], own_ends[bins - 1 :])
            tiles.append(CountedTile(box, capacity.size, 0, 0, large, *tensors))
    return tiles


def sort(splats: Tensor, tile: CountedTile, packed: bool = False) -> SortedTile:
    """The order holds rows of `splats` or, if `packed`, places among those that touch the tile."""
    result, keys = sort_buffers(tile)
    sort_into(splats, result, keys, packed)
    return result


def sort_buffers(tile: CountedTile) -> tuple[SortedTile, Tensor]:
    """The result, unfilled, and the keys `[overlaps]` that sorting works in."""
    columns, rows = bin_counts(tile.box)
    keys = tile.ends.new_empty(tile.overlaps, dtype=torch.int64)
    starts, order = tile.ends.new_empty(1, rows, columns), tile.ends.new_empty(tile.overlaps)
    return SortedTile(tile, starts, order), keys


def sort_into(splats: Tensor, result: SortedTile, keys: Tensor, packed: bool) -> None:
    tile, starts, order = result
    words, sums = tile.marks.shape[0], (tile.ends, tile.base)
    marked = (splats, words, tile.marks, *tile.large, tile.large.blocks)
    blocks = tile.large.blocks + _blocks(32 * words)
    total = staged.argument(staged.INT, tile.total)
    _SCATTER(blocks, _THREADS, *marked, *tile.box, *sums, total, tile.counts, keys)
    marks = tile.mark_sums if packed else (None, None, 0)
    _SORT(starts.numel(), _SORT_THREADS, keys, *sums, *marks, starts, order)


def pack(splats: Tensor, tile: CountedTile, with_depth: bool) -> tuple[Tensor, ...]:
    """Rows `[K]`, means from the corner, conics, colours and opacities of a tile's splats."""
    size, channels, words = tile.touching, 3 + with_depth, tile.marks.shape[0]
    shapes = [(size, 2), (size, 3), (size, channels), (size,)]
    outputs = (tile.ends.new_empty(size), *map(splats.new_empty, shapes))
    corner = tile.box[:2]
    _PACK(
        _blocks(32 * words), _THREADS, splats, words, *tile.mark_sums, *corner, channels, *outputs
    )
    return outputs


def add_packed(rows: Tensor, grads: Sequence[Tensor | None], channels: int, into: Tensor) -> None:
    """Add gradients of (absolute means, means, conics, colours, opacities) to `into [M, 12]`."""
    _ADD_PACKED(_blocks(rows.shape[0]), _THREADS, rows, rows.shape[0], channels, *grads, into)


def _count_group(splats: Tensor, boxes: tuple[Box, ...]) -> list[CountedTile]:
    counts, marks, large, bins = _launch_count(splats, None, boxes, counts_marks=True)
    words = marks.shape[1]
    ends = counts.view(-1).cumsum(0, dtype=torch.int32).view_as(counts)
    # The GPU stands idle from the end of the wait to the next launch, so slice first.
    by_tile = list(zip(*map(Tensor.unbind, (counts, ends, marks, ends[:, bins:])), strict=True))
    totals = ends[:, bins - 1 :: max(words, 1)].tolist()  # after the bins, and after the marks

    tiles, base = [], 0
    for box, total, tensors in zip(boxes, totals, by_tile, strict=True):
        if not base <= total[0] <= total[-1]:  # the sum, which runs on over the tiles, has wrapped
            require(len(boxes) > 1, "Too many overlaps to sort: raise data.grid.")
            return [tile for box in boxes for tile in _count_group(splats, (box,))]
        tiles.append(CountedTile(box, total[0] - base, total[-1] - total[0], base, large, *tensors))
        base = total[-1]
    return tiles


def _launch_count(
    splats: Tensor, length: Tensor | None, boxes: Sequence[Box], counts_marks: bool
) -> tuple[Tensor, Tensor, LargeSplats, int]:
    """The counts, the marks and the list of `bin_count`, and the most bins that a box has."""
    bins = max(columns * rows for columns, rows in map(bin_counts, boxes))
    rows, tiles = splats.shape[0], len(boxes)
    words = -(-rows // 32)
    stride = bins + words * counts_marks
    zeros = splats.new_zeros(tiles * stride + 1, dtype=torch.int32)
    counts, marks = zeros[:-1].view(tiles, stride), zeros.new_empty(tiles, words)
    large = LargeSplats(zeros.new_empty(rows), zeros[-1:])
    table = b"".join(struct.pack("4i", *box) for box in boxes).ljust(16 * _GROUP, b"\0")
    sizes = (tiles, bins, words, stride)
    _COUNT(_blocks(rows), _THREADS, splats, rows, length, table, *sizes, counts, marks, *large)
    _COUNT_LARGE((large.blocks, tiles), _THREADS, splats, *large, table, stride, counts)
    return counts, marks, large, bins


def _blocks(threads: int) -> int:
    return -(-threads // _THREADS)
