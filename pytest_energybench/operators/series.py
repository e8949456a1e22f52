"""Decides which recorded calls are replayed, and gives the others' energy from those."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from pytest_energybench.operators.recording import ALL_KEPT, SPACING, Call, Family
from pytest_energybench.results.intervals import Interval

_FEWEST_IN_A_SERIES = 3
_ALIKE_SHARE = 0.01
_SMALL_SIZE, _BORROWING_SHARE = 1.5, 0.15
_BENDING_SHARE = 0.05  # of the rise between two replays: how far the truth may lie from the straight line


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    """One row of the report: a call, or many of growing size."""

    family: Family
    calls: Sequence[Call]
    replayed: Sequence[Call]
    """From the smallest to the largest."""
    borrows: bool = False
    """Whether those are other small calls of its operator, and not its own."""

    @property
    def largest(self) -> Call:
        return max((call for call in self.calls if call.arguments), key=lambda call: call.size)

    @property
    def count(self) -> int:
        return sum(call.count for call in self.calls)

    @property
    def is_small(self) -> bool:
        """Whether each call costs little but its launch."""
        return self.largest.size < _SMALL_SIZE

    def total(self, each: Sequence[Interval]) -> Interval:
        """The sum over all its calls, given the figure of one call of each that is replayed."""
        sizes, counts = np.array([(call.size, call.count) for call in self.calls]).T
        known = [call.size for call in self.replayed]
        columns = [np.interp(sizes, known, column) for column in zip(*(one.numbers for one in each), strict=True)]
        scale = sizes / np.clip(sizes, known[0], known[-1])
        value, low, high = (float(counts @ (column * scale)) for column in columns)
        gaps = np.abs(columns[0][:, None] - [one.value for one in each]).min(axis=1)
        uncertainty = float(counts @ (2 * _BENDING_SHARE * gaps + np.abs(scale - 1) * columns[0]))
        uncertainty += _BORROWING_SHARE * value * self.borrows
        return Interval(value, low - uncertainty, high + uncertainty)


def series_of(family: Family) -> Iterator[Series]:
    calls = list(family.calls.values())
    if len(calls) <= ALL_KEPT and not _grow_together(calls):
        yield from (Series(family, [call], [call]) for call in calls)
        return
    kept = sorted((call for call in calls if call.arguments), key=lambda call: call.size)
    replayed = [kept[-1]]
    for call in reversed(kept[:-1]):
        if replayed[0].size >= call.size * (1 + _ALIKE_SHARE if call is kept[0] else SPACING):
            replayed.insert(0, call)
    if len(replayed) == len(calls):
        yield from (Series(family, [call], [call]) for call in calls)
    else:
        yield Series(family, calls, replayed)


def with_small_calls_pooled(every: Sequence[Series]) -> dict[Series, Series]:
    """For each series, one that needs fewer replays.

    Of an operator's small calls, the smallest and the largest stand for them all.
    """
    pools = collections.defaultdict(list)
    for series in every:
        if series.is_small and (call := series.largest).arguments:
            pools[call.operator, tuple(one.dtype for one in call.arguments.tensors)].append(series)
    pooled = {series: series for series in every}
    for pool in pools.values():
        least, *_, most = sorted([call for series in pool for call in series.replayed] * 2, key=lambda call: call.size)
        ends = [least, most] if most.size > least.size * (1 + _ALIKE_SHARE) else [most]
        for series in pool:
            if not {call.signature for call in series.replayed} <= {call.signature for call in ends}:
                pooled[series] = dataclasses.replace(series, replayed=ends, borrows=True)
    return pooled


def _grow_together(calls: Sequence[Call]) -> bool:
    """Whether one number, such as the length of a KV cache, decides all in which they differ."""
    numbers = np.array([call.numbers for call in calls])
    return (
        len({call.size for call in calls}) >= _FEWEST_IN_A_SERIES and np.linalg.matrix_rank(numbers - numbers[0]) == 1
    )
