"""Quality against cost, and the curves."""

import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, ScalarFormatter

from splatlab.report.columns import COSTS, Metric
from splatlab.report.comparison import Comparison
from splatlab.report.table import printable
from splatlab.report.variants import Variant

_MARKERS = "osD^vP<X>*h"  # one more than there are colours, so that pairs repeat late
_LONGEST_LABEL = 72
_LONGEST_LEGEND = 24
_CURVES = {"loss": ("train/loss", "training loss"), "validation": ("val/psnr", "held-out PSNR")}


@dataclass(frozen=True)
class Picture:
    name: str  # fit for a file
    caption: str
    content: bytes
    format: str = "png"


def plots(comparison: Comparison) -> Iterator[Picture]:
    for name, cost in COSTS.items():
        if points := comparison.points(cost):
            has_bars = any(quality.deviation is not None for *_, quality in points)
            bars = ", ± standard deviation" if has_bars else ""
            yield Picture(name, f"Quality against {name}{bars}.", _trade_off(comparison, cost))
    if not comparison.is_average:
        for name, (key, title) in _CURVES.items():
            if png := _curves(comparison, key, title):
                yield Picture(name, f"The {title}, with a line for each run.", png)


def _trade_off(comparison: Comparison, cost: Metric) -> bytes:
    axes, points = _axes(cost.title, comparison.quality.title), comparison.points(cost)
    front = comparison.front(cost)
    xs, ys = [x.mean for _, x, _ in front], [y.mean for _, _, y in front]
    front_style: dict[str, Any] = {"color": "0.55", "marker": "o", "markersize": 14, "mfc": "none"}
    axes.plot(xs, ys, "--", drawstyle="steps-post", linewidth=1, **front_style)
    for variant, x, y in points:
        style = _style(comparison, variant)
        axes.errorbar(x.mean, y.mean, y.deviation, x.deviation, elinewidth=1, **style)
    axes.margins(0.08)
    axes.set_xlim(0, 1.08 * axes.dataLim.xmax or 1)
    axes.ticklabel_format(useOffset=False)
    keys = [
        Line2D([], [], linestyle="", label=v.label, **_style(comparison, v)) for v, *_ in points
    ]
    return _png(axes, [*keys, Line2D([], [], ls="--", lw=1, label="Pareto front", **front_style)])


def _curves(comparison: Comparison, key: str, title: str) -> bytes | None:
    axes, keys = _axes("pixels seen", title), []
    for variant in comparison.variants:
        curves = [curve for run in variant.runs if len(curve := run.curve(key)) > 2]
        style = _style(comparison, variant)
        style.update(linewidth=1.1, markersize=5)
        for curve in curves:
            axes.plot(*zip(*curve, strict=True), markevery=[-1], alpha=0.8, **style)
        if curves:
            keys.append(Line2D([], [], label=variant.label, **style))
    if not keys:
        return None
    low, high = axes.dataLim.intervaly
    if key == "train/loss" and high > 4 * low > 0:
        axes.set_yscale("log")
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        axes.yaxis.set_major_formatter(ScalarFormatter())
    axes.xaxis.set_major_formatter(EngFormatter())
    return _png(axes, keys)


def _style(comparison: Comparison, variant: Variant) -> dict[str, Any]:
    index = next(i for i, other in enumerate(comparison.variants) if other is variant)
    return {"color": f"C{index}", "marker": _MARKERS[index % len(_MARKERS)]}


def _axes(x: str, y: str) -> Axes:
    axes = Figure(figsize=(5.4, 3.3)).subplots()
    axes.set(xlabel=x, ylabel=y, axisbelow=True)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _png(axes: Axes, keys: list[Line2D]) -> bytes:
    if len(keys) <= _LONGEST_LEGEND:
        labels = [_shortened(str(key.get_label())) for key in keys]
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (-0.12, -0.2)}
        legend = axes.legend(keys, labels, frameon=False, fontsize=9, markerscale=0.85, **place)
        for text in legend.get_texts():
            text.set_parse_math(False)
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the tables show what the font lacks
        axes.figure.savefig(file, format="png", dpi=130, bbox_inches="tight")  # type: ignore[union-attr]
    return file.getvalue()


def _shortened(label: str) -> str:
    label = printable(label)
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…"
