"""The plugin's part in `energybench bisect`: it describes the user's run, or leads a comparison of two commits."""

from __future__ import annotations

import pickle
from pathlib import Path

import pytest

from pytest_energybench.options import Options
from pytest_energybench.paired.two_commits import CAUSE_FILE, RUN_FILE, Description, Plan
from pytest_energybench.plugin.messages import cause_of
from pytest_energybench.plugin.paired_baseline import command_of, files_named_by
from pytest_energybench.plugin.selection import is_energy_test
from pytest_energybench.plugin.serving_side import switch_off_reporting
from pytest_energybench.reports.text import printable


def take_part(config: pytest.Config, file: Path) -> None:
    """Called before any plugin is configured."""
    switch_off_reporting(config)
    if file.exists():
        config.pluginmanager.register(Leader(config, file), "energybench-leader")


class Describer:
    def __init__(self, options: Options, file: Path) -> None:
        self._options, self._file = options, file

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        named = files_named_by(session.items, self._options)
        self._file.write_bytes(
            pickle.dumps(Description(self._options, command_of(session.config, self._options), named))
        )


class Leader:
    def __init__(self, config: pytest.Config, file: Path) -> None:
        self.plan: Plan = pickle.loads(file.read_bytes())
        config.option.benchmark_json = file.with_name(RUN_FILE)
        self._cause = file.with_name(CAUSE_FILE)

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if not report.passed and not self._cause.exists():
            self._cause.write_text(printable(f"{report.nodeid}: {cause_of(report)}"))

    pytest_collectreport = pytest_runtest_logreport

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        wanted = [one for one in items if is_energy_test(one) and self.plan.only in (None, one.nodeid)]
        config.hook.pytest_deselected(items=list(set(items) - set(wanted)))
        items[:] = wanted
