"""The one list of a report's columns, for the terminal, Markdown, the page and CSV."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pytest_energybench.reports import phrases
from pytest_energybench.reports.phrases import MeterLegend
from pytest_energybench.reports.rows import Row
from pytest_energybench.reports.text import printable

TEST, OTHER_FIGURES = "Test", "Other figures"
"""The headings before and after the columns. Each form has its own way to show a name, and so long a text."""


class Column(NamedTuple):
    heading: str
    text: Callable[[Row, MeterLegend], str]
    terminal_place: int
    """From the left. The other forms keep the order of the list."""
    priority: int
    """In a narrow terminal the lowest stay in the table, and the others move to a line under their row."""
    sort_key: Callable[[Row], float | None] = lambda _: None
    is_figure: bool = False
    without_heading: str = "{}"
    """How a cell reads once it has moved."""
    csv_values: Callable[[Row], Mapping[str, object]] = lambda _: {}
    """By CSV heading. A metric needs none, as each has a line of its own there."""


def _metric_column(metric: str, terminal_place: int, priority: int) -> Column:
    return Column(
        metric.capitalize(),
        lambda row, _: phrases.figure(row.record, metric),
        terminal_place,
        priority,
        sort_key=lambda row: row.record.metrics[metric].value,
        is_figure=True,
    )


COLUMNS = (
    Column(
        "Change",
        lambda row, _: phrases.change(row),
        terminal_place=8,
        priority=3,
        sort_key=lambda row: row.change[1].share if row.change else None,
        csv_values=lambda row: {"verdict": row.status},
    ),
    Column(
        "Energy",
        lambda row, _: phrases.energy(row),
        terminal_place=1,
        priority=1,
        sort_key=lambda row: row.figure.value,
        is_figure=True,
    ),
    Column(
        "95%",
        lambda row, _: phrases.interval(row.figure),
        terminal_place=2,
        priority=2,
        sort_key=lambda row: row.figure.half_width_share if row.figure.value else None,
        is_figure=True,
    ),
    Column(
        "Ranking",
        lambda row, _: phrases.ranking(row),
        terminal_place=3,
        priority=4,
        sort_key=lambda row: row.rank.ratio if row.rank else None,
        csv_values=lambda row: {"ranking": phrases.ranking(row)},
    ),
    _metric_column("power", terminal_place=4, priority=6),
    _metric_column("time", terminal_place=5, priority=5),
    Column(
        "Against reference",
        lambda row, _: phrases.against_reference(row),
        terminal_place=9,
        priority=9,
        sort_key=lambda row: row.energy_saved,
        without_heading="{} vs reference",
        csv_values=lambda row: {"energy_saved": row.energy_saved, "speed_up": row.speed_up},
    ),
    Column(
        "Launch",
        lambda row, _: row.record.method.get("launch", ""),
        terminal_place=6,
        priority=8,
        without_heading="{} launch",
        csv_values=lambda row: {"launch": row.record.method.get("launch")},
    ),
    Column(
        "Meter",
        lambda row, meters: meters.mark(row.record),
        terminal_place=7,
        priority=7,
        without_heading="meter {}",
        csv_values=lambda row: {"meter": row.record.meter.kind, "source": row.record.meter.source},
    ),
)
FIGURE_HEADINGS = frozenset(column.heading for column in COLUMNS if column.is_figure)


def filled_columns(rows: Sequence[Row], meters: MeterLegend) -> dict[Column, dict[str, str]]:
    """The columns that some row fills, each with its cells by test id."""
    every = {column: {row.nodeid: printable(column.text(row, meters)) for row in rows} for column in COLUMNS}
    return {column: cells for column, cells in every.items() if any(cells.values())}


def full_table(rows: Sequence[Row], meters: MeterLegend) -> tuple[list[str], list[list[str]]]:
    """The headings and each row's cells, for the forms that have room for whole ids and every column."""
    table = {TEST: {row.nodeid: printable(row.nodeid) for row in rows}}
    table |= {column.heading: cells for column, cells in filled_columns(rows, meters).items()}
    others = {row.nodeid: printable("; ".join(phrases.other_figures(row))) for row in rows}
    table |= {OTHER_FIGURES: others} if any(others.values()) else {}
    return list(table), [[cells[row.nodeid] for cells in table.values()] for row in rows]
