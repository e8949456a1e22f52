"""GitHub-flavoured Markdown, for a pull request's comment or a job's summary."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence

from pytest_energybench.errors import first_names
from pytest_energybench.reports import columns, operators
from pytest_energybench.reports.columns import Column
from pytest_energybench.reports.phrases import MeterLegend
from pytest_energybench.reports.remarks import Remark, remarks
from pytest_energybench.reports.rows import Group, Row, changed, groups
from pytest_energybench.reports.summary import Failure, choices, summarise
from pytest_energybench.reports.text import counted, printable
from pytest_energybench.results.runs import Run

# GitHub refuses a comment of more than 65,536 characters. What is over is for the lines that say what was left out.
_MOST_CHARACTERS = 62_000
_FAILURE_CHARACTERS, _TABLE_CHARACTERS, _LIST_CHARACTERS = 30_000, 42_000, 8_000
_MOST_SHARING = 100
# An underscore inside a word is plain. GitHub also reads @name, #12, :smile: and $x$.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=[\w+-]+:|//)|(?<=www)\.")


class _Comment:
    """Blocks of Markdown that together fit a comment. Those that are added first have the first claim on its room."""

    def __init__(self, meters: MeterLegend) -> None:
        self.blocks: list[str] = []
        self._meters = meters

    def add(self, items: Sequence[str], noun: str, characters: int, head: str = "", between: str = "\n") -> None:
        room = min(characters, _MOST_CHARACTERS - sum(map(len, self.blocks)))
        kept = sum(total <= room for total in itertools.accumulate(len(item) + len(between) for item in items))
        if kept:
            self.blocks.append(head + between.join(items[:kept]))
        if left_out := len(items) - kept:
            self.blocks.append(f"Left out to fit a comment: {counted(left_out, noun)}. A .txt report has them all.")

    def add_table(self, rows: Sequence[Row], wanted: Sequence[Column]) -> None:
        shown = columns.filled(wanted, rows, self._meters)
        rule = [":--", *("--:" if one.column.is_figure else ":--" for one in shown)]
        head = f"{_line(['Test', *(one.heading for one in shown)])}\n{_line(rule)}\n"
        lines = [_line([_code(row.nodeid), *(_prose(one.cells[row.nodeid]) for one in shown)]) for row in rows]
        self.add(lines, "row", _TABLE_CHARACTERS, head)

    def add_brief_tables(self, grouped: Sequence[Group]) -> None:
        for some, wanted in columns.brief_tables(grouped):
            self.add_table([row for group in some for row in group.rows], wanted)

    @contextlib.contextmanager
    def folded(self, title: str) -> Iterator[None]:
        self.blocks.append(f"<details><summary>{title}</summary>")
        yield
        self.blocks.append("</details>")


def as_markdown(run: Run) -> str:
    grouped, meters = groups(run), MeterLegend(run.records.values())
    rows = [row for group in grouped for row in group.rows]
    summary, said, comment = summarise(run, rows), remarks(run, rows), _Comment(meters)
    comment.blocks += [f"### {_prose(summary.verdict)}", *map(_prose, (*meters.legend, *summary.context))]
    comment.add(list(map(_failure, summary.failures)), "failure", _FAILURE_CHARACTERS, between="\n\n")
    comment.add(
        [f"**{_prose(text)}**" for text in choices(run, grouped, meters)], "sweep", _LIST_CHARACTERS, between="\n\n"
    )
    if summary.is_gate_on_a_baseline:
        comment.add_table(changed(rows), columns.OF_A_CHANGE)
    else:
        comment.add_brief_tables(grouped)
    comment.add([_remark(one) for one in said if not one.is_background], "remark", _LIST_CHARACTERS)
    operator_tables = [_operators(row) for row in rows if row.record.operators]
    if not summary.is_gate_on_a_baseline:
        comment.add(operator_tables, "operator table", _MOST_CHARACTERS, between="\n\n")
    elif unchanged := [Group("", [row]) for row in rows if row.status == "unchanged"]:
        with comment.folded(f"{len(unchanged):,} unchanged"):
            comment.add_brief_tables(unchanged)
    if run.unaffected:
        with comment.folded(f"{len(run.unaffected):,} not affected"):
            comment.add([f"- {_code(nodeid)}" for nodeid in run.unaffected], "test", _LIST_CHARACTERS)
    if background := [_remark(one) for one in said if one.is_background]:
        with comment.folded(counted(len(background), "note")):
            comment.add(background, "note", _LIST_CHARACTERS)
    if summary.is_gate_on_a_baseline and operator_tables:
        with comment.folded("Operators"):
            comment.add(operator_tables, "operator table", _MOST_CHARACTERS, between="\n\n")
    return "\n\n".join(comment.blocks) + "\n"


def _failure(failure: Failure) -> str:
    tests = first_names(list(map(_code, failure.tests)), _MOST_SHARING)
    lines = (f"- {_prose(line)}" for line in (*failure.lines, failure.way_out) if line)
    return "\n".join([f"**{failure.status.upper()}** {tests}", "", *lines] if tests else lines)


def _remark(remark: Remark) -> str:
    return "\n  - ".join([f"- **{remark.kind}:** {_prose(remark.body)}", *map(_prose, remark.details)])


def _operators(row: Row) -> str:
    headings = operators.headings(row.record)
    rule = ["--:" if place in operators.FIGURE_COLUMNS else ":--" for place in range(len(headings))]
    table = [_line(headings), _line(rule), *(_line([*map(_prose, line)]) for line in operators.table(row.record))]
    title = f"**{_prose(operators.title(row.name, row.record))}**"
    return "\n\n".join([title, "\n".join(table), *map(_prose, operators.footnotes(row.record))])


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _prose(text: str) -> str:
    return _MARKUP.sub(lambda found: "&lt;" if found[0] == "<" else f"\\{found[0]}", printable(text))


def _code(name: str) -> str:
    """A name as a code span.

    A name that could end its code span or its cell, or pass for a tag, is escaped as prose instead.
    """
    return _prose(name) if re.search(r"[`|<\\]", name) else f"`{printable(name)}`"
