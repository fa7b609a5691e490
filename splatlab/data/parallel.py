"""Work on many photos at once. Threads do, since Pillow and OpenCV release the GIL."""

import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from tqdm import tqdm

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 16  # each holds a few copies of a photo
_bar = partial(tqdm, unit="photo", leave=False, delay=1)


def photo_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_THREADS)


def map_photos(work: Callable[[Item], Result], items: Sequence[Item], label: str) -> list[Result]:
    """Results in order, with a progress bar on a terminal if they take more than a moment."""
    is_muted = not log.isEnabledFor(logging.WARNING)  # such as a rank other than the first
    pool = ThreadPoolExecutor(photo_threads())
    try:
        results = pool.map(work, items)
        return list(_bar(results, label, len(items), disable=is_muted or None))
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the whole queue
