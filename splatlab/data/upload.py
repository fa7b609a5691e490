"""Moving tiles to the device, one ahead of the one in use."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

from splatlab.data.pixels import Pixels
from splatlab.data.tiles import Tile
from splatlab.ops.stages import stage
from splatlab.ops.streams import side_stream


@cache
def _copy_stream(device: torch.device) -> tuple["torch.cuda.Stream", "torch.cuda.Event"]:
    return side_stream(device, "tiles"), torch.cuda.Event()


class Uploads:
    """Yields each tile's pixels on `device`. The first copy starts at once, on a side stream."""

    def __init__(self, tiles: Iterable[Tile], device: torch.device) -> None:
        self._tiles = iter(tiles)
        self._device = device
        self._on_gpu = device.type == "cuda"
        if self._on_gpu:
            self._compute = torch.cuda.current_stream(device)
            self._stream, self._copied = _copy_stream(device)
        self._ahead = self._start_next()

    def __iter__(self) -> "Uploads":
        return self

    def __next__(self) -> Pixels:
        pixels = self._ahead
        if pixels is None:
            raise StopIteration
        if self._on_gpu:
            self._copied.wait(self._compute)
        self._ahead = self._start_next()
        return pixels

    def _start_next(self) -> Pixels | None:
        tile = next(self._tiles, None)
        if tile is None:
            return None
        if not self._on_gpu:
            return tile.pixels.map(Tensor.contiguous)
        with self._stream, stage("copy"):
            pixels = tile.pixels.map(self._upload)
        self._copied.record(self._stream)
        return pixels

    def _upload(self, layer: Tensor) -> Tensor:
        uploaded = layer.contiguous().to(self._device, non_blocking=True)
        uploaded.record_stream(self._compute)
        return uploaded
