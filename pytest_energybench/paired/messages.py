"""What passes between the head and a side's process. Records cross as JSON, as its pydantic may be another version."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytest_energybench.estimation.observations import Measurement
from pytest_energybench.measure.task import Load
from pytest_energybench.measure.turns.side import Turn
from pytest_energybench.paired.autotuning import Choices


class ListedTest(NamedTuple):
    parameters: str | None
    has_thresholds: bool
    asks_for_a_fixture: bool
    """False for a test that only might get one of ours as it runs, or that is marked to skip."""
    make_up: str | None = None
    """With --energybench-affected, a hash of its fixtures' names and of its entry."""


class Listing(NamedTuple):
    """The first message of a side's process."""

    tests: Mapping[str, ListedTest]
    errors: Mapping[str, str]
    """What became of each file or folder that gave no tests, as it failed or skipped."""
    modules: Mapping[str, str] = {}
    """With --energybench-affected, the file of each module that is loaded."""


class RunTest(NamedTuple):
    """Answered by Ready if it is to take turns and gets that far, and otherwise by Finished."""

    nodeid: str
    next_nodeid: str | None
    meter: str | None = None
    """The meter on which it is to take turns. None measures it alone."""
    wants_operators: bool = False
    is_repeat: bool = False
    """Whether this side's output has been probed for its quality already."""
    autotuned: Choices = Choices()
    call: str | None = None
    """Which of the test's calls is measured. None is its first."""
    load: Load | None = None
    """That at which the head measured, if it searched for one."""


class Ready(NamedTuple):
    header: str
    runs_elsewhere: bool
    has_setup: bool
    parts: Sequence[str]
    server_pid: int | None


class Prepare(NamedTuple):
    """Answered by Ready."""

    part: str


class RunBlock(NamedTuple):
    """Answered by a Block."""

    part: str
    turn: Turn


class FindOtherGpus(NamedTuple):
    """Answered by whether the work wakes a GPU that was not metered."""


class Conclude(NamedTuple):
    """Lets the test go on to its end, with these measurements of its parts. With none, it is given up."""

    measurements: Mapping[str, Measurement]


class Release(NamedTuple):
    """Tear down every fixture, and free the GPU's memory. Answered by Finished."""


class Finished(NamedTuple):
    """The end of a test, which is also the answer to anything during which it fails."""

    record: str | None = None
    """Only of a test that passed."""
    problem: str = ""
    output: str = ""
    """All that a failure or a skip said, with what its processes printed. It is searched, and never stored."""
    log: tuple[str, str] | None = None
    """The path and the text of a log that the problem names. The file goes with the side's scratch folder."""
    is_marked_to_skip: bool = False
    has_no_figure_by_design: bool = False
    """It skipped, or passed without measuring."""
    ran_out_of_memory: bool = False
    further_calls: Sequence[str] = ()
    """The names of the calls that it made after its first."""
    lacks_the_call: bool = False
    """It passed, and has no further call of the name that was asked for."""
    holds_for_all: bool = False
    """From the scout: its reason to measure this test is one for every test."""
    stored: Mapping[str, dict[str, str]] | None = None
    """From a scout that ends with this test: what the next one must know."""
    is_last: bool = False
    """The process can run no more tests."""
