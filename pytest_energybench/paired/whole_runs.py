"""Turns that are whole runs of a test, for work that cannot be split into blocks or held twice."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from pytest_energybench.estimation.differences import FEWEST_ROUNDS, PROCESS_BIAS, Difference, difference
from pytest_energybench.measure.stopping import CPU_RULE, GPU_RULE
from pytest_energybench.measure.turns.rounds import Estimate, order
from pytest_energybench.results.intervals import Z95, Interval, Metric
from pytest_energybench.results.metrics import MAX_LOAD
from pytest_energybench.results.record import Record
from pytest_energybench.system.clock import now_s


class WholeRuns:
    sides = 2

    def __init__(self, sides: Sequence[Callable[[], Record]], changes_first_run: Record | None = None) -> None:
        """Each of `sides`, the base first, runs the test once. Set-up counts towards the time limit.

        With a run of the change in hand, the turns are that one, base, base and change: two more starts.
        """
        self._run, self._first = sides, changes_first_run
        self._runs: tuple[list[Record], list[Record]] = ([], [])
        self._began_s = now_s()

    @property
    def precision_share(self) -> float:
        return (GPU_RULE if self._runs[0][0].meter.is_gpu else CPU_RULE).precision_share

    def take(self, side: int, round_number: int) -> None:
        side = 1 - side if self._first else side
        self._runs[side].append(self._first if self._first and side and not round_number else self._run[side]())

    def is_out_of_time(self, limit_s: float) -> bool:
        rounds = len(self._runs[0])
        return rounds >= FEWEST_ROUNDS and bool(self._first or (now_s() - self._began_s) * (1 + 1 / rounds) > limit_s)

    def is_enough(self) -> bool:
        return len(self._runs[0]) % FEWEST_ROUNDS == 0

    def are_long(self) -> bool:
        return True

    def early_estimate(self) -> Callable[[], Estimate]:
        return self.last_estimate

    def last_estimate(self) -> Estimate:
        differences = {name: found for name in self._shared_metrics() if (found := self._difference(name))}
        return Estimate([differences], len(self._runs[0]), now_s())

    def means(self, side: int) -> dict[str, Metric]:
        """Of a side's searches for a load the best counts, since a disturbance can only lower one."""
        records = self._runs[side]
        means = {name: _mean([one.metrics[name] for one in records]) for name in self._shared_metrics()}
        loads = [one.metrics[MAX_LOAD] for one in records if MAX_LOAD in one.metrics]
        return means | ({MAX_LOAD: max(loads, key=lambda one: one.value)} if loads else {})

    def _shared_metrics(self) -> list[str]:
        records = [*self._runs[0], *self._runs[1]]
        return [
            name for name in records[-1].metrics if all(name in one.metrics for one in records) and name != MAX_LOAD
        ]

    def _difference(self, name: str) -> Difference | None:
        metrics, rounds = [[one.metrics[name] for one in side] for side in self._runs], len(self._runs[0])
        values = np.array([[metric.value for metric in side] for side in metrics]).T
        went_later = [order(number, 2).index(1) - order(number, 2).index(0) for number in range(rounds)]
        expected = math.hypot(*(_mean(side).half_width_share for side in metrics)) / Z95 / math.sqrt(rounds)
        found = difference(values, np.ones_like(values), went_later, expected)
        meter = self._runs[1][-1].meter
        busy_share = max((one.busy_share for one in meter.devices if one.busy_share is not None), default=meter.is_gpu)
        return found and found._replace(bias=PROCESS_BIAS * (1 - busy_share))


def _mean(metrics: Sequence[Metric]) -> Metric:
    return Interval.total(metrics).scaled(1 / len(metrics)).in_unit(metrics[0].unit)
