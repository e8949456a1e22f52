"""What the `energybench` and `energy_meter` fixtures give. Without --energybench it imports nothing heavy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TypeVar, cast

import pytest

from pytest_energybench.measure.task import Task, candidate_tasks

if TYPE_CHECKING:
    from pytest_energybench.gate.candidates import Comparison
    from pytest_energybench.gate.gated_bench import GatedBench
    from pytest_energybench.measure.work import Count, Work
    from pytest_energybench.results.record import Metric, Record, Subject

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

BENCH: pytest.StashKey[GatedBench] = pytest.StashKey()
"""On an item that can be measured."""
BENCHMARK: pytest.StashKey[Any] = pytest.StashKey()
"""pytest-benchmark's fixture, on an item that has asked for one of ours."""


class _NoMetrics(dict[str, Any]):
    def __missing__(self, name: str) -> NoReturn:
        __tracebackhide__ = True
        pytest.skip(f"{name} was not measured: that takes --energybench")


class _Unmeasured:
    """The result when measuring is off. It is false, and a test that goes on to read a figure skips there."""

    metrics = _NoMetrics()

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        __tracebackhide__ = True
        if name.startswith("_"):
            raise AttributeError(name)
        return self.metrics[name]


def _result(record: Record | None, enabled: bool) -> Record:
    __tracebackhide__ = True
    if enabled and record is None:
        pytest.fail("there is no result yet. Read it after the work has been measured.")
    return record or cast("Record", _Unmeasured())


class EnergyBench:
    """Repeats a function until its energy per call is known."""

    def __init__(self, gated: GatedBench | None, extra_info: dict[str, Any]) -> None:
        self._gated = gated
        self.extra_info = extra_info
        """Saved with the row, as `benchmark.extra_info` is."""

    @property
    def enabled(self) -> bool:
        """False when the work is only run once, unmeasured."""
        return self._gated is not None

    @property
    def result(self) -> Record:
        __tracebackhide__ = True
        return _result(self._gated.bench.record if self._gated else None, self.enabled)

    def __call__(
        self, function: Callable[Parameters, Result], /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Result:
        __tracebackhide__ = True
        return self.pedantic(function, args, kwargs)

    def pedantic(
        self,
        target: Callable[..., Result],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        setup: Callable[[], Any] | None = None,
        sync: Callable[[], object] | None = None,
        units: Mapping[str, Count] | None = None,
        fingerprint: str | None = None,
        cycle: int = 1,
    ) -> Result:
        """Measure `target(*args, **kwargs)` and return its result.

        `setup` runs before every call and is left out of the figures; it may return `(args, kwargs)`.
        `sync` waits for the device; the default suits torch. Each of `units` gives an `energy_per_<unit>`,
        and is a number or a function of the call's result. `fingerprint` names the inputs, so that a gate
        refuses a baseline with others; the default covers the shapes and dtypes of array arguments.
        `cycle` says that calls differ and repeat after this many, so that only whole cycles are measured.
        """
        __tracebackhide__ = True
        return cast(
            "Result", self._measure(Task.of_function(target, args, kwargs, setup, sync, units, fingerprint, cycle))
        )

    def compare(
        self,
        candidates: Mapping[str, Callable[..., object]],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        sync: Callable[[], object] | None = None,
        units: Mapping[str, Count] | None = None,
        cycle: int = 1,
        threshold: float | str | None = None,
    ) -> Comparison:
        """Measure two or more functions in turns, and say how each one's energy differs from the first's.

        Each gets the same arguments, which are those of `pedantic`. `threshold` is the least change that matters, in
        percent. The test stores the first one's record.
        """
        __tracebackhide__ = True
        tasks = candidate_tasks(candidates, args, kwargs, sync, units, cycle)
        if self._gated is None:
            for task in tasks.values():
                task.work.run_once()
            return cast("Comparison", _Unmeasured())
        return self._gated.compare(tasks, threshold)

    def run(
        self,
        work: Work,
        *,
        fingerprint: str = "",
        subject: Subject | None = None,
        method: Mapping[str, str] | None = None,
        complete: Callable[[Record], None] | None = None,
    ) -> Any:
        """Measure a `Work` and return its result. `complete` may add to each measurement's record."""
        __tracebackhide__ = True
        return self._measure(Task(work, fingerprint, subject, method or {}), complete)

    def measure_part(self, work: Work) -> dict[str, Metric]:
        """The metrics of other work on the same meter, which are not stored. Empty when measuring is off."""
        return self._gated.bench.measure_part(work) if self._gated else {}

    def _measure(self, task: Task, complete: Callable[[Record], None] | None = None) -> Any:
        __tracebackhide__ = True
        return self._gated.measure(task, complete) if self._gated else task.work.run_once()


class Window:
    def __init__(self, enabled: bool, units: Mapping[str, float]) -> None:
        self._enabled = enabled
        self._record: Record | None = None
        self.units = dict(units)
        """What the work did, to be filled in before the window closes. Each gives an `energy_per_<unit>`."""

    @property
    def result(self) -> Record:
        __tracebackhide__ = True
        return _result(self._record, self._enabled)


class EnergyMeter:
    """Measures work that cannot be repeated."""

    def __init__(self, gated: GatedBench | None) -> None:
        self._gated = gated

    @property
    def enabled(self) -> bool:
        return self._gated is not None

    @contextlib.contextmanager
    def window(
        self, sync: Callable[[], object] | None = None, units: Mapping[str, float] | None = None, fingerprint: str = ""
    ) -> Iterator[Window]:
        window = Window(self.enabled, units or {})
        if self._gated is None:
            yield window
            return
        with self._gated.bench.window(sync, lambda: window.units, fingerprint):
            yield window
        window._record = self._gated.bench.record
