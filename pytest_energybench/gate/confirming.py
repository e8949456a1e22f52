"""Asks for more measurements until a verdict is sure. It reads no clock, so tests can script it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from pytest_energybench.gate.change import machine_slowdown
from pytest_energybench.measure.cpu_speed import QUIET_SHARE
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.results.record import Change, ReasonCode, Record, Verdict

__tracebackhide__ = True

_CONFIRMATIONS_ON_A_SHARED_CPU = 4
_CONFIRMING_GROWTH, _UNCLEAR_GROWTH = 1.5, 2  # of the last measurement's time
_LAST_ATTEMPT_GROWTH = 5  # with less time left than this, one attempt takes it all
_OWN_WIDTH_SHARE = 1 / 6
"""Once a record's half-width is this share of the change's interval, the rest is the baseline's, heat, or reruns'."""
_SUSPICIOUS_THRESHOLDS = 2


def measure_until_sure(
    record: Record,
    baseline: Record | None,
    limits: Limits,
    judge: Callable[[Record], Verdict | None],
    measure_again: Callable[[Limits], Record],
) -> Record:
    """Confirm a regression, and give an unclear verdict more time while that can help. Returns the last record."""
    spent_s, attempts, regressed_in_a_row = _seconds(record), 1, 0
    while verdict := judge(record):
        if verdict.codes == [ReasonCode.QUALITY]:  # the replies would be the same again
            break
        regressed_in_a_row = regressed_in_a_row + 1 if verdict.status == "regressed" and verdict.failed else 0
        last_s, left_s = _seconds(record), limits.max_s - spent_s
        if regressed_in_a_row == 1:
            wanted_s = min(_CONFIRMING_GROWTH * last_s, limits.max_s)
        elif left_s > last_s and (
            _may_be_a_slow_period(record, regressed_in_a_row) or _more_time_helps(verdict, record, baseline, attempts)
        ):
            wanted_s = left_s if left_s < _LAST_ATTEMPT_GROWTH * last_s else _UNCLEAR_GROWTH * last_s
        else:
            break
        floor_s = max(wanted_s, limits.min_s or 0)
        record = measure_again(dataclasses.replace(limits, min_s=floor_s, max_s=min(2 * floor_s, limits.max_s)))
        spent_s, attempts = spent_s + _seconds(record), attempts + 1
    if record.sampling:
        record.sampling.attempts = attempts
    return record


def _seconds(record: Record) -> float:
    assert record.sampling is not None
    return record.sampling.seconds


def _may_be_a_slow_period(record: Record, regressed_in_a_row: int) -> bool:
    """Whether to doubt the regression: a virtual machine's neighbours slow it, unseen, for seconds on end."""
    is_shared = any(device.virtual for device in record.meter.devices)
    return is_shared and 0 < regressed_in_a_row < _CONFIRMATIONS_ON_A_SHARED_CPU


def _more_time_helps(verdict: Verdict, record: Record, baseline: Record | None, attempts: int) -> bool:
    if verdict.status != "inconclusive":
        return False
    if baseline and machine_slowdown(baseline, record) > QUIET_SHARE:
        return True  # a quieter moment may come
    unclear = {name: change for name, change in verdict.changes.items() if change.status == "inconclusive"}
    return (
        attempts == 1
        or not unclear
        or any(
            record.metrics[name].half_width_share > _OWN_WIDTH_SHARE * (change.high - change.low)
            or _is_suspicious(change)
            for name, change in unclear.items()
        )
    )


def _is_suspicious(change: Change) -> bool:
    """Whether it is too large to leave while there is time. Not if heat is the cause, as more work only adds heat."""
    is_heat = change.heat is not None and change.heat.matters
    return abs(change.share) > _SUSPICIOUS_THRESHOLDS * (change.threshold or 0) and not is_heat
