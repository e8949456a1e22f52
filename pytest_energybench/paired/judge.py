"""How much a metric changed between two sides that took turns, and whether that is sure yet."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from pytest_energybench.estimation.differences import ALPHA, Difference
from pytest_energybench.estimation.intervals import Z95
from pytest_energybench.gate.change import status_of
from pytest_energybench.measure.pairing.turns import Look
from pytest_energybench.results.metrics import METRICS, WHOLE
from pytest_energybench.results.record import Change, Record, Status

_FEWEST_COMPARISONS = 5  # so that a lone test raises a false alarm at most 1 time in 200, whatever its threshold
_KNOWN_SCATTER_FREEDOM = 1000


class _Interval(NamedTuple):
    low: float
    high: float
    status: Status


@dataclasses.dataclass(frozen=True)
class PairedJudge:
    thresholds: Mapping[str, float]
    comparisons: int
    """How many the whole run makes. A regression must differ from zero surely enough for all of them at once."""

    def is_sure(self, part: str, look: Look) -> bool:
        """Whether more rounds of this part would leave every verdict as it is."""
        deciding = {metric: found for metric in self.thresholds if (found := _difference_in(part, look, metric))}
        for metric, difference in deciding.items():
            if self._interval(metric, difference, look.alpha).status == "inconclusive":
                return False
        if any(_has_own_interval(metric, look) for metric in self.thresholds):
            return look.is_precise("energy")
        return bool(deciding) or look.is_clear("energy")

    def changes(self, baseline: Record, current: Record, looks: Mapping[str, Look]) -> dict[str, Change]:
        """By metric. `looks` has the last look at each part. A metric that is not above zero has no change."""
        changes = {}
        for metric, after in current.metrics.items():
            before = baseline.metrics.get(metric)
            if before is None or min(before.value, after.value) <= 0:
                continue
            log_ratio = math.log(after.value / before.value)
            error = math.hypot(before.half_width_share, after.half_width_share) / Z95
            difference, alpha = Difference(log_ratio, error, _KNOWN_SCATTER_FREEDOM), ALPHA
            for part, look in looks.items():
                if paired := _difference_in(part, look, metric):
                    difference, alpha = paired, look.alpha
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
            for_the_run = difference.shares(alpha, max(self.comparisons, _FEWEST_COMPARISONS))
            if status_of(metric, *for_the_run, None) != "regressed":
                return _Interval(*for_the_run, "inconclusive")
        return _Interval(low, high, status)


def _difference_in(part: str, look: Look, metric: str) -> Difference | None:
    if part == WHOLE and metric in look.differences:
        return look.differences[metric]
    kind = METRICS.get(metric)
    if kind is None or kind.derived_from is None or kind.derived_from[0] != part:
        return None
    found = look.differences.get(kind.derived_from[1])
    return found._replace(log_ratio=-found.log_ratio) if found and kind.higher_is_better else found


def _has_own_interval(metric: str, look: Look) -> bool:
    """Whether this is a model's metric that no block shows, such as the time to first token."""
    is_model = "energy_per_request" in look.differences
    return is_model and metric in METRICS and metric not in look.differences and not METRICS[metric].derived_from
