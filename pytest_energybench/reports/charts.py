"""The charts of the HTML page, as the plain figures that plotly.js draws."""

from __future__ import annotations

import collections
import html
import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from pytest_energybench.gate.comparability import comparable_sets
from pytest_energybench.reports import operators, phrases
from pytest_energybench.reports.rows import Group, Row, short_values
from pytest_energybench.reports.text import printable
from pytest_energybench.results.intervals import Metric
from pytest_energybench.results.metrics import MAX_LOAD, headline, shown_unit
from pytest_energybench.results.record import REFERENCE, LoadSearch, Record
from pytest_energybench.results.runs import Run, stands
from pytest_energybench.results.units import readable

Json = dict[str, Any]

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a7a7a", "#000000")
_SHAPES = (("circle", "solid"), ("square", "dash"), ("diamond", "dot"), ("triangle-up", "dashdot"))
SHAPE_COUNT = len(_SHAPES)
_LOG_FROM_RATIO = 20
_MOST_TICKS = 10

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
_MOST_RUN_LABELS = 12
_MOST_MARKERS = 30


class Point(NamedTuple):
    x: float | str
    y: Metric
    hover: Sequence[str]


def plain(text: str) -> str:
    """Escape a label. plotly.js reads tags, entities, %{templates} and $maths$ in every label."""
    return html.escape(printable(text), quote=False).replace("%", "&#37;").replace("$", "&#36;")


def series(name: str, lines: Sequence[Sequence[Point]], colour: int, shape: int = 0, joined: bool = True) -> Json:
    """One entry of the legend. Its lines are not joined to each other."""
    points = [point for line in lines for point in (*line, None)][:-1]
    paint, (symbol, dash) = COLOURS[colour % len(COLOURS)], _SHAPES[shape % SHAPE_COUNT]
    return {
        "type": "scatter",
        "name": plain(name),
        "mode": "lines+markers" if joined else "markers",
        "x": [point and (plain(point.x) if isinstance(point.x, str) else point.x) for point in points],
        "y": [point and point.y.value for point in points],
        "error_y": {
            "array": [point and point.y.high - point.y.value for point in points],
            "arrayminus": [point and point.y.value - point.y.low for point in points],
            "color": paint,
            "thickness": 1,
        },
        "hovertext": ["<br>".join(map(plain, point.hover)) if point else "" for point in points],
        "hoverinfo": "text",
        "marker": {"color": paint, "symbol": symbol, "size": 8},
        "line": {"color": paint, "dash": dash, "width": 1.5},
    }


def pareto_front(points: Sequence[Point]) -> list[Point]:
    """The points that no other beats on both axes, from left to right."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.x, point.y.value)):
        if not front or point.y.value < front[-1].y.value:
            front.append(point)
    return front


def front_line(fronts: Sequence[Sequence[Point]]) -> Json:
    line = {"color": COLOURS[6], "width": 1.5, "shape": "hv"}
    return series("Pareto front", fronts, 0) | {
        "mode": "lines",
        "line": line,
        "error_y": {"visible": False},
        "hoverinfo": "skip",
    }


def rings(name: str, points: Sequence[Point]) -> Json:
    marker = {"color": COLOURS[2], "symbol": "circle-open", "size": 20, "line": {"width": 2}}
    return series(name, [points], 0, joined=False) | {"marker": marker, "error_y": {"visible": False}}


def limit_line(name: str, at: float, axis: str = "x") -> Json:
    line, other = {"color": COLOURS[5], "dash": "dash", "width": 1.5}, "y" if axis == "x" else "x"
    ends = {f"{axis}0": at, f"{axis}1": at, f"{other}ref": "paper", f"{other}0": 0, f"{other}1": 1}
    return {"type": "line", "name": name, "showlegend": True, "line": line, **ends}


def amount_axis(title: str, unit: str, values: Sequence[float]) -> Json:
    """An axis for amounts.

    From zero, so that a small difference looks small; logarithmic when the values span decades.
    """
    axis: Json = {"title": {"text": title}, "tickformat": "~s", "ticksuffix": unit}
    if not _spans_decades(values):
        return axis | {"rangemode": "tozero"}
    return axis | _logarithmic(values)


def _logarithmic(values: Sequence[float]) -> Json:
    """plotly's own ticks between the decades would be bare digits."""
    decades = range(math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 2)
    ticks = [digit * 10.0**decade for decade in decades for digit in ((1, 2, 5) if len(decades) < 5 else (1,))]
    return {"type": "log", "tickvals": ticks}


def key_axis(title: str, values: Sequence[float | str], most_ticks: int = _MOST_TICKS) -> Json:
    """The axis of a chart for an entry's axis or a swept key. Each value has a tick, if there are few enough."""
    axis: Json = {"title": {"text": plain(title)}}
    distinct = list(dict.fromkeys(values))
    numbers = [value for value in distinct if not isinstance(value, str)]
    if len(numbers) < len(distinct):
        return axis | {"type": "category", "categoryarray": [plain(str(value)) for value in distinct]}
    axis |= _logarithmic(numbers) if _spans_decades(numbers) else {"type": "linear"}
    if len(numbers) <= most_ticks:
        axis |= {"tickvals": numbers, "ticktext": [f"{number:.10g}" for number in numbers]}
    return axis


def _in_reading_order(point: Point) -> list[float | str]:
    """A key by which "batch 8" comes before "batch 64"."""
    if not isinstance(point.x, str):
        return [point.x]
    return [float(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", point.x))]


def _spans_decades(values: Sequence[float]) -> bool:
    return bool(values) and min(values) > 0 and max(values) >= _LOG_FROM_RATIO * min(values)


def _split(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    parts = collections.defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return parts


def workload_charts(rows: Sequence[Row], meters: phrases.MeterLegend) -> Iterator[tuple[str, dict[str, Json]]]:
    """For each workload, by caption: energy against each axis that varies, and against latency."""
    sound = (row for row in rows if stands(row.record))
    by_workload = _split(sound, lambda row: (row.record.subject.workload, headline(row.record)))
    for (workload, metric), members in by_workload.items():
        # In a fixed order, so that an implementation keeps its colour whichever test regressed.
        named = _split(members, _namer(members, meters))
        named = dict(sorted(named.items(), key=lambda item: (not item[0].startswith(REFERENCE), item[0])))
        what = metric.replace("_", " ").capitalize()
        charts = {f"{what} against {axis}": _against_axis(named, axis) for axis in _varying_axes(members)}
        for latency in _latencies(members):
            charts[f"{what} against {'latency' if latency in ('time', 'latency_p50') else latency}"] = _against_latency(
                named, latency
            )
        yield workload or "Functions", dict(_against_load(members)) | charts


def _against_load(rows: Sequence[Row]) -> Iterator[tuple[str, Json]]:
    """By caption, what the searches' probes showed. Each setting is a line, on which its answer has a ring."""
    named = zip(Group("settings", list(rows)).labels(), (row.record for row in rows), strict=True)
    searches = {label: (record, record.load_search) for label, record in named if record.load_search}
    for key, own in _split(searches, lambda name: searches[name][1].key).items():
        limits_s = {(name, limit_s) for one in own for name, limit_s in (searches[one][0].slo or {}).items()}
        for metric in ("energy_per_token", *(sorted({name for name, _ in limits_s}) or ["latency_p50"])):
            lines = {name: _probed(name, *searches[name], metric) for name in own}
            if not (points := [point for line in lines.values() for point in line]):
                continue
            data = [
                series(name, [line], place, place // len(COLOURS)) for place, (name, line) in enumerate(lines.items())
            ]
            found = {name: searches[name][0].metrics.get(MAX_LOAD) for name in own}
            answers = [
                one for name, line in lines.items() for one in line if (load := found[name]) and one.x == load.value
            ]
            own_limits_s = sorted(limit_s for name, limit_s in limits_s if name == metric)
            values, is_energy = [*(point.y.value for point in points), *own_limits_s], metric == "energy_per_token"
            title = (
                metric.replace("_", " ") + " (estimated)" * any(row.record.meter.estimated for row in rows)
                if is_energy
                else metric
            )
            layout = {
                "xaxis": key_axis(key, sorted(point.x for point in points), most_ticks=0),
                "yaxis": amount_axis(title, "J" if is_energy else "s", values),
                "shapes": [limit_line("SLO", limit_s, axis="y") for limit_s in own_limits_s],
            }
            caption = f"{'Energy per token' if is_energy else metric} against load" + (
                f" ({key})" if len(own) < len(searches) else ""
            )
            yield caption, {"data": [*data, rings("max load", answers)], "layout": layout}


def _probed(name: str, record: Record, search: LoadSearch, metric: str) -> list[Point]:
    """The last probe at each load. At the answer, the record's own figure stands for it."""
    points = {}
    for probe in search.probes:
        is_measured = (search.measured.key, search.measured.load) == (search.key, probe.load)
        if figure := (record.metrics if is_measured else probe.metrics).get(metric):
            shown = f"{readable(figure.value, shown_unit(metric, figure))} {phrases.interval(figure)}"
            hover = [name, f"{search.key} {probe.load:g}: {shown}", "in SLO" if probe.kept else "over SLO"]
            points[probe.load] = Point(probe.load, figure, hover)
    return [points[load] for load in sorted(points)]


def _namer(rows: Sequence[Row], meters: phrases.MeterLegend) -> Callable[[Row], str]:
    """What gives each row the name of its series.

    Rows that were launched or metered in different ways are never one series.
    """
    launches_differ = len({row.record.method.get("launch") for row in rows}) > 1
    meters_differ = len({meters.mark(row.record) for row in rows}) > 1

    def name(row: Row) -> str:
        record = row.record
        own = record.subject.implementation or row.name.partition("[")[0]
        launch = record.method.get("launch", "") * launches_differ
        mode = record.method.get("mode")
        return " ".join(filter(None, (own, mode, launch and f"({launch})", meters.mark(record) * meters_differ)))

    return name


def _varying_axes(rows: Sequence[Row]) -> list[str]:
    settings = dict.fromkeys(setting for row in rows for setting in row.record.subject.axes.items())
    return [axis for axis, values in collections.Counter(axis for axis, _ in settings).items() if values > 1]


def _hover(name: str, record: Record) -> list[str]:
    metric = headline(record)
    figures = f"{phrases.figure(record, metric)} {phrases.interval(record.metrics[metric])}"
    return [name, f"{figures}, {phrases.figure(record, 'power')}, {phrases.figure(record, 'time')}"]


def _energy_axis(records: Sequence[Record]) -> Json:
    metric = headline(records[-1])
    title = "energy per call" if metric == "energy" else metric.replace("_", " ")
    mark = " (estimated)" if any(record.meter.estimated for record in records) else ""
    return amount_axis(title + mark, "J", [record.metrics[metric].value for record in records])


def _against_axis(named: dict[str, list[Row]], axis: str) -> Json:
    rows = [row for some in named.values() for row in some if axis in row.record.subject.axes]
    numeric = not any(isinstance(row.record.subject.axes[axis], str | bool) for row in rows)
    others = [other for other in _varying_axes(rows) if other != axis]

    short = {key: short_values(rows, key) for key in (axis, *others)}

    def point(row: Row) -> Point:
        value = row.record.subject.axes[axis]
        return Point(value if numeric else short[axis][str(value)], row.figure, _hover(row.name, row.record))

    def held(row: Row) -> str:
        axes = row.record.subject.axes
        return ", ".join(f"{other} {short[other][str(axes[other])] if other in axes else 'unset'}" for other in others)

    # A line joins only points that differ in this axis alone.
    ordered = sorted(rows, key=lambda row: [(isinstance(v, str), v) for v in map(_axis_of(row), others)])
    settings = list(dict.fromkeys(map(held, ordered)))
    alone, data = len(named) == 1, []
    for colour, (name, some) in enumerate(named.items()):
        parts = _split((row for row in some if axis in row.record.subject.axes), held)
        lines = {setting: sorted(map(point, part), key=_in_reading_order) for setting, part in parts.items()}
        if len(settings) > (len(COLOURS) if alone else SHAPE_COUNT):
            data.append(series(name, list(lines.values()), colour))
            continue
        for place, setting in enumerate(settings):
            if setting in lines:
                label = (setting or name) if alone else ", ".join(filter(None, (name, setting)))
                data.append(series(label, [lines[setting]], place if alone else colour, place))
    xaxis = key_axis(axis, [one.x for one in sorted(map(point, rows), key=_in_reading_order)])
    return {"data": data, "layout": {"xaxis": xaxis, "yaxis": _energy_axis([row.record for row in rows])}}


def _axis_of(row: Row) -> Callable[[str], float | str]:
    return lambda axis: row.record.subject.axes.get(axis, "")


def _latencies(rows: Sequence[Row]) -> list[str]:
    """The metrics that stand for latency: a request's median, or else a call's time, and whatever an SLO limits."""
    wanted = dict.fromkeys(["latency_p50", *(name for row in rows for name in row.record.slo or ())])
    return [name for name in wanted if all(name in row.record.metrics for row in rows)] or ["time"]


def _against_latency(named: dict[str, list[Row]], latency: str) -> Json:
    def point(row: Row) -> Point:
        hover = [
            *_hover(row.name, row.record),
            f"{latency} {phrases.figure(row.record, latency)}",
            phrases.ranking(row),
        ]
        return Point(row.record.metrics[latency].value, row.figure, list(filter(None, hover)))

    rows = [row for some in named.values() for row in some]
    data = [
        series(name, [list(map(point, some))], place, place // len(COLOURS), joined=False)
        for place, (name, some) in enumerate(named.items())
    ]
    candidates = (row for row in rows if row.record.contest and row.rank and not row.in_sweep.problem)
    contests = _split(candidates, lambda row: (row.nodeid.partition("::")[0], row.record.contest))
    if fronts := [pareto_front(list(map(point, some))) for some in contests.values()]:
        data.insert(0, front_line(fronts))
    if winners := [point(row) for some in contests.values() for row in some if row.rank and row.rank.is_cheapest]:
        data.append(rings("cheapest in SLO" if rows[0].record.slo else "cheapest", winners))
    limits_s = sorted({row.record.slo[latency] for row in rows if row.record.slo and latency in row.record.slo})
    per_call = "time per pass over the prompts" if rows[0].record.subject.kind == "model" else "time per call"
    values = [*(row.record.metrics[latency].value for row in rows), *limits_s]
    xaxis = amount_axis(per_call if latency == "time" else latency, "s", values)
    layout = {"xaxis": xaxis, "yaxis": _energy_axis([row.record for row in rows])}
    return {
        "data": data,
        "layout": layout | ({"shapes": [limit_line("SLO", at_s) for at_s in limits_s]} if limits_s else {}),
    }


def power_chart(record: Record) -> Json | None:
    """The power trace, with the span that the figures come from."""
    if not record.trace or not record.trace.time_s:
        return None
    (start_s, end_s), mean_w = record.trace.span_s, record.metrics["power"].value
    readings = {"name": "readings", "x": record.trace.time_s, "y": record.trace.power_w, "line": {"color": COLOURS[0]}}
    if len(record.trace.time_s) <= _MOST_MARKERS:
        readings["mode"] = "lines+markers"  # one long call may give a single reading, which makes no line
    mean: Json = {"name": f"mean, {phrases.figure(record, 'power')}", "x": [start_s, end_s], "y": [mean_w, mean_w]}
    mean["line"] = {"color": COLOURS[5], "dash": "dash"}
    span = {"type": "rect", "x0": start_s, "x1": end_s, "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    span |= {"name": "measured span", "showlegend": True, "fillcolor": "rgba(0,158,115,0.13)", "line": {"width": 0}}
    layout = {
        "xaxis": amount_axis("time since the warm-up began", "s", []),
        "yaxis": amount_axis("power" + record.mark_of("power"), "W", []),
        "shapes": [span],
    }
    return {"data": [{"type": "scatter", "mode": "lines", **line} for line in (readings, mean)], "layout": layout}


def operators_chart(record: Record) -> Json | None:
    """The parts that add up to the test's energy, as bars."""
    if not record.operators:
        return None
    parts, lines = operators.parts(record), operators.table(record)
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": list(range(len(parts))),
        "x": [part.energy_j.value for part in parts],
        "error_x": {
            "array": [part.energy_j.high - part.energy_j.value for part in parts],
            "arrayminus": [part.energy_j.value - part.energy_j.low for part in parts],
            "thickness": 1,
        },
        "marker": {"color": [COLOURS[0] if part.operator else COLOURS[6] for part in parts]},
        "hovertext": ["<br>".join(map(plain, filter(None, [*line[4:], " ".join(line[:3])]))) for line in lines],
        "hoverinfo": "text",
    }
    names = [
        " ".join(
            [part.name.removeprefix("aten.")[:22], *(part.operator.module.split(".")[-1:] if part.operator else ())]
        )
        for part in parts
    ]
    yaxis = {
        "tickvals": bars["y"],
        "ticktext": [plain(name[:36]) for name in names],
        "autorange": "reversed",
        "zeroline": False,
    }
    xaxis = amount_axis("energy" + record.mark_of("energy"), "J", [])
    return {"data": [bars], "layout": {"xaxis": xaxis, "yaxis": yaxis, "showlegend": False}}


def history_chart(nodeid: str, runs: Sequence[Run]) -> Json | None:
    """One test's figure over the saved runs. A line joins only the runs that a gate would compare."""
    metric = headline(runs[-1].records[nodeid])
    seen = [
        (place, record)
        for place, run in enumerate(runs)
        if (record := run.records.get(nodeid)) and stands(record) and headline(record) == metric
    ]
    if len(seen) < 2:
        return None
    data, names = [], collections.Counter[str]()
    for colour, alike in enumerate(comparable_sets(dict(seen))):
        name = phrases.meter_and_cards(alike[min(alike)].meter)
        names[name] += 1
        points = [Point(place, one.metrics[metric], _hover(describe(runs[place]), one)) for place, one in alike.items()]
        data.append(series(name if names[name] == 1 else f"{name}, set-up {names[name]}", [points], colour))
    labelled = range(len(runs) - 1, -1, -(1 + (len(runs) - 1) // _MOST_RUN_LABELS))
    xaxis = {"title": {"text": "saved run"}, "tickvals": list(labelled), "zeroline": False}
    xaxis["ticktext"] = [plain(runs[place].name[:14]) for place in labelled]
    # History is read for its changes, which an axis from zero would flatten.
    yaxis = _energy_axis([record for _, record in seen]) | {"rangemode": "normal"}
    return {"data": data, "layout": {"xaxis": xaxis, "yaxis": yaxis}}


def describe(run: Run) -> str:
    parts = (run.name, run.datetime[:16].replace("T", " "), f"commit {run.revision}" if run.sha else "")
    return ", ".join(filter(None, parts))
