"""Work on many photos at once. Threads do, since Pillow and OpenCV release the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 16  # each holds a few copies of a photo


def photo_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_THREADS)


def map_photos(work: Callable[[Item], Result], items: Sequence[Item], label: str) -> list[Result]:
    """Results in order, with a progress bar on a terminal if they take more than a moment."""
    pool = ThreadPoolExecutor(photo_threads())
    try:
        results = pool.map(work, items)
        bar = tqdm(results, label, len(items), unit="photo", leave=False, delay=1, disable=None)
        return list(bar)
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the whole queue
