"""CUDA streams for work beside the step's."""

from functools import cache

import torch


@cache
def side_stream(device: torch.device, purpose: str) -> "torch.cuda.Stream":
    """Always the same for a purpose, since torch reuses freed memory only on its own stream."""
    return torch.cuda.Stream(device)
