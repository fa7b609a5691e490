"""A comparison as rows of text, and those in a terminal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from splatlab.report.columns import COSTS, COUNTS, LPIPS, PROFILE, PSNRS, SCORES, Metric
from splatlab.report.comparison import Comparison, Report
from splatlab.report.statistics import CONFIDENCE
from splatlab.report.variants import Variant

_MARKS = {True: " ≈", False: "", None: " ?"}


class Column(NamedTuple):
    title: str
    change: str = ""  # the heading of its cells' changes, if they have any


class Cell(NamedTuple):
    value: str
    change: str = ""  # against the baseline


@dataclass(frozen=True)
class Row:
    label: str
    cells: list[Cell]  # empty if no run has finished
    trouble: str


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    rows: list[Row]
    notes: list[str]

    @classmethod
    def of(cls, comparison: Comparison, brief: bool = False) -> "Table":
        few = list(dict.fromkeys((PSNRS[0], comparison.quality, *LPIPS)))
        scores = comparison.measured(few if brief else SCORES)
        costs = comparison.measured(list(COSTS.values()))
        others = comparison.measured(PROFILE if brief else (*PROFILE, *COUNTS))
        columns = [Column("seeds"), *(Column(metric.title, "Δ") for metric in scores)]
        columns += [Column(metric.title, "ratio") for metric in costs]
        columns += [*(Column(metric.title) for metric in others), Column("Pareto")]

        def cells(variant: Variant) -> list[Cell]:
            found = [Cell(str(variant.seeds))]
            for metric in (*scores, *costs):
                change = _change(comparison, variant, metric)
                found.append(Cell(_value(comparison, variant, metric), change))
            found += [Cell(_value(comparison, variant, metric, spread=False)) for metric in others]
            return [*found, Cell(", ".join(fronts_of(comparison, variant)))]

        rows = [Row(v.label, cells(v) if v.seeds else [], v.trouble) for v in comparison.variants]
        return cls(columns, rows, _notes(comparison))

    @property
    def headings(self) -> list[str]:
        """For plain text, where a change has a column of its own."""
        return [text for column in self.columns for text in column if text]

    def texts(self, row: Row) -> list[str]:
        pairs = zip(row.cells, self.columns, strict=False)
        return [text for cell, column in pairs for text in cell[: 2 if column.change else 1]]

    def padded(self, row: Row) -> list[str]:
        return self.texts(row) or ["0", *[""] * (len(self.headings) - 1)]


def fronts_of(comparison: Comparison, variant: Variant) -> list[str]:
    """The costs against which it is on the Pareto front."""
    return [
        name
        for name, cost in COSTS.items()
        if any(member is variant for member, _, _ in comparison.front(cost))
    ]


def terminal_text(report: Report) -> str:
    lines = [report.origin, *(f"warning: {warning}" for warning in report.warnings)]
    notes: dict[str, None] = {}
    for comparison in report.comparisons:
        table = Table.of(comparison, brief=True)
        grid = [[comparison.title, *table.headings]]
        grid += [[row.label, *table.texts(row)] for row in table.rows]
        first, *others = _widths(grid)
        lines.append("")
        for (label, *cells), trouble in zip(
            grid, ["", *(r.trouble for r in table.rows)], strict=True
        ):
            lines.append("  ".join([label.ljust(first), *map(str.rjust, cells, others), trouble]))
        lines += filter(None, [comparison.verdict])
        notes |= dict.fromkeys(table.notes)
    return "\n".join(printable(line).rstrip() for line in (*lines, "", *notes))


def printable(text: str) -> str:
    """On one line, and without the characters that would steer a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def _widths(grid: Sequence[Sequence[str]]) -> list[int]:
    return [max(len(row[i]) for row in grid if i < len(row)) for i in range(len(grid[0]))]


def _value(comparison: Comparison, variant: Variant, metric: Metric, spread: bool = True) -> str:
    if (estimate := comparison.estimate(variant, metric)) is None:
        return ""
    text = f"{estimate.mean:,.{metric.digits}f}"
    if spread and estimate.deviation is not None:
        text += f" ± {estimate.deviation:.{metric.digits}f}"
    return text


def _change(comparison: Comparison, variant: Variant, metric: Metric) -> str:
    if variant is comparison.baseline:
        return "baseline" if len(comparison.variants) > 1 else ""
    own, difference = comparison.estimate(variant, metric), comparison.difference(variant, metric)
    if own is None or difference is None:
        return ""
    if metric in SCORES:
        text = f"{difference.value:+z.{metric.digits}f}"
        if difference.margin is not None:
            text += f" ± {difference.margin:.{metric.digits}f}"
    else:
        base = own.mean - difference.value
        text = f"{own.mean / base:.2f}×" if base else ""
    return text and text + _MARKS[difference.within_noise]


def _notes(comparison: Comparison) -> list[str]:
    seeds = [variant.seeds for variant in comparison.variants if variant.seeds]
    notes = []
    if any(count > 1 for count in seeds):
        notes.append(
            f"Values are means ± the standard deviation over seeds, and differences have Welch's "
            f"{CONFIDENCE:.0%} interval. ≈ marks a difference within noise: not shown to differ."
        )
    if 1 in seeds and len(seeds) > 1:
        notes.append("? marks a difference whose noise is unknown: that takes two seeds a side.")
    if comparison.measured(PSNRS):
        notes.append(
            f"Pareto names the costs that a row trades best against {comparison.quality.title}. "
            "There, a difference within noise counts as none."
        )
    return notes
