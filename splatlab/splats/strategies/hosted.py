"""Running a strategy that was written for one device on sharded splats."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, cast

import torch

from splatlab.errors import SplatlabError
from splatlab.splats.sharded_state import ShardedState
from splatlab.splats.state import SplatState
from splatlab.splats.strategies.base import StepContext, Strategy, StrategyMemory
from splatlab.splats.strategies.default import DefaultStrategy
from splatlab.splats.strategies.guided import GuidedStrategy
from splatlab.splats.strategies.mcmc import MCMCStrategy

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
BUILT_IN = (DefaultStrategy, GuidedStrategy, MCMCStrategy)


def works_on_shards(strategy: Strategy) -> bool:
    """Whether it is built in, or a subclass that replaces no method that edits the splats."""
    private = {n for cls in BUILT_IN for n, v in vars(cls).items() if n[0] == "_" and callable(v)}
    editing = {"setup", "after_step", *(name for name in private if not name.endswith("__"))}
    for cls in type(strategy).__mro__:
        if cls in BUILT_IN:
            return True
        if editing & vars(cls).keys():
            return False
    return False


class HostedStrategy:
    """The first rank runs the strategy, on a copy of all the splats on its CPU.

    They are gathered only in the steps in which it reads more of them than their count.
    """

    def __init__(self, strategy: Strategy, memory: StrategyMemory, state: ShardedState) -> None:
        self._strategy, self._memory, self._state = strategy, memory, state
        self._ranks, self._device = state.ranks, state.stats.device
        log.warning(
            "%s is written for one device. Each time that it reads the splats, they are all "
            "copied to the first rank's CPU and back, which is slow for a large model.",
            type(strategy).__name__,
        )

    def setup(self, _: SplatState) -> None:
        """The other ranks get the buffers that it adds with their shards."""
        if self._ranks.rank == 0 and type(self._strategy).setup is not Strategy.setup:
            with self._on_cpu():
                self._strategy.setup(whole := self._state.on_host(self._state.undealt))
            self._state.load_state_dict(whole.state_dict())

    def after_step(self, _: SplatState, context: StepContext) -> None:
        if self._ranks.rank == 0:
            self._lead(context)
            return
        is_asked, attributes = self._ranks.broadcast_value()
        if is_asked:
            self._gather()
            _, attributes = self._ranks.broadcast_value()
            self._state.replace({})
        self._memory.load_state_dict(attributes, self._device)

    def _lead(self, context: StepContext) -> None:
        def fetch() -> SplatState:
            self._ranks.broadcast_value((True, None))
            saved, most = self._gather()
            whole = self._state.on_host(saved)
            whole.max_rows = most
            return whole

        lazy = _LazyState(self._state.total, fetch)
        generator = torch.Generator().manual_seed(context.generator.initial_seed())
        with self._on_cpu():
            self._strategy.after_step(cast(SplatState, lazy), context._replace(generator=generator))
        self._ranks.broadcast_value((False, self._memory.state_dict()))
        if lazy.is_fetched:
            self._state.replace(lazy.whole.state_dict())

    def _gather(self) -> tuple[dict[str, torch.Tensor], int]:
        return self._state.whole_state_dict(), self._state.most_splats(self._state.max_rows)

    @contextmanager
    def _on_cpu(self) -> Iterator[None]:
        """Its other methods, such as `error_map`, find its tensors on the device."""
        self._memory.load_state_dict(self._memory.state_dict(), _CPU)
        try:
            yield
        except RuntimeError as error:
            if "device" not in str(error):  # torch has no class for tensors on different ones
                raise
            raise SplatlabError(
                f"On several ranks {type(self._strategy).__name__} runs on the CPU, where it "
                "fails. Make its tensors on the device of state.params.means, or set "
                f"trainer.devices=1. torch says: {str(error).splitlines()[0]}"
            ) from error
        self._memory.load_state_dict(self._memory.state_dict(), self._device)


class _LazyState:
    def __init__(self, count: int, fetch: Callable[[], SplatState]) -> None:
        self._count, self._fetch = count, fetch

    @cached_property
    def whole(self) -> SplatState:
        return self._fetch()

    @property
    def is_fetched(self) -> bool:
        return "whole" in vars(self)

    @property
    def count(self) -> int:
        return self.whole.count if self.is_fetched else self._count

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)
