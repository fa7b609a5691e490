"""A table whose rows are dealt out to N ranks: row g is the *local row* g // N of rank g % N.

So shards never differ by more than one row, and every row keeps the number that it has on one
device. Lists of rows are the same on all ranks. Masks and values have an entry for each local row.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from splatlab.distributed.ranks import ALONE, Ranks

_PIECE_ROWS = 1 << 20  # of each rank, in one message or one draw
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


@dataclass(frozen=True)
class Shards:
    """On one device, each method is the plain torch call."""

    ranks: Ranks

    def size(self, total: int, rank: int | None = None) -> int:
        """Of this rank's shard, or of another's."""
        return len(range(self.ranks.rank if rank is None else rank, total, self.ranks.size))

    def share(self, whole: Tensor) -> Tensor:
        return whole[self.ranks.rank :: self.ranks.size]

    def holds(self, rows: Tensor) -> Tensor | slice:
        """An index that picks this rank's among `rows [K]`."""
        return slice(None) if self.ranks is ALONE else rows % self.ranks.size == self.ranks.rank

    def local(self, rows: Tensor) -> Tensor:
        """The local rows of those among `rows [K]` that this rank holds."""
        return rows if self.ranks is ALONE else rows[self.holds(rows)] // self.ranks.size

    def count(self, mask: Tensor) -> int:
        return sum(self.ranks.of_each(int(mask.count_nonzero())))

    def rows_where(self, mask: Tensor) -> Tensor:
        """In ascending order."""
        return self._joined(mask.nonzero()[:, 0])

    def is_set(self, mask: Tensor, rows: Tensor) -> Tensor:
        """`[K]` bool: `mask` at `rows [K]`."""
        if self.ranks is ALONE:
            return mask[rows]
        found = torch.zeros_like(rows, dtype=torch.uint8)
        found[self.holds(rows)] = mask[self.local(rows)].byte()
        self.ranks.all_reduce([found])
        return found.bool()

    def nth_smallest(self, values: Tensor, n: int) -> Tensor:
        """Counted from 0, among values that are not negative."""
        if self.ranks is ALONE:
            return values.sort().values[n]
        # Such floats are ordered as their bits are, so bisection finds it without sending any.
        bits = values.contiguous().view(_BITS[values.dtype])
        low, high = 0, torch.iinfo(bits.dtype).max
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if self.count(bits <= middle) > n else (middle + 1, high)
        return bits.new_tensor([low]).view(values.dtype)[0]

    def largest(self, scores: Tensor, count: int) -> Tensor:
        """The rows `[count]` of the highest scores, which are not negative, in ascending order."""
        if self.ranks is ALONE:
            return scores.topk(count).indices.sort().values
        total = sum(self.ranks.of_each(len(scores)))
        least = self.nth_smallest(scores, total - max(count, 1))
        above = self.rows_where(scores > least)
        missing = count - len(above)
        tied = self._joined((scores == least).nonzero()[:missing, 0])[:missing]
        return torch.cat([above, tied]).sort().values

    def sample(self, weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """Rows `[count]`, drawn with replacement. `torch.multinomial` stops at 2²⁴ weights."""
        ranks, sizes = self.ranks, self.ranks.of_each(len(weights))
        # First a local row is drawn, by its weight on all ranks together, and then the rank.
        own = torch.cat([weights, weights.new_zeros(sizes[0] - len(weights))])
        sums = own.to(torch.float64, copy=True)
        ranks.all_reduce([sums])
        cumulative = sums.cumsum(0)
        draws = sums.new_empty(count).uniform_(generator=generator) * cumulative[-1]
        local = ranks.agreed(torch.searchsorted(cumulative, draws).clamp_(max=len(sums) - 1))
        if ranks is ALONE:
            return local
        rows, excess = local * ranks.size, draws - cumulative[local] + sums[local]
        for rank in range(ranks.size - 1):
            ranks.broadcast([weight := own[local]], rank)
            rows += excess.sub_(weight) > 0
        # On a GPU, the cumulative sum rounds differently from call to call.
        return ranks.agreed(rows.clamp_(max=sum(sizes) - 1))

    def draw(self, like: Tensor, total: int, fill: Callable[[Tensor], Tensor]) -> Tensor:
        """Random values for the local rows `like [n, ...]`. `fill` draws them in place.

        Every rank draws for all `total` rows, a piece at a time, so no two rows get the same.
        """
        if self.ranks is ALONE:
            return fill(torch.empty_like(like))
        drawn, size = like.new_empty(like.shape), self.ranks.size
        for start, piece in zip(range(0, total, _PIECE_ROWS * size), _pieces(drawn), strict=False):
            rows = min(total - start, _PIECE_ROWS * size)
            piece.copy_(self.share(fill(like.new_empty(rows, *like.shape[1:]))))
        return drawn

    def deal(self, whole: Mapping[str, Tensor]) -> None:
        """From the first rank's tables on the CPU, to the other ranks' `dealt`."""
        ranks = self.ranks
        # A table that was expanded from one row travels as that row.
        heads = {name: t[: int(t.stride(0) == 0)].detach().clone() for name, t in whole.items()}
        ranks.broadcast_value({name: (len(whole[name]), head) for name, head in heads.items()})
        for table in (table for name, table in whole.items() if not len(heads[name])):
            for rank in range(1, ranks.size):
                for piece in _pieces(table[rank :: ranks.size]):
                    ranks.send(piece.detach().cpu().contiguous(), rank)

    def dealt(self) -> dict[str, Tensor]:
        """This rank's rows of each table, on the CPU."""
        shares = {}
        for name, (total, head) in self.ranks.broadcast_value().items():
            shape = (self.size(total), *head.shape[1:])
            shares[name] = head.expand(shape) if len(head) else head.new_empty(shape)
            for piece in () if len(head) else _pieces(shares[name]):
                self.ranks.receive(piece, 0)
        return shares

    def gather(self, shares: Mapping[str, Tensor], total: int, to: int = 0) -> dict[str, Tensor]:
        """The whole tables, on the CPU of the rank `to`. The other ranks get none."""
        ranks, whole = self.ranks, {}
        for name, share in shares.items():
            if ranks.rank != to:
                for piece in _pieces(share):
                    ranks.send(piece.detach().cpu().contiguous(), to)
                continue
            whole[name] = table = share.new_empty(total, *share.shape[1:], device="cpu")
            self.share(table).copy_(share.detach().cpu())
            for rank in (rank for rank in range(ranks.size) if rank != to):
                for piece in _pieces(table[rank :: ranks.size]):
                    ranks.receive(received := piece.new_empty(piece.shape), rank)
                    piece.copy_(received)
        return whole

    def _joined(self, local_rows: Tensor) -> Tensor:
        """All ranks' ascending `local_rows`, as one ascending list of rows."""
        ranks = self.ranks
        if ranks is ALONE:
            return local_rows
        counts = ranks.of_each(len(local_rows))
        rows = local_rows.new_zeros(sum(counts))
        rows.split(list(counts))[ranks.rank].copy_(local_rows * ranks.size + ranks.rank)
        ranks.all_reduce([rows])
        return rows.sort().values


def _pieces(table: Tensor) -> list[Tensor]:
    return [table[start : start + _PIECE_ROWS] for start in range(0, len(table), _PIECE_ROWS)]
