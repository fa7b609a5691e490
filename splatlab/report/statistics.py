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


def pareto_front(points: Sequence[tuple[float, float]]) -> list[int]:
    """The indices, cheapest first, of the (cost, quality) that no other matches and beats."""
    front = [
        index
        for index, (cost, quality) in enumerate(points)
        if not any(c <= cost and q >= quality and (c, q) != (cost, quality) for c, q in points)
    ]
    return sorted(front, key=lambda index: points[index])
