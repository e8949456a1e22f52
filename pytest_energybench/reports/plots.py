"""Points with intervals, as the plain figures that plotly.js draws."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from pytest_energybench.reports.text import printable
from pytest_energybench.results.intervals import Metric

Json = dict[str, Any]

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a7a7a", "#000000")
_SHAPES = (("circle", "solid"), ("square", "dash"), ("diamond", "dot"), ("triangle-up", "dashdot"))
SHAPE_COUNT = len(_SHAPES)
_LOG_FROM_RATIO = 20
_MOST_TICKS = 10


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


def limit_line(name: str, x: float) -> Json:
    line = {"color": COLOURS[5], "dash": "dash", "width": 1.5}
    return {
        "type": "line",
        "name": name,
        "showlegend": True,
        "line": line,
        "x0": x,
        "x1": x,
        "yref": "paper",
        "y0": 0,
        "y1": 1,
    }


def amount_axis(title: str, unit: str, values: Sequence[float]) -> Json:
    """An axis for amounts.

    From zero, so that a small difference looks small; logarithmic when the values span decades.
    """
    axis: Json = {"title": {"text": title}, "tickformat": "~s", "ticksuffix": unit}
    if not _spans_decades(values):
        return axis | {"rangemode": "tozero"}
    # plotly's own ticks between the decades would have no unit.
    decades = range(math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 2)
    ticks = [digit * 10.0**decade for decade in decades for digit in ((1, 2, 5) if len(decades) < 5 else (1,))]
    return axis | {"type": "log", "tickvals": ticks}


def key_axis(title: str, values: Sequence[float | str]) -> Json:
    """The axis of a chart for an entry's axis or a swept key."""
    axis: Json = {"title": {"text": plain(title)}}
    distinct = list(dict.fromkeys(values))
    numbers = [value for value in distinct if not isinstance(value, str)]
    if len(numbers) < len(distinct):
        return axis | {"type": "category", "categoryarray": [plain(str(value)) for value in distinct]}
    if len(numbers) <= _MOST_TICKS:
        axis |= {"tickvals": numbers, "ticktext": [f"{number:.10g}" for number in numbers]}
    return axis | {"type": "log" if _spans_decades(numbers) else "linear"}


def _spans_decades(values: Sequence[float]) -> bool:
    return bool(values) and min(values) > 0 and max(values) >= _LOG_FROM_RATIO * min(values)
