"""Spread over seeds, differences, and the Pareto front."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtrit

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    mean: float
    deviation: float | None  # the sample's standard deviation; None from one seed
    count: int

    @classmethod
    def of(cls, samples: Iterable[float]) -> "Estimate | None":
        values = list(samples)
        if not values:
            return None
        return cls(fmean(values), stdev(values) if len(values) > 1 else None, len(values))


@dataclass(frozen=True)
class Difference:
    value: float
    margin: float | None  # half of Welch's interval; None unless both sides have two seeds

    @classmethod
    def between(cls, own: Estimate, baseline: Estimate) -> "Difference":
        value = own.mean - baseline.mean
        if own.deviation is None or baseline.deviation is None:
            return cls(value, None)
        a, b = own.deviation**2 / own.count, baseline.deviation**2 / baseline.count
        if a + b == 0:
            return cls(value, 0.0)
        freedom = (a + b) ** 2 / (a**2 / (own.count - 1) + b**2 / (baseline.count - 1))
        return cls(value, float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(a + b))

    @property
    def within_noise(self) -> bool | None:
        return None if self.margin is None else abs(self.value) <= self.margin

    @property
    def shown(self) -> float:
        return 0.0 if self.within_noise else self.value


def pareto_front(points: Sequence[tuple[Estimate, Estimate]]) -> list[int]:
    """The indices, cheapest first, of the (cost, quality) that no other matches and beats.

    A difference within noise counts as none.
    """

    def beats(a: tuple[Estimate, Estimate], b: tuple[Estimate, Estimate]) -> bool:
        gains = Difference.between(b[0], a[0]).shown, Difference.between(a[1], b[1]).shown
        return min(gains) >= 0 and max(gains) > 0

    front = [i for i, point in enumerate(points) if not any(beats(p, point) for p in points)]
    return sorted(front, key=lambda index: (points[index][0].mean, points[index][1].mean))
