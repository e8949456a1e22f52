"""The protocol by which a kind of item, such as kernels or models, turns its files into tests. It needs no pytest."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from pytest_energybench.measure.record_builder import Annotations, Measured
from pytest_energybench.measure.task import EarlierLoad, Task, Work
from pytest_energybench.system.torch_state import TorchState

Job = TypeVar("Job")
"""Whatever a kind needs to run one of its items."""


@dataclasses.dataclass(frozen=True)
class DataFile:
    path: Path
    is_named: bool
    """On the command line."""
    is_matched: bool
    """By the ini key's globs of configs."""


@dataclasses.dataclass(frozen=True)
class UserModule:
    """A test module that declares functions of its own."""

    path: Path
    declared: Declared
    """Those that it has and that no conftest.py above it has."""
    run_paths: Sequence[Path]
    """The files and folders that the run collects."""
    is_ignored: Callable[[Path], bool]


@dataclasses.dataclass(frozen=True, eq=False)
class ItemSpec(Generic[Job]):
    """One implementation on one entry."""

    job: Job
    workload: str
    implementation: str
    entry: str
    """The end of the test's id."""
    axes: Mapping[str, object]
    skip_reason: str | None = None
    mark_arguments: Mapping[str, object] | None = None
    """Those of its `energybench` mark."""
    config: object = None
    """What the `energybench_config` fixture gives."""
    group: str | None = None
    """Shared by the items that are ranked together. By default, those of one entry."""
    fills_the_card: bool = False
    """Whether it may size itself by the memory that is free, as a server does, and so must have the card to itself."""


@dataclasses.dataclass(frozen=True)
class FunctionSpec(Generic[Job]):
    """One test function, parametrised over its items."""

    name: str
    items: Sequence[ItemSpec[Job]]
    axes: Sequence[str]
    """Those that become parameters, so that --benchmark-group-by=param:AXIS works and fixtures can ask for them."""
    declared: Callable[..., object] | None = None
    """The user's function, whose marks the test takes."""
    parameters: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    """Of that function, each with whether it must be a fixture. Any of them may be parametrised."""
    optional_fixtures: Sequence[str] = ()
    """Those that its items use if they are defined. They are asked for in the usual way, so they may have `params`."""


class PassedOver(NamedTuple):
    """Something that was meant for us, and that no test runs."""

    problem: str
    path: Path | None = None
    """With a path it is an error of that file. Without one it may be intended, and is a warning."""


Declared = Callable[[str], Mapping[str, Callable[..., Any]]]
"""Gives the user's functions that a decorator gave this attribute, and that are visible from the file, by name."""


class MeasuringTest(Protocol):
    """What work may ask of the test that runs it."""

    measuring: bool

    @property
    def has_other_ranks(self) -> bool:
        """Whether other processes make each call too, so that no call may depend on a value or a clock."""

    @property
    def is_repeat(self) -> bool:
        """Whether the test's output has been probed for its quality in this run already."""

    @property
    def result(self) -> Any:
        """What the measured work's last call returned."""

    def measure(self, task: Task) -> Any:
        """Measure the task for as long as the gate asks, or run it once if measuring is off. Returns its result."""

    def begin(self, task: Task) -> Measured:
        """Measure a task once, for a caller that has something to add to its record. Measuring must be on."""

    def submit(self, added: Annotations) -> Measured | None:
        """Complete the latest measurement's record. Returns a further measurement if that one is not to stand."""

    @property
    def earlier_load(self) -> EarlierLoad | None:
        """Where the test is compared with one that searched for a load."""

    def measure_aside(self, task: Task, is_once: bool = False) -> Measured:
        """Measure other work, which makes no record. If it `is_once`, it is called again only after a fault."""

    def profile(self, work: Work) -> None:
        """Find the operators of the work that was measured, if they are asked for."""

    def warn(self, text: str) -> None: ...


class RunningTest(MeasuringTest, Protocol):
    """What a collected item may ask of the test that runs it."""

    torch_state: TorchState
    """torch's settings before the test's own fixtures ran. They are put back after it."""
    fixtures: Mapping[str, Any]
    """The values of the declared function's parameters that pytest supplies."""
    variant: str
    """The part of the test's id that comes from the declared function's own parametrisation."""

    def optional_fixture(self, name: str) -> Any:
        """A fixture's value, or None if there is no such fixture."""

    def has_used(self, fixture: str) -> bool:
        """Whether the test or one of its fixtures has asked for this one."""

    def add_finalizer(self, finalizer: Callable[[], object]) -> None: ...

    def add_property(self, name: str, value: object) -> None: ...


class ItemKind(Protocol[Job]):
    """Collects and runs one kind of item.

    Made once for a run. Its methods are called in this order, and any may raise EnergybenchError.
    """

    decorator: str = ""
    """The attribute that its decorator gives a function, if it has one."""
    module_decorators: Sequence[str] = ()
    """The attributes of those of its decorators that work in a test module too."""

    def claims(self, file: DataFile) -> bool: ...

    def would_claim(self, file: DataFile) -> bool:
        """Whether a YAML or TOML file that is not offered, for its name and place, is plainly one of its own."""
        return False

    def functions(
        self, file: DataFile, declared: Declared, warn: Callable[[str], None]
    ) -> Sequence[FunctionSpec[Job]]: ...

    def functions_in_module(
        self, module: UserModule, declared: Declared, warn: Callable[[str], None]
    ) -> Sequence[FunctionSpec[Job]]:
        """Make the tests of what a module declares. `declared` covers it and the conftest.py files above it."""
        return ()

    def passed_over(self, declared: Declared) -> Iterable[PassedOver]:
        """Say what no test runs, once all files are collected. `declared` covers every conftest.py."""
        return ()

    def deselected(self, items: Sequence[ItemSpec[Job]], collection_failed: bool) -> Iterable[ItemSpec[Job]]:
        """Of all its items that were collected, those that its options leave out."""
        return ()

    def group_of(self, job: Job) -> Hashable:
        """A key for ordering.

        Equal for items that share something costly, and so run together. None for one that shares nothing.
        """
        return None

    def files_named(self, job: Job) -> Iterable[Path]:
        """The files and folders of data that the item's own file names. A paired run's base may read them."""
        return ()

    def content_of(self, job: Job) -> object:
        """All that the item takes from its files as it is collected, as plain data. With None it is always measured."""
        return None

    def prefetch(self, job: Job) -> None:
        """Download what the item needs. Called for every item before any is measured."""
        return

    def set_up(self, job: Job, missing_fixtures: Sequence[str]) -> None:
        """Raise for an item that cannot start."""
        return

    def run(self, job: Job, test: RunningTest) -> None: ...

    def keep_only(self, group: Hashable) -> None:
        """Free whatever the next test, which is in this group, has no use for."""
        return

    def close(self) -> None:
        return
