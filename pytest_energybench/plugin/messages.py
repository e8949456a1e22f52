"""What passes between xdist's controller and its workers. A run without xdist sends the same to itself."""

from __future__ import annotations

import dataclasses
import json
import os

import pytest

from pytest_energybench.formats.privacy import without_secrets
from pytest_energybench.plugin.benchmark_compat import BenchmarkRow

BASELINE = "energybench_baseline"
"""The key of the saved baseline in a worker's input."""
BASE = "energybench_base"
"""In a paired run, the key of the base's checkout in a worker's input, and of its tests in the worker's output."""
GROUPS = "energybench_groups"
"""The key of a channel in a worker's input, on which it says which tests are ranked against each other."""
LEFT_OUT = "energybench_left_out"
"""The key under which an xdist worker tells the controller, which collects nothing itself."""
WHY_MEASURED: pytest.StashKey[str] = pytest.StashKey()
"""With --energybench-affected, on an energy test. Empty if the change cannot reach it."""
_LONGEST_CAUSE = 600


@dataclasses.dataclass
class Attachment:
    """Rides on the report of an energy test."""

    rows: list[BenchmarkRow] = dataclasses.field(default_factory=list)
    """One for each measured call."""
    problem: str | None = None
    """Why the gate failed the test, if no verdict says so."""
    cause: str | None = None
    """Why it failed, if not by the gate. One line, which may be stored."""
    log: str | None = None
    """The file that keeps the output of the process that failed it, such as its server."""
    failed_the_gate: bool = False
    """Its rows and its `problem` say all that its failure does."""
    skip_reason: str | None = None
    has_no_figure: bool = False
    """The test skipped, or passed without measuring."""
    why_measured: str | None = None
    """As WHY_MEASURED, on the report of its set-up."""
    was_only_timed: bool = False
    """The test used the stock fixture, and its energy was not measured."""

    def attach_to(self, report: pytest.TestReport) -> None:
        report.energybench = json.dumps(vars(self))  # type: ignore[attr-defined]

    @classmethod
    def of(cls, report: pytest.TestReport) -> Attachment | None:
        return cls(**json.loads(report.energybench)) if hasattr(report, "energybench") else None


def cause_of(report: pytest.TestReport | pytest.CollectReport) -> str:
    """One line on why it failed or skipped."""
    if isinstance(report.longrepr, tuple):
        text = report.longrepr[2].removeprefix("Skipped: ")
    elif crash := getattr(report.longrepr, "reprcrash", None):
        text = crash.message.removeprefix("Failed: ")
    else:
        marked = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
        text = marked[-1] if marked else getattr(report.longrepr, "errorstring", report.longreprtext)
    return shareable_line(text)


def shareable_line(text: str) -> str:
    """An error's first line, without the secrets of the environment. One that only leads in takes the next with it."""
    first, *others = [line.strip() for line in without_secrets(text, os.environ).strip().splitlines()] or [""]
    line = " ".join([first, *others[:1]]) if first.endswith(":") else first
    return line if len(line) <= _LONGEST_CAUSE else f"{line[:_LONGEST_CAUSE]}..."
