"""Starting what a run will need in a thread, while the main one is busy with other things."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from splatlab.config.schema import Accelerator, RunConfig
from splatlab.ops.kernel import primary_context
from splatlab.splats import seeding
from splatlab.training.device import choose_device


@contextmanager
def meanwhile(start: Callable[[], object] | None) -> Iterator[None]:
    """Call `start`, if there is one, during the block.

    It may only do early what the run would do anyway. So its error is dropped: the run meets that
    again, and reports it in its turn.
    """
    with ThreadPoolExecutor(1, "head-start") as pool:
        if start:
            pool.submit(start)
        yield


def start_cuda(config: RunConfig) -> None:
    """The GPU's context, cuBLAS and the seeds' kernels. Ranks choose their GPUs only later."""
    options, seeds = config.trainer, config.model.seeds
    if options.accelerator is Accelerator.cpu or options.ranks > 1 or not torch.version.cuda:
        return
    primary_context(0)  # torch would hold the GIL for this
    device = choose_device(options.accelerator)
    square = torch.ones(4, 4, device=device)
    square.mm(square)
    if seeds.stereo or seeds.backdrop:
        seeding.rehearse(device)
