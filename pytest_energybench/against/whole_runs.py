"""Alternates whole runs of a test, for work that cannot be split into blocks or held twice."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pytest_energybench.clock import now_s
from pytest_energybench.estimation.differences import Difference, difference
from pytest_energybench.estimation.intervals import Z95
from pytest_energybench.estimation.round_energies import FEWEST_ROUNDS, PROCESS_BIAS
from pytest_energybench.measure.pairing.looks import Look, Looks, order
from pytest_energybench.measure.stopping import CPU_RULE, GPU_RULE, Limits
from pytest_energybench.results.record import Metric, Record


class WholeRuns(NamedTuple):
    base: dict[str, Metric]
    change: dict[str, Metric]
    """Each side's mean metrics."""
    look: Look


def alternate_runs(sides: Sequence[Callable[[], Record]], limits: Limits, is_sure: Callable[[Look], bool]) -> WholeRuns:
    """Each of `sides`, the base first, runs the test once. Set-up counts towards the time limit."""
    runs: list[list[Record]] = [[], []]
    began_s, limit_s = now_s(), len(sides) * limits.max_s
    looks = Looks(len(sides) * (limits.min_s or 0), limit_s)
    while True:
        for side in order(len(runs[0]), len(sides)):
            runs[side].append(sides[side]())
        rounds, elapsed_s = len(runs[0]), now_s() - began_s
        is_last = elapsed_s * (1 + 1 / rounds) > limit_s
        if rounds < FEWEST_ROUNDS or not (is_last or (looks.is_due(elapsed_s) and rounds % 2 == 0)):
            continue
        shared = [name for name in runs[1][0].metrics if all(name in one.metrics for side in runs for one in side)]
        differences = {name: found for name in shared if (found := _difference(runs, name))}
        rule = (GPU_RULE if runs[0][0].meter.is_gpu else CPU_RULE).under(limits)
        look = Look(differences, looks.last_alpha if is_last else looks.spend(elapsed_s), rounds, rule.precision_share)
        if is_last or (is_sure(look) and look.satisfies(limits)):
            base, change = ({name: _mean([one.metrics[name] for one in side]) for name in shared} for side in runs)
            return WholeRuns(base, change, look)


def _difference(runs: Sequence[Sequence[Record]], name: str) -> Difference | None:
    metrics, rounds = [[one.metrics[name] for one in side] for side in runs], len(runs[0])
    values = np.array([[metric.value for metric in side] for side in metrics]).T
    went_later = [order(number, 2).index(1) - order(number, 2).index(0) for number in range(rounds)]
    expected = math.hypot(*(_mean(side).half_width_share for side in metrics)) / Z95 / math.sqrt(rounds)
    found = difference(values, np.ones_like(values), went_later, expected)
    meter = runs[1][-1].meter
    busy_share = max((one.busy_share for one in meter.devices if one.busy_share is not None), default=meter.is_gpu)
    return found and found._replace(bias=PROCESS_BIAS * (1 - busy_share))


def _mean(metrics: Sequence[Metric]) -> Metric:
    means = {key: statistics.fmean(getattr(one, key) for one in metrics) for key in ("value", "low", "high")}
    return Metric(**means, unit=metrics[0].unit)
