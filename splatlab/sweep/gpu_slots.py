"""Sharing out one machine's GPUs among joblib's worker processes."""

import os
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from splatlab.errors import SplatlabError


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    if named is None:
        return [str(index) for index in range(torch.cuda.device_count())]
    return [name for name in named.replace(" ", "").split(",") if name not in ("", "-1")]


@cache
def claim_gpu(sweep: Path, gpus: tuple[str, ...]) -> FileLock:
    """Keep this process to a GPU that no other has. Call it before CUDA starts.

    CUDA reads the variable only once, so the cache holds the lock until the process ends.
    """
    for index, gpu in enumerate(gpus):
        lock = FileLock(sweep / f".gpu-{index}.lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            continue
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        return lock
    raise SplatlabError(f"Other workers of {sweep} hold all {len(gpus)} GPUs.")
