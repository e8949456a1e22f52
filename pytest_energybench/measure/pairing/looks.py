"""The order of the turns, and when the data may be looked at.

Stopping at the first 95% interval that looks sure would be wrong far more often than 1 time in 20. So the 5% is shared
out in advance: half among a few early looks, and half for the last one, at the time limit.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pytest_energybench.estimation.differences import ALPHA, Difference
from pytest_energybench.measure.stopping import Limits

_EARLY_LOOKS = 5


class Look(NamedTuple):
    """How one side differs from the first, as far as the rounds so far show."""

    differences: Mapping[str, Difference]
    """By metric."""
    alpha: float
    """The chance of a miss that this look may spend."""
    rounds: int
    precision_share: float
    """The half-width that is good enough where there is no threshold to be sure of."""

    def is_precise(self, metric: str) -> bool:
        low, high = self.differences[metric].shares(self.alpha)
        return (high - low) / (2 + high + low) <= self.precision_share

    def satisfies(self, limits: Limits) -> bool:
        """Whether it has the precision that the user asked for, if any."""
        return not limits.precision_share or self.is_precise("energy")

    def is_clear(self, metric: str) -> bool:
        """Whether the sides surely differ in it, or else are known to be close."""
        low, high = self.differences[metric].shares(self.alpha)
        return low > 0 or high < 0 or self.is_precise(metric)


IsSure = Callable[[Sequence[Look]], bool]
"""Given a look for each side but the first, says whether to stop."""


class Looks:
    last_alpha = ALPHA / 2

    def __init__(self, first_s: float, last_s: float) -> None:
        self._due_s, self._last_s, self._left = first_s, last_s, _EARLY_LOOKS

    def is_due(self, elapsed_s: float) -> bool:
        return self._left > 0 and elapsed_s >= self._due_s

    def spend(self, elapsed_s: float) -> float:
        """Take an early look, and return its alpha. The rest are spread evenly over the logarithm of the time."""
        self._due_s = elapsed_s * max(1.0, self._last_s / elapsed_s) ** (1 / self._left)
        self._left -= 1
        return (ALPHA - self.last_alpha) / _EARLY_LOOKS


def order(round_number: int, sides: int) -> list[int]:
    """Which side goes when. Two go AB BA BA AB, which cancels a drift and its curvature. More take turns to lead."""
    rotated = [(side + round_number // 2) % sides for side in range(sides)]
    return rotated[::-1] if round_number % 2 else rotated
