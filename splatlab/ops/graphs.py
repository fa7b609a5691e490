"""Recording launches as a CUDA graph."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

from splatlab.ops.streams import side_stream


class Graph:
    """The launches of `work`, which has run before, so that its kernels are loaded.

    Recording runs none of them. Graphs that `share` memory must not overlap, and one overwrites the
    result of another.
    """

    def __init__(
        self, work: Callable[[], Tensor], device: torch.device, share: "Graph | None" = None
    ) -> None:
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()  # a graph cannot use cached blocks, nor free them while it records
        # A pool lives only as long as one of its graphs.
        pool = None if share is None else share._graph.pool()
        was_collecting = gc.isenabled()
        gc.disable()  # destroying an old graph would invalidate this recording
        try:
            # Not `torch.cuda.graph`, which also frees the pinned memory that uploads reuse.
            with torch.cuda.stream(side_stream(device, "record")):
                # Other threads go on pinning photos.
                self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    self._result = work()
                finally:
                    self._graph.capture_end()
        finally:
            if was_collecting:
                gc.enable()
        torch.cuda.synchronize(device)

    def replay(self) -> Tensor:
        """On the current stream. The result is the same tensor each time."""
        self._graph.replay()
        return self._result
