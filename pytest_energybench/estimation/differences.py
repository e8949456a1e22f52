"""The ratio between two sides that took turns, with an interval from their paired differences."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytest_energybench.estimation.sampling_error import ALPHA, Array, student_t

_EXPECTATION_ROUNDS = 6  # how many rounds the expected error counts for, beside those that were seen
REFUTING_MULTIPLE = 4
"""A scatter of this many times the expected one shows that the expectation is not of this work."""
_MOST_GROUPS = 24
_FEWEST_TO_FIT_ORDER = 4


class Difference(NamedTuple):
    """Errors are standard deviations of the log ratio."""

    log_ratio: float
    error: float
    degrees_of_freedom: int
    bias: float = 0.0
    """The part of the error that is the same in every round, and so does not show in their scatter."""

    def shares(self, alpha: float, comparisons: int = 1) -> tuple[float, float]:
        """The interval of the change. With several `comparisons`, one that holds for all of them at once.

        `alpha` is the chance of a miss that this look at the data may spend. The bias is the same at every look.
        """
        by_chance = student_t(alpha / comparisons, self.degrees_of_freedom) * self.error
        by_bias = statistics.NormalDist().inv_cdf(1 - ALPHA / comparisons / 2) * self.bias
        half_width = min(math.hypot(by_chance, by_bias), math.log(1e6))
        return math.expm1(self.log_ratio - half_width), math.expm1(self.log_ratio + half_width)


def difference(
    amounts: Array, counts: Array, went_later: Sequence[float], expected_error: float, least_error: float = 0.0
) -> Difference | None:
    """How the second column's amount for each count differs from the first's. None unless both are above zero.

    Each row is a round. `went_later` says by how many places the second side came after the first in it. That effect
    is fitted and taken out, and with it any steady drift. `expected_error` steadies the scatter of a few rounds.
    """
    # Neighbouring rounds are alike, so many are taken as a few long groups.
    starts = np.linspace(0, len(amounts), min(len(amounts), _MOST_GROUPS), endpoint=False).astype(int)
    order = np.add.reduceat(went_later, starts) / np.diff(starts, append=len(amounts))
    amounts, counts = np.add.reduceat(amounts, starts), np.add.reduceat(counts, starts)
    if min(*amounts.sum(axis=0), *counts.sum(axis=0)) <= 0:
        return None
    rates = amounts.sum(axis=0) / counts.sum(axis=0)
    misses = (amounts / rates - counts) / counts.mean(axis=0)
    paired = misses[:, 1] - misses[:, 0]
    fits_order = len(paired) >= _FEWEST_TO_FIT_ORDER and np.ptp(order) > 0
    design = np.column_stack([np.ones(len(paired)), *[order] * int(fits_order)])
    inverse = np.linalg.inv(design.T @ design)
    effects = inverse @ design.T @ paired
    freedom = len(paired) - design.shape[1]
    squares = ((paired - design @ effects) ** 2).sum() * inverse[0, 0]
    expected_rounds = (
        0 if freedom and squares > freedom * (REFUTING_MULTIPLE * expected_error) ** 2 else _EXPECTATION_ROUNDS
    )
    variance = (squares + expected_rounds * expected_error**2) / (freedom + expected_rounds)
    log_ratio = math.log(rates[1] / rates[0]) + float(effects[0])
    return Difference(log_ratio, max(math.sqrt(variance), least_error), freedom + expected_rounds)
