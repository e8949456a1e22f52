"""A test's operators as the rows of a table, for every form that people read."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NamedTuple

from pytest_energybench.errors import first_names
from pytest_energybench.gate.explanation import by_module
from pytest_energybench.reports import phrases
from pytest_energybench.results.intervals import Interval
from pytest_energybench.results.record import Operator, Record
from pytest_energybench.results.units import readable

FIGURE_COLUMNS = range(4)
_MOST_OPERATORS, _MOST_MODULES, _MOST_NAMED = 12, 6, 6


class Part(NamedTuple):
    """One of the parts that add up to a test's energy."""

    name: str
    energy_j: Interval
    operator: Operator | None = None


def parts(record: Record) -> list[Part]:
    operators = record.operators or []
    found = [Part(one.name, one.energy, one) for one in operators[:_MOST_OPERATORS]]
    if more := operators[_MOST_OPERATORS:]:
        found.append(Part(f"{len(more):,} more", Interval.total(one.energy for one in more)))
    if not (rest := record.left_over):
        return found
    if not (rest.waiting and rest.waiting.value):
        return [*found, Part("left over", rest.energy)]
    waiting_j, rest_j = rest.waiting, rest.energy
    other_j = Interval(*(one - waiting_j.value for one in rest_j.numbers))
    return [*found, Part("GPU waits for host", waiting_j), Part("left over", other_j)]


def headings(record: Record) -> list[str]:
    energy = "est. energy" if record.meter.estimated else "energy"
    return ["share", energy, "95%", "calls", "operator", "module", "shapes"]


def table(record: Record) -> list[list[str]]:
    return [[*_figures(part.energy_j, record), *_described(part)] for part in parts(record)]


def _figures(energy_j: Interval, record: Record) -> list[str]:
    # A paired run may measure the whole again after its parts, so their own total is what they are shares of.
    whole_j = sum(part.energy_j.value for part in parts(record)) if record.left_over else 0
    share, reach_j = energy_j.value / (whole_j or record.metrics["energy"].value), energy_j.longer_side
    is_sure = reach_j < abs(energy_j.value)
    interval = phrases.interval(energy_j.in_unit("J")) if is_sure else f"±{readable(reach_j, 'J')}"
    return [f"{share:.1%}" if abs(share) >= 0.01 else f"{share:.3%}", readable(energy_j.value, "J"), interval]


def _described(part: Part) -> list[str]:
    if not (one := part.operator):
        return ["", part.name, "", ""]
    shapes = " ".join("x".join(map(str, shape)) or "scalar" for shape in one.shapes)
    series = f", the largest of {one.distinct_shapes:,}" if one.distinct_shapes > 1 else ""
    return [f"{one.calls:,.10g}", one.name, one.module, shapes + series]


def footnotes(record: Record) -> Iterator[str]:
    if any(one.module for one in record.operators or ()):
        modules = by_module(record.operators or [])
        shown = ["{} {} ({} {})".format(name, *_figures(energy_j, record)) for name, energy_j in modules.items()]
        yield f"By module: {first_names(shown, _MOST_MODULES)}."
    by_reason = collections.defaultdict(list)
    for name, reason in record.left_over.not_replayed.items() if record.left_over else ():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        yield f"Left over, as {reason}: {first_names(names, _MOST_NAMED)}."


def title(name: str, record: Record) -> str:
    call = "pass" if record.subject.kind == "model" else "call"
    return f"Operators of {name}: {readable(record.metrics['energy'].value, 'J')} for each {call}"
