"""How much a metric changed between two sides that took turns, and whether that is sure yet."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from pytest_energybench.estimation.differences import Difference
from pytest_energybench.estimation.sampling_error import ALPHA
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.results.intervals import Z95
from pytest_energybench.results.metrics import MAX_LOAD, METRICS, WHOLE, status_of
from pytest_energybench.results.record import Change, Record, Status

EARLY_CHECKS, EARLY_ALPHA, LAST_ALPHA = 10, 0.01, 0.025
# Rare errors seldom coincide, so the guard against false alarms adds up the chances of all the checks.
_GUARD_SHARE = ALPHA / (EARLY_CHECKS * EARLY_ALPHA + LAST_ALPHA)
_FEWEST_COMPARISONS = 5  # so that a lone test raises a false alarm at most 1 time in 200, whatever its threshold
_KNOWN_SCATTER_FREEDOM = 1000


class InterimCheck(NamedTuple):
    """How one side differs from the first, as far as the rounds so far show."""

    differences: Mapping[str, Difference]
    """By metric."""
    alpha: float
    """The chance of a miss that this check may spend."""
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


class _Interval(NamedTuple):
    low: float
    high: float
    status: Status


@dataclasses.dataclass(frozen=True)
class ChangeRule:
    """The numbers by which a change is sure."""

    thresholds: Mapping[str, float]
    comparisons: int
    """How many the whole run makes. A regression must differ from zero surely enough for all of them at once."""
    part: str = WHOLE
    """That which is taking turns."""

    def is_sure(self, check: InterimCheck) -> bool:
        """Whether more rounds of this part would leave every verdict as it is."""
        deciding = {metric: found for metric in self.thresholds if (found := _difference_in(self.part, check, metric))}
        for metric, difference in deciding.items():
            if self._interval(metric, difference, check.alpha).status == "inconclusive":
                return False
        if any(_has_own_interval(metric, check) for metric in self.thresholds):
            return check.is_precise("energy")
        return bool(deciding) or check.is_clear("energy")

    def changes(self, baseline: Record, current: Record, checks: Mapping[str, InterimCheck]) -> dict[str, Change]:
        """How each metric changed.

        By metric. `checks` has the last check at each part. A metric that is not above zero has no change.
        """
        changes = {}
        for metric, after in current.metrics.items():
            before = baseline.metrics.get(metric)
            if before is None or min(before.value, after.value) <= 0:
                continue
            log_ratio = math.log(after.value / before.value)
            error = math.hypot(before.half_width_share, after.half_width_share) / Z95
            difference, alpha = Difference(log_ratio, error, _KNOWN_SCATTER_FREEDOM), ALPHA
            for part, check in checks.items():
                if paired := _difference_in(part, check, metric):
                    difference, alpha = paired, check.alpha
            changes[metric] = Change(
                baseline=before.value,
                share=math.expm1(difference.log_ratio),
                threshold=self.thresholds.get(metric),
                **self._interval(metric, difference, alpha)._asdict(),
            )
        return changes

    def _interval(self, metric: str, difference: Difference, alpha: float) -> _Interval:
        threshold, (low, high) = self.thresholds.get(metric), difference.shares(alpha)
        status = status_of(metric, low, high, threshold)
        if status == "regressed" and threshold is not None:
            for_the_run = difference.shares(_GUARD_SHARE * alpha, max(self.comparisons, _FEWEST_COMPARISONS))
            if status_of(metric, *for_the_run, None) != "regressed":
                return _Interval(*for_the_run, "inconclusive")
        return _Interval(low, high, status)


def _difference_in(part: str, check: InterimCheck, metric: str) -> Difference | None:
    if part == WHOLE and metric in check.differences:
        return check.differences[metric]
    kind = METRICS.get(metric)
    if kind is None or kind.derived_from is None or kind.derived_from[0] != part:
        return None
    found = check.differences.get(kind.derived_from[1])
    return found._replace(log_ratio=-found.log_ratio) if found and kind.higher_is_better else found


def _has_own_interval(metric: str, check: InterimCheck) -> bool:
    """Whether this is a model's metric that no block shows, such as the time to first token."""
    is_model = "energy_per_request" in check.differences
    return (
        is_model
        and metric != MAX_LOAD
        and metric in METRICS
        and metric not in check.differences
        and not METRICS[metric].derived_from
    )
