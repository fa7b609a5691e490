"""A process's part in a run: its device, its share of the machine, and the other ranks."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning import Callback, Trainer

from splatlab.checkpoint import Checkpoint
from splatlab.config.convert import from_plain
from splatlab.config.schema import RunConfig, TrainerConfig
from splatlab.data.cache import GIB, default_cache_bytes
from splatlab.data.parallel import photo_threads
from splatlab.distributed.cluster import RankInfo, find_rank
from splatlab.distributed.process_group import process_group
from splatlab.distributed.ranks import ALONE, Ranks
from splatlab.distributed.shards import Shards
from splatlab.errors import Stopped, require
from splatlab.models.splat.sharded_module import ShardedModule
from splatlab.run.console import muted
from splatlab.training.callbacks import StopRequest
from splatlab.training.device import choose_device
from splatlab.training.meters import Metrics
from splatlab.training.run_module import RunModule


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


def lead(module: ShardedModule, work: Callable[[], Metrics], keeps_splats: bool) -> Metrics:
    """The first rank's side. The others start from its model, and end as its `work` does."""
    ranks = module.ranks
    ranks.broadcast_value(module.checkpoint(module.model.state_dict(splats=False)).to_plain())
    module.state.deal()
    module.meet()
    try:
        metrics = work()
    except Stopped as stop:
        module.calls.end()
        ranks.broadcast_value((None, (str(stop), int(stop.signal))))
        raise
    module.calls.end()
    ranks.broadcast_value((metrics, None))
    module.keep_gaussians(keeps_splats)
    return metrics


def follow(process: Process, on_finish: Callable[[RunModule], None] | None) -> Metrics:
    """Any other rank works in silence, and reads nothing of the run's folder."""
    ranks = process.ranks
    with muted():
        checkpoint = Checkpoint.from_plain(ranks.broadcast_value())
        checkpoint.model["splats"] = Shards(ranks).dealt()
        config = process.within_share(from_plain(checkpoint.config))
        module = ShardedModule.from_config(config, process.device, checkpoint, ranks=ranks)
        del checkpoint
        module.meet()

        stop = StopRequest()
        with stop.listening():
            module.serve(lambda: stop.signal)
            metrics, stopped = ranks.broadcast_value()
        if stopped:
            raise Stopped(*stopped)
        module.keep_gaussians(on_finish is not None)
        if on_finish:
            on_finish(module)
        return metrics


class OtherRanks(Callback):
    """Stops the run when one asks. Every `every` steps, compares them and logs their traffic."""

    def __init__(self, module: ShardedModule, stop: StopRequest, every: int) -> None:
        self._module, self._stop, self._every = module, stop, every
        self._logged = (module.model.steps_done, 0)  # a step, and the bytes up to it

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        module, step = self._module, self._module.model.steps_done
        if module.stop_signal:
            self._stop.signal = self._stop.signal or signal.Signals(module.stop_signal)
            trainer.should_stop = True
        if step % self._every == 0 or trainer.should_stop:
            (since, before), exchanged = self._logged, module.compare_ranks()
            module.write_to_loggers(
                {"exchanged_bytes": round((exchanged - before) / (step - since))}
            )
            self._logged = (step, exchanged)
