"""Everything that training keeps for each splat."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from splatlab.distributed.ranks import ALONE, Ranks
from splatlab.geometry.morton import spatial_order
from splatlab.ops import screen
from splatlab.splats import compact as compact_format
from splatlab.splats.gaussians import Gaussians

log = logging.getLogger(__name__)

_GROUPS = ("params", "exp_avg", "exp_avg_sq")
_SKIPPED = "skipped_steps"
_HISTORY = ("exp_avg", _SKIPPED)  # how the names of Adam's buffers start
_PARAMS = tuple(f"params.{field}" for field in Gaussians._fields)
_CHUNK_ROWS = 1 << 16  # bounds the temporary copy when rows move or are converted
_SORTED_BYTES = 48  # of a row at a time, which is less than a step may need


class SplatState:
    """Parameters, Adam moments and densification statistics.

    They live in buffers with spare rows, so that densification works in place. The attributes
    are views of the rows in use, and go stale when the count changes: read them afresh.
    With `compact`, `params.sh_rest` and the moments have the narrow types of `compact.py`.
    """

    params: Gaussians
    exp_avg: Gaussians
    exp_avg_sq: Gaussians
    exp_avg_scale: Tensor | None  # [N, 1, 1] if compact: the unit of `exp_avg.sh_rest`
    skipped_steps: Tensor | None  # [N] if lazy: those that a splat has yet to make up
    stats: Tensor  # [N, 2]: summed norm of the screen gradient, and views that saw the splat
    statistics: dict[str, Tensor]  # [N] each, by name: `stats`' two, and those that were added
    added_statistics: dict[str, Tensor]  # the latter alone
    buffers: dict[str, Tensor]  # [N, ...] each: a strategy's own

    def __init__(
        self,
        gaussians: Gaussians,
        device: torch.device,
        half_sh_moments: bool = False,
        ranks: Ranks = ALONE,
        compact: bool = False,
        lazy: bool = False,
    ) -> None:
        self.compact, self.lazy = compact, lazy
        self.ranks = ranks  # see `ShardedState`
        self.max_rows: int | None = None  # what memory allows
        self.is_sortable = False  # by `sort`
        self._warned = False
        self._gradient_name = "gradient"
        self._buffers = {
            name: torch.zeros(gaussians.rows, *shape, dtype=dtype, device=device)
            for name, (shape, dtype) in _layout(gaussians, half_sh_moments, compact, lazy).items()
        }
        self._resize(gaussians.rows)
        for rows in _chunks(self.count):
            chunk = Gaussians(*(value.detach()[rows].to(device) for value in gaussians))
            if compact:
                chunk = chunk._replace(sh_rest=compact_format.halved(chunk.sh_rest))
            for param, value in zip(self.params, chunk, strict=True):
                param[rows] = value

    def add_buffer(
        self, name: str, *shape: int, dtype: torch.dtype | None = None, fill: float = 0
    ) -> None:
        """Keep `buffers[name]`, of `[N, *shape]`. It is saved, and a new splat copies its row."""
        like = self._buffers["stats"]
        self._buffers[f"buffers.{name}"] = like.new_full((len(like), *shape), fill, dtype=dtype)
        self._resize(self.count)

    def track(self, absgrad: bool, others: Iterable[str]) -> None:
        """Say which gradient `stats` sums, and make room for further `statistics`."""
        self._gradient_name = "absgrad" if absgrad else "gradient"
        for name in others:
            self._buffers[f"statistics.{name}"] = torch.zeros_like(self._buffers["stats"][:, 0])
        self._resize(self.count)

    @property
    def total(self) -> int:
        """The count on all ranks together."""
        return self.count

    @property
    def capacity(self) -> int:
        return min(len(buffer) for buffer in self._buffers.values())

    @property
    def addresses(self) -> tuple[int, ...]:
        """Of the buffers. They change only when those grow."""
        return tuple(map(Tensor.data_ptr, self._buffers.values()))

    @property
    def row_bytes(self) -> int:
        return sum(self.buffer_row_bytes())

    def buffer_row_bytes(self) -> list[int]:
        return [b.shape[1:].numel() * b.element_size() for b in self._buffers.values()]

    def reserve(self, capacity: int, through_host: bool = False) -> None:
        """Grow one buffer at a time, the largest first, which keeps the peak low.

        `through_host` needs no more memory than a step may, but cannot recover if it runs out.
        """
        short = [name for name, buffer in self._buffers.items() if len(buffer) < capacity]
        device = self.stats.device
        for name in sorted(short, key=lambda name: -self._buffers[name].nbytes):
            if through_host:
                if self._buffers[name].nbytes > capacity * screen.ROW_BYTES:
                    self._buffers[name] = self._buffers[name].cpu()
                    self._resize(self.count)
                torch.cuda.empty_cache()
            shape = (capacity, *self._buffers[name].shape[1:])
            grown = self._buffers[name].new_empty(shape, device=device)
            grown[: self.count] = self._buffers[name][: self.count]
            self._buffers[name] = grown
            self._resize(self.count)
        if short:
            torch.cuda.empty_cache()  # the old blocks are too small ever to be used again

    def make_room(self, rows: int) -> int:
        """Prepare to append `rows` splats. Returns how many of them fit in memory."""
        wanted = self.count + rows
        allowed = wanted if self.max_rows is None else min(wanted, self.max_rows)
        try:
            self.reserve(allowed)
        except torch.OutOfMemoryError:
            self.max_rows = allowed = self.capacity
        if allowed < wanted and rows > 0 and not self._warned:
            log.warning("No memory for more than %d splats: growth stops there.", allowed)
            self._warned = True
        return max(allowed - self.count, 0)

    def append(self, sources: Tensor) -> Tensor:
        """Add copies of the splats `sources [K]`, with no history. Returns their rows `[K]`."""
        start, stop = self.count, self.count + len(sources)
        self.reserve(stop)
        rows = torch.arange(start, stop, device=sources.device)
        self.copy(sources, rows)
        for name in self._named(*_HISTORY, "stat"):
            self._buffers[name][start:stop] = 0
        self._resize(stop)  # last: if memory runs out, no unwritten row counts as a splat
        if len(sources):
            torch.cuda.empty_cache()  # each round's step buffers would stay there, outgrown
        return rows

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        """Overwrite the parameters of rows `targets [K]` with those of other rows `sources [K]`."""
        self._move((*_PARAMS, *self._named("buffers.")), sources, targets)

    def clear_moments(self, rows: Tensor) -> None:
        for name in self._named(*_HISTORY):
            self._buffers[name].index_fill_(0, rows, 0)

    def remove(self, unwanted: Tensor) -> None:
        """Drop the splats where `unwanted [N]` is true. The last rows move into the holes."""
        kept = self.count - int(unwanted.sum())
        holes = unwanted[:kept].nonzero()[:, 0]
        self._move(self._buffers, (~unwanted[kept:]).nonzero()[:, 0] + kept, holes)
        self._resize(kept)

    def sort(self) -> None:
        """Make neighbours in space neighbours in memory, if allowed and there is room.

        A view then sees whole runs of rows, and a GPU's kernels skip the others.
        """
        if not self.is_sortable:
            return
        try:
            order = spatial_order(self.params.means)[:, None]
            scratch = order.new_empty(self.count * _SORTED_BYTES, dtype=torch.uint8)
        except torch.OutOfMemoryError:
            return
        for table in self.tensors():
            for part in table.view(self.count, -1).split(_SORTED_BYTES // table.itemsize, 1):
                moved = scratch[: part.nbytes].view(part.dtype).view(part.shape)
                part.copy_(torch.gather(part, 0, order.expand_as(part), out=moved))

    def tensors(self) -> list[Tensor]:
        return [buffer[: self.count] for buffer in self._buffers.values()]

    def state_dict(self) -> dict[str, Tensor]:
        """A copy on the CPU. Zeroing maps its pages on all cores, where copying would use one."""
        tables = zip(self._buffers, self.tensors(), strict=True)
        return {name: torch.zeros_like(rows, device="cpu").copy_(rows) for name, rows in tables}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """`saved` may be of a state with other options."""
        count = len(saved["stats"])
        self.reserve(count)
        # A resumed run may ask for one of these that it did not keep so far.
        new = set(self._named("statistics.", _SKIPPED)) - saved.keys()
        for rows in _chunks(count):
            chunk = {name: values[rows] for name, values in saved.items()}
            chunk = compact_format.converted(chunk, self.compact)
            for name, buffer in self._buffers.items():
                buffer[rows] = 0 if name in new else chunk[name].to(buffer.dtype)
        self._resize(count)

    def _named(self, *prefixes: str) -> list[str]:
        return [name for name in self._buffers if name.startswith(prefixes)]

    def _move(self, names: Iterable[str], sources: Tensor, targets: Tensor) -> None:
        chunks = list(zip(sources.split(_CHUNK_ROWS), targets.split(_CHUNK_ROWS), strict=True))
        for name in names:
            buffer = self._buffers[name]
            for source, target in chunks:
                buffer.index_copy_(0, target, buffer.index_select(0, source))

    def _resize(self, count: int) -> None:
        self.count = count
        self.stats = self._buffers["stats"][:count]
        self.added_statistics, self.buffers = (
            {name.removeprefix(prefix): self._buffers[name][:count] for name in self._named(prefix)}
            for prefix in ("statistics.", "buffers.")
        )
        held = {self._gradient_name: self.stats[:, 0], "views": self.stats[:, 1]}
        self.statistics = self.added_statistics | held
        self.params, self.exp_avg, self.exp_avg_sq = (
            Gaussians(*(self._buffers[f"{group}.{field}"][:count] for field in Gaussians._fields))
            for group in _GROUPS
        )
        self.exp_avg_scale = self._buffers[compact_format.SCALE][:count] if self.compact else None
        self.skipped_steps = self._buffers[_SKIPPED][:count] if self.lazy else None


def _layout(
    gaussians: Gaussians, half_sh_moments: bool, compact: bool, lazy: bool
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape of a row, and the type, of each buffer that every run has."""
    full = gaussians.means.dtype
    layout: dict[str, tuple[tuple[int, ...], torch.dtype]] = {"stats": ((2,), full)}
    for field, value in gaussians._asdict().items():
        is_narrow = compact or (half_sh_moments and field == "sh_rest")
        layout[f"params.{field}"] = (value.shape[1:], full)
        for group in _GROUPS[1:]:
            dtype = compact_format.MOMENT_DTYPE if is_narrow else full
            layout[f"{group}.{field}"] = (value.shape[1:], dtype)
    if compact:
        layout[compact_format.SH] = (gaussians.sh_rest.shape[1:], compact_format.SH_DTYPE)
        layout[compact_format.EXP_AVG] = (gaussians.sh_rest.shape[1:], compact_format.CODE_DTYPE)
        layout[compact_format.EXP_AVG_SQ] = layout[compact_format.SCALE] = ((1, 1), full)
    if lazy:
        layout[_SKIPPED] = ((), torch.uint8)
    return layout


def _chunks(count: int) -> list[slice]:
    return [slice(row, min(row + _CHUNK_ROWS, count)) for row in range(0, count, _CHUNK_ROWS)]
