"""CUDA streams for work beside the step's."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor


@cache
def side_stream(device: torch.device, purpose: str) -> "torch.cuda.Stream":
    """Always the same for a purpose, since torch reuses freed memory only on its own stream."""
    return torch.cuda.Stream(device)


def side_by_side(jobs: Sequence[Callable[[], None]], at_once: int, device: torch.device) -> None:
    """Deal the jobs out to that many streams, which fork from the current one and join it again.

    What the jobs share must outlive this call, and what one allocates must stay its own.
    """
    at_once = min(at_once, len(jobs))
    if at_once <= 1 or device.type != "cuda":
        for job in jobs:
            job()
        return
    main = torch.cuda.current_stream(device)
    streams = [side_stream(device, f"job {index}") for index in range(at_once)]
    for stream in streams:
        stream.wait_stream(main)
    try:
        for index, job in enumerate(jobs):
            with torch.cuda.stream(streams[index % at_once]):
                job()
    finally:  # a recording cannot end before its streams have joined
        for stream in streams:
            main.wait_stream(stream)


class LateReading:
    """Reads a small tensor back, as it is when the current stream gets here, without waiting."""

    def __init__(self, source: Tensor) -> None:
        self._source = source
        self._copy = source.new_empty(source.shape, device="cpu", pin_memory=source.is_cuda)
        self._copied = torch.cuda.Event() if source.is_cuda else None

    def start(self) -> None:
        self._copy.copy_(self._source, non_blocking=True)
        if self._copied is not None:
            self._copied.record(torch.cuda.current_stream(self._source.device))

    def result(self) -> list[int]:
        """Waits for the copy, and for nothing that was queued after it."""
        if self._copied is not None:
            self._copied.synchronize()
        return self._copy.tolist()
