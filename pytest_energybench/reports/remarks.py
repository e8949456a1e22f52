"""What a report says besides its failures and figures: each distinct text once, with the tests that share it."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from pytest_energybench.errors import first_names
from pytest_energybench.reports.rows import Row
from pytest_energybench.results.costs import Factors
from pytest_energybench.results.record import Verdict
from pytest_energybench.results.runs import Run, stands
from pytest_energybench.results.units import readable

_NAMES_SHOWN, _VANISHED_SHOWN = 3, 20
_OF_VERDICTS = ("Regressed", "Not comparable", "Inconclusive", "Accepted", "Improved")
_KINDS = (*_OF_VERDICTS, "Drift", "Vanished", "Warning", "Note", "Time only")


@dataclasses.dataclass(frozen=True)
class Remark:
    kind: str
    text: str
    tests: str = ""
    details: tuple[str, ...] = ()
    """Further lines, such as a change's explanation."""
    is_background: bool = False
    """Whether it asks nothing of the reader. The terminal shows these with -v, and other forms fold them."""

    @property
    def body(self) -> str:
        return f"{self.tests}: {self.text}" if self.tests else self.text


def remarks(run: Run, rows: Sequence[Row]) -> list[Remark]:
    """The remarks on a run, the gravest first."""
    sharing: dict[Remark, dict[str, None]] = collections.defaultdict(dict)
    for row in rows:
        for said in (*_on_the_verdict(row), *_on_the_figures(row)):
            sharing[said][row.name] = None
    found = []
    for said, names in sharing.items():
        everyone = len(names) == len(rows) > _NAMES_SHOWN
        tests = f"all {len(rows):,} tests" if everyone else first_names(list(names), _NAMES_SHOWN)
        found.append(dataclasses.replace(said, tests=tests))
    if run.factors.are_given and rows:
        found.append(Remark("Note", costs_in_words(run.factors)))
    if run.vanished:
        found.append(
            Remark("Vanished", "in the baseline, but not in this run.", first_names(run.vanished, _VANISHED_SHOWN))
        )
    if run.plain_seconds:
        timed = [f"{nodeid} ({readable(seconds, 's')})" for nodeid, seconds in run.plain_seconds.items()]
        found.append(
            Remark("Time only", "timed by pytest-benchmark, with no energy.", first_names(timed, _NAMES_SHOWN))
        )
    return sorted(found, key=lambda remark: _KINDS.index(remark.kind))


def costs_in_words(factors: Factors) -> str:
    price, grams = factors.price, factors.co2_g_per_kwh
    given = [f"{price.per_kwh:g} {price.currency}".strip()] if price else []
    given += [f"{grams:g} g of CO2"] if grams is not None else []
    return f"costs are of the metered devices' electricity alone, at {' and '.join(given)} for each kWh."


def _on_the_verdict(row: Row) -> Iterator[Remark]:
    """Of a test that did not fail. Its row shows the change, so only the rest of the reason needs to be read."""
    if not (verdict := row.record.verdict):
        return
    if not verdict.failed and stands(row.record) and (kind := row.status.capitalize()) in _OF_VERDICTS:
        rest = verdict.reason
        if row.change and rest.startswith(f"{row.change[0]} {row.change[1].share:+.1%} ("):
            change, stop, rest = rest.partition(". ")
            yield Remark(kind, change + stop.strip(), details=tuple(verdict.explanation), is_background=True)
        if rest:
            yield Remark(kind, rest, is_background=kind == "Improved")
    if verdict.drift:
        yield Remark("Drift", verdict.drift)
    for note in beyond_the_explanation(verdict):
        if gives_advice(note) or not verdict.failed:  # a failure lists the others itself
            yield Remark("Note", note, is_background=not gives_advice(note))


def beyond_the_explanation(verdict: Verdict) -> Iterator[str]:
    """The verdict's notes that say something more."""
    return (note for note in verdict.notes if not any(note.removesuffix(".") in line for line in verdict.explanation))


def _on_the_figures(row: Row) -> Iterator[Remark]:
    record, verdict = row.record, row.record.verdict
    if row.is_unranked:
        yield Remark("Note", "not ranked: its card, meter, launch, cache or inputs are not those of its group.")
    if row.in_sweep.problem and not row.in_sweep.is_garbage:  # garbage is among the run's problems
        yield Remark("Warning", row.in_sweep.problem)
    yield from (Remark("Warning", text) for text in record.warnings if not (verdict and text in verdict.reason))
    # A verdict's way out was chosen with all the evidence, and a note's advice must not compete with it.
    has_way_out = bool(verdict and (verdict.failed or verdict.status == "inconclusive"))
    yield from (Remark("Note", note, is_background=has_way_out or not gives_advice(note)) for note in record.notes)


def gives_advice(note: str) -> bool:
    """A note states its fact in one sentence. If the reader can act on it, a second says how."""
    return ". " in note
