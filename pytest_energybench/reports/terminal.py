"""The report for a terminal of any width."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_energybench.reports import columns, operators, phrases
from pytest_energybench.reports.columns import Column, Filled
from pytest_energybench.reports.phrases import MeterLegend
from pytest_energybench.reports.remarks import Remark, remarks
from pytest_energybench.reports.rows import DOUBTFUL, FAILING, Group, Row, changed, groups
from pytest_energybench.reports.summary import Failure, Summary, choices, summarise
from pytest_energybench.reports.text import aligned, cells, counted, padded, printable, shortened, wrapped
from pytest_energybench.results.runs import Run

Line = tuple[str, str]
"""A text and its style."""

_GAP = "  "
_BLANK = ("", "")
_NARROWEST = 32
_NAME_CELLS = 28
"""Columns are left out rather than leave the names less room than this."""
_MOST_CHANGES, _MOST_REMARKS = 6, 5
"""Without -v, beside the failures."""
_BOLD, _DIM, _RED, _GREEN, _YELLOW = "1", "2", "31", "32", "33"


def render(run: Run, width: int, colour: bool, verbose: bool = False) -> list[str]:
    """The report's lines. Only a failure's id and what may be copied from it are ever wider than `width`."""
    lines = _lines(run, max(width, _NARROWEST), verbose)
    return [f"\x1b[{style}m{line}\x1b[0m" if colour and style else line for line, style in lines]


def _lines(run: Run, width: int, verbose: bool) -> Iterator[Line]:
    grouped, meters = groups(run), MeterLegend(run.records.values())
    rows = [row for group in grouped for row in group.rows]
    summary = summarise(run, rows)
    yield from _opening(summary, meters, width)

    is_brief, left_out = summary.is_gate_on_a_baseline and not verbose, []
    tables = list(columns.brief_tables(grouped))
    if verbose and rows:
        tables = [(grouped, columns.OF_ANY_TEST)]
    elif is_brief:
        moved = [Group("", [row]) for row in changed(rows)]
        tables = [(moved[:_MOST_CHANGES], columns.OF_A_CHANGE)] if moved else []
        left_out += [counted(len(rest), "more change")] if (rest := moved[_MOST_CHANGES:]) else []
    yield from [_BLANK] if tables and summary.failures else []
    for some, wanted in tables:
        yield from _table(some, wanted, meters, width, verbose)
    for row in rows:
        if row.record.operators and not is_brief:
            yield from (_BLANK, *_operators(row, width))

    said = [one for one in remarks(run, rows) if verbose or not one.is_background]
    shown = said if verbose else said[:_MOST_REMARKS]
    yield from [_BLANK] if shown else []
    for remark in shown:
        yield from _remark(remark, width)
    left_out += [counted(len(said) - len(shown), "more remark")] if len(said) > len(shown) else []
    if left_out:
        yield from _paragraph(f"-v shows {' and '.join(left_out)}.", width, _DIM)
    for sentence in choices(run, grouped, meters):
        yield from _paragraph(sentence, width, _BOLD)


def _opening(summary: Summary, meters: MeterLegend, width: int) -> Iterator[Line]:
    yield from _paragraph(summary.verdict, width, f"{_BOLD};{_RED}" if summary.failures else _BOLD)
    for text in (*meters.legend, *summary.context):
        yield from _paragraph(text, width)
    for failure in summary.failures:
        yield from (_BLANK, *_failure(failure, width))


def _paragraph(text: str, width: int, style: str = "") -> Iterator[Line]:
    return ((line, style) for line in wrapped(text, width, hanging=_GAP))


def _failure(failure: Failure, width: int) -> Iterator[Line]:
    yield from ((f"{failure.status.upper()} {printable(nodeid)}", f"{_BOLD};{_RED}") for nodeid in failure.tests)
    indent = _GAP if failure.tests else ""
    for text in failure.lines:
        yield from ((line, "") for line in wrapped(text, width, indent, indent + _GAP, breaks_words=False))
    if failure.way_out:
        yield _GAP + printable(failure.way_out), ""


def _remark(remark: Remark, width: int) -> Iterator[Line]:
    style = "" if remark.kind in ("Note", "Improved", "Time only") else _YELLOW
    yield from _paragraph(f"{remark.kind}: {remark.body}", width, style)
    yield from ((line, "") for text in remark.details for line in wrapped(text, width, _GAP, _GAP * 2))


def _operators(row: Row, width: int) -> Iterator[Line]:
    """The shapes, and then the module, move under their row where the terminal is narrow."""
    table = [operators.headings(row.record), *operators.table(row.record)]
    for kept in range(len(table[0]), len(operators.FIGURE_COLUMNS), -1):
        lines = aligned([line[:kept] for line in table], operators.FIGURE_COLUMNS)
        if max(map(cells, lines)) <= width:
            break
    yield from _paragraph(operators.title(row.name, row.record), width, _BOLD)
    for place, (line, whole) in enumerate(zip(lines, table, strict=True)):
        yield from _paragraph(line, width)
        below = [printable(text) for text in whole[kept:] if text and place]
        yield from ((one, _DIM) for one in _packed(below, width, _GAP * 4))
    for text in operators.footnotes(row.record):
        yield from _paragraph(text, width)


def _table(
    grouped: Sequence[Group], wanted: Sequence[Column], meters: MeterLegend, width: int, verbose: bool
) -> Iterator[Line]:
    """One line for each test. `verbose` puts its other figures, and the columns that do not fit, under it."""
    every = columns.filled(wanted, [row for group in grouped for row in group.rows], meters)
    needed = [one for one in every if one.column.priority < columns.OPTIONAL]
    labels = [[printable(label) for label in group.labels()] for group in grouped]
    indents = _indents(grouped, labels, room=0 if verbose else _room(needed, width))
    longest = max(cells(indent + label) for indent, some in zip(indents, labels, strict=True) for label in some)
    kept = _fitting(every, width, longest := max(longest, len("test")))
    name_width = min(longest, _room(kept, width))
    alone = shortened((some[0] for indent, some in zip(indents, labels, strict=True) if not indent), name_width)
    widths = list(map(_width, kept))

    def line(name: str, texts: Sequence[str]) -> str:
        figures = map(padded, texts, widths, (one.column.is_figure for one in kept))
        return _GAP.join([padded(name, name_width), *figures]).rstrip()

    yield line("test", [one.heading.lower() for one in kept]), _BOLD
    for group, indent, names in zip(grouped, indents, labels, strict=True):
        short = shortened(names, name_width - len(indent)) if indent else alone
        title = printable(group.title)
        if indent == _GAP:
            yield from _paragraph(title, width)
            title = ""
        for row, label in zip(group.rows, names, strict=True):
            name, title, style = padded(title, len(indent)) + short[label], "", _style(row)
            if cells(name) > name_width:
                yield from ((text, style) for text in wrapped(label, width, indent))
                name = ""
            yield line(name, [one.cells[row.nodeid] for one in kept]), style
            if verbose:
                moved = (one for one in every if one not in kept and one.cells[row.nodeid])
                below = [one.column.without_heading.format(one.cells[row.nodeid]) for one in moved]
                below += map(printable, phrases.other_figures(row, meters))
                yield from ((text, _DIM) for text in _packed(below, width, indent + _GAP * 2))


def _indents(grouped: Sequence[Group], labels: Sequence[Sequence[str]], room: int) -> list[str]:
    """Before each group's labels. Titles stand there if all have the `room`, and else on a line of their own."""
    titled = [(cells(printable(one.title)), some) for one, some in zip(grouped, labels, strict=True) if one.title]
    beside = " " * max((title_width for title_width, _ in titled), default=0) + _GAP
    fits = all(cells(beside + label) <= room for _, some in titled for label in some)
    return [(beside if fits else _GAP) if group.title else "" for group in grouped]


def _fitting(every: Sequence[Filled], width: int, longest_name: int) -> list[Filled]:
    kept: list[Filled] = []
    for one in sorted(every, key=lambda one: one.column.priority):
        is_optional = one.column.priority >= columns.OPTIONAL
        if _room([*kept, one], width) >= (longest_name if is_optional else min(longest_name, _NAME_CELLS, width // 3)):
            kept.append(one)
    return [one for one in every if one in kept]


def _width(column: Filled) -> int:
    return max(map(cells, (column.heading, *column.cells.values())))


def _room(kept: Sequence[Filled], width: int) -> int:
    """What these columns leave for the names."""
    return width - sum(len(_GAP) + _width(one) for one in kept)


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
