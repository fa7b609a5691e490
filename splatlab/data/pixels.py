"""The decoded layers of a photo, or of a crop of one."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Pixels(NamedTuple):
    rgb: Tensor  # [H, W, 3] uint8, not premultiplied
    alpha: Tensor | None = None  # [H, W] uint8; 0 is empty space, where the background shows
    mask: Tensor | None = None  # [H, W] bool; False is ignored by losses and scores
    depth: Tensor | None = None  # [H, W] float32, along z in training units; 0 is unknown

    def map(self, function: Callable[[Tensor], Tensor]) -> "Pixels":
        extras = (None if layer is None else function(layer) for layer in self[1:])
        return Pixels(function(self.rgb), *extras)
