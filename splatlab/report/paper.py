"""Tables as papers print them: variants as rows, and scenes or metrics as columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from splatlab.report.columns import COSTS, LPIPS, MODEL, PSNRS, SSIM, Metric
from splatlab.report.comparison import Comparison, Report


class Entry(NamedTuple):
    text: str  # empty where the value is missing
    is_best: bool = False


@dataclass(frozen=True)
class PaperTable:
    title: str
    headings: list[str]
    rows: dict[str, list[Entry]]  # by the variant's label


def overview(report: Report) -> PaperTable | None:
    """Every metric of the only scene, or of the mean over scenes."""
    if (comparison := report.overall) is None:
        return None
    metrics = _metrics(report, [comparison])
    columns = [(comparison, metric) for metric in metrics]
    return _table(comparison.title, [metric.title for metric in metrics], columns)


def by_scene(report: Report) -> list[PaperTable]:
    """A table for each metric, if there are several scenes."""
    if len(each := report.comparisons) == 1:
        return []
    headings = ["mean" if comparison.is_average else comparison.title for comparison in each]
    return [
        _table(metric.title, headings, [(comparison, metric) for comparison in each])
        for metric in _metrics(report, each)
    ]


def _metrics(report: Report, comparisons: Sequence[Comparison]) -> list[Metric]:
    quality = (report.overall or comparisons[0]).quality
    wanted = dict.fromkeys((PSNRS[0], quality, SSIM, *LPIPS, *MODEL, *COSTS.values()))
    return [metric for metric in wanted if any(each.measured([metric]) for each in comparisons)]


def _table(
    title: str, headings: list[str], columns: Sequence[tuple[Comparison, Metric]]
) -> PaperTable:
    labels = dict.fromkeys(v.label for comparison, _ in columns for v in comparison.variants)
    entries = [_column(*column) for column in columns]
    rows = {label: [column.get(label, Entry("")) for column in entries] for label in labels}
    return PaperTable(title, headings, rows)


def _column(comparison: Comparison, metric: Metric) -> dict[str, Entry]:
    """The best are those that print alike. Where all do, none is marked."""
    estimates = {v.label: comparison.estimate(v, metric) for v in comparison.variants}
    means = {label: round(e.mean, metric.digits) for label, e in estimates.items() if e}
    values = set(means.values())
    best = max(values, key=lambda value: metric.sign * value) if len(values) > 1 else None
    return {label: Entry(f"{x:,.{metric.digits}f}", x == best) for label, x in means.items()}
