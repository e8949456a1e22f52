"""The one table of metrics: each one's unit, which way is better, and whether it comes from the meter."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

from pytest_energybench.errors import EnergybenchError, suggestion

if TYPE_CHECKING:
    from pytest_energybench.results.intervals import Metric
    from pytest_energybench.results.record import Record, Status


WHOLE, PREFILL = "", "prefill"
"""Names of a measurement's parts. The first stands for the work itself."""
LATENCIES = ("ttft", "itl", "tpot", "latency")
"""Time to first token, the gap between streamed tokens, a request's mean time per output token, and its whole time."""
PERCENTILES = {f"{latency}_p{percent}": (latency, percent) for latency in LATENCIES for percent in (50, 90, 99)}
MAX_LOAD = "max_load"
LOAD_UNITS = {"concurrency": "requests", "request_rate": "request/s"}
"""The unit of `max_load`, by the key that was searched."""


class MetricKind(NamedTuple):
    unit: str
    higher_is_better: bool = False
    derived_from: tuple[str, str] | None = None
    """The part and the metric that it is a multiple or the reciprocal of, and whose relative error it shares."""


METRICS = {
    "energy": MetricKind("J"),
    "energy_above_idle": MetricKind("J"),
    "power": MetricKind("W"),
    "time": MetricKind("s"),
    "energy_per_token": MetricKind("J"),
    "energy_per_request": MetricKind("J"),
    "steady_energy_per_token": MetricKind("J"),
    "prefill_energy": MetricKind("J", derived_from=(PREFILL, "energy")),
    "decode_energy": MetricKind("J"),
    "decode_energy_per_token": MetricKind("J"),
    "time_to_first_token": MetricKind("s"),
    "tokens_per_second": MetricKind("1/s", higher_is_better=True, derived_from=(WHOLE, "time")),
    "goodput": MetricKind("request/s", higher_is_better=True),
    MAX_LOAD: MetricKind("request/s", higher_is_better=True),
    **dict.fromkeys(PERCENTILES, MetricKind("s")),
}
HIGHER_IS_BETTER = frozenset(name for name, kind in METRICS.items() if kind.higher_is_better)


def unit_of(metric: object) -> str:
    """The unit of a metric that can be gated. The user's own units each give an `energy_per_<unit>`."""
    if isinstance(metric, str) and metric in METRICS:
        return METRICS[metric].unit
    if isinstance(metric, str) and re.fullmatch(r"energy_per_\S+", metric):
        return "J"
    raise EnergybenchError(f"unknown metric {metric!r}. {suggestion(str(metric), METRICS)}")


def counted_for(metric: str) -> str:
    """What a metric is for one of: "token" for energy_per_token."""
    if metric in PERCENTILES:
        return "token" if PERCENTILES[metric][0] in ("itl", "tpot") else "request"
    return metric.partition("energy_per_")[2] or ("request" if metric == "time_to_first_token" else "call")


def shown_unit(name: str, metric: Metric) -> str:
    """J/token for energy_per_token, whether or not the record spells that out."""
    per = name.partition("energy_per_")[2]
    return f"{metric.unit}/{per}" if per and "/" not in metric.unit else metric.unit


def is_metered(unit: str) -> bool:
    """Whether a figure in this unit comes from the energy meter. Times and speeds come from the clock."""
    return unit.startswith(("J", "W"))


def headline(record: Record) -> str:
    """The metric that stands for a record."""
    return "energy_per_token" if "energy_per_token" in record.metrics else "energy"


def status_of(metric: str, low: float, high: float, threshold: float | None) -> Status:
    """What an interval of the change says. With no threshold, it is held against zero."""
    least, most = (-high, -low) if metric in HIGHER_IS_BETTER else (low, high)
    limit = threshold or 0.0
    if least > limit:
        return "regressed"
    if most < -limit:
        return "improved"
    return "unchanged" if threshold is None or most <= threshold else "inconclusive"
