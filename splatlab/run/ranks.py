"""A process's part in a run: its device, its share of the machine, and the other ranks."""

import hashlib
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from splatlab.config.schema import RunConfig, TrainerConfig
from splatlab.data.cache import GIB, default_cache_bytes
from splatlab.data.parallel import photo_threads
from splatlab.distributed.cluster import RankInfo, find_rank
from splatlab.distributed.process_group import process_group
from splatlab.distributed.ranks import ALONE, Ranks
from splatlab.errors import Stopped, require
from splatlab.models.splat.model import SplatModel
from splatlab.training.callbacks import StopRequest
from splatlab.training.device import choose_device
from splatlab.training.meters import Metrics
from splatlab.training.run_module import RunModule

log = logging.getLogger(__name__)

_PIECE_BYTES = 2**26


@dataclass(frozen=True)
class Process:
    device: torch.device
    ranks: Ranks = ALONE
    cache_gib: float | None = None
    gpu_gib: float | None = None

    def within_share(self, config: RunConfig) -> RunConfig:
        """By default, each rank would take most of what is free."""
        data = config.data
        cache_gib = self.cache_gib if data.cache_gib is None else data.cache_gib
        budget = data.memory_budget_gib or self.gpu_gib
        return replace(config, data=replace(data, cache_gib=cache_gib, memory_budget_gib=budget))

    def lead(self, module: RunModule, train: Callable[[], Metrics]) -> Metrics:
        """The first rank's side. The others resume from its model, and end as its `train` does."""
        if self.ranks is ALONE:
            return train()
        self._send(module.checkpoint().to_plain())
        try:
            metrics = train()
        except Stopped as stop:
            self._send((None, (str(stop), int(stop.signal))))
            raise
        self._send((metrics, None))
        return metrics

    def outcome(self) -> Metrics:
        """On the other ranks: what the first one's `train` returned or raised."""
        metrics, stopped = self.receive()
        if stopped:
            raise Stopped(*stopped)
        return metrics

    def _send(self, value: Any) -> None:
        """From the first rank to the others' `receive`. Tensors and plain types only."""
        torch.save(value, file := io.BytesIO())
        self.ranks.maximum(file.tell())
        self._broadcast(file.getbuffer())

    def receive(self) -> Any:
        (size,) = self.ranks.maximum(0)
        file = io.BytesIO(bytes(size))
        self._broadcast(file.getbuffer())
        return torch.load(file, map_location="cpu", weights_only=True)

    def _broadcast(self, data: memoryview) -> None:
        for piece in torch.frombuffer(data, dtype=torch.uint8).split(_PIECE_BYTES):
            self.ranks.broadcast([piece])


@contextmanager
def joined(options: TrainerConfig) -> Iterator[Process]:
    """Within it, all ranks are connected, and a failure of one ends the others."""
    device = choose_device(options.accelerator)
    if options.ranks == 1:
        started = os.environ.get("WORLD_SIZE", "1") if "TORCHELASTIC_RUN_ID" in os.environ else "1"
        require(
            started == "1",
            f"torchrun started {started} processes. State them with trainer.devices= and "
            "trainer.num_nodes=.",
        )
        yield Process(device)
        return

    info, on_gpu = find_rank(options.devices, options.num_nodes), device.type == "cuda"
    if on_gpu:
        device = _gpu_of(info, options)
    nccl_device = device if on_gpu and not options.share_gpu else None
    with (
        torch.cuda.device(device if on_gpu else -1),
        process_group(info, nccl_device, _rank_command(options)) as ranks,
        _equal_threads(ranks, options.devices),
    ):
        gpu_gib = None
        if on_gpu and options.share_gpu:
            gpu_gib = torch.cuda.mem_get_info(device)[0] / options.devices / GIB
        yield Process(device, ranks, default_cache_bytes() / options.devices / GIB, gpu_gib)


def _gpu_of(info: RankInfo, options: TrainerConfig) -> torch.device:
    found = torch.cuda.device_count()
    require(
        options.share_gpu or options.devices <= found,
        f"trainer.devices={options.devices} needs that many GPUs, and torch sees {found}. Lower "
        "it, or test the ranks on one GPU with trainer.share_gpu=true.",
    )
    return torch.device("cuda", 0 if options.share_gpu else info.local_rank)


def _rank_command(options: TrainerConfig) -> list[str]:
    placing = (options.accelerator.name, options.devices, options.num_nodes, int(options.share_gpu))
    return [sys.executable, "-P", "-m", "splatlab.run.rank_main", *map(str, placing)]


@contextmanager
def _equal_threads(ranks: Ranks, devices: int) -> Iterator[None]:
    """On a CPU, the number of threads decides how sums round."""
    before = wanted = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        wanted = max(min(before, photo_threads() // devices), 1)
    torch.set_num_threads(ranks.minimum(wanted))
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Lockstep(Callback):
    """Stops all ranks when one asks. Every `every` steps, compares them and logs their traffic.

    It must follow the callbacks that may ask. Each rank has a single-device Trainer of its own, so
    that validation, logging and the user's callbacks can run on the first alone.
    """

    def __init__(self, module: RunModule, stop: StopRequest, every: int) -> None:
        model = module.model
        assert isinstance(model, SplatModel)
        self._model, self._ranks, self._stop = model, model.ranks, stop
        self._module, self._every = module, every
        self._stops_next = False
        self._first = self._logged = (model.steps_done, 0)  # a step, and the bytes up to it
        self._ranks.barrier()  # the clock starts when the slowest has loaded its photos

    def on_train_start(self, *_: Any) -> None:
        self._first = self._logged = (self._model.steps_done, self._ranks.exchanged_bytes)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        number, is_asked = self._ranks.maximum(
            self._stop.signal or 0, trainer.should_stop or self._stops_next
        )
        if number and self._stop.signal is None:
            self._stop.signal = signal.Signals(number)
        trainer.should_stop = bool(number or is_asked)

        step = self._model.steps_done
        if step % self._every == 0 or step == self._model.schedule.max_steps or trainer.should_stop:
            sums = torch.stack([_checksum(tensor) for tensor in self._model.tensors()])
            self._ranks.require_same(f"their checksums at step {step}", *sums.tolist())
            now = (step, self._ranks.exchanged_bytes)
            self._module.write_to_loggers({"exchanged_bytes": _per_step(self._logged, now) or 0})
            self._logged = now

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        """The other ranks have begun the next step, so early stopping must wait for its end."""
        if self._model.steps_done < self._model.schedule.max_steps:
            self._stops_next, trainer.should_stop = trainer.should_stop, False

    def finish(self) -> dict[str, Any]:
        """Compare the replicas bit for bit. Returns what `metrics.json` says of the ranks."""
        digest = hashlib.sha256()
        for tensor in self._model.tensors():
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        self._ranks.require_same("their SHA-256", *digest.digest())
        size, traffic = self._ranks.size, _per_step(self._first, self._logged)
        if traffic is not None:
            message = "%d ranks exchanged %s bytes a step, and hold identical models."
            log.info(message, size, f"{traffic:,}")
        return {
            "ranks": size,
            "exchanged_bytes_per_step": traffic,
            "replica_sha256": digest.hexdigest(),
        }


def _checksum(tensor: Tensor) -> Tensor:
    """The wrapping sum of its bits, which no order of adding changes."""
    words = tensor.flatten().view(torch.int16 if tensor.element_size() == 2 else torch.int32)
    return words.sum(dtype=words.dtype).long()


def _per_step(since: tuple[int, int], until: tuple[int, int]) -> int | None:
    steps = until[0] - since[0]
    return round((until[1] - since[1]) / steps) if steps else None
