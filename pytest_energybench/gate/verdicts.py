"""Judges one test on its evidence. A gated test passes only if it was compared, and a large rise is ruled out."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_energybench.errors import suggestion
from pytest_energybench.gate import explanation, quality, renames
from pytest_energybench.gate.change import NO_TRENDS, change, has_unwatched_threads, is_on_a_vm, machine_slowdown
from pytest_energybench.gate.comparability import ACCEPT_FLAG, IF_INTENDED, NEW_BASELINE, Reason, obstacles
from pytest_energybench.gate.heat import Trends
from pytest_energybench.gate.policy import LARGE_SHARE, Policy, accept_flag, large_share
from pytest_energybench.results.metrics import HIGHER_IS_BETTER, MAX_LOAD, PERCENTILES, headline
from pytest_energybench.results.record import (
    Change,
    Divergence,
    LoadSearch,
    Pairing,
    ReasonCode,
    Record,
    Status,
    Verdict,
)
from pytest_energybench.results.units import readable

_WORST_FIRST: tuple[Status, ...] = ("regressed", "not comparable", "inconclusive", "improved", "unchanged", "new")
_NOTABLE_SLOWDOWN = 1.25  # either way
_NOTABLE_LATENCY_SHARE = 0.1
_LIMITS = {
    ReasonCode.BUDGET: ("budget", "Make the work cheaper, or change the budget."),
    ReasonCode.SLO: ("SLO", "Lower the load, or change the server's settings or the SLO."),
}
_SAME_SERVER = Reason(
    ReasonCode.SAME_SERVER,
    "both sides sent their requests to one server, so no change in it can show.",
    f"Start it with `server.command` or a fixture. If only the requests changed, pass {ACCEPT_FLAG}.",
)


class PairedDifferences(NamedTuple):
    """What the turns with the base showed."""

    changes: Mapping[str, Change]
    """By metric. Empty if the base's work was too different for any turns."""
    pairing: Pairing | None = None


@dataclasses.dataclass(frozen=True)
class Evidence:
    record: Record
    is_compared: bool = False
    """Whether the run has a baseline, with this test in it or not."""
    baseline: Record | None = None
    why_not_new: Reason | None = None
    """For a test that has no baseline result, and yet cannot be taken for a new one."""
    baseline_id: str | None = None
    """The test's id in the baseline, where that is another."""
    history: Trends = dataclasses.field(default_factory=lambda: NO_TRENDS)
    paired: PairedDifferences | None = None
    """None where the baseline is a saved run."""
    revisions: tuple[str, str] = ("", "")
    """The baseline's commit, and this run's."""
    notes: Sequence[str] = ()


class _Finding(NamedTuple):
    status: Status
    fails: bool
    reason: Reason


def judge(nodeid: str, evidence: Evidence, policy: Policy) -> Verdict | None:
    """The test's verdict. None when there is no fault, no comparison and nothing to enforce."""
    record = evidence.record
    if record.faults:  # nothing can be said of such figures, and no change in the code is there to accept
        return Verdict(status="discredited", reason=" ".join(record.faults), codes=[ReasonCode.FAULT], failed=True)
    barred = obstacles_in(nodeid, evidence, policy)
    changes = _changes(evidence, policy) if not barred else {}
    divergence = quality.divergence(evidence.baseline, record) if evidence.baseline and changes else None
    findings = [
        *_of_required_metrics(record, policy),
        *_of_the_comparison(nodeid, evidence, policy, barred, changes),
        *(_of_replies(evidence.baseline, record, policy, divergence) if evidence.baseline and changes else ()),
        *_against_limits(record, policy.budgets, ReasonCode.BUDGET, policy.strict),
        *_against_slo(record, policy),
        *_of_remarks(evidence, policy),
    ]
    if not findings:
        return None
    findings.sort(key=lambda finding: (not finding.fails, _WORST_FIRST.index(finding.status)))
    status, failed, _ = findings[0]
    if status == "unchanged" and not evidence.baseline:
        status = "new"
    reasons = [one.reason for one in findings if one.fails or one.status in (findings[0].status, status)]
    accepted = failed and policy.accepts(nodeid)
    why, notes = _explained(evidence, status, changes, divergence)
    return Verdict(
        status=status,
        reason=in_words(reasons, nodeid, is_paired=bool(evidence.paired), with_advice=not accepted),
        codes=list(dict.fromkeys(one.code.value for one in reasons)),
        failed=failed and not accepted,
        accepted=accepted,
        changes=changes,
        notes=notes,
        pairing=evidence.paired.pairing if evidence.paired else None,
        explanation=why,
        divergence=divergence if isinstance(divergence, Divergence) else None,
        baseline_id=evidence.baseline_id,
    )


def in_words(reasons: Iterable[Reason], nodeid: str, is_paired: bool = False, with_advice: bool = True) -> str:
    """The reasons, and then one way out. Saving a baseline would not help a paired run."""
    texts, advice = zip(*((one.text, one.unless_accepted) for one in reasons), strict=True)
    if is_paired:
        advice = tuple(IF_INTENDED if "baseline" in one else one for one in advice)
    # The first is that of the gravest finding. Once it is followed, the others may no longer hold.
    way_out = next(filter(None, advice), "") if with_advice else ""
    return " ".join([*texts, way_out.replace(ACCEPT_FLAG, accept_flag(nodeid))]).rstrip()


def is_gated(record: Record, policy: Policy) -> bool:
    return any(metric in record.metrics for metric in policy.thresholds)


def obstacles_in(nodeid: str, evidence: Evidence, policy: Policy) -> list[Reason]:
    """Why the test cannot be compared with its baseline result, if it has one. Its record may be only a header."""
    record, baseline, earlier_id = evidence.record, evidence.baseline, evidence.baseline_id
    if not baseline:
        return []
    baseline = renames.as_renamed(baseline, nodeid, earlier_id) if earlier_id else baseline
    found = obstacles(baseline, record, policy.other_card, in_turns=bool(evidence.paired))
    if earlier_id and not found and renames.has_other_numbers(nodeid, earlier_id, record):
        text = f"it is taken for {earlier_id}, which vanished, but other numbers in its parameters may mean other work."
        found.append(Reason(ReasonCode.RENAMED, text, IF_INTENDED))
    if evidence.paired and (server := record.details.get("server_id")) and server == baseline.details.get("server_id"):
        found.append(_SAME_SERVER)
    return found


def _changes(evidence: Evidence, policy: Policy) -> dict[str, Change]:
    record, baseline = evidence.record, evidence.baseline
    if not baseline:
        return {}
    if evidence.paired:
        return dict(evidence.paired.changes)
    return {
        metric: found
        for metric in record.metrics
        if metric in baseline.metrics
        and (found := change(metric, baseline, record, policy.thresholds.get(metric), evidence.history))
    }


def _of_required_metrics(record: Record, policy: Policy) -> Iterator[_Finding]:
    for metric in sorted(policy.required - set(record.metrics) - ({MAX_LOAD} if record.load_search else set())):
        problem = f"a limit is set on {metric}, which this test does not have. {suggestion(metric, record.metrics)}"
        yield _Finding("not comparable", True, Reason(ReasonCode.MISSING_METRIC, problem))


def _of_the_comparison(
    nodeid: str, evidence: Evidence, policy: Policy, barred: list[Reason], changes: Mapping[str, Change]
) -> Iterator[_Finding]:
    record, baseline = evidence.record, evidence.baseline
    if baseline:
        evidence = dataclasses.replace(evidence, record=(record := record.at_load_of(baseline)))
    else:
        if evidence.why_not_new:
            yield _Finding("not comparable", is_gated(record, policy), evidence.why_not_new)
        elif evidence.is_compared:
            yield _Finding("new", False, Reason(ReasonCode.NO_BASELINE, "the baseline has no such test."))
        return
    gated = [one for one in policy.thresholds if one in {*baseline.metrics, *record.metrics, *policy.required}]
    yield from (_Finding("not comparable", bool(gated), reason) for reason in barred)
    shown = next((one for one in (MAX_LOAD, headline(record)) if one in changes), "energy")
    for metric in [] if barred else gated or [shown]:
        if metric not in changes and metric != MAX_LOAD and not record.has_load_of(baseline):
            problem = (
                f"{metric} is compared only at equal loads, and these are {load_in_words(baseline)} and "
                f"{load_in_words(record)}. Gate max_load, or use pytest's --benchmark-compare, which measures at both."
            )
            yield _Finding("not comparable", bool(gated), Reason(ReasonCode.OTHER_LOAD, problem))
        elif metric not in changes:
            problem = f"{metric} is missing or not above zero in one of the runs."
            yield _Finding("not comparable", bool(gated), Reason(ReasonCode.MISSING_METRIC, problem, NEW_BASELINE))
        elif changes[metric].status == "improved" and (doubt := _why_no_saving(nodeid, evidence)):
            problem = f"{_moved(metric, changes, record)}, but less work is no saving, and {doubt}"
            yield _Finding("not comparable", bool(gated), Reason(ReasonCode.UNPROVEN_SAVING, problem, IF_INTENDED))
        else:
            yield _of_a_change(metric, changes, evidence, policy.strict)


def _why_no_saving(nodeid: str, evidence: Evidence) -> str | None:
    """Why nothing shows that a test which has become cheaper still does the same work."""
    if evidence.baseline_id and not renames.is_only_moved(nodeid, evidence.baseline_id, evidence.record):
        return f"only its id suggests that it is the test that vanished, {evidence.baseline_id}."
    return next(iter(evidence.record.unchecked), None)


def _of_a_change(metric: str, changes: Mapping[str, Change], evidence: Evidence, strict: bool) -> _Finding:
    found, text = changes[metric], _moved(metric, changes, evidence.record)
    if found.threshold is None:
        return _Finding(found.status, False, Reason(ReasonCode.CHANGE, f"{text}."))
    limit = f"the threshold of {found.threshold * 100:g}%"
    if found.status == "regressed":
        return _Finding("regressed", True, Reason(ReasonCode.CHANGE, f"{text}, is past {limit}.", IF_INTENDED))
    if found.status != "inconclusive":
        how = "is better by more than" if found.status == "improved" else "is no worse than"
        return _Finding(found.status, False, Reason(ReasonCode.CHANGE, f"{text}, {how} {limit}."))
    large, help_ = large_share(metric, found.threshold), _what_would_help(metric, found, evidence)
    if (-found.low if metric in HIGHER_IS_BETTER else found.high) >= large:
        problem = f"{text}, may be worse by {large:.0%} or more, which a pass must rule out. {help_}"
        return _Finding("inconclusive", True, Reason(ReasonCode.NO_EVIDENCE, problem))
    code = ReasonCode.HEAT if found.heat and found.heat.matters else ReasonCode.CHANGE
    return _Finding("inconclusive", strict, Reason(code, f"{text}, may be on either side of {limit}. {help_}"))


def _moved(metric: str, changes: Mapping[str, Change], record: Record) -> str:
    found = changes[metric]
    has_heat = found.heat and found.heat.matters
    interval = f"{found.low:+.1%} to {found.high:+.1%}{' without heat' if has_heat else ''}"
    amounts = "from {} to {}".format(*explanation.amounts(metric, changes, record))
    load = f" at {load_in_words(record)}" if record.load_search and metric != MAX_LOAD else ""
    return f"{metric} {found.share:+.1%} ({interval}), {amounts}{record.mark_of(metric)}{load}"


def load_in_words(record: Record) -> str:
    """The load that a search's figures are of."""
    assert record.load_search is not None
    return f"{record.load_search.measured.key} {record.load_search.measured.load:g}"


def _what_would_help(metric: str, found: Change, evidence: Evidence) -> str:
    """Advice on the largest part of a change's interval."""
    record, baseline, heat = evidence.record, evidence.baseline, found.heat
    assert baseline is not None
    if metric == MAX_LOAD:
        return _how_to_narrow(metric, record)
    theirs, ours = (one.metrics[metric].half_width_share for one in (baseline, record))
    half_width = (found.high - found.low) / (2 + found.high + found.low)
    is_once = record.method.get("launch") == "window"  # which no time limit lengthens
    if evidence.paired or (max(theirs, ours) if is_once else ours) >= max(theirs, half_width / 2):
        return _how_to_narrow(metric, record)
    if theirs > half_width / 2:
        return f"The baseline's own figure is ±{theirs:.0%}. Save it again, with a longer --energybench-min-time."
    if heat and heat.matters:
        return (
            f"Heat is the cause: the card ran {abs(heat.warmer_k):.0f} K {'warmer' if heat.warmer_k > 0 else 'cooler'} "
            f"than for the baseline, which alone makes {heat.low:+.1%} to {heat.high:+.1%}. "
            "Compare at like temperatures, or save more runs on this card."
        )
    if has_unwatched_threads(baseline, record):
        can_watch = any(one.threads_reference_s for one in record.meter.devices)
        way_out = "Save the baseline again" if can_watch else "Set OMP_NUM_THREADS=1"
        return f"Threads on a virtual CPU vary that much between runs. {way_out}, or use --energybench-against."
    if is_on_a_vm(record):
        return "A virtual CPU varies that much between runs. Use --energybench-against, or a higher threshold."
    more_runs = " Saving more runs narrows the interval too." if record.meter.is_gpu else ""
    return f"Use --energybench-against, or a higher threshold.{more_runs}"


def _how_to_narrow(metric: str, record: Record) -> str:
    if record.method.get("launch") == "window":
        return "Put more work in the window, or repeat the work with the energybench fixture."
    if metric == MAX_LOAD:
        return (
            "A search finds it to 5%, so use a threshold of 10% or more. If it is wider, raise --energybench-max-time."
        )
    if metric in PERCENTILES:
        return "Raise n, or gate a lower percentile."
    if record.subject.kind != "function":
        return "Raise --energybench-max-time."
    return "Raise --energybench-max-time, or give `cycle=` if the calls differ and come round again."


def _of_replies(
    baseline: Record, record: Record, policy: Policy, found: Divergence | quality.NotCompared | None
) -> Iterator[_Finding]:
    """Quality is gated wherever anything is, since garbage is the cheapest way to pass."""
    is_asked = any(one.quality and one.quality.threshold is not None for one in (record, baseline))
    gated = is_asked or is_gated(baseline, policy)
    if problem := quality.breakdown(baseline, record, "the baseline's"):
        yield _Finding("regressed", gated, Reason(ReasonCode.QUALITY, problem, IF_INTENDED))
    elif isinstance(found, Divergence) and (status := quality.status_of(found)) != "unchanged":
        problem = quality.described(found, baseline, record, "the baseline's")
        fails = gated and (status == "regressed" or policy.strict)
        yield _Finding(status, fails, Reason(ReasonCode.QUALITY, problem, IF_INTENDED if fails else ""))
    elif loss := quality.loss_of_evidence(baseline, record, found):
        problem = f"quality could be compared before, and now cannot: {loss}."
        yield _Finding("not comparable", gated, Reason(ReasonCode.QUALITY, problem, IF_INTENDED))
    elif isinstance(found, quality.NotCompared) and is_asked:
        problem = f"quality was not compared: {found.why}."
        fails = policy.strict or baseline.quality is not None  # the first release stored no replies
        yield _Finding("inconclusive", fails, Reason(ReasonCode.QUALITY, problem))


def _against_slo(record: Record, policy: Policy) -> Iterator[_Finding]:
    for metric in sorted(set(record.slo or ()) - set(record.metrics)):
        yield _Finding("not comparable", True, Reason(ReasonCode.MISSING_METRIC, untimed_limit(metric)))
    if not record.load_search:
        yield from _against_limits(record, record.slo or {}, ReasonCode.SLO, policy.strict)
    elif found := record.metrics.get(MAX_LOAD):  # at which the latency is near its limit by design
        text = f"it keeps to its SLO up to {readable(found.value, found.unit)}."
        yield _Finding("unchanged", False, Reason(ReasonCode.SLO, text))
    else:
        yield _Finding("regressed", True, Reason(ReasonCode.SLO, _no_load_keeps(record.load_search, record.slo or {})))


def untimed_limit(metric: str) -> str:
    return f"the SLO limits {metric}, which takes streamed replies of several tokens. Limit latency_p99 instead."


def _no_load_keeps(search: LoadSearch, slo_s: Mapping[str, float]) -> str:
    least = min(search.probes, key=lambda probe: probe.load)
    broken = [
        f"{name} was {readable(least.metrics[name].value, 's')}, over {readable(limit_s, 's')}"
        for name, limit_s in slo_s.items()
        if name in least.metrics and least.metrics[name].value > limit_s
    ]
    seen = " and ".join(broken) or "it was overloaded"
    return f"no load keeps to its SLO: at {search.key} {least.load:g}, {seen}. Change the server's settings or the SLO."


def _against_limits(record: Record, limits: Mapping[str, float], code: ReasonCode, strict: bool) -> Iterator[_Finding]:
    name, way_out = _LIMITS[code]
    for metric, most in limits.items():
        if metric in record.metrics:
            now, unit = record.possible(metric), explanation.unit_in_words(metric, record)
            value, low, high, allowed = (readable(one, unit, now.value) for one in (now.value, now.low, now.high, most))
            text, limit = f"{metric} of {value}{record.mark_of(metric)} ({low} to {high})", f"its {name} of {allowed}"
            sign = -1 if metric in HIGHER_IS_BETTER else 1
            best, worst = sorted((sign * (now.low - most), sign * (now.high - most)))
            # An SLO is about the requests that were served, so it needs no proof that other ones would break it too.
            if best > 0 or (code == ReasonCode.SLO and now.value > most):
                yield _Finding("regressed", True, Reason(code, f"{text} breaks {limit}. {way_out}"))
            elif code == ReasonCode.BUDGET and worst >= LARGE_SHARE * most:
                problem = f"{text} may miss {limit} by {LARGE_SHARE:.0%} or more, which a pass must rule out."
                problem += f" {_how_to_narrow(metric, record)}"
                yield _Finding("inconclusive", True, Reason(ReasonCode.NO_EVIDENCE, problem))
            elif worst > 0:
                yield _Finding("inconclusive", strict, Reason(code, f"{text} may be on either side of {limit}."))
            else:
                yield _Finding("unchanged", False, Reason(code, f"{text} keeps to {limit}."))


def _of_remarks(evidence: Evidence, policy: Policy) -> Iterator[_Finding]:
    record = evidence.record
    gated = (evidence.is_compared and is_gated(record, policy)) or any(one in record.metrics for one in policy.budgets)
    if record.blind_spots and (gated or evidence.baseline):
        yield _Finding("not comparable", gated, Reason(ReasonCode.BLIND_SPOT, record.blind_spots[0]))
    if policy.strict and record.warnings:
        problem = f"--energybench-strict fails on a warning: {record.warnings[0]}"
        yield _Finding("inconclusive", True, Reason(ReasonCode.WARNING, problem))


def _explained(
    evidence: Evidence, status: Status, changes: Mapping[str, Change], found: Divergence | quality.NotCompared | None
) -> tuple[list[str], list[str]]:
    """The verdict's explanation, and its notes."""
    record, baseline, why = evidence.record, evidence.baseline, []
    if not baseline:
        return [], list(evidence.notes)
    record = record.at_load_of(baseline)
    if changes and status in ("regressed", "inconclusive"):
        why = explanation.explain(baseline, record, changes, evidence.revisions)
    notes = [f"{text}." for text in explanation.differences(baseline, record)]
    if status != "inconclusive" and not evidence.paired and has_unwatched_threads(baseline, record):
        notes.append(
            "several threads on a virtual machine vary a lot between runs. OMP_NUM_THREADS=1 narrows the interval."
        )
    notes += [*_circumstances(baseline, record, bool(evidence.paired)), *quality.notes_on(baseline, record, found)]
    notes += _on_a_slower_server(record, changes) if status != "regressed" else ()
    if changes and (moved := explanation.moved_operators(baseline, record)):
        (why or notes).append(moved)
    # A model's earlier id may hold a swept secret. Its settings say what differs.
    if evidence.baseline_id and record.subject.kind != "model" and status != "not comparable":
        notes.append(f"in the baseline, this was {evidence.baseline_id}.")
    return why, [*notes, *evidence.notes]


def _on_a_slower_server(record: Record, changes: Mapping[str, Change]) -> Iterator[str]:
    latency, settings = changes.get("latency_p50"), record.settings or {}
    has_fixed_arrivals = not record.load_search and ("request_rate" in settings or "replayed" in record.details)
    if has_fixed_arrivals and latency and latency.low > 0 and latency.share > _NOTABLE_LATENCY_SHARE:
        yield (
            f"latency_p50 rose by {latency.share:.0%}. At a fixed request rate a slower server idles less, and draws "
            "about the same energy. To fail on it, gate a closed loop, max_load or latency_p50."
        )


def _circumstances(baseline: Record, record: Record, in_turns: bool) -> Iterator[str]:
    if in_turns:  # the machine and the card were the same for both
        yield from (f"the baseline had a warning: {text}" for text in baseline.warnings if text not in record.warnings)
        return
    slowdown = 1.0 if has_unwatched_threads(baseline, record) else machine_slowdown(baseline, record)
    if not 1 / _NOTABLE_SLOWDOWN < slowdown < _NOTABLE_SLOWDOWN:
        pace = "slower" if slowdown > 1 else "faster"
        yield f"the machine was much {pace} than for the baseline, which is allowed for."
    if baseline.warnings:
        yield f"the baseline had a warning: {baseline.warnings[0]}"
