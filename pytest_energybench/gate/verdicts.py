"""Judges a record against its baseline and its budgets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pytest_energybench.errors import suggestion
from pytest_energybench.gate import explanation, quality
from pytest_energybench.gate.change import NO_HISTORY, change, is_threaded_on_a_vm, machine_slowdown
from pytest_energybench.gate.comparability import IF_INTENDED, NEW_BASELINE, Reason, obstacles
from pytest_energybench.gate.evidence import History
from pytest_energybench.gate.policy import Policy, accept_flag
from pytest_energybench.results.metrics import HIGHER_IS_BETTER, headline
from pytest_energybench.results.record import Change, Divergence, Heat, ReasonCode, Record, Status, Verdict
from pytest_energybench.results.units import readable

_WORST_FIRST: tuple[Status, ...] = ("regressed", "not comparable", "inconclusive", "improved", "unchanged", "new")
_NOTABLE_SLOWDOWN = 1.25  # either way
_LIMITS = {
    ReasonCode.BUDGET: ("budget", "Make the work cheaper, or change the budget."),
    ReasonCode.SLO: ("SLO", "Lower the load, or change the server's settings or the SLO."),
}


class _Finding(NamedTuple):
    status: Status
    fails: bool
    reason: Reason


def judge(
    nodeid: str,
    current: Record,
    baseline: Record | None,
    policy: Policy,
    compared: bool,
    history: History = NO_HISTORY,
    why_incomplete: str | None = None,
    paired: Mapping[str, Change] | None = None,
    barred: Reason | None = None,
    revisions: tuple[str, str] = ("", ""),
) -> Verdict | None:
    """The test's verdict. None when there is neither a comparison nor anything to enforce.

    `compared` says that the run has a baseline, whether or not this test is in it. `why_incomplete` is why a test
    that is not in it cannot be taken for new. `paired` has the changes where the two records were measured in turns.
    `barred` is why a base that should have been measured so could not be. `revisions` name the two commits.
    """
    findings: list[_Finding] = []
    changes: dict[str, Change] = {}
    for metric in sorted(policy.required - set(current.metrics)):
        problem = f"a limit is set on {metric}, which this test does not have. {suggestion(metric, current.metrics)}"
        findings.append(_Finding("not comparable", True, Reason(ReasonCode.MISSING_METRIC, problem)))
    divergence = None
    if baseline:
        findings += _against_baseline(current, baseline, policy, history, paired, changes)
        divergence = quality.divergence(baseline, current) if changes else None
        findings += _against_its_replies(current, baseline, policy, divergence)
    elif barred:
        findings.append(_Finding("not comparable", is_gated(current, policy), barred))
    elif why_incomplete and is_gated(current, policy):
        problem = f"it has no result in the baseline, and {why_incomplete}"
        findings.append(_Finding("not comparable", True, Reason(ReasonCode.NO_BASELINE, problem)))
    elif compared:
        findings.append(_Finding("new", False, Reason(ReasonCode.NO_BASELINE, "no passing result in the baseline.")))
    findings += _against_limits(current, policy.budgets, ReasonCode.BUDGET, policy.strict)
    findings += _against_slo(current, policy)
    if policy.strict and current.warnings:
        problem = f"--energybench-strict fails on a warning: {current.warnings[0]}"
        findings.append(_Finding("inconclusive", True, Reason(ReasonCode.WARNING, problem)))
    if not findings:
        return None

    findings.sort(key=lambda finding: (not finding.fails, _WORST_FIRST.index(finding.status)))
    status, failed, _ = findings[0]
    if status == "unchanged" and not baseline:
        status = "new"
    reasons = [one.reason for one in findings if one.fails or one.status in (findings[0].status, status)]
    accepted = failed and policy.accepts(nodeid)
    if paired is not None:  # no saved run would help
        reasons = [one._replace(unless_accepted=one.unless_accepted and IF_INTENDED) for one in reasons]
    reason = " ".join(one.text if accepted else str(one) for one in reasons)
    is_past = any(one.status == "regressed" and one.threshold is not None for one in changes.values())
    if not accepted and (is_past or any(one.fails and one.reason.code == ReasonCode.QUALITY for one in findings)):
        reason += f" If that is intended, pass {accept_flag(nodeid)}."
    notes: list[str] = []
    why: list[str] = []
    if baseline:
        if changes and status in ("regressed", "inconclusive"):
            why = explanation.explain(baseline, current, changes, revisions)
        notes = [f"{text}." for text in explanation.differences(baseline, current)]
        notes += [*_circumstances(baseline, current, paired is not None), *_on_replies(baseline, current, divergence)]
        if changes and (moved := explanation.moved_operators(baseline, current)):
            (why or notes).append(moved)
    return Verdict(
        status=status,
        reason=reason,
        codes=list(dict.fromkeys(one.code.value for one in reasons)),
        failed=failed and not accepted,
        accepted=accepted,
        changes=changes,
        notes=notes,
        explanation=why,
        divergence=divergence if isinstance(divergence, Divergence) else None,
    )


def is_gated(baseline: Record, policy: Policy) -> bool:
    return any(metric in baseline.metrics for metric in policy.thresholds)


def _against_baseline(
    current: Record,
    baseline: Record,
    policy: Policy,
    history: History,
    paired: Mapping[str, Change] | None,
    changes: dict[str, Change],
) -> Iterator[_Finding]:
    thresholds = [metric for metric in policy.thresholds if metric in baseline.metrics or metric in policy.required]
    gated = bool(thresholds)
    if barred := obstacles(baseline, current, policy.other_card):
        yield from (_Finding("not comparable", gated, reason) for reason in barred)
        return
    changes.update(paired or {})
    for metric in current.metrics if paired is None else ():
        threshold = policy.thresholds.get(metric)
        if metric in baseline.metrics and (found := change(metric, baseline, current, threshold, history)):
            changes[metric] = found
    shown = headline(current) if headline(current) in changes else "energy"
    for metric in thresholds or [shown]:
        if metric not in changes:
            problem = f"{metric} is missing or not above zero in one of the runs."
            yield _Finding("not comparable", gated, Reason(ReasonCode.MISSING_METRIC, problem, NEW_BASELINE))
            continue
        status, heat = changes[metric].status, changes[metric].heat
        fails = gated and (status == "regressed" or (status == "inconclusive" and policy.strict))
        code = ReasonCode.HEAT if status == "inconclusive" and heat and heat.matters else ReasonCode.CHANGE
        yield _Finding(status, fails, Reason(code, _described(metric, changes[metric], current, paired is not None)))


def _described(metric: str, found: Change, current: Record, in_turns: bool) -> str:
    now, heat = current.metrics[metric], found.heat if found.heat and found.heat.matters else None
    interval = f"{found.low:+.1%} to {found.high:+.1%}{' without heat' if heat else ''}"
    text = (
        f"{metric} {found.share:+.1%} ({interval}), "
        f"from {readable(found.baseline, now.unit)} to {readable(now.value, now.unit)}{_mark(current, now.unit)}"
    )
    if found.threshold is None:
        return f"{text}."
    limit = f"the threshold of {found.threshold * 100:g}%"
    endings = {
        "regressed": f"is past {limit}.",
        "improved": f"is better by more than {limit}.",
        "inconclusive": f"may be on either side of {limit}. {_why_unclear(heat, current, in_turns)}",
    }
    return f"{text}, {endings.get(found.status, f'is no worse than {limit}.')}"


def _why_unclear(heat: Heat | None, current: Record, in_turns: bool) -> str:
    if heat:
        return (
            f"Heat is the cause: the card ran {abs(heat.warmer_k):.0f} K {'warmer' if heat.warmer_k > 0 else 'cooler'} "
            f"than for the baseline, which alone makes {heat.low:+.1%} to {heat.high:+.1%}. "
            "Compare at like temperatures, or save more runs on this card."
        )
    if current.meter.is_gpu and not in_turns:
        return (
            "Try a higher one, more --energybench-max-time, or more saved runs, which show how alike two processes are."
        )
    return "Try a higher one, or more --energybench-max-time."


def _against_its_replies(
    current: Record, baseline: Record, policy: Policy, found: Divergence | str | None
) -> Iterator[_Finding]:
    """Quality is gated wherever anything is, since garbage is the cheapest way to pass."""
    is_asked = bool(current.quality and current.quality.threshold is not None)
    if isinstance(found, str) and is_asked:
        yield _Finding("inconclusive", policy.strict, Reason(ReasonCode.QUALITY, f"quality was not compared: {found}."))
    elif isinstance(found, Divergence) and (status := quality.status_of(found)) != "unchanged":
        fails = (is_asked or is_gated(baseline, policy)) and (status == "regressed" or policy.strict)
        text = quality.described(found, baseline, current, "the baseline's")
        yield _Finding(status, fails, Reason(ReasonCode.QUALITY, text))


def _on_replies(baseline: Record, current: Record, found: Divergence | str | None) -> Iterator[str]:
    replies = [record.details.get("replies_sha256") for record in (baseline, current)]
    if isinstance(found, Divergence) and found.share:
        if quality.status_of(found) == "unchanged":
            yield f"the replies changed from the baseline's {quality.extent(found)}, within {found.threshold * 100:g}%."
    elif all(replies) and replies[0] != replies[1]:
        why = f" Quality was not compared: {found}." if isinstance(found, str) else ""
        yield f"the replies changed from the baseline's: check that they are still good.{why}"
    elif isinstance(found, str) and not all(replies):
        yield f"quality was not compared: {found}."


def _against_slo(current: Record, policy: Policy) -> Iterator[_Finding]:
    for metric in sorted(set(current.slo or ()) - set(current.metrics)):
        problem = f"the SLO limits {metric}, which takes streamed replies of several tokens. Limit latency_p99 instead."
        yield _Finding("not comparable", True, Reason(ReasonCode.MISSING_METRIC, problem))
    yield from _against_limits(current, current.slo or {}, ReasonCode.SLO, policy.strict)


def _against_limits(current: Record, limits: Mapping[str, float], code: ReasonCode, strict: bool) -> Iterator[_Finding]:
    name, way_out = _LIMITS[code]
    for metric, most in limits.items():
        if now := current.metrics.get(metric):
            low, high = readable(now.low, now.unit), readable(now.high, now.unit)
            text = f"{metric} of {readable(now.value, now.unit)}{_mark(current, now.unit)} ({low} to {high})"
            limit = f"its {name} of {readable(most, now.unit)}"
            sign = -1 if metric in HIGHER_IS_BETTER else 1
            best, worst = sorted((sign * (now.low - most), sign * (now.high - most)))
            # An SLO is about the requests that were served, so it needs no proof that other ones would break it too.
            if best > 0 or (code == ReasonCode.SLO and now.value > most):
                yield _Finding("regressed", True, Reason(code, f"{text} breaks {limit}. {way_out}"))
            elif worst > 0:
                yield _Finding("inconclusive", strict, Reason(code, f"{text} may be on either side of {limit}."))
            else:
                yield _Finding("unchanged", False, Reason(code, f"{text} keeps to {limit}."))


def _mark(record: Record, unit: str) -> str:
    return " (estimated)" if record.is_estimate(unit) else ""


def _circumstances(baseline: Record, current: Record, in_turns: bool) -> Iterator[str]:
    if in_turns:  # the machine and the card were the same for both
        yield from (f"the baseline had a warning: {text}" for text in baseline.warnings if text not in current.warnings)
        return
    if is_threaded_on_a_vm(baseline) and is_threaded_on_a_vm(current):
        yield "several threads on a virtual machine vary a lot between runs. OMP_NUM_THREADS=1 narrows the interval."
    elif not 1 / _NOTABLE_SLOWDOWN < (slowdown := machine_slowdown(baseline, current)) < _NOTABLE_SLOWDOWN:
        pace = "slower" if slowdown > 1 else "faster"
        yield f"the machine was much {pace} than for the baseline, which is allowed for."
    if baseline.warnings:
        yield f"the baseline had a warning: {baseline.warnings[0]}"
