"""The plugin in a paired run's other processes: it runs the tests that the head sends, and judges nothing."""

from __future__ import annotations

import contextlib
import functools
import gc
import json
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_energybench.gate.attempts import Alone
from pytest_energybench.gate.baseline import Baseline
from pytest_energybench.gate.expectation import Expectation
from pytest_energybench.gate.policy import Policy
from pytest_energybench.measure.bench import Bench
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.task import EarlierLoad
from pytest_energybench.meters.lock import SensorLocks
from pytest_energybench.options import Options
from pytest_energybench.paired.autotuning import Autotuners
from pytest_energybench.paired.messages import (
    Finished,
    ListedTest,
    Listing,
    Release,
    RunTest,
)
from pytest_energybench.paired.remote_turns import ServedTurns
from pytest_energybench.plugin.measured_call import CALLS, RECORDERS
from pytest_energybench.plugin.messages import Attachment, cause_of
from pytest_energybench.plugin.recorder import Recorder
from pytest_energybench.plugin.selection import Selection, make_up_of, may_measure, will_measure
from pytest_energybench.results.record import MeterInfo
from pytest_energybench.results.runs import KEY
from pytest_energybench.results.scope import call_id
from pytest_energybench.system import device, janitor
from pytest_energybench.system.processes import module_files, pipes_to_parent

STORING: dict[str, object] = {
    **dict.fromkeys(["benchmark_save", "benchmark_autosave", "benchmark_json", "energybench_report"]),
    "benchmark_compare": [],
    "energybench_operators_out": None,
}
"""The options that store or load a run, switched off. One process does that for all."""
# What selects, repeats, distributes or reports tests is the head's business, in pytest and in common plugins.
_SELECTING = {"keyword": "", "markexpr": "", "deselect": None}
_REPORTING: dict[str, object] = {
    **dict.fromkeys(["lf", "failedfirst", "stepwise", "usepdb", "trace", "cacheclear", "looponfail", "reruns"], False),
    **dict.fromkeys(["maxfail", "numprocesses", "xmlpath", "log_file", "htmlpath", "report_log"]),
    **STORING,
    "dist": "no",
    "tx": [],
    "distload": False,
    "no_cov": True,
    "continue_on_collection_errors": True,
    "tbstyle": "line",  # only the error is searched for a file's name, and not the source around it
}
_LONGEST_OUTPUT = 20_000


def take_over(config: pytest.Config) -> None:
    """Switch off what is the head's business. Called before any plugin is configured."""
    switch_off_reporting(config)
    vars(config.option).update(_SELECTING)
    # A test that is named may be new, and the base's file is still worth collecting.
    paths = dict.fromkeys(argument.partition("::")[0] for argument in config.args)
    config.args = [path for path in paths if config.getoption("pyargs") or os.path.exists(path)]


def switch_off_reporting(config: pytest.Config) -> None:
    """Have a process that we started leave nothing where the user's own run would."""
    vars(config.option).update({name: value for name, value in _REPORTING.items() if name in config.option})
    config.option.basetemp = Path(os.environ[janitor.VARIABLE], "tmp")  # the user's own would be emptied


class ServingSide:
    def __init__(self, options: Options, selection: Selection) -> None:
        self._options, self._selection = options, selection
        self._requests, self._responses = pipes_to_parent()
        self._autotuners = Autotuners()
        self._errors: dict[str, str] = {}
        self._request = RunTest("", None)
        self._finished = Finished()
        self._readers: set[str] = set()
        """The tests that read the result of a call which was not measured."""
        self._calls: list[str] = []
        self._has_read_too_much = False

    def recorder_for(
        self, item: pytest.Item, call: str | None, meters: MeterPool, locks: SensorLocks
    ) -> Recorder[Any] | None:
        """Only the call that was asked for is measured, unless the test reads the others' results."""
        unjudged = Expectation(item.nodeid, Policy(), Baseline(), self._selection.parameters.get(item.nodeid))
        request, bench, unjudged = self._request, Bench(meters, locks, self._options.limits), unjudged.of_call(call)
        if call != request.call:
            return Recorder(Alone(unjudged, bench), self._options, False) if item.nodeid in self._readers else None
        measurer: Alone | ServedTurns = Alone(unjudged, bench)
        if request.meter:
            give_up = functools.partial(pytest.skip, "its turns were given up")
            measurer = ServedTurns(
                unjudged, bench, MeterInfo.model_validate_json(request.meter), self._exchange, give_up
            )
        recorder = Recorder(measurer, self._options, request.wants_operators, request.is_repeat)
        recorder.earlier_load = request.load and EarlierLoad(request.load, is_binding=True)
        return recorder

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._errors[report.nodeid] = f"cannot be collected in the base: {cause_of(report).rstrip('.')}"
        elif report.skipped:
            self._errors[report.nodeid] = f"skips in the base: {cause_of(report).rstrip('.')}"

    def pytest_collection_finish(self) -> None:
        tests = {
            item.nodeid: ListedTest(
                self._selection.parameters.get(item.nodeid),
                _has_thresholds(item),
                will_measure(item),
                make_up_of(item) if self._options.affected else None,
            )
            for item in filter(may_measure, self._selection.found)
        }
        self._responses.send(Listing(tests, self._errors, module_files() if self._options.affected else {}))

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in self._selection.found}
        with contextlib.suppress(EOFError):  # the head is done
            while not session.shouldfail:
                request = self._requests.recv()
                self._finished = Finished()
                if isinstance(request, Release):
                    release_everything(session)
                elif request.nodeid in items:
                    self._run(request, items[request.nodeid], items.get(request.next_nodeid))
                self._responses.send(self._finished._replace(is_last=bool(session.shouldfail)))
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, object, object]:
        if call.when == "call" and (recorders := item.stash.get(RECORDERS, None)):
            self._calls, self._has_read_too_much = (
                item.stash.get(CALLS, [])[1:],
                recorders.was_asked_for_a_missing_result,
            )
        if call.excinfo and device.is_out_of_memory(call.excinfo.value):
            self._finished = self._finished._replace(ran_out_of_memory=True)
        return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        sent, wanted = Attachment.of(report), call_id(report.nodeid, self._request.call)
        record = next(
            (row["extra_info"][KEY] for row in (sent.rows if sent else ()) if row["fullname"] == wanted), None
        )
        if record and report.skipped and self._has_read_too_much:  # it came no further, after the call that counts
            self._note(record | {"outcome": "passed"})
        elif report.failed or report.skipped:
            is_marked = report.skipped and report.when == "setup" and not {"skip", "skipif"}.isdisjoint(report.keywords)
            problem = f"it {'fails' if report.failed else 'skips'}: {(sent and sent.cause) or cause_of(report)}"
            self._finished = self._finished._replace(
                record=None,
                problem=problem,
                output=f"{report.longreprtext}\n{report.capstderr}"[-_LONGEST_OUTPUT:],
                log=(sent.log, Path(sent.log).read_text()) if sent and sent.log else None,
                is_marked_to_skip=is_marked,
                has_no_figure_by_design=report.skipped,
            )
        elif record and record["outcome"] == "passed":
            self._note(record)
        elif report.when == "call" and self._request.call and self._request.call not in self._calls:
            self._finished = self._finished._replace(lacks_the_call=True)

    def _note(self, record: dict[str, Any]) -> None:
        faults = " ".join(record["faults"])
        self._finished = Finished(problem=f"it is discredited: {faults}") if faults else Finished(json.dumps(record))

    def _run(self, request: RunTest, item: pytest.Item, next_item: pytest.Item | None) -> None:
        self._request, self._calls, self._has_read_too_much = request, [], False
        self._finished = Finished(problem="it measures nothing.", has_no_figure_by_design=True)
        self._autotuners.adopt(request.autotuned)
        # The next test is only a guess. A parent in its place keeps all fixtures but the test's own.
        is_neighbour = next_item is not None and next_item is not item and next_item.parent is item.parent
        keep_only_for(item.session, item)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=next_item if is_neighbour else item.parent)
        self._finished = self._finished._replace(further_calls=self._calls)
        if self._has_read_too_much and item.nodeid not in self._readers:
            self._readers.add(item.nodeid)
            if not self._finished.record and request.call not in (None, *self._calls):
                self._run(request, item, next_item)

    def _exchange(self, answer: object) -> object:
        try:
            self._responses.send(answer)
            return self._requests.recv()
        except (EOFError, OSError):
            pytest.exit("the head has gone")


def _has_thresholds(item: pytest.Item) -> bool:
    return any(mark.kwargs.get("fail") for mark in item.iter_markers("energybench"))


# A paired run tears fixtures down out of their usual turn, which pytest has no public way to do.
def keep_only_for(session: pytest.Session, item: pytest.Item) -> None:
    """Tear down the fixtures of every module and class that this test is not in."""
    session._setupstate.teardown_exact(item)


def release_everything(session: pytest.Session, running: pytest.Item | None = None) -> None:
    """Tear down every fixture, and free the models and the GPU's memory. Later tests set up their own again."""
    arguments = getattr(running, "funcargs", {})
    arguments.update({name: None for name in arguments if name not in ("request", "benchmark")})
    collection: Any = session.config.pluginmanager.get_plugin("energybench-collect")
    collection.keep_only_for(None)
    session._setupstate.teardown_exact(None)
    gc.collect()
    device.free_memory()
