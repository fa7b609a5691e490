"""Our binning: for each 16×16 bin of a tile, the splats that reach it, from front to back.

Unlike gsplat's it tests a splat's ellipse and not its bounding box, sorts each bin on its own,
and waits for the GPU once for a group of tiles. Its reference is the binning in `blend.py`.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from splatlab.errors import require
from splatlab.geometry.camera import Box
from splatlab.ops.kernel import Kernel
from splatlab.ops.screen import check_rows

BIN = 16

_THREADS, _SORT_THREADS = 256, 512
_GROUP = 16  # tiles counted together; each costs 12 bytes for 32 splats
_COUNT = Kernel("binning.cu", "bin_count")
_SCATTER = Kernel("binning.cu", "bin_scatter")
_SORT = Kernel("binning.cu", "bin_sort")
_PACK = Kernel("packed_tile.cu", "pack_tile")
_ADD_PACKED = Kernel("packed_tile.cu", "add_packed")


class CountedTile(NamedTuple):
    """A tile that can be sorted, once. See `bin_count` for the tensors."""

    box: Box
    overlaps: int
    touching: int  # splats
    base: int
    counts: Tensor
    ends: Tensor
    marks: Tensor
    mark_ends: Tensor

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
    marked = (splats, words, tile.marks)
    _SCATTER(_blocks(32 * words), _THREADS, *marked, *tile.box, *sums, tile.counts, keys)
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
    on_device, bins = _box_table(boxes, splats.device)
    rows = splats.shape[0]
    words = -(-rows // 32)
    counts, marks = (
        on_device.new_zeros(len(boxes), bins + words),
        on_device.new_empty(len(boxes), words),
    )
    _COUNT(_blocks(rows), _THREADS, splats, rows, on_device, len(boxes), bins, words, counts, marks)
    ends = counts.view(-1).cumsum(0, dtype=torch.int32).view_as(counts)
    # The GPU stands idle from the end of the wait to the next launch, so slice first.
    by_tile = list(zip(*map(Tensor.unbind, (counts, ends, marks, ends[:, bins:])), strict=True))
    totals = ends[:, bins - 1 :: max(words, 1)].tolist()  # after the bins, and after the marks

    tiles, base = [], 0
    for box, total, tensors in zip(boxes, totals, by_tile, strict=True):
        if not base <= total[0] <= total[-1]:  # the sum, which runs on over the tiles, has wrapped
            require(len(boxes) > 1, "Too many overlaps to sort: raise data.grid.")
            return [tile for box in boxes for tile in _count_group(splats, (box,))]
        tiles.append(CountedTile(box, total[0] - base, total[-1] - total[0], base, *tensors))
        base = total[-1]
    return tiles


@lru_cache(maxsize=1024)  # an upload each step would wait for the GPU
def _box_table(boxes: tuple[Box, ...], device: torch.device) -> tuple[Tensor, int]:
    bins = max(columns * rows for columns, rows in map(bin_counts, boxes))
    return torch.tensor(boxes, dtype=torch.int32, device=device), bins


def _blocks(threads: int) -> int:
    return -(-threads // _THREADS)
