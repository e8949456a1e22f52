"""The hooks around each energy test, in the process that runs it."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import pytest

from pytest_energybench.errors import SHAREABLE_CAUSE, EnergybenchError, LoggedError
from pytest_energybench.gate.expectation import GateError
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.meters.lock import SensorLocks
from pytest_energybench.options import Options
from pytest_energybench.plugin import benchmark_compat
from pytest_energybench.plugin.benchmark_compat import BenchmarkRow
from pytest_energybench.plugin.data_tests import DataModule, collected_item
from pytest_energybench.plugin.fixtures import BENCHMARK
from pytest_energybench.plugin.gate import Gate, now_skips
from pytest_energybench.plugin.measured_call import IS_IN_CALL, RECORDERS
from pytest_energybench.plugin.messages import WHY_MEASURED, Attachment, cause_of, shareable_line
from pytest_energybench.plugin.problem_item import GATE, ProblemItem
from pytest_energybench.plugin.recorder import Recorder, Recorders
from pytest_energybench.plugin.selection import is_energy_test, was_only_timed
from pytest_energybench.reports import ticker
from pytest_energybench.results.runs import KEY, failed_its_gate
from pytest_energybench.system import device, garbage

if TYPE_CHECKING:
    from pytest_energybench.plugin.ranks import Ranks

WHY_NO_FORK = "as a fork can use neither its parent's CUDA nor its sensors. With -n1, tests go on after a crash."
_PROBLEM: pytest.StashKey[str | None] = pytest.StashKey()
_FAILURE: pytest.StashKey[Attachment] = pytest.StashKey()
"""What the exception that failed a test adds to its report."""


class RecorderSource(Protocol):
    """The gate, or in a paired run's other processes, what serves the head."""

    def recorder_for(
        self, item: pytest.Item, call: str | None, meters: MeterPool, locks: SensorLocks
    ) -> Recorder[Any] | None: ...


class Runner:
    def __init__(
        self,
        config: pytest.Config,
        options: Options,
        meters: MeterPool | None,
        recorders: RecorderSource,
        ranks: Ranks | None = None,
    ) -> None:
        self._ranks = ranks
        self._config, self._options, self._meters, self._recorders = config, options, meters, recorders
        self._gate = recorders if isinstance(recorders, Gate) else None
        self._locks = SensorLocks(on_wait=functools.partial(say, config))
        self._is_worker, self._pid = hasattr(config, "workerinput"), os.getpid()
        self._cuda_faults = CudaFaults(self._is_worker)
        self._has_failed_subtest = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        yield
        if not self._meters or not self._gate:
            return
        ours = [item for item in items if is_energy_test(item)]
        if not any("benchmark" in getattr(item, "fixturenames", ()) for item in set(items) - set(ours)):
            benchmark_compat.Session(self._config).hush_xdist_warning()
        if problems := self._gate.problems_before_running(ours):
            items[:] = [item for item in items if not is_energy_test(item)]
            self._config.hook.pytest_deselected(items=ours)
        if problems := problems or list(self._gate.lost_modules()):
            items.insert(0, ProblemItem.of(session, GATE, "\n".join(problems)))

    # Outermost, so that set-up and checks wait for the sensor too, and no time-out counts the wait.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._locks.release)  # any test may get a fixture of ours as it runs
            if not is_energy_test(item):
                return (yield)
            cleanup.callback(self._free_memory)
            if self._meters and (not self._ranks or self._ranks.is_leader):  # whose locks are every rank's
                with contextlib.suppress(EnergybenchError):  # taking it again to measure fails the test, with the cause
                    self._locks.hold(self._meters.likely_sensors(self._options.cuda_index))
            if not self._config.getoption("usepdb", False):
                cleanup.enter_context(self._showing_progress(item))
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        with _without_traceback(item), self._naming_cuda_faults(item):
            item.stash[_PROBLEM] = item.problem if isinstance(item, ProblemItem) and item.nodeid == GATE else None
            item.stash[_FAILURE] = Attachment()
            if self._meters and is_energy_test(item) and os.getpid() != self._pid:
                raise EnergybenchError(f"this test cannot be measured in a forked process, {WHY_NO_FORK}")
            if BENCHMARK in item.stash:  # the test has run before, as it may in a paired run
                del item.stash[BENCHMARK]
            if meters := self._meters:
                item.stash[RECORDERS] = Recorders(functools.partial(self._recorder_for, item, meters))
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        with _without_traceback(item):
            item.stash[IS_IN_CALL], self._has_failed_subtest = True, False
            try:
                with self._naming_cuda_faults(item):
                    yield
            finally:
                item.stash[IS_IN_CALL] = False
            if _has_failed_in_unittest(item):
                return
            if self._gate and (recorders := item.stash.get(RECORDERS, None)):
                self._gate.enforce(item, recorders)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        with _without_traceback(item), self._naming_cuda_faults(item):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if item.stash.get(IS_IN_CALL, False):  # a subtest's, after which the test goes on
            self._has_failed_subtest |= report.failed
            return report
        self._cuda_faults.before_sending(report)
        if recorders := item.stash.get(RECORDERS, None):
            self._attach(item, recorders, report)
            if call.when == "teardown":
                del item.stash[RECORDERS]
        elif (sent := _attachment(item, report, is_ours=False)) != Attachment():
            sent.attach_to(report)
        if call.excinfo and is_energy_test(item) and not self._config.getoption("usepdb", False):
            # A failure or a skip outlives its test, and with its tensors the next one would run out of memory.
            garbage.release_frames(call.excinfo.value)
            if device.uuids_in_use():
                gc.collect()
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self) -> None:
        self._cuda_faults.after_test()

    def _showing_progress(self, item: pytest.Item) -> contextlib.AbstractContextManager[None]:
        if sys.stdout.isatty() and not self._is_worker:
            return ticker.in_place(sys.stdout)
        if (ours := collected_item(item)) and ours.spec.config is not None:  # a model's pass may take hours
            return ticker.in_lines(sys.stderr if self._is_worker else sys.stdout, item.nodeid)
        return contextlib.nullcontext()

    def _recorder_for(self, item: pytest.Item, meters: MeterPool, call: str | None) -> Recorder[Any] | None:
        recorder = self._recorders.recorder_for(item, call, meters, self._locks)
        return self._ranks.in_step(recorder) if recorder and self._ranks else recorder

    def _attach(self, item: pytest.Item, recorders: Recorders, report: pytest.TestReport) -> None:
        first, measured = recorders.first, recorders.measured()
        if item.stash.get(WHY_MEASURED, None) == "":
            Attachment(why_measured="").attach_to(report)
            return
        if report.skipped and self._gate and first and first.measurer.is_missed():
            _fail_the_skip(item, report)
        is_expected = is_energy_test(item) or bool(first and first.expected.results)
        sent = _attachment(item, report, is_ours=is_expected or bool(measured) or isinstance(item, ProblemItem))
        if measured and report.when == "call":
            sent.rows = _rows(item, measured, "failed" if self._has_failed_subtest else report.outcome)
        elif not measured and (report.skipped or (report.when == "call" and report.passed)):
            sent.has_no_figure, sent.was_only_timed = is_expected, report.passed and was_only_timed(item)
        if sent != Attachment():
            sent.attach_to(report)

    def _free_memory(self) -> None:
        if not self._cuda_faults.found:
            device.free_memory()

    @contextlib.contextmanager
    def _naming_cuda_faults(self, item: pytest.Item) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            with self._cuda_faults.blamed_on(item):
                yield
        except RuntimeError as error:
            if self._meters and self._meters.choice.pinned and "invalid device ordinal" in str(error):
                error.add_note("An xdist worker is pinned to one GPU. Run tests that span several without -n.")
            raise


class CudaFaults:
    """An illegal access leaves CUDA unusable for the rest of the process. This blames the test that made it."""

    def __init__(self, is_worker: bool) -> None:
        self._is_worker = is_worker
        self.found = False

    @contextlib.contextmanager
    def blamed_on(self, item: pytest.Item) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        finally:
            if not self.found and (cause := device.context_error()):
                raise self._blame(item, cause)

    def after_test(self) -> None:
        if self.found and self._is_worker:
            os._exit(1)  # before xdist hears that the test is over, so that it blames this one and not the next

    def before_sending(self, report: pytest.TestReport) -> None:
        if self.found and self._is_worker:
            if report.when == "teardown" and report.passed:
                os._exit(1)  # the controller makes xdist's report of the crash stand for this one
            report.energybench_cuda_fault = True  # type: ignore[attr-defined]

    def _blame(self, item: pytest.Item, cause: str) -> EnergybenchError:
        self.found, way_on = True, "Its worker is replaced."
        if not self._is_worker:
            way_on = f"To go on, add --deselect '{item.nodeid}', or -n 1 to have the process replaced."
            item.session.shouldfail = f"the CUDA context is poisoned. {way_on}"
        return EnergybenchError(
            f"this test poisoned the CUDA context, so its process can run no more: {cause}. {way_on}"
        )


def _attachment(item: pytest.Item, report: pytest.TestReport, is_ours: bool) -> Attachment:
    """`is_ours` is whether a failure of this test belongs in the energy report."""
    sent = Attachment()
    if report.failed:  # taken out, as a failure of a later phase has its own
        sent, item.stash[_FAILURE] = item.stash.get(_FAILURE, sent), Attachment()
        sent.problem = item.stash.get(_PROBLEM, None)
        sent.failed_the_gate |= item.nodeid == GATE
        if is_ours and not (sent.failed_the_gate or sent.cause):
            sent.cause = cause_of(report)
    sent.why_measured = item.stash.get(WHY_MEASURED, None) if report.when == "setup" else None
    if report.skipped and isinstance(report.longrepr, tuple) and isinstance(item.parent, DataModule):
        sent.skip_reason = cause_of(report)  # it is often a misspelt name
    return sent


def _rows(item: pytest.Item, measured: Mapping[str | None, Recorder[Any]], outcome: str) -> list[BenchmarkRow]:
    """A call that the gate passed is not failed by another that it did not."""
    records = {call: recorder.record for call, recorder in measured.items() if recorder.record}
    is_gates_failure, rows = any(map(failed_its_gate, records.values())), []
    for call, record in records.items():
        bench = measured[call].bench
        row = benchmark_compat.make_row(
            item, call, item.stash[BENCHMARK], bench.seconds_per_call, bench.calls_per_round
        )
        own_outcome = "passed" if is_gates_failure and not failed_its_gate(record) else outcome
        row["extra_info"][KEY] = record.replaced(outcome=own_outcome, call=measured[call].name).to_json()
        rows.append(row)
    return rows


def say(config: pytest.Config, text: str) -> None:
    """Show a line at once, from a worker too."""
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if terminal and not hasattr(config, "workerinput"):
        terminal.write_line(f"energybench: {text}")
        terminal.flush()
    else:
        print(f"energybench: {text}\n", end="", file=sys.stderr, flush=True)  # in one write, as workers share it


@contextlib.contextmanager
def _without_traceback(item: pytest.Item) -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except EnergybenchError as error:
        if isinstance(error, GateError):
            item.stash[_PROBLEM] = f"{item.nodeid}: {error.problem}" if error.problem else None
            item.stash[_FAILURE] = Attachment(failed_the_gate=True)
        elif isinstance(error, LoggedError):
            item.stash[_FAILURE] = Attachment(cause=error.cause, log=error.log)
        else:
            _keep_shareable_cause(item, error)
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    except Exception as error:
        _keep_shareable_cause(item, error)
        raise


def _keep_shareable_cause(item: pytest.Item, error: Exception) -> None:
    if cause := vars(error).get(SHAREABLE_CAUSE):
        item.stash[_FAILURE] = Attachment(cause=shareable_line(cause))


def _has_failed_in_unittest(item: pytest.Item) -> bool:
    """Whether a TestCase's method raised, which pytest keeps for the report. An error of ours is raised here."""
    __tracebackhide__ = True
    caught = getattr(item, "_excinfo", None) or []
    if caught and isinstance(caught[0].value, EnergybenchError):
        raise caught.pop(0).value
    return bool(caught)


def fail(report: pytest.TestReport, problem: str) -> None:
    """Make a failure of a test that passed, skipped or failed as expected."""
    vars(report).pop("wasxfail", None)
    report.outcome, report.longrepr = "failed", problem


def _fail_the_skip(item: pytest.Item, report: pytest.TestReport) -> None:
    fail(report, problem := now_skips(report))
    item.stash[_PROBLEM], item.stash[_FAILURE] = f"{item.nodeid}: {problem}", Attachment(failed_the_gate=True)
