"""Batches on the training device, ready before the step asks for them."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext

import torch
from torch import Tensor

from splatlab.data.rays.batch import RayBatch
from splatlab.data.rays.dataset import RayCollator, RayDataset
from splatlab.data.rays.options import MOST_WORKERS
from splatlab.data.rays.samplers import RaySampler
from splatlab.data.rays.workers import BlockWriters, Packing
from splatlab.ops.stages import stage
from splatlab.ops.streams import side_stream

_BLOCK_STEPS = MOST_WORKERS
_BLOCK_RAYS = 2**21  # at most, unless one step has more


class RayFeeder:
    """Yields, for each step of `sampler`, a batch for each scene.

    An op costs the host more than a batch costs the GPU. So a thread prepares a block of steps at a
    time, one block ahead and on a stream of its own, and a step only takes its views of that.
    """

    def __init__(
        self,
        dataset: RayDataset,
        sampler: RaySampler,
        device: torch.device,
        workers: int | None,  # None: the dataset and the sampler are on `device`
        pin_memory: bool = True,
    ) -> None:
        self._dataset, self._sampler, self._device = dataset, sampler, device
        self._workers, self._pin_memory = workers, pin_memory and device.type == "cuda"
        self._stream = side_stream(device, "rays") if device.type == "cuda" else None
        self._scenes, steps = len(dataset.photos.scenes), sampler.steps
        fitting = _BLOCK_RAYS // (self._scenes * sampler.batch_size)
        # A short run gets short blocks, so that its loading is still spread over its steps.
        size = max(1, min(_BLOCK_STEPS, fitting, len(steps) // _BLOCK_STEPS))
        self._blocks = [steps[start : start + size] for start in range(0, len(steps), size)]

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Generator[list[RayBatch], None, None]:
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        if self._workers is None:
            blocks = self._generated()
        else:
            writers = BlockWriters(self._dataset, self._sampler, self._blocks, self._workers)
            blocks = self._uploaded(writers.start(), writers.packing)
        with closing(blocks), ThreadPoolExecutor(1, thread_name_prefix="rays") as thread:
            ahead = thread.submit(self._next_block, blocks)
            for steps in self._blocks:
                block, batches = ahead.result()
                if steps is self._blocks[0]:
                    block[: len(steps) * self._scenes * self._sampler.batch_size].validate()
                if steps is not self._blocks[-1]:
                    ahead = thread.submit(self._next_block, blocks)
                if self._stream is not None:
                    for field in block.fields.values():
                        field.record_stream(torch.cuda.current_stream(self._device))
                for first in range(0, len(steps) * self._scenes, self._scenes):
                    yield batches[first : first + self._scenes]

    def _next_block(self, blocks: Iterator[RayBatch]) -> tuple[RayBatch, list[RayBatch]]:
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            block = next(blocks)
        if self._stream is not None:
            self._stream.synchronize()  # here, so that the step and the pinned buffer need no event
        return block, block.split(self._sampler.batch_size)

    def _generated(self) -> Generator[RayBatch, None, None]:
        collate = RayCollator(self._dataset.photos, self._device)
        for steps in self._blocks:
            with stage("load"):
                records = self._dataset.__getitems__(self._sampler.draw(steps))
            with stage("collate"):
                block = collate(records)
            yield block

    def _uploaded(
        self, written: Iterator[Tensor], packing: Packing
    ) -> Generator[RayBatch, None, None]:
        pinned = None
        if self._pin_memory:
            pinned = torch.empty(packing.size, dtype=torch.uint8, pin_memory=True)
        for data in written:
            with stage("copy"):
                if pinned is None:
                    uploaded = data.to(self._device, copy=True)
                else:
                    pinned.numpy()[:] = data.numpy()  # torch's copy would wake a pool of threads
                    uploaded = pinned.to(self._device, non_blocking=True)
            yield packing.views(uploaded)
