"""A comparison as rows of text, and those in a terminal."""

from collections.abc import Sequence
from dataclasses import dataclass

from splatlab.report.comparison import (
    COSTS,
    COUNTS,
    PROFILE,
    PSNRS,
    SCORES,
    Comparison,
    Metric,
    Report,
)
from splatlab.report.statistics import CONFIDENCE
from splatlab.report.variants import Variant

_MARKS = {True: " ≈", False: "", None: " ?"}


@dataclass(frozen=True)
class Row:
    label: str
    cells: list[str]  # empty if no run has finished
    trouble: str


@dataclass(frozen=True)
class Table:
    headings: list[str]  # of the cells
    rows: list[Row]
    notes: list[str]

    @classmethod
    def of(cls, comparison: Comparison, brief: bool = False) -> "Table":
        scores = comparison.measured(PSNRS if brief else SCORES)
        costs = comparison.measured(list(COSTS.values()))
        others = comparison.measured(PROFILE if brief else (*PROFILE, *COUNTS))
        headings = ["seeds"]
        headings += [text for metric in scores for text in (metric.title, "Δ")]
        headings += [text for metric in costs for text in (metric.title, "ratio")]
        headings += [*(metric.title for metric in others), "Pareto"]

        def cells(variant: Variant) -> list[str]:
            texts = [str(variant.seeds)]
            for metric in (*scores, *costs):
                texts += [_value(comparison, variant, metric), _change(comparison, variant, metric)]
            texts += [_value(comparison, variant, metric, spread=False) for metric in others]
            return [*texts, ", ".join(fronts_of(comparison, variant))]

        rows = [Row(v.label, cells(v) if v.seeds else [], v.trouble) for v in comparison.variants]
        return cls(headings, rows, _notes(comparison))

    def padded(self, row: Row) -> list[str]:
        return row.cells or ["0", *[""] * (len(self.headings) - 1)]


def fronts_of(comparison: Comparison, variant: Variant) -> list[str]:
    """The costs against which it is on the Pareto front."""
    return [
        name
        for name, cost in COSTS.items()
        if any(member is variant for member, _, _ in comparison.front(cost))
    ]


def terminal_text(report: Report) -> str:
    lines = [report.origin, *(f"warning: {warning}" for warning in report.warnings)]
    for comparison in report.comparisons:
        table = Table.of(comparison, brief=True)
        grid = [[comparison.title, *table.headings]]
        grid += [[row.label, *(row.cells or [])] for row in table.rows]
        first, *others = _widths(grid)
        lines.append("")
        for (label, *cells), trouble in zip(
            grid, ["", *(r.trouble for r in table.rows)], strict=True
        ):
            lines.append("  ".join([label.ljust(first), *map(str.rjust, cells, others), trouble]))
        lines += table.notes
    return "\n".join(printable(line).rstrip() for line in lines)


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
        return "baseline"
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
            f"Values are means ± the standard deviation over seeds, and Δ has Welch's "
            f"{CONFIDENCE:.0%} interval. ≈ marks a difference within noise: not shown to differ."
        )
    if 1 in seeds:
        notes.append("? marks a difference whose noise is unknown: that takes two seeds a side.")
    if comparison.measured(PSNRS):
        notes.append(f"The Pareto fronts take means, with {comparison.quality.title} as quality.")
    return notes
