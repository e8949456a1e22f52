"""What a test is judged on: its record, and whatever the baseline has to hold it against."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytest_energybench.gate.change import NO_HISTORY
from pytest_energybench.gate.comparability import Reason
from pytest_energybench.gate.heat import History
from pytest_energybench.results.record import Change, Pairing, Record


class PairedDifferences(NamedTuple):
    """What the turns with the base showed."""

    changes: Mapping[str, Change]
    """By metric. Empty if the base's work was too different for any turns."""
    pairing: Pairing | None = None


@dataclasses.dataclass(frozen=True)
class Evidence:
    record: Record
    is_compared: bool = False
    """Whether the run has a baseline, with this test in it or not."""
    baseline: Record | None = None
    why_not_new: Reason | None = None
    """For a test that has no baseline result, and yet cannot be taken for a new one."""
    baseline_id: str | None = None
    """The test's id in the baseline, where that is another."""
    history: History = dataclasses.field(default_factory=lambda: NO_HISTORY)
    paired: PairedDifferences | None = None
    """None where the baseline is a saved run."""
    revisions: tuple[str, str] = ("", "")
    """The baseline's commit, and this run's."""
    notes: Sequence[str] = ()
