"""A benchmark's rows, and the table that shows them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from splatlab.bench.timing import Spread

PEER = "fused-bilagrid"


@dataclass
class Row:
    """One variant on one case, forward plus backward. Times are in milliseconds."""

    op: str
    case: str
    variant: str
    floor_ms: float  # the bytes that the op must move, at the device's copy rate
    wall: Spread | None = None
    kernel: Spread | None = None  # kernels, memsets and copies; None on the CPU
    launches: int | None = None
    costliest_kernels: dict[str, float] = field(default_factory=dict)
    peak_bytes: int | None = None  # beyond the inputs; None on the CPU
    floor_share: float | None = None  # of kernel time; on the CPU, of wall-clock time
    kernel_speedup: float | None = None  # over the peer
    wall_speedup: float | None = None
    error: str | None = None


def compare(rows: Sequence[Row], on_gpu: bool) -> None:
    """Fill in each row's share of the floor and its speed-ups."""
    peers = {(row.op, row.case): row for row in rows if row.variant == PEER}
    for row in rows:
        if busy := row.kernel if on_gpu else row.wall:
            row.floor_share = row.floor_ms / busy.median
        if peer := peers.get((row.op, row.case)):
            row.kernel_speedup = _ratio(peer.kernel, row.kernel)
            row.wall_speedup = _ratio(peer.wall, row.wall)


def table(rows: Sequence[Row]) -> str:
    """A line for each case, with its variants side by side, and then the failures."""
    lines = ["kernel/wall ms (speed-ups over the peer) share of the bandwidth floor, peak MiB"]
    for op, group in groupby(rows, lambda row: row.op):
        cells = {(row.case, row.variant): _cell(row) for row in group}
        cases, variants = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
        grid = [[op, *variants]]
        grid += [[case, *(cells.get((case, name), "") for name in variants)] for case in cases]
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        lines += ["", *(" | ".join(map(str.ljust, line, widths)).rstrip() for line in grid)]
    failures = (f"{row.op}, {row.variant}: {row.error}" for row in rows if row.error)
    return "\n".join([*lines, "", *dict.fromkeys(failures)]).rstrip()


def _ratio(peer: Spread | None, own: Spread | None) -> float | None:
    return peer.median / own.median if peer and own else None


def _cell(row: Row) -> str:
    if row.wall is None:
        return "failed"
    text = _pair(row.kernel.median if row.kernel else None, row.wall.median)
    if row.wall_speedup and row.variant != PEER:
        text += f" ({_pair(row.kernel_speedup, row.wall_speedup)}×)"
    if row.floor_share is not None:
        text += f" {row.floor_share:.0%}"
    if row.peak_bytes is not None:
        text += f" {row.peak_bytes / 2**20:.0f}M"
    return text


def _pair(*values: float | None) -> str:
    return "/".join("-" if v is None else f"{v:.3g}" if v < 999 else f"{v:.0f}" for v in values)
