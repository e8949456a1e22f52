"""The HTML report: one file, which holds plotly.js and so works offline."""

from __future__ import annotations

import html
import json
import string
from collections.abc import Iterator, Sequence
from importlib import resources

from plotly.offline import get_plotlyjs

from pytest_energybench.reports import charts, operators
from pytest_energybench.reports.phrases import MeterLegend
from pytest_energybench.reports.plots import Json
from pytest_energybench.reports.remarks import remarks, summary
from pytest_energybench.reports.rows import DOUBTFUL, FAILING, Group, Row, groups
from pytest_energybench.reports.table import FIGURE_HEADINGS, OTHER_FIGURES, full_table
from pytest_energybench.reports.text import printable
from pytest_energybench.results.runs import Run


def as_html(runs: Sequence[Run]) -> str:
    run = runs[-1]
    grouped, meters = groups(run), MeterLegend(run.records.values())
    rows = [row for group in grouped for row in group.rows]
    figures: list[Json] = []
    sections = []
    for workload, by_caption in charts.workload_charts(rows, meters):
        boxes = []
        for caption, figure in by_caption.items():
            boxes.append(f'<figure>{_tag("figcaption", caption)}<div data-figure="{len(figures)}"></div></figure>')
            figures.append(figure)
        sections.append(f'{_tag("h2", workload)}<div class="charts">{"".join(boxes)}</div>')
    tests = [
        {
            "operators": charts.operators_chart(row.record),
            "power": charts.power_chart(row.record),
            "history": charts.history_chart(row.nodeid, runs),
        }
        for row in rows
    ]
    said = [
        f'<li class="{"failing" * one.failing}">{_tag("b", f"{one.kind}:")} {_text(one.body)}'
        + f"{''.join(_tag('p', line) for line in one.details)}</li>"
        for one in remarks(run, rows)
    ]
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return string.Template(template).substitute(
        run=_text(charts.describe(run)),
        summary=_tag("p", summary(run, rows), "summary" + " failing" * (run.failed or run.gate_failed)),
        meters="".join(_tag("p", text, "quiet") for text in meters.legend),
        table="\n".join(_table(grouped, meters)),
        parts="\n".join(_operators(place, row) for place, row in enumerate(rows) if row.record.operators),
        remarks="\n".join(said),
        workloads="\n".join(sections),
        options="\n".join(_tag("option", row.nodeid) for row in rows),
        # With no "<" in it, nothing in the data can end its element.
        data=json.dumps({"figures": figures, "tests": tests}, separators=(",", ":")).replace("<", "\\u003c"),
        plotly=get_plotlyjs(),
    )


def _table(grouped: Sequence[Group], meters: MeterLegend) -> Iterator[str]:
    """A body for each group. A row has its place among the tests, and a figure the number that it is sorted by."""
    headings, table = full_table([row for group in grouped for row in group.rows], meters)
    styles = {one: "figure" if one in FIGURE_HEADINGS else one.split()[0].lower() for one in headings}
    styles.pop(OTHER_FIGURES, None)  # too long for a column, so they get a line of their own
    buttons = (f'<th class="{style}"><button>{_text(heading)}</button></th>' for heading, style in styles.items())
    yield f"<thead><tr>{''.join(buttons)}</tr></thead>"
    lines = enumerate(table)
    for group in grouped:
        yield "<tbody>"
        if group.title:
            yield f'<tr class="group"><th colspan="{len(styles)}">{_text(group.title)}</th></tr>'
        for row, label in zip(group.rows, group.labels(), strict=True):
            place, line = next(lines)
            cells, keys = dict(zip(headings, line, strict=True)), _sort_keys(row)
            cells["Test"] = label if group.title else row.nodeid
            style = "failing" if row.rank <= FAILING else "doubtful" if row.rank == DOUBTFUL else ""
            yield f'<tr class="{style}" data-test="{place}" title="{_text(row.nodeid)}">'
            for heading, column in styles.items():
                key = "" if keys.get(heading) is None else f' data-key="{keys[heading]:.6g}"'
                yield f'<td class="{column}"{key}>{_text(cells[heading])}</td>'
            yield "</tr>"
            if others := cells.get(OTHER_FIGURES):
                yield f'<tr class="more {style}"><td class="others" colspan="{len(styles)}">{_text(others)}</td></tr>'
        yield "</tbody>"


def _sort_keys(row: Row) -> dict[str, float | None]:
    return {
        "Change": row.change[1].share if row.change else None,
        "Energy": row.figure.value,
        "95%": row.figure.half_width_share,
        "Ranking": row.standing.ratio if row.standing else None,
        "Power": row.record.metrics["power"].value,
        "Time": row.record.metrics["time"].value,
        "Against reference": row.energy_saved,
    }


def _operators(place: int, row: Row) -> str:
    def line(tag: str, texts: Sequence[str]) -> str:
        styles = ("figure" * (column in operators.FIGURE_COLUMNS) for column in range(len(texts)))
        return f"<tr>{''.join(_tag(tag, text, style) for text, style in zip(texts, styles, strict=True))}</tr>"

    body = "".join(line("td", texts) for texts in operators.table(row.record))
    notes = "".join(_tag("p", text, "quiet") for text in operators.footnotes(row.record))
    table = (
        f'<div class="scroll"><table><thead>{line("th", operators.HEADINGS)}</thead><tbody>{body}</tbody></table></div>'
    )
    return f'<div data-parts="{place}" hidden>{table}{notes}</div>'


def _text(text: str) -> str:
    return html.escape(printable(text))


def _tag(name: str, text: str, style: str = "") -> str:
    return f'<{name} class="{style}">{_text(text)}</{name}>' if style else f"<{name}>{_text(text)}</{name}>"
