"""What earlier saved runs show of heat and of the spread between processes, for each test of a baseline."""

from __future__ import annotations

import collections
import contextlib
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pytest_energybench.errors import InputError
from pytest_energybench.gate import heat
from pytest_energybench.gate.change import change, run_to_run_share
from pytest_energybench.gate.comparability import obstacles
from pytest_energybench.gate.heat import Trend, Trends
from pytest_energybench.results.intervals import Z95, Interval
from pytest_energybench.results.record import Record
from pytest_energybench.results.runs import Run, load_run

RUNS_READ = 12
_FEWEST_RUNS = 3  # two lie on a line whatever happened between them
_TWO_PROCESSES = Z95 * math.sqrt(2)  # from one's standard deviation to the 95% half-width of their difference
_PRIOR_RUNS = 6  # the assumed spread weighs as much as this many, since power steps in only some runs
_LEAST_SPREAD_SHARE = 0.006
_SAME_CODE_SHARE = 0.005  # beyond the interval, so that the widest of honest runs are kept
_CURVATURE_SHARE = 0.15  # leakage is not quite a straight line in temperature
_OTHER_LOAD = Interval.plus_minus(1, 0.3)  # a light load leaks less than a heavy one


def load_trends(baseline: Mapping[str, Record], paths: Sequence[Path]) -> dict[str, Trends]:
    """Load each test's history from the newest of `paths`, which are oldest first.

    An unreadable one is only evidence lost.
    """
    runs = []
    if any(record.meter.is_gpu for record in baseline.values()):
        for path in paths[-RUNS_READ:]:
            with contextlib.suppress(InputError):
                runs.append(load_run(path))
    return trends_by_test(baseline, runs)


def trends_by_test(baseline: Mapping[str, Record], runs: Sequence[Run]) -> dict[str, Trends]:
    """The history of each test that ran on GPUs, by its id."""
    passing = [run.passing() for run in runs]
    series = {
        nodeid: _same_code(record, [earlier[nodeid] for earlier in passing if nodeid in earlier])
        for nodeid, record in baseline.items()
        if record.meter.is_gpu
    }
    trends = {nodeid: dict(_trends(records)) for nodeid, records in series.items()}

    idle: dict[str, set[tuple[float, float]]] = collections.defaultdict(set)
    for record in (record for records in (baseline, *passing) for record in records.values() if not record.warnings):
        for device in record.meter.devices:
            idle[device.uuid].update(device.idle_by_temperature)
    loaded: dict[str, list[Interval]] = collections.defaultdict(list)
    for nodeid, own in trends.items():
        record, trend = baseline[nodeid], own.get("power")
        if (
            trend
            and trend.share_per_k
            and len(record.meter.devices) == 1
            and not max(map(heat.capped_share, series[nodeid]))
        ):
            loaded[record.meter.devices[0].uuid].append(trend.share_per_k.scaled(record.metrics["power"].value))
    leaks = {uuid: heat.surest([heat.leak_from_idle(idle[uuid]), _typical(loaded[uuid])]) for uuid in {*idle, *loaded}}

    def of_cards(record: Record) -> dict[str, Interval]:
        return {device.uuid: leak for device in record.meter.devices if (leak := leaks.get(device.uuid))}

    return {nodeid: Trends(trends=own, leaks_w_per_k=of_cards(baseline[nodeid])) for nodeid, own in trends.items()}


def _typical(leaks: Sequence[Interval]) -> Interval | None:
    """The typical slope of several tests.

    Tests that ran in the same processes err together, so many are no surer than one.
    """
    if not leaks:
        return None
    typical = Interval.plus_minus(
        statistics.median(one.value for one in leaks), statistics.median(one.half_width for one in leaks)
    )
    return typical.times(_OTHER_LOAD)


def _same_code(baseline: Record, earlier: Sequence[Record]) -> list[Record]:
    """The baseline, and the records that a gate could not tell from it. A real change would pass for heat or noise."""

    def is_alike(record: Record) -> bool:
        if len(record.warnings) > len(baseline.warnings) or obstacles(baseline, record):
            return False
        changes = (change(metric, baseline, record, None) for metric in ("energy", "time"))
        return all(one and one.low - _SAME_CODE_SHARE < 0 < one.high + _SAME_CODE_SHARE for one in changes)

    # The baseline's own run is usually among the earlier ones.
    distinct = {(one.metrics["energy"].value, heat.temperature_c(one)): one for one in (*earlier, baseline)}
    return [baseline, *(record for record in distinct.values() if record is not baseline and is_alike(record))]


def _trends(records: Sequence[Record]) -> Iterator[tuple[str, Trend]]:
    for name in records[0].metrics:
        seen = [
            (heat.temperature_c(record) or 0.0, metric)
            for record in records
            if (metric := record.metrics.get(name)) and metric.value > 0
        ]
        if len(seen) < _FEWEST_RUNS:
            continue
        line = heat.Line.through([(at_c, math.log(metric.value)) for at_c, metric in seen])
        freedom = len(seen) - 2
        assumed = run_to_run_share(name, records[0], records[0])
        intervals = math.sqrt(2) * statistics.median(metric.half_width_share for _, metric in seen)
        assumed_variance = (math.hypot(assumed, intervals) / _TWO_PROCESSES) ** 2
        variance = (_PRIOR_RUNS * assumed_variance + line.misfit) / (_PRIOR_RUNS + freedom)
        spread = math.sqrt(max(variance * _TWO_PROCESSES**2 - intervals**2, _LEAST_SPREAD_SHARE**2))
        per_k = None
        if line.leverage > 1:
            error = Z95 * math.sqrt(max(assumed_variance, line.misfit / freedom)) / line.leverage
            per_k = Interval.plus_minus(line.slope, math.hypot(error, _CURVATURE_SHARE * line.slope))
        yield name, Trend(share_per_k=per_k, spread_share=min(spread, assumed))
