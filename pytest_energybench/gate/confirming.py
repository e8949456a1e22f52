"""Whether a test needs more evidence, and for how long to measure it. It reads no clock, and measures nothing."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from pytest_energybench.gate.change import is_on_a_vm, machine_slowdown
from pytest_energybench.gate.policy import Policy
from pytest_energybench.gate.verdicts import Evidence, judge
from pytest_energybench.measure.cpu_speed import QUIET_SHARE
from pytest_energybench.measure.stopping import DEFAULT_MAX_S, Limits
from pytest_energybench.results.metrics import MAX_LOAD, headline
from pytest_energybench.results.record import Change, ReasonCode, Record, Verdict

_CONFIRMATIONS_ON_A_SHARED_CPU = 4
_CONFIRMING_GROWTH, _UNCLEAR_GROWTH = 1.5, 2  # of the last measurement's time
_LAST_ATTEMPT_GROWTH = 5  # with less time left than this, one attempt takes it all
_OWN_WIDTH_SHARE = 1 / 6
"""Once a record's half-width is this share of the change's interval, the rest is the baseline's, heat, or reruns'."""
_SUSPICIOUS_THRESHOLDS = 2
_WIDEST_BASELINE_SHARE = 0.1  # with a wider one, unchanged code could not show that it has not risen by much
_OVERTIME_GROWTH, _OVERTIME_LIMITS, _OVERTIME_CALLS = 3, 12, 500
"""Without evidence, a test goes on for up to this many time limits or this many calls, or the default limit."""
_FEWEST_CALLS = 5  # to show their own scatter, with one to spare for the warm-up
_MOST_ATTEMPTS = 6  # each is another chance for a regression to slip through


def next_limits(nodeid: str, attempts: Sequence[Evidence], policy: Policy, limits: Limits) -> Limits | None:
    """The limits of another measurement, or None if the last of the attempts is to stand."""
    evidence = attempts[-1]
    record, verdict = evidence.record, judge(nodeid, evidence, policy)
    if record.faults:
        return None
    if policy.is_saved and not evidence.paired and _is_too_wide_to_save(record):
        return _overtime(attempts, limits)
    if verdict is None or policy.accepts(nodeid) or ReasonCode.QUALITY in verdict.codes:  # replies would not change
        return None
    if _rests_on_the_search(verdict, record):
        return None
    if verdict.status == "inconclusive" and ReasonCode.NO_EVIDENCE in verdict.codes:
        return _overtime(attempts, limits) if _may_settle(nodeid, attempts, policy) else None
    if evidence.paired:  # its turns went on until they were sure, or the time was up
        return None
    verdicts = (judge(nodeid, one, policy) for one in reversed(attempts))
    regressed_in_a_row = len(list(itertools.takewhile(_is_regression, verdicts)))
    last_s, left_s = _seconds(record), limits.max_s - sum(_seconds(one.record) for one in attempts)
    if regressed_in_a_row == 1:
        wanted_s = min(_CONFIRMING_GROWTH * last_s, limits.max_s)
        longest_s = max(limits.max_s, last_s)  # what took overtime to show takes as long to confirm
        return _lasting(last_s if last_s > 2 * limits.max_s else wanted_s, longest_s, evidence, limits)
    # A virtual machine's neighbours slow it, unseen, for seconds on end.
    may_be_a_slow_period = is_on_a_vm(record) and 0 < regressed_in_a_row < _CONFIRMATIONS_ON_A_SHARED_CPU
    if left_s > last_s and (may_be_a_slow_period or _more_time_helps(verdict, evidence, len(attempts))):
        wanted_s = left_s if left_s < _LAST_ATTEMPT_GROWTH * last_s else _UNCLEAR_GROWTH * last_s
        return _lasting(wanted_s, limits.max_s, evidence, limits)
    return None


def _rests_on_the_search(verdict: Verdict, record: Record) -> bool:
    """Whether only the search for a load is in doubt. It has confirmed itself, and more passes would not move it."""
    doubted = {name for name, one in verdict.changes.items() if one.threshold is not None and one.status != "unchanged"}
    return bool(record.load_search) and doubted <= {MAX_LOAD} and ReasonCode.BUDGET not in verdict.codes


def _lasting(wanted_s: float, longest_s: float, evidence: Evidence, limits: Limits) -> Limits:
    """Make the limits of a measurement of about `wanted_s`.

    A CPU is measured when it runs as fast as it did for a saved baseline, if such a moment comes.
    """
    floor_s, saved = max(wanted_s, limits.min_s or 0), None if evidence.paired else evidence.baseline
    for cpu in saved.meter.devices[:1] if saved else ():
        limits = dataclasses.replace(limits, reference_s=cpu.reference_s, threads_reference_s=cpu.threads_reference_s)
    return dataclasses.replace(limits, min_s=floor_s, max_s=min(2 * floor_s, longest_s))


def _overtime(attempts: Sequence[Evidence], limits: Limits) -> Limits | None:
    """Limits that may pass the user's own, since the test has no use without them."""
    evidence = attempts[-1]
    record, sides = evidence.record, 2 if evidence.paired else 1
    last_s, call_s = _seconds(record) / sides, record.metrics["time"].value
    allowed_s = max(_OVERTIME_LIMITS * limits.max_s, _OVERTIME_CALLS * call_s, DEFAULT_MAX_S)
    left_s = allowed_s - sum(_seconds(one.record) for one in attempts) / sides
    steady_s = last_s - (record.sampling.one_off_s if record.sampling else 0.0)
    if len(attempts) >= _MOST_ATTEMPTS or left_s <= steady_s:  # a shorter attempt would replace a better one
        return None
    wanted_s = min(max(_OVERTIME_GROWTH * steady_s, _FEWEST_CALLS * call_s), left_s)
    return _lasting(wanted_s, max(left_s, wanted_s), evidence, limits)


def _is_too_wide_to_save(record: Record) -> bool:
    return record.metrics[headline(record)].half_width_share > _WIDEST_BASELINE_SHARE


def _may_settle(nodeid: str, attempts: Sequence[Evidence], policy: Policy) -> bool:
    """Whether measuring for longer could give the evidence that is lacking. It cannot narrow a saved baseline."""
    evidence = attempts[-1]
    if evidence.paired or not evidence.baseline or len(attempts) == 1:
        return True
    # On a virtual CPU the figure itself may come back to the baseline's, once the neighbours are as they were.
    hoped_for = [evidence.record, *([evidence.baseline] if is_on_a_vm(evidence.record) else [])]
    for record in hoped_for:
        exact = {name: one.replaced(low=one.value, high=one.value) for name, one in record.metrics.items()}
        verdict = judge(nodeid, dataclasses.replace(evidence, record=record.replaced(metrics=exact)), policy)
        if verdict and ReasonCode.NO_EVIDENCE not in verdict.codes:
            return True
    return False


def _is_regression(verdict: Verdict | None) -> bool:
    return verdict is not None and verdict.status == "regressed" and verdict.failed


def _seconds(record: Record) -> float:
    assert record.sampling is not None
    return record.sampling.seconds


def _more_time_helps(verdict: Verdict, evidence: Evidence, attempts: int) -> bool:
    if verdict.status != "inconclusive":
        return False
    record = evidence.record
    if evidence.baseline and machine_slowdown(evidence.baseline, record) > QUIET_SHARE:
        return True  # a quieter moment may come
    unclear = {name: change for name, change in verdict.changes.items() if change.status == "inconclusive"}
    return (
        (attempts == 1 and not is_on_a_vm(record))  # whose allowance is most of any interval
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
