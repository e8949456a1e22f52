"""The energy table, for a terminal of any width."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_energybench.reports import operators, phrases
from pytest_energybench.reports.columns import Column, filled_columns
from pytest_energybench.reports.remarks import remarks, summary
from pytest_energybench.reports.rows import DOUBTFUL, FAILING, Group, Row, groups
from pytest_energybench.reports.text import aligned, cells, padded, printable, shortened, wrapped
from pytest_energybench.results.runs import Run

_GAP = "  "
_NARROWEST = 32
_NAME_CELLS = 20
"""Columns move to a line under their row rather than leave the names less room than this."""
_BOLD, _DIM, _RED, _GREEN, _YELLOW = "1", "2", "31", "32", "33"


class _Column:
    """A column, with its cells by test id."""

    def __init__(self, column: Column, texts: dict[str, str]) -> None:
        self.heading, self.texts, self.priority = column.heading.lower(), texts, column.priority
        self.right, self.moved = column.is_figure, column.without_heading
        self.width = max(map(cells, (self.heading, *texts.values())))


def render(run: Run, width: int, colour: bool) -> list[str]:
    """Lines of at most `width` cells, not counting the codes that `colour` adds."""
    width = max(width, _NARROWEST)
    grouped = groups(run)
    rows = [row for group in grouped for row in group.rows]
    meters = phrases.MeterLegend(run.records.values())
    lines = [(line, _BOLD) for line in wrapped(f"Energy of {summary(run, rows)}", width)]
    lines += [(line, "") for text in meters.legend for line in wrapped(text, width, hanging=_GAP)]
    if rows:
        lines += [("", ""), *_table(grouped, _columns(rows, meters), width)]
    for row in rows:
        lines += _operators(row, width) if row.record.operators else ()
    if said := remarks(run, rows):
        lines.append(("", ""))
    for remark in said:
        style = _RED if remark.failing else "" if remark.kind in ("Note", "New", "Improved", "Time only") else _YELLOW
        lines += [(line, style) for line in wrapped(f"{remark.kind}: {remark.body}", width, hanging=_GAP)]
        lines += [(line, "") for text in remark.details for line in wrapped(text, width, _GAP, _GAP * 2)]
    return [f"\x1b[{style}m{line}\x1b[0m" if colour and style else line for line, style in lines]


def _operators(row: Row, width: int) -> Iterator[tuple[str, str]]:
    """The shapes, and then the module, move under their row where the terminal is narrow."""
    table = [operators.HEADINGS, *operators.table(row.record)]
    for kept in range(len(operators.HEADINGS), len(operators.FIGURE_COLUMNS), -1):
        lines = aligned([line[:kept] for line in table], operators.FIGURE_COLUMNS)
        if max(map(cells, lines)) <= width:
            break
    yield "", ""
    yield from ((line, _BOLD) for line in wrapped(operators.title(row.name, row.record), width))
    for place, (line, whole) in enumerate(zip(lines, table, strict=True)):
        yield from ((one, "") for one in wrapped(line, width, hanging=_GAP))
        below = [printable(text) for text in whole[kept:] if text and place]
        yield from ((one, _DIM) for one in _packed(below, width, _GAP * 4))
    yield from ((line, "") for text in operators.footnotes(row.record) for line in wrapped(text, width, hanging=_GAP))


def _columns(rows: Sequence[Row], meters: phrases.MeterLegend) -> list[_Column]:
    filled = filled_columns(rows, meters)
    return [_Column(one, filled[one]) for one in sorted(filled, key=lambda column: column.terminal_place)]


def _table(grouped: Sequence[Group], columns: list[_Column], width: int) -> Iterator[tuple[str, str]]:
    labels = [[printable(label) for label in group.labels()] for group in grouped]
    indents = [_GAP if group.title else "" for group in grouped]
    longest = max(len(indent) + cells(label) for indent, some in zip(indents, labels, strict=True) for label in some)
    longest = max(longest, len("test"))
    kept = _fitting(columns, width - min(longest, _NAME_CELLS))
    moved = [column for column in columns if column not in kept]
    footnotes = []
    for column in list(moved):
        if column.heading == "launch" and len(launches := set(column.texts.values()) - {""}) == 1:
            footnotes = wrapped(f"Launch: {launches.pop()}, for every kernel.", width)
            moved.remove(column)
    name_width = min(longest, _room(kept, width))
    alone = shortened((some[0] for indent, some in zip(indents, labels, strict=True) if not indent), name_width)

    headings = [padded(column.heading, column.width, column.right) for column in kept]
    yield _GAP.join([padded("test", name_width), *headings]).rstrip(), _BOLD
    for group, indent, names in zip(grouped, indents, labels, strict=True):
        short = shortened(names, name_width - len(indent)) if indent else alone
        if group.title:
            yield from ((line, "") for line in wrapped(group.title, width))
        for row, label in zip(group.rows, names, strict=True):
            name, style = indent + short[label], _style(row)
            if cells(name) > name_width:
                yield from ((line, style) for line in wrapped(label, width, indent))
                name = ""
            figures = [padded(column.texts[row.nodeid], column.width, column.right) for column in kept]
            yield _GAP.join([padded(name, name_width), *figures]).rstrip(), style
            below = [column.moved.format(text) for column in moved if (text := column.texts[row.nodeid])]
            below += map(printable, phrases.other_figures(row))
            yield from ((line, _DIM) for line in _packed(below, width, indent + _GAP * 2))
    yield from ((line, _DIM) for line in footnotes)


def _fitting(columns: Sequence[_Column], width: int) -> list[_Column]:
    kept: list[_Column] = []
    for column in sorted(columns, key=lambda column: column.priority):
        if _room([*kept, column], width) >= 0:
            kept.append(column)
    return [column for column in columns if column in kept]


def _room(columns: Sequence[_Column], width: int) -> int:
    return width - sum(len(_GAP) + column.width for column in columns)


def _packed(parts: Sequence[str], width: int, indent: str) -> list[str]:
    """Pack the parts into lines. Breaks between the parts, so that no figure is parted from its unit."""
    lines: list[str] = []
    for part in parts:
        if lines and cells(lines[-1]) + len("; ") + cells(part) <= width:
            lines[-1] += f"; {part}"
        else:
            lines += wrapped(part, width, indent)
    return lines


def _style(row: Row) -> str:
    if row.severity <= FAILING:
        return _RED
    if row.severity == DOUBTFUL or row.record.warnings:
        return _YELLOW
    return _GREEN if row.status == "improved" else ""
