"""A process's part in a run: its device, the other ranks, and its share of the machine."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from splatlab.config.schema import RunConfig, TrainerConfig
from splatlab.data.cache import GIB, default_cache_bytes
from splatlab.data.parallel import photo_threads
from splatlab.distributed.cluster import Place, find_place
from splatlab.distributed.ranks import ALONE, Ranks
from splatlab.distributed.strategy import TileStrategy
from splatlab.errors import require
from splatlab.training.device import choose_device

_PIECE_BYTES = 2**26


@dataclass(frozen=True)
class Team:
    device: torch.device
    strategy: TileStrategy | None = None  # None on one device
    cache_gib: float | None = None
    gpu_gib: float | None = None

    @property
    def ranks(self) -> Ranks:
        return self.strategy.ranks if self.strategy else ALONE

    def within_share(self, config: RunConfig) -> RunConfig:
        """By default, each rank would take most of what is free."""
        data = config.data
        cache_gib = self.cache_gib if data.cache_gib is None else data.cache_gib
        budget = data.memory_budget_gib or self.gpu_gib
        return replace(config, data=replace(data, cache_gib=cache_gib, memory_budget_gib=budget))

    def send(self, value: Any) -> None:
        """From the first rank to the others' `receive`. Tensors and plain types only."""
        torch.save(value, file := io.BytesIO())
        self.ranks.most(file.tell())
        self._broadcast(file.getbuffer())

    def receive(self) -> Any:
        (size,) = self.ranks.most(0)
        file = io.BytesIO(bytes(size))
        self._broadcast(file.getbuffer())
        return torch.load(file, map_location="cpu", weights_only=True)

    def _broadcast(self, data: memoryview) -> None:
        for piece in torch.frombuffer(data, dtype=torch.uint8).split(_PIECE_BYTES):
            self.ranks.broadcast([piece])


@contextmanager
def joined(options: TrainerConfig) -> Iterator[Team]:
    """Within it, all ranks are connected, and a failure of one ends the others."""
    device = choose_device(options.accelerator)
    if options.ranks == 1:
        started = os.environ.get("WORLD_SIZE", "1") if "TORCHELASTIC_RUN_ID" in os.environ else "1"
        require(
            started == "1",
            f"torchrun started {started} processes. State them with trainer.devices= and "
            "trainer.num_nodes=.",
        )
        yield Team(device)
        return

    place, on_gpu = find_place(options.devices, options.num_nodes), device.type == "cuda"
    if on_gpu:
        device = _gpu_of(place, options)
    strategy = TileStrategy(place, device, use_nccl=on_gpu and not options.share_gpu)
    with (
        torch.cuda.device(device if on_gpu else -1),
        strategy.launched(_rank_command(options), options.devices) as ranks,
        _equal_threads(ranks, options.devices),
    ):
        gpu_gib = None
        if on_gpu and options.share_gpu:
            gpu_gib = torch.cuda.mem_get_info(device)[0] / options.devices / GIB
        yield Team(device, strategy, default_cache_bytes() / options.devices / GIB, gpu_gib)


def _gpu_of(place: Place, options: TrainerConfig) -> torch.device:
    found = torch.cuda.device_count()
    require(
        options.share_gpu or options.devices <= found,
        f"trainer.devices={options.devices} needs that many GPUs, and torch sees {found}. Lower "
        "it, or test the ranks on one card with trainer.share_gpu=true.",
    )
    return torch.device("cuda", 0 if options.share_gpu else place.local_rank)


def _rank_command(options: TrainerConfig) -> list[str]:
    placing = (options.accelerator.name, options.devices, options.num_nodes, int(options.share_gpu))
    return [sys.executable, "-P", "-m", "splatlab.run.ranks.child", *map(str, placing)]


@contextmanager
def _equal_threads(ranks: Ranks, devices: int) -> Iterator[None]:
    """On a CPU, the number of threads decides how sums round."""
    before = wanted = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        wanted = max(min(before, photo_threads() // devices), 1)
    torch.set_num_threads(ranks.least(wanted))
    try:
        yield
    finally:
        torch.set_num_threads(before)
