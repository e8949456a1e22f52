"""What a saved run holds, without its figures. That is quick to read, and tells which runs are worth loading."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import AliasPath, BaseModel, Field, ValidationError

from pytest_energybench.formats.text import read_text
from pytest_energybench.results.runs import KEY, Marks, Run, load_run

HISTORY_RUNS = 50
"""How far back drift and a history look."""


class Outline(NamedTuple):
    path: Path
    run: Run
    """Its commit, date and marks. It has no records."""
    tests: frozenset[str]
    """The ids of those that have a record."""
    results: frozenset[int]
    """A hash of each test's id, outcome and conditions. As baselines, two results with equal hashes are alike."""
    has_a_pass: bool


class _Device(BaseModel):
    uuid: str
    source: str | None = None
    power_limit_w: float | None = None


class _Conditions(BaseModel):
    outcome: str = "passed"
    faults: list[str] = []
    fingerprint: str = ""
    parameters: str | None = None
    method: dict[str, str] = {}
    devices: list[_Device] = Field(validation_alias=AliasPath("meter", "devices"))
    watts_per_core: float | None = Field(default=None, validation_alias=AliasPath("meter", "watts_per_core"))
    input_tokens: float = Field(default=0, validation_alias=AliasPath("counts", "input_tokens"))
    output_tokens: float = Field(default=0, validation_alias=AliasPath("counts", "output_tokens"))


class _Row(BaseModel):
    fullname: str
    conditions: _Conditions | None = Field(default=None, validation_alias=AliasPath("extra_info", KEY))


class _Document(BaseModel):
    benchmarks: list[_Row]
    commit_info: Any = None
    datetime: Any = None
    energybench: Marks = Marks()


def read_outline(path: Path) -> Outline:
    try:
        saved = _Document.model_validate_json(read_text(path))
    except ValidationError:
        run = load_run(path)  # which names the place and the cause, or else can read it
        return Outline(path, run, frozenset(run.records), frozenset([hash(path)]), bool(run.passing()))
    run = Run(path.stem, {}, datetime=str(saved.datetime or ""), **dict(saved.energybench))
    run.note_commit(saved.commit_info if isinstance(saved.commit_info, dict) else {})
    rows = {sys.intern(row.fullname): row.conditions for row in saved.benchmarks if row.conditions}
    results = frozenset(hash((nodeid, one.model_dump_json())) for nodeid, one in rows.items())
    has_a_pass = any(one.outcome == "passed" and not one.faults for one in rows.values())
    return Outline(path, run, frozenset(rows), results, has_a_pass)
