"""What the `energybench` and `energy_meter` fixtures give. Without --energybench it imports nothing heavy."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

import pytest

from pytest_energybench.errors import EnergybenchError, SkipError
from pytest_energybench.measure.repeats import FirstCall
from pytest_energybench.measure.task import Task, candidate_tasks, with_teardown
from pytest_energybench.plugin import benchmark_compat
from pytest_energybench.plugin.measured_call import CALLS, RECORDERS, FixtureTest, Unmeasured, result_of
from pytest_energybench.plugin.options import read_options

if TYPE_CHECKING:
    import torch

    from pytest_energybench.kernels.declare import Mode, Names
    from pytest_energybench.measure.task import Count
    from pytest_energybench.paired.candidates import Comparison
    from pytest_energybench.results.record import Record

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

BENCHMARK: pytest.StashKey[Any] = pytest.StashKey()
"""pytest-benchmark's fixture, on an item that has asked for one of ours."""
_CALLED_AGAIN = (
    "It was timed without this error. --energybench-all then calls it many more times, so give it a `setup` "
    "that lets it be repeated, or deselect the test."
)


class EnergyBench:
    """Repeats a function until its energy per call is known."""

    def __init__(self, extra_info: dict[str, Any], item: pytest.Item, timed: FirstCall | None = None) -> None:
        """`timed` is the quickest call that pytest-benchmark's own fixture has made of the work."""
        self._item, self._timed = item, timed
        self._latest: FixtureTest | None = None
        self.extra_info = extra_info
        """Saved with the row, as `benchmark.extra_info` is."""

    @property
    def enabled(self) -> bool:
        """Whether the work is measured. If not, it is only run once."""
        return RECORDERS in self._item.stash

    @property
    def result(self) -> Record:
        """The record of the latest call."""
        __tracebackhide__ = True
        return result_of(self._item, self._latest)

    @property
    def group(self) -> str | None:
        """The benchmark group, whose tests are ranked against each other. It can be set, as `benchmark.group` can."""
        return getattr(self._item.stash[BENCHMARK], "group", None)

    @group.setter
    def group(self, name: str | None) -> None:
        self._item.stash[BENCHMARK].group = name

    @property
    def device(self) -> torch.device:
        """Where a test should put its tensors: --energybench-device, or else CUDA if there is one."""
        __tracebackhide__ = True
        from pytest_energybench.system.device import resolve

        return resolve(read_options(self._item.config).device)

    def _next_call(self, name: str | None) -> FixtureTest:
        __tracebackhide__ = True
        self._latest = FixtureTest(self._item, name)
        return self._latest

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
        *,
        teardown: Callable[..., object] | None = None,
        rounds: int = 1,
        warmup_rounds: int = 0,
        iterations: int = 1,
        name: str | None = None,
    ) -> Result:
        """Measure `target(*args, **kwargs)` and return its result.

        `setup` runs before every call and is left out of the figures; it may return `(args, kwargs)`.
        `sync` waits for the device; the default suits torch. Each of `units` gives an `energy_per_<unit>`,
        and is a number or a function of the call's result. `fingerprint` names the inputs, so that a gate
        refuses a baseline with others; the default covers the shapes and dtypes of array arguments.
        `cycle` says that calls differ and repeat after this many, so that only whole cycles are measured.
        `name` tells it from the test's other calls, which are otherwise numbered.

        The rest are pytest-benchmark's. `teardown` follows every call, with its arguments, and is left out too.
        `warmup_rounds` of `iterations` calls come first. `rounds` limits nothing: the precision decides.
        """
        __tracebackhide__ = True
        with self._next_call(name) as test, with_teardown(setup, teardown, args, kwargs) as prepare:
            task = Task.of_function(target, args, kwargs, prepare, sync, units, fingerprint, cycle, self._timed)
            for _ in range(warmup_rounds * iterations * cycle if test.measuring else 0):
                task.work.run_once()
            return cast("Result", test.repeat(task))

    def kernel(
        self,
        function: Callable[..., Any],
        /,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        reference: Callable[..., Any] | None = None,
        *,
        mode: Mode = "forward",
        units: Mapping[str, Count] | None = None,
        atol: float | None = None,
        rtol: float | None = None,
        matched_ratio: float | None = None,
        mutates: Names = (),
        restore: bool = False,
        check: Callable[..., object] | None = None,
        factory: bool = False,
        wrt: Names = (),
        constants: Names = (),
        fingerprint: str | None = None,
        name: str | None = None,
    ) -> Any:
        """Check a kernel against `reference`, and measure it as a collected one: in a CUDA graph, with a cold cache.

        Both are called with copies of the tensors in `args` and `kwargs`. Then the kernel is called once on the
        tensors themselves, and that result is returned. With measuring off it is still checked.
        `units`, `fingerprint` and `name` are as for `pedantic`, and the other arguments as for `@kernel`.
        """
        __tracebackhide__ = True
        from pytest_energybench.kernels.declare import Declaration, as_names
        from pytest_energybench.kernels.run_call import run_call

        try:
            declaration = Declaration(
                *((), factory, atol, rtol, matched_ratio, as_names(mutates), check, restore),
                *(mode, as_names(wrt), as_names(constants), units or {}),
            )
        except (TypeError, ValueError) as error:
            raise EnergybenchError(f"energybench.{error}") from None
        options = read_options(self._item.config)
        try:
            with self._next_call(name) as test:
                return run_call(function, args, kwargs or {}, reference, declaration, fingerprint, test, options)
        except SkipError as error:
            pytest.skip(str(error))

    def compare(
        self,
        candidates: Mapping[str, Callable[..., object]],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        sync: Callable[[], object] | None = None,
        units: Mapping[str, Count] | None = None,
        cycle: int = 1,
        threshold: float | str | None = None,
        name: str | None = None,
    ) -> Comparison:
        """Measure two or more functions in turns, and say how each one's energy differs from the first's.

        Each gets the same arguments, which are those of `pedantic`. `threshold` is the least change that matters, in
        percent. The test stores the first one's record.
        """
        __tracebackhide__ = True
        tasks = candidate_tasks(candidates, args, kwargs, sync, units, cycle)
        with self._next_call(name) as test:
            if test.recorder:
                return test.recorder.compare(tasks, threshold)
            for task in tasks.values():
                test.repeat(task)
            return cast("Comparison", Unmeasured(self._item))


class Window:
    def __init__(self, item: pytest.Item, test: FixtureTest, units: Mapping[str, float]) -> None:
        self._item, self._test = item, test
        self._record: Record | None = None
        self.units = dict(units)
        """What the work did, to be filled in before the window closes. Each gives an `energy_per_<unit>`."""

    @property
    def result(self) -> Record:
        __tracebackhide__ = True
        return self._record or result_of(self._item, None if self._test.recorder else self._test)


class EnergyMeter:
    """Measures work that cannot be repeated."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._test: FixtureTest | None = None

    @property
    def enabled(self) -> bool:
        return RECORDERS in self._item.stash

    @contextlib.contextmanager
    def window(
        self, sync: Callable[[], object] | None = None, units: Mapping[str, float] | None = None, fingerprint: str = ""
    ) -> Iterator[Window]:
        if self._test is None:
            with FixtureTest(self._item) as self._test:  # all of a test's windows are one of its calls
                pass
        window, recorder = Window(self._item, self._test, units or {}), self._test.recorder
        if recorder is None:
            yield window
            return
        from pytest_energybench.measure import windows

        with recorder.window(measured := windows.Window(sync, lambda: window.units, fingerprint)):
            yield window
        window._record = measured.record


def offered(request: pytest.FixtureRequest, fixture: Result) -> Result:
    """The fixture's value. A unittest.TestCase takes no arguments, and gets it as an attribute of the same name."""
    request.addfinalizer(request.node.stash.setdefault(CALLS, []).clear)  # the test may be run again
    if isinstance(request.instance, getattr(sys.modules.get("unittest"), "TestCase", ())):
        setattr(request.instance, str(request.fixturename), fixture)
    return fixture


class StockTests:
    """With --energybench-all: measures what a test hands to pytest-benchmark's own fixture."""

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        value = yield
        if request.fixturename == "benchmark" and benchmark_compat.is_stock_fixture(value):
            benchmark_compat.follow_timing(value, functools.partial(_measure_stock_call, request.node, value))
        return value


def _measure_stock_call(
    item: pytest.Item, benchmark: Any, timed: FirstCall | None, /, *arguments: Any, **keywords: Any
) -> bool:
    """Measure what the stock fixture has timed, and say whether that was done.

    A test that has asked for a fixture of ours keeps its one record for that.
    """
    __tracebackhide__ = True
    if BENCHMARK in item.stash or RECORDERS not in item.stash:
        return False
    item.stash[BENCHMARK], item.stash[CALLS] = benchmark, []
    try:
        EnergyBench(benchmark.extra_info, item, timed).pedantic(*arguments, **keywords)
    except Exception as error:
        error.add_note(_CALLED_AGAIN)
        raise
    return True
