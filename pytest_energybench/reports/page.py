"""The HTML report: one file, which holds plotly.js and so works offline. `page.html` lays it out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jinja2
from plotly.offline import get_plotlyjs

from pytest_energybench.reports import charts, columns, operators
from pytest_energybench.reports.phrases import MeterLegend, other_figures
from pytest_energybench.reports.remarks import remarks
from pytest_energybench.reports.rows import DOUBTFUL, FAILING, Group, Row, groups
from pytest_energybench.reports.summary import choices, summarise
from pytest_energybench.reports.text import printable
from pytest_energybench.results.runs import Run

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    autoescape=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


class _Line(NamedTuple):
    """One test in the table."""

    place: int
    """Among all the tests, which is where the page's script finds its charts."""
    row: Row
    label: str
    style: str
    other_figures: str
    """Too long for a column, so they get a line of their own."""


def as_html(runs: Sequence[Run]) -> str:
    run = runs[-1]
    grouped, meters = groups(run), MeterLegend(run.records.values())
    rows = [row for group in grouped for row in group.rows]
    shown, places = columns.filled(columns.OF_ANY_TEST, rows, meters), itertools.count()
    workloads = list(charts.workload_charts(rows, meters))
    tests = [
        {
            "operators": charts.operators_chart(row.record),
            "power": charts.power_chart(row.record),
            "history": charts.history_chart(row.nodeid, runs),
        }
        for row in rows
    ]
    return _TEMPLATES.get_template("page.html").render(
        run=charts.describe(run),
        summary=summarise(run, rows),
        choices=list(choices(run, grouped, meters)),
        meters=meters.legend,
        remarks=remarks(run, rows),
        unaffected=run.unaffected,
        columns=shown,
        groups=[(group.title, list(_lines(group, places, meters))) for group in grouped],
        workloads=workloads,
        rows=rows,
        operators=operators,
        data={"figures": [figure for _, by_caption in workloads for figure in by_caption.values()], "tests": tests},
        plotly=get_plotlyjs(),
    )


def _lines(group: Group, places: Iterator[int], meters: MeterLegend) -> Iterator[_Line]:
    for row, label in zip(group.rows, group.labels(), strict=True):
        style = "failing" if row.severity <= FAILING else "doubtful" if row.severity == DOUBTFUL else ""
        yield _Line(
            next(places), row, label if group.title else row.nodeid, style, "; ".join(other_figures(row, meters))
        )
