"""What is known of how a test's figures move between runs while its code stays the same."""

from __future__ import annotations

import math
from typing import NamedTuple

from pydantic import BaseModel


class Uncertain(NamedTuple):
    """A value and the half-width of its 95% interval."""

    value: float
    half_width: float

    def times(self, other: Uncertain) -> Uncertain:
        return Uncertain(
            self.value * other.value, math.hypot(self.half_width * other.value, other.half_width * self.value)
        )

    def scaled(self, factor: float) -> Uncertain:
        return Uncertain(self.value * factor, self.half_width * abs(factor))

    def with_evidence(self, other: Uncertain | None) -> Uncertain:
        """Combine two estimates, each weighed by its precision."""
        if other is None or not (both := self.half_width**2 + other.half_width**2):
            return self
        weight = self.half_width**2 / both
        return Uncertain(self.value + weight * (other.value - self.value), other.half_width * math.sqrt(weight))


class Trend(BaseModel):
    """One metric of one test, over saved runs."""

    share_per_k: Uncertain | None
    """How it rises with the card's temperature. None if the runs were all equally warm."""
    spread_share: float
    """The 95% half-width between two processes, beyond their own intervals and heat."""


class History(BaseModel):
    """What saved runs say of one test and its cards."""

    trends: dict[str, Trend] = {}
    leaks_w_per_k: dict[str, Uncertain] = {}
    """By a card's UUID, how its power under load rises with heat."""
