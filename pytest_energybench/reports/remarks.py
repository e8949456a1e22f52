"""What a report says besides its figures: each distinct text once, with the tests that share it."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from pytest_energybench.reports.rows import Row
from pytest_energybench.reports.text import counted
from pytest_energybench.results.costs import Factors
from pytest_energybench.results.runs import Run
from pytest_energybench.results.units import readable

_NAMES_SHOWN = 3
_LISTED_NAMES_SHOWN = 20
_KINDS = (
    *("Gate failed", "Partial run", "Regressed", "Over SLO", "Discredited", "Failed", "Not comparable"),
    *("Inconclusive", "Drift", "Accepted", "Improved", "New", "Vanished", "Warning", "Note", "Time only"),
)
_KIND_OF_STATUS = {
    "regressed": "Regressed",
    "over SLO": "Over SLO",
    "not comparable": "Not comparable",
    "inconclusive": "Inconclusive",
    "accepted": "Accepted",
    "improved": "Improved",
    "new": "New",
}


@dataclasses.dataclass(frozen=True)
class Remark:
    kind: str
    text: str
    tests: str = ""
    failing: bool = False
    details: tuple[str, ...] = ()
    """Further lines, such as a regression's explanation."""

    @property
    def body(self) -> str:
        return f"{self.tests}: {self.text}" if self.tests else self.text


def summary(run: Run, rows: Sequence[Row]) -> str:
    """Such as "3 tests against 0001_main: 1 regressed, 2 unchanged. The gate failed."."""
    text = counted(len(rows), "test") + (f" against {run.baseline}" if run.baseline else "")
    if tally := collections.Counter(row.status for row in rows if row.status):
        text += ": " + ", ".join(f"{number:,} {status}" for status, number in tally.items())
    text += f"; {len(set(run.unmeasured)):,} failed with no figure" if run.unmeasured else ""
    text += f"; {len(run.unaffected):,} not affected" if run.unaffected else ""
    text += f"; {len(run.vanished):,} vanished" if run.vanished else ""
    return f"{text}." + (" The gate failed." if run.failed or run.gate_failed else "")


def remarks(run: Run, rows: Sequence[Row]) -> list[Remark]:
    """The remarks on a run, the gravest first."""
    found = [Remark("Gate failed", problem, failing=True) for problem in dict.fromkeys(map(str, run.problems))]
    if run.partial:
        found.append(Remark("Partial run", "it stopped early, so some tests were never measured."))
    if run.baseline_note:
        found.append(Remark("Note", run.baseline_note))
    sharing: dict[Remark, dict[str, None]] = collections.defaultdict(dict)
    for row in rows:
        for said in _said_of(row):
            sharing[said][row.name] = None
    for said, names in sharing.items():
        shown = _LISTED_NAMES_SHOWN if said.kind in ("New", "Failed") else _NAMES_SHOWN
        everyone = len(names) == len(rows) > _NAMES_SHOWN
        found.append(
            dataclasses.replace(said, tests=f"all {len(rows):,} tests" if everyone else _some(list(names), shown))
        )
    by_cause = collections.defaultdict(list)
    for nodeid in dict.fromkeys([*run.unmeasured, *run.causes]):
        by_cause[run.causes.get(nodeid, "no figure was measured.")].append(nodeid)
    found += [Remark("Failed", cause, _some(nodeids), failing=True) for cause, nodeids in by_cause.items()]
    if run.factors.are_given and rows:
        found.append(Remark("Note", costs_in_words(run.factors)))
    if run.vanished:
        found.append(Remark("Vanished", "in the baseline, but not in this run.", _some(list(map(str, run.vanished)))))
    if run.plain_seconds:
        timed = [f"{nodeid} ({readable(seconds, 's')})" for nodeid, seconds in run.plain_seconds.items()]
        found.append(Remark("Time only", "timed by pytest-benchmark, with no energy.", _some(timed, _NAMES_SHOWN)))
    return sorted(found, key=lambda remark: (_KINDS.index(remark.kind), not remark.failing))


def costs_in_words(factors: Factors) -> str:
    price, grams = factors.price, factors.co2_g_per_kwh
    given = [f"{price.per_kwh:g} {price.currency}".strip()] if price else []
    given += [f"{grams:g} g of CO2"] if grams is not None else []
    return f"costs are of the metered devices' electricity alone, at {' and '.join(given)} for each kWh."


def _said_of(row: Row) -> Iterator[Remark]:
    record, verdict = row.record, row.record.verdict
    why = tuple(verdict.explanation) if verdict else ()
    if record.faults:
        yield from (Remark("Discredited", fault, failing=True) for fault in record.faults)
    elif row.status == record.outcome:
        yield Remark("Failed", f"the test's outcome is {record.outcome!r}, so its figures do not count.", failing=True)
    elif verdict and row.status in _KIND_OF_STATUS:
        yield Remark(_KIND_OF_STATUS[row.status], verdict.reason, failing=verdict.failed, details=why)
    if verdict and verdict.drift:
        yield Remark("Drift", verdict.drift)
    if row.is_unranked:
        yield Remark(
            "Note", "not ranked in its group, as its card, meter, launch, cache or inputs are not the others'."
        )
    if row.in_sweep.problem and not row.in_sweep.is_garbage:  # garbage is among the run's problems
        yield Remark("Warning", row.in_sweep.problem)
    if row.in_sweep.is_disputed:
        yield Remark("Note", "none is named the cheapest, as no majority agrees with the first point's replies.")
    yield from (Remark("Warning", warning) for warning in record.warnings)
    for note in (*(verdict.notes if verdict else ()), *record.notes):
        if not any(note.removesuffix(".") in line for line in why):
            yield Remark("Note", note)


def _some(names: Sequence[str], shown: int = _LISTED_NAMES_SHOWN) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")
