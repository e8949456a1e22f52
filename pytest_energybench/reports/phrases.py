"""The words for a row's figures, shared by the forms that people read."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from pytest_energybench.gate import explanation
from pytest_energybench.reports.rows import Row
from pytest_energybench.reports.text import counted
from pytest_energybench.results.intervals import Metric
from pytest_energybench.results.metrics import LATENCIES, MAX_LOAD, PERCENTILES, headline, is_metered, shown_unit
from pytest_energybench.results.record import MeterInfo, ReasonCode, Record
from pytest_energybench.results.runs import failed_its_gate
from pytest_energybench.results.units import readable

ESTIMATE_MARK = "est. "
_WIDEST_PLAIN_TIE_RATIO = 1.1  # a wider tie says more of the noise than of the candidates, so its ratio is shown


def figure(record: Record, name: str) -> str:
    """A figure that stands alone, and so carries its own mark if it is an estimate."""
    metric = record.metrics[name]
    return (ESTIMATE_MARK if record.is_estimate(metric.unit) else "") + readable(metric.value, shown_unit(name, metric))


def interval(metric: Metric) -> str:
    """The longer side of the 95% interval, so that a lopsided one is not made to look tighter than it is."""
    reach = metric.longer_side
    if not metric.value:
        return f"±{readable(reach, metric.unit)}"
    share = reach / abs(metric.value)
    return f"±{max(share, 0.001):.1%}" if share < 0.0995 else f"±{share:.0%}"


def estimate(meter: MeterInfo) -> str:
    """The mark of an estimated figure. Empty for a sensor's reading."""
    if not meter.estimated:
        return ""
    return f"estimated at {meter.watts_per_core:g} W for each busy core" if meter.watts_per_core else "estimated"


def meter_and_cards(meter: MeterInfo, with_uuids: bool = False) -> str:
    names = collections.Counter(f"{one.name} ({one.uuid})" if with_uuids else one.name for one in meter.devices)
    cards = " + ".join(name if number == 1 else f"{number} x {name}" for name, number in names.items())
    how = estimate(meter) or " ".join(dict.fromkeys((meter.kind, meter.source)))
    return f"{how} on {cards}" if cards else how


class MeterLegend:
    """The meters of a run. When its rows differ in theirs, each has a mark that the rows carry.

    Only where estimates stand among readings is each marked. Otherwise a table's headings say so, once.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        distinct = {meter_and_cards(record.meter, with_uuids=True): record.meter for record in records}
        self.are_all_estimates = all(meter.estimated for meter in distinct.values())
        self._marks = {text: f"[{number}]" for number, text in enumerate(distinct, start=1)}
        self.legend = [f"Meter {mark}: {text}" for text, mark in self._marks.items()]
        if len(distinct) == 1:
            self.legend = [f"Meter: {meter_and_cards(meter)}" for meter in distinct.values()]

    def mark(self, record: Record) -> str:
        return self._marks[meter_and_cards(record.meter, with_uuids=True)] if len(self._marks) > 1 else ""

    def marked(self, record: Record, text: str) -> str:
        """A text that rests on the record's meter."""
        return ESTIMATE_MARK + text if text and record.meter.estimated and not self.are_all_estimates else text

    def figure(self, record: Record, name: str) -> str:
        text = figure(record, name)
        return text.removeprefix(ESTIMATE_MARK) if self.are_all_estimates else text


def change(row: Row) -> str:
    """A row's change in words, such as "+6.2% regressed". A failure is in capitals, so that it shows without colour."""
    failed = row.record.outcome != "passed" or failed_its_gate(row.record)
    words = [row.status.upper() if failed else row.status]
    if (verdict := row.record.verdict) and verdict.divergence and ReasonCode.QUALITY in verdict.codes:
        return f"quality {words[0]}"
    if row.change and row.status != row.record.outcome:
        metric, moved = row.change
        words.insert(0, f"{moved.share:+.1%}" if metric == headline(row.record) else f"{metric} {moved.share:+.1%}")
    latency = (
        verdict.changes.get("latency_p50") if verdict and row.change and "base_url" in row.record.details else None
    )
    is_shown = row.change and row.change[0] == "latency_p50"
    return " ".join(words) + (f", latency {latency.share:+.0%}" if latency and not is_shown else "")


def amounts(row: Row, meters: MeterLegend) -> tuple[str, str]:
    """The base's figure and the new one, of the metric that decided the verdict. A new test has only the second."""
    if not (row.change and row.record.verdict):
        return "", meters.figure(row.record, headline(row.record))
    was, now = explanation.amounts(row.change[0], row.record.verdict.changes, row.record)
    return (meters.marked(row.record, was), meters.marked(row.record, now)) if moved_in_energy(row) else (was, now)


def moved_in_energy(row: Row) -> bool:
    return not row.change or is_metered(row.record.metrics[row.change[0]].unit)


def interval_of_change(row: Row) -> str:
    return f"{row.change[1].low:+.1%} to {row.change[1].high:+.1%}" if row.change else ""


def money(row: Row, meters: MeterLegend) -> str:
    if not (row.costs and row.costs.money):
        return ""
    amount, currency = readable(row.costs.money.value, "").strip(), row.costs.money.unit
    text = f"{amount} {currency}" if currency.isalpha() else f"{currency}{amount}"
    return meters.marked(row.record, f"{text}/million {row.costs.of}")


def co2(row: Row, meters: MeterLegend) -> str:
    if not (row.costs and row.costs.co2_g):
        return ""
    return meters.marked(row.record, f"{readable(row.costs.co2_g.value, 'g')} CO2/million {row.costs.of}")


def tokens_per_second(record: Record) -> str:
    return readable(speed.value, "").strip() if (speed := record.metrics.get("tokens_per_second")) else ""


def per_unit(record: Record, meters: MeterLegend) -> list[str]:
    """Its energy for each unit of work, such as a FLOP or a request, besides its headline."""
    names = (name for name in record.metrics if name.startswith("energy_per_") and name != headline(record))
    return [meters.figure(record, name) for name in names]


def max_load(record: Record) -> list[str]:
    if not (record.load_search and (found := record.metrics.get(MAX_LOAD))):
        return []
    broken = min(
        (probe.load for probe in record.load_search.probes if not probe.kept and probe.load > found.value), default=None
    )
    beyond = f"not {broken:g}; " if broken else ""
    return [f"max load {figure(record, MAX_LOAD)} ({beyond}{counted(len(record.load_search.probes), 'probe')})"]


def latency_changes(record: Record) -> list[str]:
    """Of a served model. At a fixed request rate, they may be all that shows a slower one."""
    changes = record.verdict.changes if record.verdict and "base_url" in record.details else {}
    names = dict.fromkeys(["ttft_p50", "itl_p50", "latency_p50", *(record.slo or ())])
    moved = [f"{name} {changes[name].share:+.1%}" for name in names if name in changes]
    return [f"against the baseline: {', '.join(moved)}"] if moved else []


def against_reference(row: Row, meters: MeterLegend) -> str:
    if row.reference is None or row.energy_saved is None or row.speed_up is None:
        return ""
    saved = f"{row.energy_saved:.1%}" if row.energy_saved > 0.99 else f"{abs(row.energy_saved):.0%}"
    speed = readable(row.speed_up, "").strip()
    direction = "less" if row.energy_saved >= 0 else "more"
    caveat = "" if row.differs_from_reference else " (within noise)"
    return meters.marked(row.record, f"{saved} {direction} energy{caveat}, {speed}x speed")


def ranking(row: Row) -> str:
    """Such as "cheapest", "tied", or "1.21x, fastest" for one that costs 21% more than the cheapest."""
    if not (rank := row.rank):
        return ""
    if rank.is_cheapest:
        return "cheapest in SLO" if row.record.slo else "cheapest"
    mark = f"{readable(rank.ratio, '').strip()}x" if rank.ratio else ""
    if row.why_it_cannot_win:
        return ", ".join(filter(None, [mark, row.why_it_cannot_win]))
    if rank.is_tied and rank.ratio:
        mark = "tied" if rank.ratio < _WIDEST_PLAIN_TIE_RATIO else f"{mark}, tied"
    return mark + (", fastest" if rank.is_fastest else "")


def other_figures(row: Row, meters: MeterLegend) -> list[str]:
    """What a model has beyond its energy per token, and a function's energy for each of its units."""
    record = row.record
    metrics, details = record.metrics, record.details
    found = [*max_load(record), *latency_changes(record)]
    if (steady := metrics.get("steady_energy_per_token")) and steady != row.figure:
        found.append(f"steady {meters.figure(record, 'steady_energy_per_token')} {interval(steady)}")
    found += per_unit(record, meters)
    if row.costs:
        found.append(meters.marked(record, f"{readable(row.costs.wh.value, 'Wh')}/million {row.costs.of}"))
        found += filter(None, [(amount := money(row, meters)) and f"cost {amount}", co2(row, meters)])
    if isinstance(wh := details.get("wh_per_1000_queries"), int | float):
        found.append(meters.marked(record, f"{readable(wh, 'Wh')}/1,000 queries"))
    if speed := tokens_per_second(record):
        found.append(f"{speed} tokens/s")
    if "goodput" in metrics:
        found.append(f"goodput {figure(record, 'goodput')}")
    if "time_to_first_token" in metrics:
        found.append(f"first token {figure(record, 'time_to_first_token')}")
    for latency in LATENCIES:
        names = [name for name, (of, _) in PERCENTILES.items() if of == latency and name in metrics]
        if names and (latency != "tpot" or set(names) & set(record.slo or ())):
            percents = "/".join(name.partition("_")[2] for name in names)
            found.append(f"{latency} {percents} {' / '.join(figure(record, name) for name in names)}")
    if isinstance(hit_rate := details.get("prefix_cache_hit_rate"), int | float):
        found.append(f"prefix cache hits {hit_rate:.0%}")
    if row.in_sweep.divergence:
        found.append(f"replies diverge {row.in_sweep.divergence.share:.0%} from the first point's")
    phases = [phase for phase in ("prefill", "decode") if f"{phase}_energy" in metrics]
    found += [f"{phase} {meters.figure(record, f'{phase}_energy')}/pass" for phase in phases]
    if record.subject.kind != "kernel" and (dataset := details.get("dataset")):
        found.append(f"dataset {dataset}")
    return found
