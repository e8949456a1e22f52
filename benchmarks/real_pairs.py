"""How often the gate is wrong on a real card: `python benchmarks/real_pairs.py real-cards/a100-same-input.csv`.

The file has the mean power, time and temperature of 290 processes on one A100 PCIe. Each ordered pair that did the same
work is put through the gate at 2%, as it is, made 6% dearer, and made 25% dearer.
docs/development.md says where the file is from.
"""

from __future__ import annotations

import collections
import csv
import itertools
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pytest_energybench.gate.policy import Policy
from pytest_energybench.gate.trends import trends_by_test
from pytest_energybench.gate.verdicts import Evidence, judge
from pytest_energybench.results.intervals import Metric
from pytest_energybench.results.record import Device, MeterInfo, Record, Verdict
from pytest_energybench.results.runs import Run

POLICY, DEARER, MUCH_DEARER, NEAR_K = Policy({"energy": 0.02}), 1.06, 1.25, 10
INTERVAL_SHARE = 0.006  # the file has none, so each run gets the usual one of ours
LIMIT_W = 300

Row = dict[str, str]


class Rates(NamedTuple):
    pairs: int
    failed: int
    inconclusive: int
    holds_zero: int
    near_pairs: int
    caught: int
    """Of the near pairs, when made dearer."""
    missed: int
    """Of all pairs, those that pass when made much dearer."""


def record(row: Row, with_idle: bool, cost: float = 1.0) -> Record:
    def metric(value: float, unit: str, share: float = INTERVAL_SHARE) -> Metric:
        return Metric(value=value, low=value * (1 - share), high=value * (1 + share), unit=unit)

    watts, seconds = float(row["power_w"]), float(row["ms_per_call"]) / 1e3 * cost
    device = Device(name="A100", uuid="GPU-0", power_limit_w=LIMIT_W, temperature_c=float(row["temperature_c"]))
    if with_idle and float(row["first_row_w"]) < watts / 2:  # in some runs the work had begun by then
        device = device.replaced(idle_by_temperature=[(float(row["first_row_c"]), float(row["first_row_w"]))])
    metrics = {"energy": metric(watts * seconds, "J"), "power": metric(watts, "W"), "time": metric(seconds, "s", 0.001)}
    return Record(metrics=metrics, meter=MeterInfo(kind="nvml", source="counter", estimated=False, devices=[device]))


def verdicts(path: Path, saved_runs: int, with_idle: bool, cost: float) -> Iterator[tuple[Verdict, float]]:
    """Each pair's verdict and difference in temperature. The saved runs are the baseline and others of its work."""
    by_work = collections.defaultdict(list)
    for row in csv.DictReader(path.read_text().splitlines()):
        by_work[row["dtype"], row["seed"]].append(row)
    chance = random.Random(0)
    for rows in by_work.values():
        for before, after in itertools.permutations(rows, 2):
            others = [row for row in rows if row is not before and row is not after]
            earlier = [record(row, with_idle) for row in chance.sample(others, min(len(others), saved_runs - 1))]
            baseline = record(before, with_idle)
            history = trends_by_test({"test": baseline}, [Run("", {"test": one}) for one in earlier])["test"]
            found = judge("test", Evidence(record(after, with_idle, cost), True, baseline, history=history), POLICY)
            assert found is not None
            yield found, abs(float(after["temperature_c"]) - float(before["temperature_c"]))


def rates(path: Path, saved_runs: int, with_idle: bool) -> Rates:
    same = [found for found, _ in verdicts(path, saved_runs, with_idle, 1.0)]
    dearer = [found for found, apart_k in verdicts(path, saved_runs, with_idle, DEARER) if apart_k <= NEAR_K]
    return Rates(
        pairs=len(same),
        failed=sum(found.failed for found in same),
        inconclusive=sum(found.status == "inconclusive" for found in same),
        holds_zero=sum(found.changes["energy"].low <= 0 <= found.changes["energy"].high for found in same),
        near_pairs=len(dearer),
        caught=sum(found.status == "regressed" for found in dearer),
        missed=sum(not found.failed for found, _ in verdicts(path, saved_runs, with_idle, MUCH_DEARER)),
    )


if __name__ == "__main__":
    for saved, idle in itertools.product((1, 5), (False, True)):
        one = rates(Path(sys.argv[1]), saved, idle)
        print(
            f"{saved} saved, {'with' if idle else 'no'} idle power: of {one.pairs} unchanged pairs, {one.failed} "
            f"failed, {one.inconclusive} inconclusive, {one.holds_zero} hold zero; "
            f"+6% caught in {one.caught} of {one.near_pairs} up to {NEAR_K} K apart; +25% passed in {one.missed}"
        )
