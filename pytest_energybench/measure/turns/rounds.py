"""The loop of turns: their order, when the data may be looked at, and when to stop.

Stopping at the first 95% interval that looks sure would be wrong far more often than 1 time in 20. So the early checks
use 99% intervals, and the last one, at the time limit, 97.5%. Checks share most of their data and so err together, and
the interval at which the turns stop holds the truth 95 times in 100.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from pytest_energybench.estimation.differences import Difference
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.turns.changes import EARLY_ALPHA, EARLY_CHECKS, LAST_ALPHA, ChangeRule, InterimCheck
from pytest_energybench.system.clock import HOST_CLOCK, Clock


class CheckSchedule:
    last_alpha = LAST_ALPHA

    def __init__(self, first_s: float, last_s: float) -> None:
        self._due_s, self._last_s, self._left = first_s, last_s, EARLY_CHECKS

    def is_due(self, elapsed_s: float) -> bool:
        return self._left > 0 and elapsed_s >= self._due_s

    def spend(self, elapsed_s: float) -> float:
        """Take an early check, and return its alpha. The rest are spread evenly over the logarithm of the time."""
        self._due_s = elapsed_s * max(1.0, self._last_s / elapsed_s) ** (1 / self._left)
        self._left -= 1
        return EARLY_ALPHA


def order(round_number: int, sides: int) -> list[int]:
    """Which side goes when. Two go AB BA BA AB, which cancels a drift and its curvature. More take turns to lead."""
    rotated = [(side + round_number // 2) % sides for side in range(sides)]
    return rotated[::-1] if round_number % 2 else rotated


class Estimate(NamedTuple):
    differences: Sequence[Mapping[str, Difference]]
    """For each side but the first, by metric."""
    rounds: int
    until_s: float
    """When the last of those rounds ended."""


class TurnTaker(Protocol):
    """What one side's turn is, and what the turns so far show."""

    sides: int

    @property
    def precision_share(self) -> float:
        """The half-width that is good enough, unless the user has asked for another."""

    def take(self, side: int, round_number: int) -> None: ...

    def is_out_of_time(self, limit_s: float) -> bool: ...

    def is_enough(self) -> bool:
        """Whether the rounds so far will do for an early check."""

    def are_long(self) -> bool:
        """Whether a turn costs more than a pause for the estimate does."""

    def early_estimate(self) -> Callable[[], Estimate | None]:
        """Start on an estimate. The result waits for it, and gives None if it is too early to say."""

    def last_estimate(self) -> Estimate: ...


def take_turns(
    turns: TurnTaker, limits: Limits, rule: ChangeRule, clock: Clock = HOST_CLOCK
) -> tuple[list[InterimCheck], str]:
    """Run rounds until the differences are sure or the time is up. Each side has `limits` to itself.

    Returns the last check at each side but the first, and what stopped the rounds.
    """
    began_s, limit_s = clock.now_s(), turns.sides * limits.max_s
    schedule = CheckSchedule(turns.sides * (limits.min_s or 0), limit_s)

    def checks_at(estimate: Estimate, alpha: float) -> list[InterimCheck]:
        precision_share = limits.precision_share or turns.precision_share
        return [InterimCheck(one, alpha, estimate.rounds, precision_share) for one in estimate.differences]

    def if_sure(estimate: Estimate | None) -> list[InterimCheck]:
        checks = checks_at(estimate, schedule.spend(estimate.until_s - began_s)) if estimate else []
        return checks if checks and all(check.satisfies(limits) and rule.is_sure(check) for check in checks) else []

    pending, round_number = None, 0
    while True:
        for side in order(round_number, turns.sides):
            turns.take(side, round_number)
            # The estimate was made beside that turn, since a pause for it would let the card cool.
            if pending and (checks := if_sure(pending())):
                return checks, "precision"
            pending = None
        round_number += 1
        if turns.is_out_of_time(limit_s):
            return checks_at(turns.last_estimate(), schedule.last_alpha), "max-time"
        if turns.is_enough() and schedule.is_due(clock.now_s() - began_s):
            pending = turns.early_estimate()
            if turns.are_long():
                if checks := if_sure(pending()):
                    return checks, "precision"
                pending = None
