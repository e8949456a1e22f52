"""A run that pytest-benchmark saved."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from pytest_energybench.errors import InputError
from pytest_energybench.formats.text import read_json
from pytest_energybench.formats.validation import NUMERIC, validate
from pytest_energybench.results.costs import Factors
from pytest_energybench.results.parameters import parameters_hash
from pytest_energybench.results.record import INTERPRETED, SCHEMA, ReasonCode, Record
from pytest_energybench.results.scope import Scope, split_call
from pytest_energybench.system.git import short_commit

KEY = "energybench"
"""Of a row's `extra_info`, and of the run's own marks at the top of the file."""
_LARGEST = 1e300  # past this, rounding for display overflows
_NO_COMMIT = ("unknown", "unversioned")
_SCHEMA_NUMBER = TypeAdapter(int)
_ONCE_ONLY_REMARKS = (
    *("another process is using it", "another process came or went", "it was throttled by", "it is split by MIG"),
    *("stayed idle: the work runs elsewhere", "woke during the window", "opened several windows"),
    *("could not be left out of the energy", "torch.compile kept compiling", "tracemalloc is on"),
    *("drifted to zeros", "drifted to infinities", "did not fit on the GPUs", "The client was the limit"),
)
"""What is now a fault, as releases that stored no `faults` put it in a warning or a note."""
_ONCE_ONLY_A_WARNING_OF_METHOD = "the energy of Triton's interpreter"


@dataclasses.dataclass
class Run:
    name: str
    records: dict[str, Record]
    """By test id. Rows of plain pytest-benchmark tests are in `plain_seconds`."""
    plain_seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    datetime: str = ""
    commit: str = ""
    branch: str = ""
    is_dirty: bool = False
    """Whether its tree had changes that were not committed."""
    partial: bool = False
    gate_failed: bool = False
    baseline: str | None = None
    """The name of the run that the records' verdicts are against."""
    baseline_note: str | None = None
    """How that was chosen, where it is not simply the newest run and an ancestor."""
    vanished: list[str] = dataclasses.field(default_factory=list)
    """Tests of the baseline that this run lacks."""
    unmeasured: list[str] = dataclasses.field(default_factory=list)
    """Energy tests that failed before they had a figure."""
    causes: dict[str, str] = dataclasses.field(default_factory=dict)
    """By the id of a test or a file, why it failed, unless its verdict says so."""
    skipped: list[str] = dataclasses.field(default_factory=list)
    """Energy tests that ended with no figure and no failure, and files that skipped as a whole."""
    unaffected: list[str] = dataclasses.field(default_factory=list)
    """Tests that were left out, as the change cannot reach them."""
    uncollected: list[str] = dataclasses.field(default_factory=list)
    """Files and folders whose collection failed."""
    problems: list[str] = dataclasses.field(default_factory=list)
    """Why the gate failed, other than by a record's verdict."""
    selection: str = ""
    """Its scope in words. Empty if it took every test."""
    scope: Scope | None = None
    """Absent from the runs of earlier releases."""
    removed: list[str] = dataclasses.field(default_factory=list)
    """Tests of the baseline that this run lacks, and whose loss was accepted."""
    groups: dict[str, str] = dataclasses.field(default_factory=dict)
    """By test id, the benchmark group of those that have one."""
    factors: Factors = dataclasses.field(default_factory=Factors)
    """What a kWh costs."""

    def note_commit(self, info: Mapping[str, Any]) -> None:
        """Take the commit and the branch from pytest-benchmark's `commit_info`."""
        self.commit, self.branch = str(info.get("id") or ""), str(info.get("branch") or "")
        self.is_dirty = bool(self.sha and info.get("dirty"))

    @property
    def sha(self) -> str:
        """Its commit, or nothing where pytest-benchmark has only a word for there being none."""
        return "" if self.commit in _NO_COMMIT else self.commit

    @property
    def revision(self) -> str:
        """Its commit in words. Empty if it has none."""
        return short_commit(self.sha) + (" with uncommitted changes" if self.is_dirty else "")

    def note_group(self, nodeid: str, group: object) -> None:
        if group not in (None, ""):
            self.groups[nodeid] = str(group)

    @property
    def failed(self) -> bool:
        """Whether the gate fails."""
        return bool(self.problems) or any(map(failed_its_gate, self.records.values()))

    def passing(self) -> dict[str, Record]:
        """The records that can serve as a baseline."""
        return {nodeid: one for nodeid, one in self.records.items() if one.outcome == "passed" and not one.faults}

    def without_result(self) -> dict[str, str]:
        """The tests and files that it had and got no usable result from, each with why."""
        found = dict.fromkeys(self.skipped, "skipped or measured nothing") | dict.fromkeys(self.unmeasured, "failed")
        found |= dict.fromkeys(self.uncollected, "could not be collected")
        for nodeid, record in self.records.items():
            if record.faults or record.outcome != "passed":
                found[nodeid] = "was discredited" if record.faults else record.outcome
        return found

    def has_dropped(self, nodeid: str) -> bool:
        """Whether the run shows that this test is no longer measured: it was removed, or it skipped."""
        if record := self.records.get(nodeid):
            return record.outcome == "skipped"
        is_covered = not self.partial and (self.scope.covers(nodeid) if self.scope else not self.selection)
        return nodeid in self.removed or (is_covered and not self.may_have_stopped_before(nodeid))

    def may_have_stopped_before(self, nodeid: str) -> bool:
        """Whether the test with this call failed by itself, and so may not have come to it."""
        test = split_call(nodeid)[0]
        return test in self.unmeasured or (
            test in self.records and self.records[test].outcome == "failed" and not failed_its_gate(self.records[test])
        )

    def marks(self) -> dict[str, Any]:
        kept = Marks(**{name: getattr(self, name) for name in Marks.model_fields}).model_dump()
        # A sweep is meant to cross its SLO, and a fault spoils one test. The other results still make a baseline.
        sound = (one for one in self.records.values() if not one.faults)
        failed = (failed_its_gate(one) and not failed_only_its_slo(one) for one in sound)
        return kept | {"schema": SCHEMA, "gate_failed": self.gate_failed or bool(self.problems) or any(failed)}


class Marks(BaseModel):
    """What a run stores of itself, beside its rows."""

    partial: bool = False
    gate_failed: bool = False
    selection: str = ""
    scope: Scope | None = None
    baseline: str | None = None
    baseline_note: str | None = None
    vanished: list[str] = []
    removed: list[str] = []
    unmeasured: list[str] = []
    causes: dict[str, str] = {}
    skipped: list[str] = []
    unaffected: list[str] = []
    uncollected: list[str] = []
    problems: list[str] = []
    factors: Factors = Factors()


class _Stats(BaseModel):
    mean: Annotated[float, Field(gt=-_LARGEST, lt=_LARGEST, allow_inf_nan=False), NUMERIC]


class _SavedRow(BaseModel):
    fullname: str
    stats: _Stats
    params: Any = None
    group: Any = None
    extra_info: dict[str, Any] = {}


class _Document(BaseModel):
    benchmarks: list[_SavedRow]
    energybench: Marks = Marks()


def failed_its_gate(record: Record) -> bool:
    return bool(record.verdict and record.verdict.failed)


def stands(record: Record) -> bool:
    """Whether the record's figures stand.

    False when a fault discredits them, or the test failed by itself, as on a wrong output. One that the gate failed
    for anything else was measured rightly.
    """
    return not record.faults and (record.outcome == "passed" or failed_its_gate(record))


def failed_only_its_slo(record: Record) -> bool:
    return bool(record.verdict and record.verdict.failed and record.verdict.codes == [ReasonCode.SLO])


def load_run(path: Path, only: Container[str] | None = None) -> Run:
    """Read a saved run, with the records of all its tests or `only` of these."""
    document = read_json(path)
    rows = document.get("benchmarks") if isinstance(document, dict) else None
    if not isinstance(rows, list):
        raise InputError(path, None, "this is not a saved run: it has no 'benchmarks'. Pick a --benchmark-save file.")
    try:
        saved = validate(_Document, document, path)
    except InputError as error:
        raise InputError(path, error.place, f"the run is corrupt: {error.problem}") from None
    run = Run(path.stem, {}, datetime=str(document.get("datetime") or ""), **dict(saved.energybench))
    run.note_commit(_mapping(document, "commit_info"))
    for row in saved.benchmarks:
        if KEY not in row.extra_info:
            run.plain_seconds[row.fullname] = row.stats.mean
        elif row.fullname in run.records:
            raise InputError(path, row.fullname, "the run is corrupt: this test has two rows. Remove one of the two.")
        elif only is None or row.fullname in only:
            record = run.records[row.fullname] = _record(row.extra_info[KEY], path, row.fullname)
            run.note_group(row.fullname, row.group)
            # Earlier releases stored no hash, but pytest-benchmark kept the parameters that are plain data.
            if not record.parameters and isinstance(row.params, dict) and "UNSERIALIZABLE[" not in str(row.params):
                run.records[row.fullname] = record.replaced(parameters=parameters_hash(row.fullname, row.params))
    return run


def _mapping(parent: object, key: str) -> dict[str, Any]:
    child = parent.get(key) if isinstance(parent, dict) else None
    return child if isinstance(child, dict) else {}


def _record(data: object, path: Path, nodeid: str) -> Record:
    with contextlib.suppress(ValidationError):
        if isinstance(data, dict) and (schema := _SCHEMA_NUMBER.validate_python(data.get("schema"))) > SCHEMA:
            problem = f"its record has schema {schema}, newer than the {SCHEMA} that this release reads."
            raise InputError(path, nodeid, f"{problem} Upgrade pytest-energybench.")
    try:
        record = validate(Record, data, path, locate=False)
    except InputError as error:
        raise InputError(path, f"{nodeid}, {error.place or KEY}", f"the record is corrupt: {error.problem}") from None
    if lacking := {"energy", "power", "time"} - set(record.metrics):
        raise InputError(path, nodeid, f"the record is corrupt: it has no {min(lacking)}. Restore the file.")
    for name, value in record.details.items():
        if isinstance(value, int | float) and not abs(value) < _LARGEST:
            raise InputError(path, nodeid, f"the record is corrupt: details.{name} is out of range. Restore the file.")
    return record if "faults" in record.model_fields_set else _with_remarks_sorted(record)


def _with_remarks_sorted(record: Record) -> Record:
    """A record of a release that only warned, with the faults and the method that it would be given today."""
    remarks = [*record.warnings, *record.notes]
    faults = [text for text in remarks if any(words in text for words in _ONCE_ONLY_REMARKS)]
    if any(_ONCE_ONLY_A_WARNING_OF_METHOD in text for text in remarks):
        record = record.replaced(method=record.method | INTERPRETED)
    return record.replaced(faults=faults) if faults else record
