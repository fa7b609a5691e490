"""Bounding torch's cache of GPU memory, which a step whose buffers vary in size would inflate."""

import torch

_SPARE_SHARE = 0.5  # of the most that was ever allocated
_LEAST_SPARE_BYTES = 256 * 2**20


def trim_cache(device: torch.device) -> None:
    """Empty the cache if it has grown well beyond any step's need.

    Whenever a buffer is larger than ever before, torch reserves a new block and keeps the old one.
    """
    if device.type != "cuda":
        return
    needed = torch.cuda.max_memory_allocated(device)
    if torch.cuda.memory_reserved(device) > needed + max(_SPARE_SHARE * needed, _LEAST_SPARE_BYTES):
        torch.cuda.empty_cache()
