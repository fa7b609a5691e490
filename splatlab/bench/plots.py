"""A chart for each op."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from splatlab.bench.results import Row
from splatlab.files import replacing

_CLOCKS = {"kernel": "kernel time", "wall": "wall-clock time"}
_MARKERS = "osD^v<>"


def plot(rows: Sequence[Row], out: Path, device_name: str) -> None:
    """Write `<op>.png` into `out` for each op that has a timing."""
    for op, group in groupby(rows, lambda row: row.op):
        own = list(group)
        clocks = [clock for clock in _CLOCKS if any(getattr(row, clock) for row in own)]
        if not clocks:
            continue
        cases = list(dict.fromkeys(row.case for row in own))
        size = (3.5 + 4 * len(clocks), 1.9 + 0.36 * len(cases))
        figure = Figure(figsize=size, layout="constrained")
        panels = figure.subplots(1, len(clocks), sharex=True, sharey=True, squeeze=False)[0]
        for axes, clock in zip(panels, clocks, strict=True):
            _draw(axes, own, cases, clock)
        figure.suptitle(f"{op}, forward + backward, on {device_name}")
        handles, labels = panels[-1].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside lower center", ncols=5, frameon=False)
        with replacing(out / f"{op}.png") as scratch:
            figure.savefig(scratch, dpi=110)


def _draw(axes: Axes, rows: Sequence[Row], cases: list[str], clock: str) -> None:
    """Dots and not bars: on a logarithmic axis a bar's length means nothing."""
    for index, variant in enumerate(dict.fromkeys(row.variant for row in rows)):
        timed = [row for row in rows if row.variant == variant and getattr(row, clock)]
        if not timed:
            continue
        spreads = [getattr(row, clock) for row in timed]
        axes.errorbar(
            [s.median for s in spreads],
            [cases.index(row.case) for row in timed],
            xerr=[[s.median - s.low for s in spreads], [s.high - s.median for s in spreads]],
            fmt=_MARKERS[index % len(_MARKERS)],
            color=f"C{index}",
            alpha=0.85,
            capsize=2,
            label=variant,
        )
    floors, heights = [row.floor_ms for row in rows], [cases.index(row.case) for row in rows]
    axes.plot(floors, heights, "k|", markersize=14, label="bandwidth floor")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel(f"{_CLOCKS[clock]}, ms (median, 10% to 90%)")
    axes.set_yticks(range(len(cases)), cases)
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.grid(color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
