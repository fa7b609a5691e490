"""What a suite of the op benchmark is given, and what it yields."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Setting:
    device: torch.device
    photo: Path | None
    quick: bool

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def sizes(self, *, gpu: Sequence[T], cpu: Sequence[T]) -> Sequence[T]:
        """This device's sizes; in a quick run, only the middle one."""
        sizes = gpu if self.on_gpu else cpu
        return [sizes[len(sizes) // 2]] if self.quick else sizes


@dataclass(frozen=True)
class Case:
    op: str  # also names the plot's file
    label: str
    floor_bytes: int  # what forward and backward together must read and write
    inputs: Callable[[], tuple]  # makes a fresh set of arguments
    variants: dict[str, Callable[..., object]]  # each runs forward and backward on such a set


def backward(output: Tensor, cotangent: Tensor | None, *leaves: Tensor) -> tuple[Tensor, ...]:
    """The leaves' gradients, without the extra pass that adds them to `.grad`."""
    return torch.autograd.grad(output, leaves, cotangent)
