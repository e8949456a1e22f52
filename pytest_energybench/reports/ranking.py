"""Which of several rivals costs the least energy, and which cannot be told from it."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Mapping

from pytest_energybench.gate.change import change
from pytest_energybench.gate.comparability import comparable_sets
from pytest_energybench.results.metrics import headline
from pytest_energybench.results.record import ReasonCode, Record


@dataclasses.dataclass(frozen=True)
class Standing:
    ratio: float | None
    """Its energy over the cheapest one's. None if no rival may win."""
    is_cheapest: bool
    is_tied: bool
    """Whether noise and heat could explain its distance from the cheapest, by the interval that the gate uses."""
    is_fastest: bool


def standings(
    rivals: Mapping[str, Record], ignoring: Collection[ReasonCode], barred: Collection[str] = ()
) -> dict[str, Standing]:
    """By test id, for the largest set of two or more that can be compared. The `barred` cannot win."""
    by_metric: dict[str, dict[str, Record]] = collections.defaultdict(dict)
    for nodeid, record in rivals.items():
        by_metric[headline(record)][nodeid] = record.replaced(parameters=None)  # their hash holds the function's name
    alike = (some for records in by_metric.values() for some in comparable_sets(records, ignoring))
    if len(ranked := max(alike, key=len, default={})) < 2:
        return {}
    if not (allowed := [record for nodeid, record in ranked.items() if nodeid not in barred]):
        return dict.fromkeys(ranked, Standing(None, False, False, False))
    cheapest = min(allowed, key=_energy_j)
    pace = "latency_p50" if all("latency_p50" in record.metrics for record in allowed) else "time"
    fastest = min(allowed, key=lambda record: record.metrics[pace].value)

    def standing(record: Record) -> Standing:
        apart = change(headline(record), cheapest, record, None)
        is_tied = record is not cheapest and (apart is None or apart.low <= 0)
        return Standing(_energy_j(record) / _energy_j(cheapest), record is cheapest, is_tied, record is fastest)

    return {nodeid: standing(record) for nodeid, record in ranked.items()}


def _energy_j(record: Record) -> float:
    return record.metrics[headline(record)].value
