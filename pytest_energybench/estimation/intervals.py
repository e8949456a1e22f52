"""A value with its 95% interval, and the arithmetic on such figures."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Z95 = 1.96
_MAX_GROUPS = 8
_T95 = {3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36}  # Student's t, by degrees of freedom


class Figure(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def around(cls, value: float, half_width_share: float) -> Figure:
        return cls(value, value * max(0.0, 1 - half_width_share), value * (1 + half_width_share))

    @classmethod
    def total(cls, figures: Iterable[Figure]) -> Figure:
        """Sum the figures. Errors add in full, since cards that share a workload err together."""
        return cls(*map(sum, zip(*figures, strict=True)))

    @property
    def half_width_share(self) -> float:
        return (self.high - self.low) / 2 / self.value if self.value > 0 else math.inf

    def scaled(self, factor: float) -> Figure:
        return Figure(self.value * factor, self.low * factor, self.high * factor)

    def holding(self, other: Figure) -> Figure:
        """This value, with an interval that holds the other's too."""
        return Figure(self.value, min(self.low, other.low), max(self.high, other.high))

    def minus(self, other: Figure) -> Figure:
        value = self.value - other.value
        below = math.hypot(self.value - self.low, other.high - other.value)
        return Figure(value, value - below, value + math.hypot(self.high - self.value, other.value - other.low))


def ratio(amounts: Sequence[float], counts: Sequence[float], assumed_scatter: float) -> Figure:
    """Amount per count. Neighbours are alike, so the interval comes from a few long groups.

    Too few groups say little of their scatter, which is then taken to be at least `assumed_scatter`.
    """
    value = sum(amounts) / sum(counts)
    groups = min(len(amounts), _MAX_GROUPS)
    if value <= 0:
        return Figure(0.0, 0.0, 0.0)
    edges = [round(len(amounts) * group / groups) for group in range(groups + 1)]
    parts = [slice(edges[group], edges[group + 1]) for group in range(groups)]
    misses = [(sum(amounts[part]) / value - sum(counts[part])) / (sum(counts) / groups) for part in parts]
    scatter = math.sqrt(sum(miss**2 for miss in misses) / max(1, groups - 1))
    spread = _T95[groups - 1] * scatter if groups - 1 in _T95 else max(_T95[3] * scatter, Z95 * assumed_scatter)
    return Figure.around(value, spread / math.sqrt(groups))


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
