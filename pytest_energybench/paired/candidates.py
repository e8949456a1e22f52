"""Compares several pieces of work within one process, each against the first."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

from pytest_energybench.errors import EnergybenchError, MeterError, option
from pytest_energybench.estimation.differences import FEWEST_ROUNDS
from pytest_energybench.measure.bench import Bench
from pytest_energybench.measure.task import Task
from pytest_energybench.measure.turns.blocks import RunBlock
from pytest_energybench.measure.turns.changes import ChangeRule
from pytest_energybench.measure.turns.interleaving import Interleaving
from pytest_energybench.measure.turns.side import Guest
from pytest_energybench.results.metrics import WHOLE
from pytest_energybench.results.record import Change, Record
from pytest_energybench.results.units import parse_percent, readable

__tracebackhide__ = True


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    records: dict[str, Record]
    """By candidate, the cheapest first."""
    metric_changes: dict[str, dict[str, Change]]
    """By candidate but the first, and then by metric."""
    results: dict[str, Any]
    """What each candidate's last call returned."""
    first: str
    """The candidate that the others are compared with."""
    dropped: frozenset[str]
    """Those that left before the final, and whose figures are of one short block."""

    @property
    def best(self) -> str:
        """The name of the candidate whose call takes the least energy."""
        return next(iter(self.records))

    @property
    def changes(self) -> dict[str, Change]:
        """By candidate but the first, the change in the energy of one call."""
        return {name: changes["energy"] for name, changes in self.metric_changes.items()}

    def noted_in(self, record: Record) -> Record:
        """A record of the first candidate with the changes added, so that they are saved and reported with it."""
        changes = {name: one.model_dump(exclude_none=True) for name, one in self.changes.items()}
        notes = (
            f"the figures are those of {self.first}. Against it, {name}: {_described(change)}."
            for name, change in self.changes.items()
            if name not in self.dropped
        )
        return record.replaced(details=record.details | {"comparison": changes}).with_notes(*notes)

    def __repr__(self) -> str:
        width, lines = max(map(len, self.records)), []
        for name, record in self.records.items():
            energy = readable(record.metrics["energy"].value, "J") + record.mark_of("energy")
            change = self.changes.get(name)
            remark = (_described(change) if change else "") + (", dropped early" if name in self.dropped else "")
            lines.append(f"{name:{width}}  {energy:>9}  {remark}".rstrip())
        warnings = dict.fromkeys(text for record in self.records.values() for text in record.warnings)
        return "\n".join([*lines, *(f"Warning: {text}" for text in warnings)])


class _Candidate:
    """A task after the first, as a side that takes turns with it."""

    guest: Guest

    def __init__(self, name: str, task: Task, first_name: str, bench: Bench) -> None:
        self._name, self._task, self._first_name, self._bench = name, task, first_name, bench

    def warm_up(self, header: Record) -> Collection[str]:
        self.guest = Guest(self._task, header.meter, self._bench.meters, self._bench.limits)
        if self.guest.placement.runs_beyond(header.meter):
            raise EnergybenchError(
                f"{self._name!r} runs on a GPU that {self._first_name!r} does not use, so no one meter sees both. "
                f"Put them on one device, or name all their GPUs with {option('gpus')}."
            )
        return self._task.parts

    def blocks_of(self, part: str, call_s: float) -> RunBlock:
        self.guest.prepare(part, shares_its_process=True)
        return functools.partial(self.guest.block, part)

    def wakes_other_gpus(self) -> bool:
        return self.guest.placement.wakes_watched_gpus()

    def give_up(self) -> None:
        vars(self).pop("guest", None)


def compare(bench: Bench, tasks: Mapping[str, Task], threshold: float | str | None) -> Comparison:
    """Measure the tasks in turns, on the meter of the first."""
    first, *others = tasks
    thresholds = {} if threshold is None else {"energy": parse_percent(threshold)}
    rule = ChangeRule(thresholds, len(others))
    candidates = {name: _Candidate(name, tasks[name], first, bench) for name in others}
    with bench.warmed_up(tasks[first]):
        interleaving = Interleaving(list(candidates.values()), rule, are_apart=False)
        measured, turns = bench.measure_in_turns(bench.limits, interleaving)
    records, results = {first: measured.record}, {first: bench.result}
    changes, dropped = {}, set()
    for side, (name, candidate) in enumerate(candidates.items(), start=1):
        records[name] = candidate.guest.measured(turns.measurements_of(side)).record
        changes[name] = rule.changes(measured.record, records[name], turns.checks_of(side))
        results[name] = candidate.guest.result
        if turns.checks_of(side)[WHOLE].rounds < FEWEST_ROUNDS:
            dropped.add(name)
    for name, own in records.items():
        if own.faults:
            raise MeterError(f"the figures of {name!r} may be wrong, so nothing is compared: {' '.join(own.faults)}")
    # By the changes, which are paired, as the records of different heats are not.
    shares = {first: 0.0} | {name: found["energy"].share for name, found in changes.items() if "energy" in found}
    ranked = sorted(shares, key=shares.__getitem__)
    best = next(name for name in ranked if name not in dropped)  # one block can flatter a loser
    cheapest_first = {name: records[name] for name in (best, *ranked, *tasks)}
    return Comparison(cheapest_first, changes, results, first, frozenset(dropped))


def _described(change: Change) -> str:
    return f"energy {change.in_words(decimals=2)}, {change.status}"
