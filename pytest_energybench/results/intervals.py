"""A value with its 95% interval, and the arithmetic on such values."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import Self

Z95 = 1.96


@dataclasses.dataclass(frozen=True)
class Interval:
    """A value and its 95% interval."""

    value: float
    low: float
    high: float

    @staticmethod
    def around(value: float, half_width_share: float) -> Interval:
        """Make the interval of an amount that cannot be negative."""
        return Interval(value, value * max(0.0, 1 - half_width_share), value * (1 + half_width_share))

    @staticmethod
    def plus_minus(value: float, half_width: float) -> Interval:
        return Interval(value, value - half_width, value + half_width)

    @staticmethod
    def total(parts: Iterable[Interval]) -> Interval:
        """Sum the parts. Errors add in full, since cards that share a workload err together."""
        return Interval(*map(sum, zip((0.0, 0.0, 0.0), *(one.numbers for one in parts), strict=True)))

    @property
    def numbers(self) -> tuple[float, float, float]:
        return self.value, self.low, self.high

    @property
    def half_width(self) -> float:
        return (self.high - self.low) / 2

    @property
    def half_width_share(self) -> float:
        """Infinite for a value of zero, as no share of that says anything."""
        return self.half_width / abs(self.value) if self.value else math.inf

    @property
    def longer_side(self) -> float:
        return max(self.high - self.value, self.value - self.low)

    def exceeds(self, size: float) -> bool:
        """Whether the whole interval is further from zero than that."""
        return self.low > size or self.high < -size

    def replaced(self, **numbers: float) -> Self:
        return dataclasses.replace(self, **numbers)

    def scaled(self, factor: float) -> Self:
        low, high = sorted((self.low * factor, self.high * factor))
        return self.replaced(value=self.value * factor, low=low, high=high)

    def holding(self, other: Interval) -> Self:
        """This value, with an interval that holds the other's too."""
        return self.replaced(low=min(self.low, other.low), high=max(self.high, other.high))

    def minus(self, other: Interval) -> Interval:
        """Subtract a value whose error is independent of this one's."""
        value = self.value - other.value
        below = math.hypot(self.value - self.low, other.high - other.value)
        return Interval(value, value - below, value + math.hypot(self.high - self.value, other.value - other.low))

    def times(self, other: Interval) -> Interval:
        """Multiply by a value whose error is independent of this one's."""
        half_width = math.hypot(self.half_width * other.value, other.half_width * self.value)
        return Interval.plus_minus(self.value * other.value, half_width)

    def combined_with(self, other: Interval | None) -> Interval:
        """Combine two independent estimates of one value, each weighed by its precision."""
        if other is None or not (both := self.half_width**2 + other.half_width**2):
            return self
        weight = self.half_width**2 / both
        value = self.value + weight * (other.value - self.value)
        return Interval.plus_minus(value, other.half_width * math.sqrt(weight))

    def in_unit(self, unit: str) -> Metric:
        return Metric(float(self.value), float(self.low), float(self.high), unit)


@dataclasses.dataclass(frozen=True)
class Metric(Interval):
    """A figure and its 95% interval, in SI units."""

    unit: str
