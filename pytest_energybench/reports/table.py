"""The table of the pages, which have room for whole ids and every column."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_energybench.reports import phrases
from pytest_energybench.reports.rows import Row
from pytest_energybench.reports.text import printable

FIGURE_HEADINGS = frozenset({"Energy", "95%", "Power", "Time"})
OTHER_FIGURES = "Other figures"


def full_table(rows: Sequence[Row], meters: phrases.MeterLegend) -> tuple[list[str], list[list[str]]]:
    """The headings and each row's cells, without the columns that no row fills."""
    table = [_cells(row, meters) for row in rows]
    headings = [heading for first in table[:1] for heading in first if any(line[heading] for line in table)]
    return headings, [[printable(line[heading]) for heading in headings] for line in table]


def _cells(row: Row, meters: phrases.MeterLegend) -> dict[str, str]:
    record = row.record
    return {
        "Test": row.nodeid,
        "Change": phrases.change(row),
        "Energy": phrases.energy(row),
        "95%": phrases.interval(row.figure),
        "Ranking": phrases.ranking(row),
        "Power": phrases.figure(record, "power"),
        "Time": phrases.figure(record, "time"),
        "Against reference": phrases.against_reference(row),
        "Launch": record.method.get("launch", ""),
        "Meter": meters.mark(record),
        OTHER_FIGURES: "; ".join(phrases.other_figures(row)),
    }
