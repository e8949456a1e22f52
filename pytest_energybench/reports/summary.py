"""What every report says first and last: the verdict, each failure once, and which setting of a sweep to choose."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_energybench.errors import first_names, option
from pytest_energybench.gate.comparability import ACCEPT_FLAG
from pytest_energybench.gate.explanation import COMMITS
from pytest_energybench.gate.policy import accept_flag
from pytest_energybench.reports.phrases import MeterLegend, latency_changes
from pytest_energybench.reports.remarks import beyond_the_explanation, gives_advice
from pytest_energybench.reports.rows import Group, Row
from pytest_energybench.reports.text import counted
from pytest_energybench.results.metrics import MAX_LOAD, headline
from pytest_energybench.results.record import ReasonCode, Record
from pytest_energybench.results.runs import Run, stands
from pytest_energybench.results.scope import split_call

_DATASETS_SHOWN, _FLAGS_SHOWN = 10, 8
_FAILED = "failed"
_NO_STORED_CAUSE = "the test failed. pytest's own output has the cause."


class Failure(NamedTuple):
    """The tests that failed in one way. A failure of the whole run has none, and no status."""

    status: str
    tests: list[str]
    lines: list[str]
    """What happened, and then why."""
    way_out: str = ""
    """The sentence with the flags that accept the change, to be copied whole."""


@dataclasses.dataclass(frozen=True)
class Summary:
    outcome: str
    """Such as "Energy gate failed against 0001_main"."""
    tally: str
    """Such as "1 regressed, 2 unchanged". Empty where no test has a verdict."""
    context: list[str]
    """Lines that hold for the whole run, such as its commits."""
    failures: list[Failure]
    is_gate_on_a_baseline: bool
    """Whether the tests that did not change need only be counted."""

    @property
    def verdict(self) -> str:
        return f"{self.outcome}: {self.tally}." if self.tally else f"{self.outcome}."


def summarise(run: Run, rows: Sequence[Row]) -> Summary:
    failures, is_gate = _failures(run, rows), _is_gate(run)
    context = [run.baseline_note] if run.baseline_note else []
    commits = {line for one in failures for line in one.lines if line.startswith(COMMITS)}
    if len(commits) == 1:
        context += commits
        failures = [one._replace(lines=[line for line in one.lines if line not in commits]) for one in failures]
    models = (row.record for row in rows if row.record.subject.kind == "model")
    if datasets := list(dict.fromkeys(str(one.details["dataset"]) for one in models if "dataset" in one.details)):
        context.append(f"Prompts: {first_names(datasets, _DATASETS_SHOWN)}")
    if run.partial and not (is_gate and run.baseline):  # where it is among the failures
        context.append("The run stopped early, so some tests were never measured.")
    outcome = _outcome(run, is_gate, bool(failures))
    return Summary(outcome, _tally(run, rows), context, failures, is_gate and bool(run.baseline))


def _is_gate(run: Run) -> bool:
    """Whether anything was held to a threshold or a limit. A comparison alone cannot pass or fail."""
    return bool(run.problems or run.gate_failed or run.unaffected) or any(map(_was_held, run.records.values()))


def _was_held(record: Record) -> bool:
    if not (verdict := record.verdict) or record.faults:
        return False
    has_threshold = any(change.threshold is not None for change in verdict.changes.values())
    has_limit = not {ReasonCode.BUDGET, ReasonCode.SLO}.isdisjoint(verdict.codes)
    return has_threshold or has_limit or verdict.failed or verdict.accepted


def _outcome(run: Run, is_gate: bool, has_failures: bool) -> str:
    against = f" against {run.baseline}" if run.baseline else ""
    if is_gate and (has_failures or run.gate_failed):
        return f"Energy gate failed{against}"
    if is_gate and not run.partial:
        return f"Energy gate passed{against}"
    return f"Energy of {counted(len({*run.records, *run.unmeasured}), 'test')}{against}"


def _tally(run: Run, rows: Sequence[Row]) -> str:
    by_severity = sorted(rows, key=lambda row: (row.severity, row.status == "unchanged"))
    tally = collections.Counter({"regressed": 0, _FAILED: len(set(run.unmeasured))})
    tally.update(row.status for row in by_severity if row.status)
    tally.update({"vanished": len(run.vanished), "not affected": len(run.unaffected)})
    counts = [f"{counted(len(run.uncollected), 'file')} not collected"] if run.uncollected else []
    return ", ".join([*counts, *(f"{number:,} {status}" for status, number in tally.items() if number)])


def _failures(run: Run, rows: Sequence[Row]) -> list[Failure]:
    """Those of the whole run, then of each test: the worst rise first. Tests that failed alike share one."""
    failed = sorted((row for row in rows if row.has_failed), key=lambda row: (row.severity, -abs(row.change_share)))
    told = {row.nodeid: (row.status, lines) for row in failed if (lines := _of_the_verdict(row.record))}
    by_themselves = (split_call(row.nodeid)[0] for row in failed if row.nodeid not in told)
    for place in dict.fromkeys([*run.uncollected, *run.unmeasured, *by_themselves, *run.causes]):
        status, lines = told.get(place, (_FAILED, []))
        told[place] = status, [*lines, *run.causes.get(place, _NO_STORED_CAUSE).splitlines()]
    of_the_run: list[Failure] = []
    openings = tuple(f"{place}{mark}" for place in run.causes for mark in (": ", " "))
    for problem in dict.fromkeys(run.problems):
        # One that begins with a failed test's id gives its cause again, or says that it was not compared.
        if not problem.startswith(openings):
            of_the_run.append(Failure("", [], problem.splitlines()))
    alike = collections.defaultdict(list)
    for nodeid, (status, lines) in told.items():
        alike[status, *(line.replace(accept_flag(nodeid), ACCEPT_FLAG) for line in lines)].append(nodeid)
    return [*of_the_run, *(_with_way_out(status, tests, lines) for (status, *lines), tests in alike.items())]


def _of_the_verdict(record: Record) -> list[str]:
    if record.faults or not (record.verdict and record.verdict.failed):
        return list(record.faults)
    circumstances = (note for note in beyond_the_explanation(record.verdict) if not gives_advice(note))
    latencies = (f"Latency {text}." for text in latency_changes(record))
    return [
        record.verdict.reason,
        *record.verdict.explanation,
        *latencies,
        *(f"Note: {note}" for note in circumstances),
    ]


def _with_way_out(status: str, tests: list[str], lines: Sequence[str]) -> Failure:
    """Move the sentences that name the accepting flag to the end."""
    flags = " ".join(map(accept_flag, tests)) if len(tests) <= _FLAGS_SHOWN else f"{option('accept')} with a glob"
    kept, ways_out = [], []
    for line in lines:
        if ACCEPT_FLAG not in line:
            kept.append(line)
            continue
        before, stop, _ = line.partition(ACCEPT_FLAG)[0].rpartition(". ")
        kept += [f"{before}."] if stop else []
        ways_out.append(line.removeprefix(before + stop).replace(ACCEPT_FLAG, flags))
    return Failure(status, tests, kept, " ".join(dict.fromkeys(ways_out)))


def choices(run: Run, grouped: Sequence[Group], meters: MeterLegend) -> Iterator[str]:
    """One sentence for each sweep: which setting to choose, or why there is none."""
    with_lost_points = {nodeid.partition("::")[0] for nodeid in run.unmeasured}
    for group in grouped:
        first = group.rows[0]
        has_lost_points = first.record.subject.axes and first.nodeid.partition("::")[0] in with_lost_points
        if first.record.contest and (len(group.rows) > 1 or has_lost_points):
            yield f"{group.title}: {_choice(group, meters)}."


def _choice(sweep: Group, meters: MeterLegend) -> str:
    rows, labels = sweep.rows, sweep.labels() if len(sweep.rows) > 1 else [sweep.rows[0].name]
    sound = [row for row in rows if stands(row.record)]
    allowed = [row for row in sound if not row.why_it_cannot_win]
    if sound and not any(row.record.is_within_slo for row in sound):
        return "no setting met the SLO"
    if not allowed:
        why = "their replies disagree" if any(row.in_sweep.is_disputed for row in sound) else "none has a sound result"
        return f"no setting can be chosen, as {why}"
    cheapest = [row for row in allowed if row.rank and row.rank.is_cheapest]
    if not cheapest and len(allowed) > 1:
        return "no setting can be chosen, as they were not measured alike"
    best = (cheapest or allowed)[0]
    within = " within the SLO" if best.record.slo else ""
    rank = "the cheapest" if len(allowed) > 1 else "the only setting" if within else "the only sound setting"
    text = f"choose {labels[rows.index(best)]}, {rank}{within} at {meters.figure(best.record, headline(best.record))}"
    if MAX_LOAD in best.record.metrics:
        text += f", up to {meters.figure(best.record, MAX_LOAD)}"
    tied = list(itertools.compress(labels, (row in allowed and row.rank and row.rank.is_tied for row in rows)))
    return f"{text}, though {' and '.join(tied)} cannot be told from it" if tied else text
