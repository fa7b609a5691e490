"""The Lightning strategy of a run on several devices."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy

from splatlab.distributed import rendezvous
from splatlab.distributed.cluster import RankInfo
from splatlab.distributed.heartbeat import SILENCE, Heartbeat
from splatlab.distributed.launcher import Children
from splatlab.distributed.ranks import ALONE, Diverged, Group, LostRank, Ranks
from splatlab.errors import SplatlabError, Stopped, require

log = logging.getLogger(__name__)

_LONGEST_SILENCE = timedelta(minutes=2)
_LONGEST_WAIT = timedelta(days=7)  # for a rank that lives: it may compile, validate or be paused


class TileStrategy(SingleDeviceStrategy):
    """No DDP wrapper, no distributed sampler: every rank takes each batch, and some of its tiles.

    The step exchanges what it needs through `ranks`. Lightning's own collectives stay local, so
    that validation, logging and the user's callbacks can run on the first rank alone.
    """

    strategy_name = "tiles"

    def __init__(self, info: RankInfo, device: torch.device, use_nccl: bool) -> None:
        super().__init__(device)
        self.global_rank, self.local_rank = info.rank, info.local_rank
        self.node_rank, self.world_size = info.node_rank, info.size
        self.ranks: Ranks = ALONE
        self._info, self._use_nccl = info, use_nccl

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    def describe(self) -> str:
        return f"{self.world_size}, through {'NCCL' if self._use_nccl else 'gloo'}"

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        self.ranks.most(0)  # the clock starts when the slowest has loaded its photos

    def forget_run(self) -> None:
        """The strategy outlives the Trainer, and would keep the model in memory."""
        self.connect(LightningModule())
        self.optimizers = []  # Lightning's stand-in for one refers to the Trainer

    @contextmanager
    def launched(self, command: Sequence[str], devices: int) -> Iterator[Ranks]:
        """Connect the ranks, after starting those of this node with `command` if nobody has."""
        children = Children()
        with ExitStack() as stack:
            store, info = rendezvous.open_store(self._info)
            if info.starts_others:
                stack.enter_context(children.running(command, info, devices - 1))
            if info.rank == 0 and (info.size > devices or not info.starts_others):
                log.info("Waiting for all %d ranks to meet at %s.", info.size, info.endpoint)
            try:
                rendezvous.wait_for_all(store, info, children.death)
                group = Group(rendezvous.gloo_backend(store, "steps", info, _LONGEST_WAIT))
                stack.callback(group.close)
                heartbeat = Heartbeat(
                    rendezvous.gloo_backend(store, "heartbeat", info, _LONGEST_SILENCE)
                )
            except RuntimeError as error:
                raise SplatlabError(f"The ranks cannot connect: {error}") from None
            with self._watched(heartbeat, children):
                is_mixed = all(group.most(self._use_nccl, not self._use_nccl))
                require(not is_mixed, "Some ranks have a GPU of their own, and some have not.")
                if self._use_nccl:
                    group.nccl = rendezvous.nccl_backend(store, info, self.root_device)
                self.ranks = group
                yield group

    @contextmanager
    def _watched(self, heartbeat: Heartbeat, children: Children) -> Iterator[None]:
        """Tell the others how this rank ends, and name the rank whose failure ends this one."""
        heartbeat.start()
        try:
            yield
        except Stopped:
            heartbeat.leave()  # torchrun would end the first rank, still saving, once another exits
            raise
        except LostRank as error:
            heartbeat.leave(str(error))
            cause = heartbeat.failure or SILENCE
            raise LostRank((cause == SILENCE and children.death(1)) or cause) from None
        except BaseException as error:
            cause = str(error) if isinstance(error, SplatlabError) else repr(error)
            is_shared = isinstance(error, Diverged)
            heartbeat.leave(cause if is_shared else f"Rank {self.global_rank} failed: {cause}")
            raise
        heartbeat.leave()
