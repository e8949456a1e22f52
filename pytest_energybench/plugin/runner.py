"""The hooks around each energy test, in the process that runs it."""

from __future__ import annotations

import contextlib
import functools
import gc
import operator
import os
import sys
from collections.abc import Generator, Iterator

import pytest

from pytest_energybench import device, garbage
from pytest_energybench.errors import EnergybenchError
from pytest_energybench.gate.expectation import GateError
from pytest_energybench.gate.gated_bench import GatedBench
from pytest_energybench.gate.policy import accept_flag
from pytest_energybench.gate.verdicts import judge
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.meters.lock import SensorLocks
from pytest_energybench.plugin import benchmark_compat, options
from pytest_energybench.plugin.collect.data_module import DataModule
from pytest_energybench.plugin.collect.selection import is_energy_test
from pytest_energybench.plugin.fixtures import BENCH, BENCHMARK
from pytest_energybench.plugin.gate import Gate
from pytest_energybench.plugin.isolation import CudaFaults
from pytest_energybench.plugin.messages import Attachment
from pytest_energybench.plugin.problem_item import GATE, ProblemItem
from pytest_energybench.plugin.settings import Settings
from pytest_energybench.reports.ticker import ticking
from pytest_energybench.results.record import Record
from pytest_energybench.results.runs import KEY

WHY_NO_FORK = "as a fork can use neither its parent's CUDA nor its sensors. With -n1, tests go on after a crash."
_PROBLEM: pytest.StashKey[str | None] = pytest.StashKey()


class InconclusiveWarning(pytest.PytestWarning):
    """The gate compared a test and could not tell."""


class Runner:
    def __init__(self, config: pytest.Config, settings: Settings, meters: MeterPool | None, gate: Gate) -> None:
        self._config, self._settings, self._meters, self._gate = config, settings, meters, gate
        self._locks = SensorLocks(on_wait=functools.partial(say, config))
        self._is_worker, self._pid = hasattr(config, "workerinput"), os.getpid()
        self._cuda_faults = CudaFaults(self._is_worker)
        self._skipped_modules: list[pytest.CollectReport] = []
        self._is_in_call = self._has_failed_subtest = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        yield
        if not self._meters:
            return
        self._gate.note_collection()
        ours = [item for item in items if is_energy_test(item)]
        if not any("benchmark" in getattr(item, "fixturenames", ()) for item in set(items) - set(ours)):
            benchmark_compat.Session(self._config).hush_xdist_warning()
        try:
            problems = self._gate.problems(ours)
        except EnergybenchError as error:
            problems = [str(error)]
        if problems:
            items[:] = [item for item in items if not is_energy_test(item)]
            self._config.hook.pytest_deselected(items=ours)
        if problems := problems or list(self._lost_modules()):
            items.insert(0, ProblemItem.of(session, GATE, "\n".join(problems)))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """A module that skips as a whole, as by importorskip, has no items that could fail."""
        if report.skipped:
            self._skipped_modules.append(report)

    def _lost_modules(self) -> Iterator[str]:
        for report in self._skipped_modules:
            if lost := self._gate.gated(
                operator.methodcaller("startswith", (f"{report.nodeid}::", f"{report.nodeid}/"))
            ):
                yield f"{report.nodeid} has {len(lost)} gated tests: {_now_skips(report)}"

    # Outermost, so that set-up and checks wait for the sensor too, and no time-out counts the wait.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._locks.release)  # any test may get a fixture of ours as it runs
            if not is_energy_test(item):
                return (yield)
            cleanup.callback(self._free_memory)
            if self._meters:
                with contextlib.suppress(EnergybenchError):  # taking it again to measure fails the test, with the cause
                    self._locks.hold(self._meters.likely_sensors(self._settings.cuda_index))
            if not self._is_worker and not self._config.getoption("usepdb", False):
                cleanup.enter_context(ticking())
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        with _without_traceback(item), self._naming_cuda_faults(item):
            item.stash[_PROBLEM] = item.problem if isinstance(item, ProblemItem) and item.nodeid == GATE else None
            if self._meters and is_energy_test(item) and os.getpid() != self._pid:
                raise EnergybenchError(f"this test cannot be measured in a forked process, {WHY_NO_FORK}")
            if BENCHMARK in item.stash:  # the test has run before, as a follower's may
                del item.stash[BENCHMARK]
            if self._meters:
                item.stash[BENCH] = self._gate.bench_for(item, self._meters, self._locks, self._settings.limits)
                item.stash[BENCH].profiler = self._settings.operators if self._gate.wants_operators else None
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        with _without_traceback(item):
            self._is_in_call, self._has_failed_subtest = True, False
            try:
                with self._naming_cuda_faults(item):
                    yield
            finally:
                self._is_in_call = False
            if gated := item.stash.get(BENCH, None):
                _enforce(gated, item, self._gate.has_limits(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        with _without_traceback(item), self._naming_cuda_faults(item):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._is_in_call:  # a subtest's, after which the test goes on
            self._has_failed_subtest |= report.failed
            return report
        self._cuda_faults.before_sending(report)
        gated, sent = item.stash.get(BENCH, None), Attachment()
        if report.skipped and gated and gated.is_missed():
            _fail_the_skip(item, report)
        if report.failed:
            sent.problem = item.stash.get(_PROBLEM, None)
        if report.skipped and isinstance(report.longrepr, tuple) and isinstance(item.parent, DataModule):
            sent.skip_reason = report.longrepr[2].removeprefix("Skipped: ")  # it is often a misspelt name
        if gated and gated.record and call.when == "call":
            record = gated.record.replaced(outcome="failed" if self._has_failed_subtest else report.outcome)
            sent.row = benchmark_compat.make_row(
                item, item.stash[BENCHMARK], gated.bench.seconds_per_call, gated.bench.calls_per_round
            )
            sent.row["extra_info"][KEY] = record.to_json()
        elif gated and not gated.record and (report.skipped or (call.when == "call" and report.passed)):
            sent.has_no_figure = is_energy_test(item) or bool(gated.expected.results)
            sent.was_only_timed = report.passed and not is_energy_test(item) and _was_timed(item)
        if sent != Attachment() or (gated and report.failed and (is_energy_test(item) or gated.expected.results)):
            sent.attach_to(report)
        if gated and call.when == "teardown":
            del item.stash[BENCH]
        if call.excinfo and is_energy_test(item) and not self._config.getoption("usepdb", False):
            # A failure or a skip outlives its test, and with its tensors the next one would run out of memory.
            garbage.release_frames(call.excinfo.value)
            if device.uuids_in_use():
                gc.collect()
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self) -> None:
        self._cuda_faults.after_test()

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
        gated = item.stash.get(BENCH, None)
        if isinstance(error, GateError) and not (gated and gated.record):
            item.stash[_PROBLEM] = f"{item.nodeid}: {error}"
        raise pytest.fail.Exception(str(error), pytrace=False) from None


def _with_unheeded_options(record: Record, config: pytest.Config) -> Record:
    asked = [options.flag(name) for name in ("launch", "cache") if options.single(config, name)]
    if asked and record.subject.kind == "function":
        return record.with_notes(
            f"only kernels heed {' and '.join(asked)}, and this test's work is called as it is. "
            "energybench.kernel gives it a CUDA graph and a cold cache."
        )
    return record


def _was_timed(item: pytest.Item) -> bool:
    return benchmark_compat.was_timed((getattr(item, "funcargs", None) or {}).get("benchmark"))


def _enforce(gated: GatedBench, item: pytest.Item, has_limits: bool) -> None:
    if gated.record is None:
        how = " with --energybench-all" * (_was_timed(item) and not is_energy_test(item))
        if gated.is_missed():
            raise GateError(
                f"it is in the baseline, but measured nothing. Measure it{how}, or pass {accept_flag(item.nodeid)}."
            )
        if has_limits and not gated.expected.policy.accepts(item.nodeid):
            other_way = f" Or measure it{how}." if how else ""
            raise GateError(
                "its energybench mark checked nothing, as it measured no energy. Call the `energybench` fixture or "
                f"open a window of `energy_meter`, or move the mark to the tests that do.{other_way}"
            )
        return
    if not (evidence := gated.gather_evidence(_with_unheeded_options(gated.record, item.config))):
        return
    verdict = judge(item.nodeid, evidence, gated.expected.policy)
    record = gated.record = evidence.record.replaced(verdict=verdict)
    for name, metric in () if record.faults else record.metrics.items():
        mark = " (estimated)" * record.is_estimate(metric.unit)
        item.user_properties.append((name, f"{metric.value:.6g} {metric.unit}{mark}"))
    if verdict is None:
        return
    item.user_properties.append(("energy_verdict", verdict.status))
    if verdict.failed:
        raise GateError("\n".join([f"{verdict.status}: {verdict.reason}", *verdict.explanation]))
    if verdict.status == "inconclusive" and not verdict.accepted:
        item.warn(InconclusiveWarning(f"inconclusive: {verdict.reason}"))


def _now_skips(report: pytest.TestReport | pytest.CollectReport) -> str:
    why = report.longrepr[2] if isinstance(report.longrepr, tuple) else "an expected failure"
    way_out = f"Run it, or pass {accept_flag(report.nodeid)}."
    return f"it is in the baseline but now skips ({why}), so it was not compared. {way_out}"


def _fail_the_skip(item: pytest.Item, report: pytest.TestReport) -> None:
    problem = _now_skips(report)
    vars(report).pop("wasxfail", None)
    report.outcome, report.longrepr = "failed", problem
    item.stash[_PROBLEM] = f"{item.nodeid}: {problem}"
