"""Moving pixels to the device, ahead of their use."""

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
        self._is_copying = False
        if device.type == "cuda":
            self._compute = torch.cuda.current_stream(device)
            self._stream, self._copied = _copy_stream(device)
        self._ahead = self._start_next()

    def __iter__(self) -> "Uploads":
        return self

    def __next__(self) -> Pixels:
        pixels = self._ahead
        if pixels is None:
            raise StopIteration
        if self._is_copying:
            self._copied.wait(self._compute)
        self._ahead = self._start_next()
        return pixels.map(Tensor.contiguous)

    def _start_next(self) -> Pixels | None:
        tile = next(self._tiles, None)
        if tile is None:
            return None
        self._is_copying = tile.pixels.rgb.device.type != self._device.type
        if not self._is_copying:
            return tile.pixels
        with self._stream, stage("copy"):
            pixels = tile.pixels.map(self._upload)
        self._copied.record(self._stream)
        return pixels

    def _upload(self, layer: Tensor) -> Tensor:
        uploaded = layer.contiguous().to(self._device, non_blocking=True)
        uploaded.record_stream(self._compute)
        return uploaded


class PhotoSlot:
    """A fixed place on the device for one photo after another, where a CUDA graph finds it."""

    def __init__(self, like: Pixels, device: torch.device) -> None:
        self.pixels = like.map(lambda layer: layer.new_empty(layer.shape, device=device))
        self._device = device
        self._landing: Pixels | None = None

    def load(self, pixels: Pixels) -> None:
        """In the order of the current stream. An upload overlaps the work that is queued there."""
        if pixels.rgb.device.type == self._device.type:
            _copy(pixels, self.pixels)
            return
        compute, stream = torch.cuda.current_stream(self._device), _copy_stream(self._device)[0]
        if self._landing is None:
            self._landing, self._emptied = self.pixels.map(torch.empty_like), compute.record_event()
        stream.wait_event(self._emptied)
        with stream, stage("copy"):
            _copy(pixels, self._landing)
        compute.wait_stream(stream)
        _copy(self._landing, self.pixels)
        self._emptied.record(compute)


def _copy(pixels: Pixels, into: Pixels) -> None:
    for source, target in zip(pixels, into, strict=True):
        if source is not None and target is not None:
            target.copy_(source, non_blocking=True)
