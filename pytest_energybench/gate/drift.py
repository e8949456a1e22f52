"""A test over saved runs: where it stepped, and where it crept up by less than any one gate would catch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from pytest_energybench.gate.change import change
from pytest_energybench.gate.comparability import obstacles
from pytest_energybench.results.metrics import HIGHER_IS_BETTER
from pytest_energybench.results.record import Change, Record
from pytest_energybench.results.runs import Run, stands


class SavedResult(NamedTuple):
    run: Run
    record: Record

    def __str__(self) -> str:
        return f"{self.run.revision} ({self.run.name})" if self.run.sha else self.run.name


class Move(NamedTuple):
    before: SavedResult
    after: SavedResult
    metric: str
    change: Change
    runs: int = 1
    """How many runs later."""

    def __str__(self) -> str:
        return self.change.in_words() + self.after.record.mark_of(self.metric)


def series(nodeid: str, metric: str, runs: Sequence[Run]) -> list[SavedResult]:
    """The test's results that can be compared with its last. Runs are oldest first."""
    entries = [SavedResult(run, record) for run in runs if (record := run.records.get(nodeid)) and stands(record)]
    entries = [entry for entry in entries if metric in entry.record.metrics]
    return [entry for entry in entries if entry is entries[-1] or not obstacles(entry.record, entries[-1].record)]


def moves(entries: Sequence[SavedResult], metric: str) -> list[Move]:
    """The changes from each result to the next. One beyond noise and heat is regressed or improved."""
    pairs = itertools.pairwise(entries)
    return [
        Move(one, other, metric, found)
        for one, other in pairs
        if (found := change(metric, one.record, other.record, None))
    ]


def drift(entries: Sequence[SavedResult], metric: str, threshold: float) -> Move | None:
    """The largest sure rise past the threshold up to the last result, since the last step that a gate would see."""
    since = 0
    for place, (one, other) in enumerate(itertools.pairwise(entries), start=1):
        step, verdict = change(metric, one.record, other.record, threshold), other.record.verdict
        if not step or step.status in ("regressed", "improved") or (verdict and verdict.accepted):
            since = place
    rises = [
        Move(entry, entries[-1], metric, found, len(entries) - 1 - place)
        for place, entry in enumerate(entries[:-2])
        if place >= since and (found := change(metric, entry.record, entries[-1].record, threshold))
        if found.status == "regressed"
    ]
    return max(rises, key=lambda one: -one.change.high if metric in HIGHER_IS_BETTER else one.change.low, default=None)


def described(move: Move, metric: str, threshold: float) -> str:
    span = f"over {move.runs} runs since {move.before}"
    return f"{metric} has drifted by {move} {span}, with no step past {threshold * 100:g}%."


def with_drifts(earlier: Sequence[Run], run: Run) -> dict[str, Record]:
    """The run's records, with the drift of each gated test in its verdict."""
    records = dict(run.records)
    for nodeid, record in run.records.items():
        if not record.verdict or len(earlier) < 2:
            continue
        for metric, found in record.verdict.changes.items():
            threshold = found.threshold
            if threshold is not None and (move := drift(series(nodeid, metric, [*earlier, run]), metric, threshold)):
                text = f"{described(move, metric, threshold)} `energybench history` shows the runs."
                records[nodeid] = record.replaced(verdict=record.verdict.replaced(drift=text))
                break
    return records
