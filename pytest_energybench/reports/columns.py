"""The columns of a report's tables, for the terminal, Markdown, the page and CSV."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_energybench.reports import phrases
from pytest_energybench.reports.phrases import MeterLegend
from pytest_energybench.reports.rows import Group, Row
from pytest_energybench.reports.text import printable
from pytest_energybench.results.metrics import MAX_LOAD, PERCENTILES, headline

OPTIONAL = 10
"""A column of this priority or a later one never takes room from the tests' names."""
_USUAL_LATENCIES = ("ttft_p50", "itl_p50")


class Column(NamedTuple):
    heading: str
    text: Callable[[Row, MeterLegend], str]
    priority: int
    """A narrow terminal keeps the lowest."""
    sort_key: Callable[[Row], float | None] = lambda _: None
    is_figure: bool = False
    is_metered: Callable[[Row], bool] = lambda _: False
    """Whether a row's cell comes from the energy meter, and so may be an estimate."""
    without_heading: str = "{}"
    """How a cell reads under its row, where -v puts it if the terminal is narrow."""
    csv_values: Callable[[Row], Mapping[str, object]] = lambda _: {}
    """By CSV heading. A metric needs none, as each has a line of its own there."""


class Filled(NamedTuple):
    """A column that some row of a table fills."""

    column: Column
    heading: str
    cells: dict[str, str]
    """By test id."""


def _always(_: Row) -> bool:
    return True


def _metric(heading: str, metric: str, priority: int) -> Column:
    return Column(
        heading,
        lambda row, meters: meters.figure(row.record, metric) if metric in row.record.metrics else "",
        priority,
        sort_key=lambda row: row.record.metrics[metric].value,
        is_figure=True,
        is_metered=lambda _: metric == "power",
    )


ENERGY = Column(
    "Energy",
    lambda row, meters: meters.figure(row.record, headline(row.record)),
    priority=1,
    sort_key=lambda row: row.figure.value,
    is_figure=True,
    is_metered=_always,
)
INTERVAL = Column(
    "95%",
    lambda row, _: phrases.interval(row.figure),
    priority=2,
    sort_key=lambda row: row.figure.half_width_share if row.figure.value else None,
    is_figure=True,
)
CHANGE = Column(
    "Change",
    lambda row, _: phrases.change(row),
    priority=3,
    sort_key=lambda row: row.change[1].share if row.change else None,
    csv_values=lambda row: {"verdict": row.status},
)
RANKING = Column(
    "Ranking",
    lambda row, _: phrases.ranking(row),
    priority=4,
    sort_key=lambda row: row.rank.ratio if row.rank else None,
    csv_values=lambda row: {"ranking": phrases.ranking(row)},
)
POWER, TIME = _metric("Power", "power", OPTIONAL + 1), _metric("Time", "time", priority=7)
AGAINST_REFERENCE = Column(
    "Against reference",
    phrases.against_reference,
    OPTIONAL + 4,
    sort_key=lambda row: row.energy_saved,
    without_heading="{} vs reference",
    csv_values=lambda row: {"energy_saved": row.energy_saved, "speed_up": row.speed_up},
)
LAUNCH = Column(
    "Launch",
    lambda row, _: row.record.method.get("launch", ""),
    OPTIONAL + 3,
    without_heading="{} launch",
    csv_values=lambda row: {"launch": row.record.method.get("launch")},
)
METER = Column(
    "Meter",
    lambda row, meters: meters.mark(row.record),
    priority=5,
    without_heading="meter {}",
    csv_values=lambda row: {"meter": row.record.meter.kind, "source": row.record.meter.source},
)
PER_UNIT = Column(
    "Per unit",
    lambda row, meters: next(iter(phrases.per_unit(row.record, meters)), ""),
    OPTIONAL + 2,
    is_figure=True,
    is_metered=_always,
)
COSTS = (
    Column("Cost", phrases.money, priority=5, is_figure=True, is_metered=_always),
    Column("CO2", phrases.co2, priority=5, is_figure=True, is_metered=_always),
)

OF_ANY_TEST = (ENERGY, INTERVAL, CHANGE, RANKING, POWER, TIME, AGAINST_REFERENCE, LAUNCH, METER)
"""For the forms that give a test's other figures on a line of their own."""
OF_A_CHANGE = (
    Column(
        "Base",
        lambda row, meters: phrases.amounts(row, meters)[0],
        3,
        is_figure=True,
        is_metered=phrases.moved_in_energy,
    ),
    Column(
        "Now",
        lambda row, meters: phrases.amounts(row, meters)[1],
        2,
        is_figure=True,
        is_metered=phrases.moved_in_energy,
    ),
    CHANGE._replace(priority=1),
    Column("95%", lambda row, _: phrases.interval_of_change(row), OPTIONAL),
)


def brief_tables(grouped: Sequence[Group]) -> Iterator[tuple[list[Group], tuple[Column, ...]]]:
    """The groups with the few columns that people choose by. Models have their own, and so a table of their own."""
    models = [group for group in grouped if _is_of_models(group)]
    if others := [group for group in grouped if not _is_of_models(group)]:
        yield (
            others,
            (ENERGY, INTERVAL, CHANGE, RANKING, POWER, TIME, PER_UNIT, *COSTS, AGAINST_REFERENCE, LAUNCH, METER),
        )
    if models:
        limited = {name for group in models for row in group.rows for name in row.record.slo or ()}
        latencies = (
            _metric(name, name, 6 if name in limited else 8 if not limited else OPTIONAL)
            for name in PERCENTILES
            if name in limited or name in _USUAL_LATENCIES
        )
        speed = Column("Tokens/s", lambda row, _: phrases.tokens_per_second(row.record), priority=7, is_figure=True)
        load = _metric("Max load", MAX_LOAD, priority=3)
        yield models, (ENERGY, INTERVAL, CHANGE, RANKING, load, speed, *latencies, POWER, *COSTS, METER)


def _is_of_models(group: Group) -> bool:
    return all(row.record.subject.kind == "model" for row in group.rows)


def filled(columns: Sequence[Column], rows: Sequence[Row], meters: MeterLegend) -> list[Filled]:
    """The columns that some row fills. Where the whole run is estimated, the headings say so and the cells do not."""
    found = []
    for column in columns:
        cells = {row.nodeid: printable(column.text(row, meters)) for row in rows}
        if any(cells.values()):
            is_estimate = meters.are_all_estimates and any(map(column.is_metered, rows))
            heading = "Verdict" if column is CHANGE and not any(row.change for row in rows) else column.heading
            if is_estimate:
                heading = f"Est. {heading if heading.isupper() else heading.lower()}"
            found.append(Filled(column, heading, cells))
    return found
