"""One rank's shard of the splats, with their Adam moments and statistics."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from splatlab.distributed.ranks import Ranks
from splatlab.distributed.shards import Shards
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.state import SplatState

log = logging.getLogger(__name__)

_MOVED_ROWS = 1 << 18  # at once, among all ranks


class ShardedState(SplatState):
    """Its tensors, `count`, `capacity`, `max_rows` and `state_dict` are those of the shard.

    All ranks add, copy and remove splats together. The rows that they name for that are those of
    one device: see `Shards`.

    The first rank is given all the splats, on the CPU, and the others the shards that it deals out.
    """

    def __init__(
        self, gaussians: Gaussians, device: torch.device, ranks: Ranks, **options: Any
    ) -> None:
        self.shards, self._options = Shards(ranks), options
        self.undealt: Mapping[str, Tensor] = {}
        self._total = gaussians.rows
        if ranks.rank == 0:
            self.undealt = {f"params.{name}": value for name, value in gaussians._asdict().items()}
            gaussians = gaussians.map(self.shards.share)
        super().__init__(gaussians, device, ranks=ranks, **options)

    @property
    def total(self) -> int:
        return self._total

    def deal(self) -> None:
        """Send the other ranks their part of what the first was given or has loaded."""
        self.shards.deal(self.undealt)
        self.undealt = {}

    def recount(self) -> None:
        """Once every rank has its part."""
        self._total = sum(self.ranks.of_each(self.count))

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if self.ranks.rank == 0:
            self.undealt, self._total = saved, len(saved["stats"])
            saved = {name: self.shards.share(table) for name, table in saved.items()}
        if "stats" in saved:  # a new run deals out parameters alone
            _add_buffers(self, saved)
            super().load_state_dict(saved)

    def replace(self, saved: dict[str, Any]) -> None:
        """Load on all ranks what the first one passes."""
        self.load_state_dict(self.shards.dealt() if self.ranks.rank else saved)
        if self.ranks.rank == 0:
            self.deal()
        self.recount()

    def whole_state_dict(self) -> dict[str, Tensor]:
        """On the first rank's CPU. All ranks call it."""
        return self.shards.gather(self.state_dict(), self.total)

    def on_host(self, saved: Mapping[str, Tensor]) -> SplatState:
        """A state like this one, but on the CPU and with all the splats of `saved`."""
        gaussians = Gaussians(*(saved[f"params.{name}"] for name in Gaussians._fields))
        whole = SplatState(gaussians, torch.device("cpu"), **self._options)
        whole.track(self._gradient_name == "absgrad", list(self.added_statistics))
        if "stats" in saved:
            _add_buffers(whole, saved)
            whole.load_state_dict(dict(saved))
        return whole

    def most_splats(self, local_rows: int | None) -> int:
        """In all, if this rank can hold that many. None is no limit."""
        ranks = self.ranks
        return ranks.minimum(2**62 if local_rows is None else local_rows * ranks.size + ranks.rank)

    def make_room(self, rows: int) -> int:
        wanted = self.total + rows
        allowed = min(wanted, self.most_splats(self.max_rows))
        with suppress(torch.OutOfMemoryError):
            self.reserve(self.shards.size(allowed))
        if self.capacity < self.shards.size(allowed):
            self.max_rows = self.capacity
        allowed = min(allowed, self.most_splats(self.capacity))
        if allowed < wanted and rows > 0 and not self._warned:
            log.warning("No memory for more than %d splats: growth stops there.", allowed)
            self._warned = True
        return max(allowed - self.total, 0)

    def append(self, sources: Tensor) -> Tensor:
        rows = torch.arange(self.total, self.total + len(sources), device=sources.device)
        start, self._total = self.count, self.total + len(sources)
        self.reserve(self.shards.size(self.total))
        self._resize(self.shards.size(self.total))
        self.copy(sources, rows)
        self.clear_moments(rows)
        for values in self.statistics.values():
            values[start:] = 0
        if len(sources):
            torch.cuda.empty_cache()  # each round's step buffers would stay there, outgrown
        return rows

    def clear_moments(self, rows: Tensor) -> None:
        super().clear_moments(self.shards.local(rows))

    def remove(self, unwanted: Tensor) -> None:
        """`unwanted [count]` is of this rank's splats."""
        rows = self.shards.rows_where(unwanted)
        kept = self.total - len(rows)
        stays = torch.ones_like(rows, dtype=torch.bool).index_fill_(0, rows[rows >= kept] - kept, 0)
        self._move(self._buffers, stays.nonzero()[:, 0] + kept, rows[rows < kept])
        self._total = kept
        self._resize(self.shards.size(kept))

    def _move(self, names: Iterable[str], sources: Tensor, targets: Tensor) -> None:
        buffers = [self._buffers[name] for name in names]
        for start in range(0, len(sources), _MOVED_ROWS):
            source, target = (rows[start : start + _MOVED_ROWS] for rows in (sources, targets))
            sent, counts = self._by_partner(source, target)
            filled, expected = self._by_partner(target, source)
            for buffer in buffers:
                received = buffer.new_empty(len(filled), *buffer.shape[1:])
                self.ranks.all_to_all(buffer.index_select(0, sent), counts, received, expected)
                buffer.index_copy_(0, filled, received)

    def _by_partner(self, rows: Tensor, partners: Tensor) -> tuple[Tensor, list[int]]:
        """This rank's among `rows`, grouped by the rank of their `partners`, and their counts."""
        ranks, order = (partners[self.shards.holds(rows)] % self.ranks.size).sort(stable=True)
        return self.shards.local(rows)[order], ranks.bincount(minlength=self.ranks.size).tolist()


def _add_buffers(state: SplatState, saved: Mapping[str, Tensor]) -> None:
    """Those of a user's strategy, whose `setup` has seen another state."""
    for key, table in saved.items():
        name = key.removeprefix("buffers.")
        if name != key and name not in state.buffers:
            state.add_buffer(name, *table.shape[1:], dtype=table.dtype)
