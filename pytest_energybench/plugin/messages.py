"""What passes between xdist's controller and its workers. A run without xdist sends the same to itself."""

from __future__ import annotations

import dataclasses
import json

import pytest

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


@dataclasses.dataclass
class Attachment:
    """Rides on the report of an energy test. An empty one says that the test failed with nothing more to tell."""

    rows: list[BenchmarkRow] = dataclasses.field(default_factory=list)
    """One for each measured call."""
    problem: str | None = None
    """Why the gate failed the test, if no verdict says so."""
    cause: str | None = None
    """Why another process, such as its server, failed it."""
    log: str | None = None
    """The file in which that process's output is kept."""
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
