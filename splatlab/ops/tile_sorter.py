"""Bins a view's tiles in order, each beside the backward pass of the one before."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from splatlab.geometry.camera import Box
from splatlab.ops import binning
from splatlab.ops.binning import CountedTile, SortedTile
from splatlab.ops.streams import side_stream

# Below this, a sort takes the GPU less time than changing streams takes the host.
_LEAST_OVERLAPS_AHEAD = 400_000


class TileSorter:
    """One tile does not keep a GPU full: sorting waits on atomics, and blending on its longest bin.

    Buffers are allocated and freed on the current stream, so the allocator need not know of ours.
    """

    def __init__(self, splats: Tensor, boxes: Sequence[Box], packed: bool = False) -> None:
        self._splats, self._packed = splats, packed
        self._counts = binning.count(splats, boxes)
        self._ahead: dict[int, SortedTile] = {}

    def take(self, index: int) -> SortedTile:
        """Each tile can be taken once."""
        ahead = self._ahead.pop(index, None)
        return ahead or binning.sort(self._splats, self._counts[index](), self._packed)

    def sorting_after(self, index: int) -> AbstractContextManager[None]:
        """The next tile is sorted while the GPU does the work that this block launches."""
        if self._splats.is_cuda and index + 1 < len(self._counts):
            tile = self._counts[index + 1]()
            if tile.overlaps >= _LEAST_OVERLAPS_AHEAD and index + 1 not in self._ahead:
                return self._sorting_aside(index + 1, tile)
        return nullcontext()

    @contextmanager
    def _sorting_aside(self, index: int, tile: CountedTile) -> Iterator[None]:
        device = self._splats.device
        main, side = torch.cuda.current_stream(device), side_stream(device, "sort")
        result, keys = binning.sort_buffers(tile)
        side.wait_stream(main)
        try:
            with side:
                binning.sort_into(self._splats, result, keys, self._packed)
            self._ahead[index] = result
            yield
        finally:
            main.wait_stream(side)
