"""A run as the rows that every form of report shows, grouped, ranked and in order."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Hashable, Mapping, Sequence

from pytest_energybench.gate import quality
from pytest_energybench.gate.change import change
from pytest_energybench.gate.comparability import OF_THE_WORK, comparable_sets, obstacles
from pytest_energybench.reports.text import differing_words
from pytest_energybench.results.costs import Costs, costs
from pytest_energybench.results.intervals import Metric
from pytest_energybench.results.metrics import MAX_LOAD, headline
from pytest_energybench.results.record import REFERENCE, Change, ReasonCode, Record
from pytest_energybench.results.runs import Run, failed_its_gate, stands

FAILING, DOUBTFUL, ORDINARY = 1, 2, 3
"""Severities. A regression's is 0."""


@dataclasses.dataclass(frozen=True)
class Rank:
    ratio: float | None
    """Its energy over the cheapest one's. None if no candidate may win."""
    is_cheapest: bool
    is_tied: bool
    """Whether noise and heat could explain its distance from the cheapest, by the interval that the gate uses."""
    is_fastest: bool


def ranks(
    candidates: Mapping[str, Record], ignoring: Collection[ReasonCode], barred: Collection[str] = ()
) -> dict[str, Rank]:
    """Rank the largest set of two or more that can be compared, by test id. The `barred` cannot win."""
    by_metric: dict[str, dict[str, Record]] = collections.defaultdict(dict)
    for nodeid, record in candidates.items():
        # The parameters' hash holds the function's name, and each setting is ranked at its own highest load.
        by_metric[headline(record)][nodeid] = record.replaced(parameters=None, load_search=None)
    alike = (some for records in by_metric.values() for some in comparable_sets(records, ignoring))
    if len(ranked := max(alike, key=len, default={})) < 2:
        return {}
    if not (allowed := [record for nodeid, record in ranked.items() if nodeid not in barred]):
        return dict.fromkeys(ranked, Rank(None, False, False, False))
    cheapest = min(allowed, key=_energy_j)
    pace = "latency_p50" if all("latency_p50" in record.metrics for record in allowed) else "time"
    fastest = min(allowed, key=lambda record: record.metrics[pace].value)
    if all(MAX_LOAD in record.metrics for record in allowed):  # at which all have about the latency of the SLO
        fastest = max(allowed, key=lambda record: record.metrics["tokens_per_second"].value)

    def rank(record: Record) -> Rank:
        apart = change(headline(record), cheapest, record, None)
        is_tied = record is not cheapest and (apart is None or apart.low <= 0)
        return Rank(_energy_j(record) / _energy_j(cheapest), record is cheapest, is_tied, record is fastest)

    return {nodeid: rank(record) for nodeid, record in ranked.items()}


def _energy_j(record: Record) -> float:
    return record.metrics[headline(record)].value


@dataclasses.dataclass(frozen=True)
class Row:
    nodeid: str
    name: str
    """The id without its file, where that tells it from the run's other tests."""
    record: Record
    status: str
    """The verdict in a word or two. Empty when there is none."""
    reference: Record | None
    """The reference implementation's record, where the two can be compared."""
    rank: Rank | None = None
    """Among the other rows of its group."""
    is_unranked: bool = False
    """Whether it has candidates, but was not measured as they were."""
    in_sweep: quality.InSweep = dataclasses.field(default_factory=quality.InSweep)
    costs: Costs | None = None

    @property
    def why_it_cannot_win(self) -> str | None:
        """A point that is too slow, or may not do the work, is not the cheapest way to do it."""
        verdict = self.record.verdict
        if not self.record.is_within_slo:
            return "over SLO"
        if self.in_sweep.problem or (verdict and verdict.failed and ReasonCode.QUALITY in verdict.codes):
            return "other replies"
        return "disputed" if self.in_sweep.is_disputed else "unproven" if self.record.blind_spots else None

    @property
    def figure(self) -> Metric:
        return self.record.metrics[headline(self.record)]

    @property
    def has_failed(self) -> bool:
        return self.record.outcome == "failed" or bool(self.record.faults) or failed_its_gate(self.record)

    @property
    def severity(self) -> int:
        if self.status == "regressed":
            return 0
        if self.has_failed or self.record.outcome != "passed":
            return FAILING
        return DOUBTFUL if self.status in ("inconclusive", "not comparable", "accepted") else ORDINARY

    @property
    def change(self) -> tuple[str, Change] | None:
        """The metric that decided the verdict, or else the headline, and how it moved."""
        verdict = self.record.verdict
        if not verdict or self.record.faults:
            return None
        gated = [metric for metric, change in verdict.changes.items() if change.threshold is not None]
        ordered = [
            metric
            for metric in (*(() if gated else [MAX_LOAD]), headline(self.record), *gated)
            if metric in verdict.changes
        ]
        deciding = [
            metric for metric in ordered if metric in gated and verdict.changes[metric].status == verdict.status
        ]
        return next(((metric, verdict.changes[metric]) for metric in deciding or ordered), None)

    @property
    def change_share(self) -> float:
        return self.change[1].share if self.change else 0.0

    @property
    def energy_saved(self) -> float | None:
        """The energy saved, as a share of the reference's."""
        return 1 - _value(self.record, "energy") / _value(self.reference, "energy") if self.reference else None

    @property
    def differs_from_reference(self) -> bool:
        """Whether the energy saved or lost is beyond noise and heat, by the interval that the gate uses."""
        found = change("energy", self.reference, self.record, None) if self.reference else None
        return found is not None and (found.low > 0 if found.share > 0 else found.high < 0)

    @property
    def speed_up(self) -> float | None:
        return _value(self.reference, "time") / _value(self.record, "time") if self.reference else None


@dataclasses.dataclass(frozen=True)
class Group:
    title: str
    """The workload and entry that the rows implement, or their benchmark group. Empty for a test that has neither."""
    rows: list[Row]

    def labels(self) -> list[str]:
        """What tells each row from the others under the title."""
        subjects = [row.record.subject for row in self.rows]
        short = {key: short_values(self.rows, key) for key in {key for one in subjects for key in one.axes}}
        settings = [
            [
                f"{key.rpartition('.')[2]}={short[key][str(value)]}"
                for key, value in one.axes.items()
                if key != "backend"
            ]
            for one in subjects
        ]
        shared = set(settings[0]).intersection(*settings)
        has_one_implementation = len({one.implementation for one in subjects}) == 1 < len(subjects)
        labels = [
            " ".join(
                [
                    *([one.implementation or ""] if not has_one_implementation else []),
                    *(text for text in own if text not in shared),
                ]
            )
            for one, own in zip(subjects, settings, strict=True)
        ]
        if self.title and all(one.entry for one in subjects) and all(labels) and len(set(labels)) == len(self.rows):
            return labels
        return [row.name for row in self.rows]


def short_values(rows: Sequence[Row], axis: str) -> dict[str, str]:
    """For each value of an axis, what tells it from the others."""
    return differing_words({str(axes[axis]) for row in rows if axis in (axes := row.record.subject.axes)})


def changed(rows: Sequence[Row]) -> list[Row]:
    """Of a gate's rows, those that neither failed nor stayed as they were: doubts first, then the largest changes."""
    moved = (row for row in rows if row.status != "unchanged" and not row.has_failed)
    return sorted(moved, key=lambda row: (row.severity, -abs(row.change_share)))


def short_names(nodeids: list[str]) -> dict[str, str]:
    names = {nodeid: nodeid.partition("::")[2] or nodeid for nodeid in nodeids}
    uses = collections.Counter(names.values())
    return {nodeid: name if uses[name] == 1 else nodeid for nodeid, name in names.items()}


def groups(run: Run) -> list[Group]:
    """The rows in groups, each from its cheapest to its most expensive.

    Groups with a regression come first, then those with other failures and doubts, and the rest in the run's order.
    """
    names = short_names(list(run.records))
    references = collections.defaultdict(list)
    for record in run.records.values():
        if record.subject.implementation == REFERENCE and _is_sound_entry(record):
            references[record.subject.workload, record.subject.entry].append(record)
    in_sweeps = quality.in_sweeps(run.records)
    by_group: dict[tuple[str, Hashable], list[Row]] = collections.defaultdict(list)
    for nodeid, record in run.records.items():
        subject, reference = record.subject, None
        if references and subject.implementation != REFERENCE and _is_sound_entry(record) and not record.blind_spots:
            candidates = references.get((subject.workload, subject.entry), [])
            reference = next((one for one in candidates if not obstacles(one, record.replaced(parameters=None))), None)
        in_sweep = in_sweeps.get(nodeid, quality.InSweep())
        row = Row(
            nodeid,
            names[nodeid],
            record,
            _status(record, run),
            reference,
            in_sweep=in_sweep,
            costs=costs(record, run.factors),
        )
        mode = record.method.get("mode")
        titles = (subject.workload, subject.entry) if subject.entry else (run.groups.get(nodeid),)
        title = record.contest or " ".join(dict.fromkeys(filter(None, titles)))
        titles = (nodeid.partition("::")[0], record.contest) if record.contest else titles
        by_group[f"{title} ({mode})" if title and mode else title, titles if title else nodeid].append(row)
    found = [Group(title, _ranked(rows)) for (title, _), rows in by_group.items()]
    return sorted(found, key=lambda group: min(row.severity for row in group.rows))


def _ranked(rows: list[Row]) -> list[Row]:
    """The tests of a benchmark group are candidates whatever their inputs, since the user has said so."""
    if len(rows) == 1:
        return rows
    candidates = {row.nodeid: row.record for row in rows if stands(row.record) and _is_positive(row.record)}
    first, barred = rows[0].record, {row.nodeid for row in rows if row.why_it_cannot_win}
    # A sweep may vary which cards a server takes, and how many. The intervals then allow for their differing.
    of_the_cards = (ReasonCode.OTHER_DEVICE,) if first.contest else ()
    found = ranks(
        candidates, () if first.subject.entry and not first.contest else (*OF_THE_WORK, *of_the_cards), barred
    )
    left_out = candidates.keys() - found.keys() if len(candidates) > 1 else set()
    rows = [dataclasses.replace(row, rank=found.get(row.nodeid), is_unranked=row.nodeid in left_out) for row in rows]
    return sorted(rows, key=lambda row: (stands(row.record), row.rank is None, row.nodeid in barred, row.figure.value))


def ordered_rows(run: Run) -> list[Row]:
    return [row for group in groups(run) for row in group.rows]


def _status(record: Record, run: Run) -> str:
    if not stands(record):
        return "discredited" if record.faults else record.outcome
    if not record.verdict:
        return ""
    if record.verdict.accepted:
        return "accepted"
    if record.verdict.status == "new" and not run.baseline:
        codes = record.verdict.codes
        return "in SLO" if ReasonCode.SLO in codes and ReasonCode.BUDGET not in codes else "in budget"
    return record.verdict.word


def _value(record: Record, metric: str) -> float:
    return record.metrics[metric].value


def _is_positive(record: Record) -> bool:
    return min(_value(record, name) for name in ("energy", "time", headline(record))) > 0


def _is_sound_entry(record: Record) -> bool:
    return bool(record.subject.entry) and record.outcome == "passed" and not record.faults and _is_positive(record)
