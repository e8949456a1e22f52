"""The HTML report: one file, which holds plotly.js and so works offline. `page.html` lays it out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jinja2
from plotly.offline import get_plotlyjs

from pytest_energybench.reports import charts, operators
from pytest_energybench.reports.columns import COLUMNS, FIGURE_HEADINGS, OTHER_FIGURES, TEST, full_table
from pytest_energybench.reports.phrases import MeterLegend
from pytest_energybench.reports.remarks import remarks, summary
from pytest_energybench.reports.rows import DOUBTFUL, FAILING, Group, groups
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
    nodeid: str
    style: str
    cells: dict[str, str]
    sort_keys: dict[str, float | None]
    other_figures: str
    """Too long for a column, so they get a line of their own."""


def as_html(runs: Sequence[Run]) -> str:
    run = runs[-1]
    grouped, meters = groups(run), MeterLegend(run.records.values())
    rows = [row for group in grouped for row in group.rows]
    headings, table = full_table(rows, meters)
    cells = (dict(zip(headings, line, strict=True)) for line in table)
    columns = {one: "figure" if one in FIGURE_HEADINGS else one.split()[0].lower() for one in headings}
    columns.pop(OTHER_FIGURES, None)
    workloads = list(charts.workload_charts(rows, meters))
    tests = [
        {
            "operators": charts.operators_chart(row.record),
            "power": charts.power_chart(row.record),
            "history": charts.history_chart(row.nodeid, runs),
        }
        for row in rows
    ]
    numbered = enumerate(cells)
    return _TEMPLATES.get_template("page.html").render(
        run=charts.describe(run),
        failed=run.failed or run.gate_failed,
        summary=summary(run, rows),
        meters=meters.legend,
        remarks=remarks(run, rows),
        columns=columns,
        groups=[(group.title, list(_lines(group, numbered))) for group in grouped],
        workloads=workloads,
        rows=rows,
        operators=operators,
        data={"figures": [figure for _, by_caption in workloads for figure in by_caption.values()], "tests": tests},
        plotly=get_plotlyjs(),
    )


def _lines(group: Group, numbered: Iterator[tuple[int, dict[str, str]]]) -> Iterator[_Line]:
    for row, label in zip(group.rows, group.labels(), strict=True):
        place, cells = next(numbered)
        cells[TEST] = label if group.title else row.nodeid
        style = "failing" if row.severity <= FAILING else "doubtful" if row.severity == DOUBTFUL else ""
        sort_keys = {column.heading: column.sort_key(row) for column in COLUMNS}
        yield _Line(place, row.nodeid, style, cells, sort_keys, cells.get(OTHER_FIGURES, ""))
