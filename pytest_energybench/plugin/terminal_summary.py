"""Our part of pytest's closing output, in which a failure of the gate is told once."""

from __future__ import annotations

import collections
import contextlib
import copy
from collections.abc import Callable, Generator, Iterator
from typing import Any

import pytest

from pytest_energybench.plugin.gate import InconclusiveWarning
from pytest_energybench.plugin.messages import Attachment
from pytest_energybench.reports import terminal
from pytest_energybench.reports.text import counted, printable
from pytest_energybench.results.runs import Run

_SKIPS_SHOWN = 5


class TerminalSummary:
    def __init__(self, config: pytest.Config, run: Callable[[], Run], messages: list[str]) -> None:
        """`messages` are further lines, which the session adds to until it ends."""
        self._config, self._run, self._messages = config, run, messages
        self._is_verbose = config.get_verbosity() > 0
        self._only_timed: set[str] = set()
        self._why_measured: dict[str, str] = {}
        self._skips: collections.Counter[str] = collections.Counter()
        self._told: list[pytest.TestReport] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not (report.passed or report.failed or report.skipped) or (sent := Attachment.of(report)) is None:
            return
        if sent.why_measured:
            self._why_measured[report.nodeid] = sent.why_measured
        if sent.skip_reason is not None:
            self._skips[sent.skip_reason] += 1
        if sent.was_only_timed:
            self._only_timed.add(report.nodeid)
        if sent.failed_the_gate and not self._is_verbose:
            self._told.append(report)

    # Around pytest's own sections. Its last line, which counts the failures, comes after this hook.
    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_terminal_summary_around(self, terminalreporter: pytest.TerminalReporter) -> Generator[None, None, None]:
        told = set(map(id, self._told))
        with contextlib.ExitStack() as hidden:
            for outcome in ("failed", "error"):
                hidden.enter_context(_hiding(terminalreporter.stats, outcome, lambda report: id(report) in told))
            if not self._is_verbose:
                hidden.enter_context(_hiding(terminalreporter.stats, "warnings", _is_inconclusive))
            return (yield)

    # After pytest-benchmark's table, which is long and wide, and whose own gate raises from this hook.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None, None, None]:
        try:
            yield
        finally:
            self._write(terminalreporter)
            for report in map(copy.copy, self._told):  # for the short summary, which then gives only their ids
                report.longrepr = None
                terminalreporter.stats.setdefault("failed" if report.when == "call" else "error", []).append(report)

    def _write(self, terminalreporter: pytest.TerminalReporter) -> None:
        run, writer = self._run(), self._config.get_terminal_writer()
        if run.records or run.problems or run.unmeasured or run.unaffected:
            terminalreporter.currentfspath = None  # pytest has ended its line of dots, and would end it again
            terminalreporter.section("energy")
            for line in terminal.render(run, writer.fullwidth, writer.hasmarkup, self._is_verbose):
                terminalreporter.write_line(line)
            for nodeid, reason in self._why_measured.items() if self._is_verbose else ():
                terminalreporter.write_line(printable(f"{nodeid} is affected: {reason}."))
        skips = [] if terminalreporter.hasopt("s") else self._skips.most_common()
        for reason, number in skips[:_SKIPS_SHOWN]:
            terminalreporter.write_line(f"energybench: {number} skipped: {printable(reason)}")
        if skips[_SKIPS_SHOWN:]:
            terminalreporter.write_line("energybench: more skipped for other reasons, which -rs lists")
        if self._only_timed:
            terminalreporter.write_line(
                f"energybench: {counted(len(self._only_timed), 'test')} of the stock `benchmark` fixture, not measured "
                "for energy. Add --energybench-all."
            )
        for message in (one for one in self._messages if one not in run.problems):
            terminalreporter.write_line(f"energybench: {message}")


def _is_inconclusive(warning: Any) -> bool:
    return f": {InconclusiveWarning.__name__}: " in warning.message


@contextlib.contextmanager
def _hiding(stats: dict[str, list[Any]], key: str, is_hidden: Callable[[Any], bool]) -> Iterator[None]:
    """Keep some of pytest's reports out of its sections, and then give them back."""
    if key not in stats:
        yield
        return
    whole = stats[key]
    stats[key] = [one for one in whole if not is_hidden(one)]
    try:
        yield
    finally:
        stats[key] = whole
