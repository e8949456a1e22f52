"""GitHub-flavoured Markdown, for a pull request's comment or a job's summary."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from pytest_energybench.reports import operators
from pytest_energybench.reports.columns import FIGURE_HEADINGS, full_table
from pytest_energybench.reports.phrases import MeterLegend
from pytest_energybench.reports.remarks import remarks, summary
from pytest_energybench.reports.rows import Row, ordered_rows
from pytest_energybench.reports.text import counted, printable
from pytest_energybench.results.runs import Run

# GitHub refuses a comment of more than 65,536 characters.
_MOST_CHARACTERS = 63_000
_TABLE_CHARACTERS = 42_000
_REMARK_CHARACTERS = 18_000
# An underscore inside a word is plain. GitHub also reads @name, #12, :smile: and $x$.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=[\w+-]+:|//)|(?<=www)\.")


def as_markdown(run: Run) -> str:
    rows, meters = ordered_rows(run), MeterLegend(run.records.values())
    blocks = ["### Energy", f"**{_prose(summary(run, rows))}**", *map(_prose, meters.legend)]
    if rows:
        headings, table = full_table(rows, meters)
        lines = [_line([_code(test), *map(_prose, others)]) for test, *others in table]
        rule = ["--:" if heading in FIGURE_HEADINGS else ":--" for heading in headings]
        blocks.append("\n".join([_line(headings), _line(rule), *_fitting(lines, _TABLE_CHARACTERS, "row")]))
    said = [
        "\n  - ".join([f"- **{remark.kind}:** {_prose(remark.body)}", *map(_prose, remark.details)])
        for remark in remarks(run, rows)
    ]
    if said:
        blocks.append("\n".join(_fitting(said, _REMARK_CHARACTERS, "remark")))
    room = _MOST_CHARACTERS - sum(map(len, blocks))
    blocks += _fitting([_operators(row) for row in rows if row.record.operators], room, "operator table")
    return "\n\n".join(blocks) + "\n"


def _operators(row: Row) -> str:
    rule = ["--:" if place in operators.FIGURE_COLUMNS else ":--" for place in range(len(operators.HEADINGS))]
    table = [
        _line(operators.HEADINGS),
        _line(rule),
        *(_line([*map(_prose, line)]) for line in operators.table(row.record)),
    ]
    title = f"**{_prose(operators.title(row.name, row.record))}**"
    return "\n\n".join([title, "\n".join(table), *map(_prose, operators.footnotes(row.record))])


def _fitting(lines: Sequence[str], characters: int, noun: str) -> list[str]:
    kept = sum(total <= characters for total in itertools.accumulate(len(line) + 1 for line in lines))
    rest = f"\nLeft out to fit a comment: {counted(len(lines) - kept, noun)}. A .txt or .csv report has them all."
    return [*lines[:kept], rest] if kept < len(lines) else list(lines)


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _prose(text: str) -> str:
    return _MARKUP.sub(lambda found: "&lt;" if found[0] == "<" else f"\\{found[0]}", printable(text))


def _code(name: str) -> str:
    """A name as a code span.

    A name that could end its code span or its cell, or pass for a tag, is escaped as prose instead.
    """
    return _prose(name) if re.search(r"[`|<\\]", name) else f"`{name}`"
