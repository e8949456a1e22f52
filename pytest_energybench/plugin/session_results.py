"""The run's results, in the one process that gathers them: baseline, rows, saving and the reports."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import json
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_energybench.gate.run_comparison import judge_run
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.meters.cpu import cpu_identity
from pytest_energybench.options import Options
from pytest_energybench.plugin import benchmark_compat
from pytest_energybench.plugin.gate import BaselineSource
from pytest_energybench.plugin.messages import Attachment, cause_of
from pytest_energybench.plugin.problem_item import GATE
from pytest_energybench.plugin.saved_baseline import SavedBaseline
from pytest_energybench.plugin.selection import Selection
from pytest_energybench.plugin.terminal_summary import TerminalSummary
from pytest_energybench.reports import files
from pytest_energybench.results import storage
from pytest_energybench.results.outlines import HISTORY_RUNS
from pytest_energybench.results.record import Record
from pytest_energybench.results.runs import KEY, Run
from pytest_energybench.results.scope import split_call
from pytest_energybench.results.storage import save_run
from pytest_energybench.system.writing import write_whole


class SessionResults:
    _benchmarks: benchmark_compat.Session

    def __init__(
        self,
        config: pytest.Config,
        options: Options,
        meters: MeterPool | None,
        source: BaselineSource,
        selection: Selection,
    ) -> None:
        self._config, self._options, self._meters, self._source = config, options, meters, source
        self._selection = selection
        self._run = Run("now", {}, datetime=datetime.datetime.now(datetime.UTC).isoformat(), factors=options.factors)
        self._rows: dict[str, benchmark_compat.BenchmarkRow] = {}
        self._collected: set[str] = set()
        self._reported: set[str] = set()
        self._journal: storage.Journal | None = None
        self._history: list[Path] = []
        self._messages: list[str] = []
        self._faults: list[str] = []
        self.summary = TerminalSummary(config, lambda: self._run, self._messages)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        self._benchmarks = benchmark_compat.Session(self._config)
        if folder := self._benchmarks.folder:
            self._benchmarks.save_with(lambda name, text: self._save(folder, name, text))
            self._recover(folder)
        self._benchmarks.write_json_with(self._write_json)
        self._history = self._benchmarks.saved_runs()[-HISTORY_RUNS:]
        if self._source.is_asked:
            if isinstance(self._source, SavedBaseline):
                self._source.load(self._benchmarks, self._uuids(), self._history, self._run)
            self._run.baseline, self._run.baseline_note = self._source.baseline.name, self._source.baseline.note
            self._messages += filter(None, [self._source.baseline.problem])
        if folder and self._benchmarks.saves and not self._config.getoption("collectonly"):
            header = self._benchmarks.header() | {
                "datetime": self._run.datetime,
                "name": self._benchmarks.save_name or "json",
            }
            try:
                self._journal = storage.Journal(folder, header)
            except OSError as error:
                if self._benchmarks.save_name:
                    raise pytest.UsageError(f"{folder}: {error.strerror}. Pick another --benchmark-storage.") from None

    def pytest_report_header(self) -> list[str]:
        meter, baseline = self._options.meter, self._source.baseline.name
        lines = [f"energybench: meter {meter}, baseline {baseline or 'none'}"] if baseline or meter != "auto" else []
        if self._options.policy.thresholds and not self._source.is_asked:
            lines.append("energybench: the thresholds are not enforced in this run, which lacks --benchmark-compare")
        return lines

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._collected.update(ids)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._collected.update(item.nodeid for item in session.items)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.nodeid and not report.passed:
            (self._run.uncollected if report.failed else self._run.skipped).append(report.nodeid)
            self._run.causes |= {report.nodeid: cause_of(report)} if report.failed else {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reported.add(report.nodeid)
        if not (report.passed or report.failed or report.skipped):  # an attempt that a plugin will run again
            return
        crashed = report.when not in ("setup", "call", "teardown")  # xdist's report for a worker that died
        if (sent := Attachment(cause=cause_of(report)) if crashed else Attachment.of(report)) is None:
            return
        if sent.why_measured == "" and report.when == "setup":
            self._run.unaffected.append(report.nodeid)
        if not (report.failed or sent.rows):
            self._run.skipped += [report.nodeid] if sent.has_no_figure else []
            return
        if sent.problem:
            self._run.problems.append(sent.problem)
        rows = sent.rows or [  # a failure in teardown counts too
            _with_record(row, self._run.records[nodeid].replaced(outcome=report.outcome))
            for nodeid, row in self._rows.items()
            if split_call(nodeid)[0] == report.nodeid
        ]
        self._run.unmeasured += [] if rows or report.nodeid == GATE else [report.nodeid]
        if (cause := sent.cause or sent.problem) and report.nodeid != GATE:
            self._run.causes.setdefault(report.nodeid, cause.removeprefix(f"{report.nodeid}: "))
        for row in rows:
            nodeid = row["fullname"]
            self._rows[nodeid], self._run.records[nodeid] = row, Record.model_validate(row["extra_info"][KEY])
            self._run.note_group(nodeid, row["group"])
            if self._journal:
                with contextlib.suppress(OSError):  # the disk may have room again when the run is saved
                    self._journal.append(row)

    # Around pytest-benchmark's, which saves before it yields.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None, None, None]:
        if not self._config.getoption("collectonly"):
            self._run = self._judged(session, exitstatus)
        run = self._run
        self._benchmarks.add(_with_record(row, run.records[nodeid]) for nodeid, row in self._rows.items())
        self._benchmarks.hide_table_unless_wanted(self._rows)
        if not self._config.getoption("collectonly"):
            self._benchmarks.write_json_without_rows()
        yield
        if self._journal:
            self._journal.close(keep=bool(self._faults))
        if self._options.report:
            run.note_commit(self._benchmarks.commit_info())
            files.write_reports(self._options.report, run, self._history, self._messages.append, self._faults.append)
        if (self._faults or run.problems) and session.exitstatus in (0, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
            self._faults += run.problems if self._config.getoption("no_summary", False) else []
        for line in self._faults:  # here, because --no-summary must not hide why the run failed
            self._say(f"energybench: ERROR: {line}")

    def pytest_benchmark_update_json(self, output_json: dict[str, Any]) -> None:
        output_json[KEY] = self._run.marks()

    def _judged(self, session: pytest.Session, exitstatus: int) -> Run:
        """The run, with what it covered and with the gate's judgement of the whole."""
        unrun = self._collected - self._reported  # as after pytest.exit, or when xdist gives up replacing workers
        stopped = (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
        partial = exitstatus in stopped or bool(session.shouldfail or session.shouldstop or unrun)
        scope, baseline, policy = self._selection.scope(), self._source.baseline, self._options.policy
        scope.left_out += self._run.unaffected  # so that a later gate does not take them for removed
        run = dataclasses.replace(self._run, partial=partial, scope=scope, selection=str(scope))
        if not run.records and not self._config.getoption("energybench_budget"):
            policy = dataclasses.replace(policy, budgets={})  # the ini file's also serve runs with no energy test
        deleted = set(filter(self._selection.has_no_file, baseline.expected)) if scope.paths else set()
        return judge_run(run, baseline if self._source.is_asked else None, policy, deleted)

    def _uuids(self) -> list[str]:
        gpus = self._meters.visible_gpus() if self._meters else []
        return [*(gpu.uuid for gpu in gpus), cpu_identity().uuid]

    def _save(self, folder: Path, name: str, text: str) -> Path | None:
        try:
            path = save_run(folder, name, text)
        except OSError as error:
            self._faults.append(
                f"the run could not be saved in {folder}: {error.strerror}. Earlier runs are intact. "
                "Make room there, and the next run will store what this one's journal holds."
            )
            return None
        self._run.name = path.stem
        return path

    def _write_json(self, path: Path, text: str) -> bool:
        try:
            write_whole(path, text)
        except OSError as error:
            self._faults.append(
                f"--benchmark-json could not write {path}: {error.strerror}. "
                "The next run will store what this one's journal holds."
            )
            return False
        return True

    def _recover(self, folder: Path) -> None:
        with contextlib.suppress(OSError):  # what cannot be stored now stays for a later run
            for header, rows in storage.orphaned_journals(folder):
                latest = list({row["fullname"]: row for row in rows}.values())
                name = header.pop("name")
                document = header | {"benchmarks": list(self._benchmarks.as_saved(latest))}
                text = json.dumps(document | {KEY: Run(name, {}, partial=True).marks()}, indent=4)
                path = save_run(folder, f"{name}_partial", text)
                self._messages.append(f"stored the {len(latest)} results of a run that did not finish, in {path}")

    def _say(self, line: str) -> None:
        if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
            reporter.write_line(line, red=True)


def _with_record(row: benchmark_compat.BenchmarkRow, record: Record) -> benchmark_compat.BenchmarkRow:
    return row | {"extra_info": row["extra_info"] | {KEY: record.to_json()}}
