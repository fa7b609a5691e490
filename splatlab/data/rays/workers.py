"""Worker processes that write blocks of batches into memory which they share with the trainer."""

import gc
import logging
import mmap
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from splatlab.data.rays.batch import RayBatch
from splatlab.data.rays.dataset import RayCollator, RayDataset
from splatlab.data.rays.samplers import RaySampler
from splatlab.errors import SplatlabError
from splatlab.ops.stages import add_to_stage

log = logging.getLogger(__name__)

_ALIGNMENT = 256


class Packing:
    """Lays the fields of `rays` rays out in one run of bytes, so that one copy moves them all."""

    def __init__(self, like: RayBatch, rays: int) -> None:
        self._like, self._rays = like, rays
        sizes = (rays * field[0].nbytes for field in like.fields.values())
        padded = (-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)
        *self._offsets, self.size = accumulate(padded, initial=0)

    def views(self, data: Tensor) -> RayBatch:
        """Of uint8 `[size]`."""
        fields = {}
        for (name, like), offset in zip(self._like.fields.items(), self._offsets, strict=True):
            part = data[offset : offset + self._rays * like[0].nbytes]
            fields[name] = part.view(like.dtype).view(self._rays, *like.shape[1:])
        return RayBatch(**fields)


class BlockWriters(Dataset[tuple[float, float]]):
    """All workers write one block together, each its share of the steps, into two buffers in turn.

    So the memory does not depend on their number, and only their timings cross a pipe.
    """

    def __init__(
        self, dataset: RayDataset, sampler: RaySampler, blocks: Sequence[range], workers: int
    ) -> None:
        self._dataset, self._sampler, self._blocks = dataset, sampler, blocks
        self._collate = RayCollator(dataset.photos)
        if workers and sys.platform != "linux":  # Windows has no fork, and on macOS it is unsafe
            log.info("Ray workers need Linux, so a thread of this process loads the rays.")
            workers = 0
        self._workers = min(workers, len(blocks[0]))
        self._shares = max(self._workers, 1)
        step_rays = sampler.batch_size * len(dataset.photos.scenes)
        self.packing = Packing(self._collate(dataset[0]), len(blocks[0]) * step_rays)
        # Anonymous maps pass to forked workers, and need no room in a container's small /dev/shm.
        maps = (mmap.mmap(-1, self.packing.size) for _ in range(2))
        self._buffers = [torch.frombuffer(memory, dtype=torch.uint8) for memory in maps]
        self._batches = [self.packing.views(data).split(step_rays) for data in self._buffers]

    def __len__(self) -> int:
        return len(self._blocks) * self._shares

    def __getitem__(self, index: int) -> tuple[float, float]:
        """Write one share of a block. Returns the seconds that loading and collating took."""
        block, share = divmod(index, self._shares)
        steps, loading, collating = self._blocks[block], 0.0, 0.0
        for place in range(share, len(steps), self._shares):
            start = time.perf_counter()
            records = self._dataset.__getitems__(self._sampler.draw(steps[place : place + 1]))
            loaded = time.perf_counter()
            targets = self._batches[block % 2][place].fields
            for name, field in self._collate(records).fields.items():
                targets[name].copy_(field)
            loading, collating = loading + loaded - start, collating + time.perf_counter() - loaded
        return loading, collating

    def start(self) -> Iterator[Tensor]:
        """Each block's bytes, which hold until the next is asked for. Workers last to the end."""
        loader = partial(
            DataLoader,
            self,
            batch_size=None,
            generator=torch.Generator(),  # or it would draw from the model's
        )
        if sys.platform != "linux" or not self._workers:
            return self._written(iter(loader()))
        handler = signal.getsignal(signal.SIGCHLD)
        workers = loader(
            num_workers=self._workers,
            worker_init_fn=_settle_worker,
            prefetch_factor=1,  # or a worker would start on the buffer that is being read
            multiprocessing_context="fork",
        )
        shares = iter(workers)
        if signal.getsignal(signal.SIGCHLD) is not handler:
            signal.signal(signal.SIGCHLD, handler)  # torch's would raise in the middle of a step
        return self._written(shares)

    def _written(self, shares: Iterator[tuple[float, float]]) -> Iterator[Tensor]:
        for block in range(len(self._blocks)):
            for _ in range(self._shares):
                try:
                    loading, collating = next(shares)
                except RuntimeError as error:
                    if "DataLoader worker (pid" not in str(error):
                        raise
                    raise SplatlabError(
                        "A process that loads rays has died. If RAM ran out, try "
                        "data.rays.source=precomputed."
                    ) from error
                add_to_stage("load", loading)
                add_to_stage("collate", collating)
            yield self._buffers[block % 2]


def _settle_worker(_: int) -> None:
    assert sys.platform == "linux"
    gc.freeze()  # collecting the trainer's objects would copy their pages, and might call CUDA
    for number in (signal.SIGINT, signal.SIGHUP):  # a terminal sends these to the whole group
        signal.signal(number, signal.SIG_IGN)
