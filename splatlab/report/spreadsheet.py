"""report.csv: a row for each scene and variant, in the units of metrics.json."""

import csv
import io
from dataclasses import replace
from typing import Any

from splatlab.report.columns import COSTS, COUNTS, PROFILE, SCORES, Metric
from splatlab.report.comparison import Comparison, Report
from splatlab.report.table import fronts_of
from splatlab.report.variants import Variant

_METRICS = [replace(metric, unit=1) for metric in (*SCORES, *COSTS.values(), *PROFILE, *COUNTS)]


def records(report: Report) -> list[dict[str, Any]]:
    """All have the same keys. A value that is not known is None."""
    keys = dict.fromkeys(k for c in report.comparisons for v in c.variants for k in v.settings)
    metrics = [m for m in _METRICS if any(c.measured([m]) for c in report.comparisons)]
    return [
        {
            "scene": comparison.title,
            "variant": variant.label,
            **{key: variant.settings.get(key) for key in keys},
            "is_baseline": variant is comparison.baseline,
            "seeds": variant.seeds,
            **{k: v for m in metrics for k, v in _numbers(comparison, variant, m).items()},
            "pareto": " ".join(fronts_of(comparison, variant)),
            "trouble": variant.trouble,
            "protocol": " ".join(sorted({run.protocol for run in variant.finished})),
        }
        for comparison in report.comparisons
        for variant in comparison.variants
    ]


def csv_text(report: Report) -> str:
    rows, text = records(report), io.StringIO()
    lines = [list(rows[0]), *(row.values() for row in rows)]
    csv.writer(text).writerows([_inert(cell) for cell in line] for line in lines)
    return text.getvalue()


def _numbers(comparison: Comparison, variant: Variant, metric: Metric) -> dict[str, Any]:
    own, difference = comparison.estimate(variant, metric), comparison.difference(variant, metric)
    return {
        metric.key: own and own.mean,
        f"{metric.key}_std": own and own.deviation,
        f"{metric.key}_delta": difference and difference.value,
        f"{metric.key}_margin": difference and difference.margin,
        f"{metric.key}_within_noise": difference and difference.within_noise,
    }


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
