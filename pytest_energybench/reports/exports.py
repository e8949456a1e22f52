"""The forms that programs read: CSV, and the JSON of two dashboards."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterator

from pytest_energybench.reports.columns import OF_ANY_TEST
from pytest_energybench.reports.phrases import estimate, meter_and_cards
from pytest_energybench.reports.rows import Row, ordered_rows
from pytest_energybench.reports.text import printable
from pytest_energybench.results.intervals import Metric
from pytest_energybench.results.metrics import HIGHER_IS_BETTER, shown_unit
from pytest_energybench.results.runs import Run, stands

_CSV_ORDER = (
    *("test", "metric", "value", "low", "high", "unit", "estimated", "watts_per_core", "meter", "source", "devices"),
    *("uuids", "outcome", "verdict", "reason", "baseline", "change", "change_low", "change_high", "threshold"),
    *("workload", "entry", "implementation", "launch", "dataset", "energy_saved", "speed_up", "warnings", "notes"),
    *("run", "datetime", "commit", "partial", "group", "mode", "ranking"),
    *("slo", "divergence", "divergence_in_sweep", "prefix_cache_hit_rate", "explanation", "drift"),
    *("operator", "module", "shapes", "calls"),
)
"""These keep their places, for programs that read by position. Any other heading follows them."""
_OF_THE_DEVICES = "Of the metered devices' electricity alone."
_FORMULA_STARTS = ("=", "+", "-", "@")


def as_csv(run: Run) -> str:
    """One line for each metric of each test, in SI units."""
    axes = dict.fromkeys(f"axis_{axis}" for record in run.records.values() for axis in record.subject.axes)
    of_run = {"run": run.name, "datetime": run.datetime, "commit": run.commit, "partial": run.partial}
    lines = [line for row in ordered_rows(run) for line in _csv_lines(row, run)]
    lines += [{"test": test, "metric": "time", "value": mean, "unit": "s"} for test, mean in run.plain_seconds.items()]
    without_figure = (test for test in dict.fromkeys([*run.unmeasured, *run.causes]) if test not in run.records)
    lines += [{"test": test, "outcome": "failed", "reason": run.causes.get(test)} for test in without_figure]
    columns = [*dict.fromkeys([*_CSV_ORDER, *(name for line in lines for name in line if name not in axes)]), *axes]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    for line in lines:
        line |= of_run
        writer.writerow([_cell(line.get(column)) for column in columns])
    return text.getvalue()


def _csv_lines(row: Row, run: Run) -> Iterator[dict[str, object]]:
    record, meter, verdict = row.record, row.record.meter, row.record.verdict
    of_test: dict[str, object] = {
        "test": row.nodeid,
        **{name: value for column in OF_ANY_TEST for name, value in column.csv_values(row).items()},
        "watts_per_core": meter.watts_per_core,
        "devices": "; ".join(device.name for device in meter.devices),
        "uuids": "; ".join(device.uuid for device in meter.devices),
        "outcome": record.outcome,
        "group": run.groups.get(row.nodeid),
        "reason": run.causes.get(row.nodeid) or (verdict and verdict.reason),
        "explanation": verdict and " ".join(verdict.explanation),
        "drift": verdict and verdict.drift,
        **record.subject.model_dump(include={"workload", "entry", "implementation"}),
        "mode": record.method.get("mode"),
        "dataset": record.details.get("dataset"),
        "divergence": verdict and verdict.divergence and verdict.divergence.share,
        "divergence_in_sweep": row.in_sweep.divergence and row.in_sweep.divergence.share,
        "prefix_cache_hit_rate": record.details.get("prefix_cache_hit_rate"),
        "warnings": " ".join([*record.faults, *record.warnings]),
        "notes": " ".join([*(verdict.notes if verdict else ()), *record.notes]),
        **{f"axis_{axis}": value for axis, value in record.subject.axes.items()},
    }
    for name, metric in record.metrics.items():
        line = of_test | {"metric": name, "value": metric.value, "low": metric.low, "high": metric.high}
        line |= {"unit": shown_unit(name, metric), "estimated": record.is_estimate(metric.unit)}
        line["slo"] = (record.slo or {}).get(name)
        if verdict and (change := verdict.changes.get(name)):
            line |= {"baseline": change.baseline, "change": change.share, "threshold": change.threshold}
            line |= {"change_low": change.low, "change_high": change.high}
        yield line
    of_test["estimated"] = meter.estimated
    if row.costs:
        for name, cost in zip(("wh", "cost", "co2_g"), row.costs[1:], strict=True):
            if isinstance(cost, Metric):
                yield of_test | {"metric": f"{name}_per_million_{row.costs.of}", **vars(cost), "notes": _OF_THE_DEVICES}
    for operator in record.operators or ():
        described = {"operator": operator.name, **operator.model_dump(include={"module", "shapes", "calls"})}
        yield of_test | {"metric": "operator_energy", **vars(operator.energy), **described}
    if record.left_over:
        yield of_test | {"metric": "left_over_energy", **vars(record.left_over.energy)}


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or isinstance(value, int | float):
        return value
    text = printable(str(value))
    # A spreadsheet would run these as formulas; after an apostrophe they are text.
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def as_github_action_benchmark(run: Run) -> str:
    """The JSON of `tool: customSmallerIsBetter`, so metrics where more is better are left out."""
    entries = [
        {
            "name": printable(f"{nodeid} {name}") + record.mark_of(name),
            "unit": shown_unit(name, metric),
            "value": metric.value,
            "range": f"± {metric.longer_side:.3g}",
            "extra": "\n".join(map(printable, [meter_and_cards(record.meter), *record.warnings])),
        }
        for nodeid, record in run.records.items()
        if stands(record)
        for name, metric in record.metrics.items()
        if name not in HIGHER_IS_BETTER
    ]
    return json.dumps(entries, indent=2) + "\n"


def as_bencher(run: Run) -> str:
    """Bencher Metric Format. It has no place for a unit or a remark, so the names carry them."""
    benchmarks = {}
    for nodeid, record in run.records.items():
        if stands(record):
            mark = f" ({estimate(record.meter)})" if record.meter.estimated else ""
            benchmarks[printable(nodeid) + mark] = {
                f"{name} ({shown_unit(name, metric)})": {
                    "value": metric.value,
                    "lower_value": metric.low,
                    "upper_value": metric.high,
                }
                for name, metric in record.metrics.items()
            }
    return json.dumps(benchmarks, indent=2) + "\n"
