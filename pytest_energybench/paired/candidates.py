"""Compares several pieces of work within one process, each against the first."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_energybench.errors import EnergybenchError, MeterError, option
from pytest_energybench.estimation.observations import Measurement
from pytest_energybench.gate.gated_bench import GatedBench
from pytest_energybench.measure.bench import Bench, Opening
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.pairing.blocks import Outcome, RunBlock, alternate
from pytest_energybench.measure.pairing.rival import Rival
from pytest_energybench.measure.pairing.side import Side
from pytest_energybench.measure.pairing.turns import Look
from pytest_energybench.measure.task import Task
from pytest_energybench.paired.judge import PairedJudge
from pytest_energybench.results.metrics import WHOLE
from pytest_energybench.results.record import Change, Record
from pytest_energybench.results.units import parse_share, readable

__tracebackhide__ = True


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    records: dict[str, Record]
    """By candidate."""
    metric_changes: dict[str, dict[str, Change]]
    """By candidate but the first, and then by metric."""
    results: dict[str, Any]
    """What each candidate's last call returned."""

    @property
    def changes(self) -> dict[str, Change]:
        """By candidate but the first, the change in the energy of one call."""
        return {name: changes["energy"] for name, changes in self.metric_changes.items()}

    def noted_in(self, record: Record) -> Record:
        """A record of the first candidate with the changes added, so that they are saved and reported with it."""
        first = next(iter(self.records))
        changes = {name: one.model_dump(exclude_none=True) for name, one in self.changes.items()}
        notes = (
            f"the figures are those of {first}. Against it, {name}: {_described(change)}."
            for name, change in self.changes.items()
        )
        return record.replaced(details=record.details | {"comparison": changes}).with_notes(*notes)

    def __repr__(self) -> str:
        width, lines = max(map(len, self.records)), []
        for name, record in self.records.items():
            energy = readable(record.metrics["energy"].value, "J") + " (estimated)" * record.meter.estimated
            change = self.changes.get(name)
            lines.append(f"{name:{width}}  {energy:>9}  {_described(change) if change else ''}".rstrip())
        warnings = dict.fromkeys(text for record in self.records.values() for text in record.warnings)
        return "\n".join([*lines, *(f"Warning: {text}" for text in warnings)])


def compare(bench: Bench, meters: MeterPool, tasks: Mapping[str, Task], threshold: float | str | None) -> Comparison:
    """Measure the tasks in turns. The first one's record is the bench's."""
    first, *others = tasks
    thresholds = {} if threshold is None else {"energy": parse_share(f"{str(threshold).removesuffix('%')}%")}
    judge = PairedJudge(thresholds, len(others))
    rivals: dict[str, Rival] = {}
    outcomes: list[Outcome] = []

    def is_sure(looks: Sequence[Look]) -> bool:
        return all(judge.is_sure(WHOLE, look) for look in looks)

    def in_turns(opening: Opening) -> Measurement:
        sampler = opening.sampler
        plan = sampler.plan_blocks(opening.loop, bench.limits, opening.warm_up)
        for name in others:
            rival = rivals[name] = Rival(tasks[name], meters, bench.limits)
            if rival.runs_elsewhere(opening.blank.meter):
                raise EnergybenchError(
                    f"{name!r} runs on a GPU that {first!r} does not use, so no one meter sees both. "
                    f"Put them on one device, or name all their GPUs with {option('gpus')}."
                )
            rival.prepare(WHOLE, sampler.is_gpu, shares_its_process=True)
        sides: list[RunBlock] = [Side(opening.loop, sampler, shares_its_process=True).block]
        sides += [functools.partial(one.block, WHOLE) for one in rivals.values()]
        outcomes.append(alternate(sampler, plan, sides, bench.limits, is_sure, apart=False))
        return outcomes[-1].measurements[0]

    record = bench.measure(tasks[first], in_turns)
    comparison = Comparison({first: record}, {}, {first: bench.result})
    for name, measurement, look in zip(others, outcomes[-1].measurements[1:], outcomes[-1].looks, strict=True):
        own = comparison.records[name] = rivals[name].record(record.meter, {WHOLE: measurement})
        comparison.metric_changes[name] = judge.changes(record, own, {WHOLE: look})
        comparison.results[name] = rivals[name].result
    for name, own in comparison.records.items():
        if own.faults:
            raise MeterError(f"the figures of {name!r} may be wrong, so nothing is compared: {' '.join(own.faults)}")
    return comparison


def compare_in_test(gated: GatedBench, tasks: Mapping[str, Task], threshold: float | str | None) -> Comparison:
    """Compare the tasks, and make the first one's record the test's. In a paired run that also meets the base's."""
    gated.require_unmeasured()
    bench = gated.bench
    if gated.takes_turns:
        bench = Bench(gated.meters, gated.locks, bench.limits)
        gated.measure(next(iter(tasks.values())))
    comparison = compare(bench, gated.meters, tasks, threshold)
    gated.record = comparison.noted_in(gated.record or gated.expected.labelled(next(iter(comparison.records.values()))))
    return comparison


def _described(change: Change) -> str:
    return f"energy {change.share:+.2%} ({change.low:+.2%} to {change.high:+.2%}), {change.status}"
