"""Moving tiles to the device, one ahead of the one in use."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

from splatlab.data.pixels import Pixels
from splatlab.data.tiles import Tile
from splatlab.ops.stages import stage


@cache
def _copy_stream(device: torch.device) -> "torch.cuda.Stream":
    return torch.cuda.Stream(device)


class Uploads:
    """Yields each tile's pixels on `device`. The first copy starts at once, on a side stream."""

    def __init__(self, tiles: Iterable[Tile], device: torch.device) -> None:
        self._tiles = iter(tiles)
        self._device = device
        self._stream = _copy_stream(device) if device.type == "cuda" else None
        self._ahead = self._start_next()

    def __iter__(self) -> "Uploads":
        return self

    def __next__(self) -> Pixels:
        pixels = self._ahead
        if pixels is None:
            raise StopIteration
        if self._stream is not None:
            compute = torch.cuda.current_stream(self._device)
            compute.wait_stream(self._stream)
            for layer in pixels:
                if layer is not None:
                    layer.record_stream(compute)
        self._ahead = self._start_next()
        return pixels

    def _start_next(self) -> Pixels | None:
        tile = next(self._tiles, None)
        if tile is None:
            return None
        if self._stream is None:
            return tile.pixels.map(Tensor.contiguous)
        with self._stream, stage("copy"):
            return tile.pixels.map(lambda x: x.contiguous().to(self._device, non_blocking=True))
