"""One of a test's measured calls: its name, its recorder and its result. It imports nothing heavy."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, cast

import pytest

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.system.ranks import is_in_a_process_group

if TYPE_CHECKING:
    from pytest_energybench.measure.record_builder import Annotations, Measured
    from pytest_energybench.measure.task import EarlierLoad, Task, Work
    from pytest_energybench.plugin.recorder import Recorder, Recorders
    from pytest_energybench.results.record import Record

RECORDERS: pytest.StashKey[Recorders] = pytest.StashKey()
"""On an item that can be measured."""
CALLS: pytest.StashKey[list[str]] = pytest.StashKey()
"""The names of the calls that it has made through our fixtures, measured or not."""
IS_IN_CALL: pytest.StashKey[bool] = pytest.StashKey()
"""While it is set, a report is that of a subtest."""
REHEARSAL: pytest.StashKey[Callable[[Work], Any]] = pytest.StashKey()
"""In the scout of --energybench-affected: what runs a function in place of its measurement."""
_CALL_NAME = r"[\w.,=+-]+"


class _NoMetrics(dict[str, Any]):
    def __init__(self, item: pytest.Item) -> None:
        self._item = item

    def __missing__(self, name: str) -> NoReturn:
        __tracebackhide__ = True
        if RECORDERS in self._item.stash:
            self._item.stash[RECORDERS].was_asked_for_a_missing_result = True
        pytest.skip(f"{name} was not measured: that takes --energybench")


class Unmeasured:
    """The result when measuring is off. It is false, and a test that goes on to read a figure skips there."""

    def __init__(self, item: pytest.Item) -> None:
        self.metrics = _NoMetrics(item)

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        __tracebackhide__ = True
        if name.startswith("_"):
            raise AttributeError(name)
        return self.metrics[name]


def result_of(item: pytest.Item, test: FixtureTest | None) -> Record:
    __tracebackhide__ = True
    if test and test.recorder and test.recorder.record:
        return test.recorder.record
    if RECORDERS in item.stash and (test is None or test.recorder):
        pytest.fail("there is no result yet. Read it after the work has been measured.")
    return cast("Record", Unmeasured(item))


class FixtureTest:
    """A pytest item's next measured call, as an `items.MeasuringTest`. Used as a context, it counts once it is made."""

    def __init__(self, item: pytest.Item, name: str | None = None) -> None:
        __tracebackhide__ = True
        self.item, self._earlier = item, item.stash.setdefault(CALLS, [])
        self._name, self._is_named = str(len(self._earlier) + 1) if name is None else name, name is not None
        if not (isinstance(self._name, str) and re.fullmatch(_CALL_NAME, self._name)):
            raise EnergybenchError(f"{name!r} cannot name a call. Use letters, digits and . , = + - _")
        if self._name in self._earlier:
            raise EnergybenchError(f"this test has two calls named {self._name!r}. Give each a `name` of its own.")
        recorders = item.stash.get(RECORDERS, None)
        self.recorder = recorders.of(self._name if self._earlier else None) if recorders else None
        self.measuring = self.recorder is not None

    def __enter__(self) -> FixtureTest:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None or (self.recorder and self.recorder.record):
            self._earlier.append(self._name)
        if self.recorder and (self._is_named or self._earlier[1:]):
            self.recorder.name = self._name

    @property
    def has_other_ranks(self) -> bool:
        return is_in_a_process_group() or bool(self.recorder and self.recorder.has_other_ranks)

    @property
    def is_repeat(self) -> bool:
        return bool(self.recorder and self.recorder.is_repeat)

    @property
    def result(self) -> Any:
        return self._measuring.measurer.result

    @property
    def _measuring(self) -> Recorder[Any]:
        assert self.recorder is not None
        return self.recorder

    def measure(self, task: Task) -> Any:
        __tracebackhide__ = True
        return self.recorder.measure(task) if self.recorder else task.work.run_once()

    def repeat(self, task: Task) -> Any:
        """Measure a user's function, which must bear being called any number of times."""
        __tracebackhide__ = True
        return rehearse(task.work) if (rehearse := self.item.stash.get(REHEARSAL, None)) else self.measure(task)

    def begin(self, task: Task) -> Measured:
        __tracebackhide__ = True
        return self._measuring.begin(task)

    def submit(self, added: Annotations) -> Measured | None:
        __tracebackhide__ = True
        return self._measuring.submit(added)

    @property
    def earlier_load(self) -> EarlierLoad | None:
        return self._measuring.earlier_load

    def measure_aside(self, task: Task, is_once: bool = False) -> Measured:
        __tracebackhide__ = True
        return self._measuring.measure_aside(task, is_once)

    def profile(self, work: Work) -> None:
        __tracebackhide__ = True
        self._measuring.profile(work)

    def warn(self, text: str) -> None:
        self.item.warn(pytest.PytestWarning(text))
