"""What a CUDA graph needs in device memory: each step's parameters, and the sizes it asks for."""

from collections.abc import Sequence
from struct import Struct
from typing import NamedTuple

import torch
from torch import Tensor

from splatlab.ops.kernel import Kernel

INT, FLOAT = Struct("i"), Struct("f")

_ADDRESS = Struct("P")
_WORDS = 128  # as in csrc/staging.cu
_STORE = Kernel("staging.cu", "store_words")


def argument(layout: Struct, values: Sequence[float] | float | Tensor) -> bytes:
    """A kernel's `Staged<T>`: the values themselves, or the device memory that will hold them."""
    if not isinstance(values, Tensor):
        values = values if isinstance(values, Sequence) else [values]
        return _ADDRESS.pack(0) + layout.pack(*values)
    if values.nbytes != layout.size or not values.is_contiguous():
        raise ValueError(f"a staged argument takes {layout.size} bytes, not {values.nbytes}")
    return _ADDRESS.pack(values.data_ptr()) + bytes(layout.size)


class StepParameters:
    """Device memory for sections of bytes, which keep their lengths from step to step."""

    def __init__(self, example: Sequence[bytes], device: torch.device) -> None:
        self._lengths = [len(section) for section in example]
        sizes = [len(_aligned(section)) // 4 for section in example]
        self._words = torch.empty(sum(sizes), dtype=torch.int32, device=device)
        parts = zip(self._words.split(sizes), self._lengths, strict=True)
        self.sections = [words[: length // 4] for words, length in parts]  # int32

    def store(self, sections: Sequence[bytes]) -> None:
        """In the order of the current stream, and without waiting for it."""
        if [len(section) for section in sections] != self._lengths:
            raise ValueError("a step's parameters must have the lengths that were recorded")
        data = b"".join(map(_aligned, sections))
        for start in range(0, len(data), 4 * _WORDS):
            words = data[start : start + 4 * _WORDS].ljust(4 * _WORDS, b"\0")
            _STORE(1, _WORDS, words, start // 4, len(data) // 4, self._words)


class Capacity(NamedTuple):
    """The length of a buffer whose true count only the device knows.

    A kernel stays within `size`, and raises `needed` to the count. If that is more, the step
    is void.
    """

    size: int
    needed: Tensor  # [1] int32


def _aligned(section: bytes) -> bytes:
    return section + bytes(-len(section) % 16)
