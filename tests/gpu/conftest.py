"""Writes what the card shows to one file, after every test, so that a run that is cut short loses one at most."""

import json
import os
from pathlib import Path

import pytest
from validate import FILE_NAME, FILE_VARIABLE

from pytest_energybench.system.writing import write_whole

FINDINGS = {}


@pytest.fixture
def findings():
    """What a test puts here goes into the file."""
    return FINDINGS


def findings_path(config):
    return Path(os.environ.get(FILE_VARIABLE) or config.rootpath / FILE_NAME)


def pytest_collection_modifyitems(config, items):
    """Start from what validate.py left in the file: the host, and when it resumes, the tests that are done."""
    if FILE_VARIABLE in os.environ:
        FINDINGS.update(json.loads(findings_path(config).read_text()))
        passed = {nodeid for nodeid, result in FINDINGS.get("tests", {}).items() if result["outcome"] == "passed"}
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if item.get_closest_marker("gpu") and (report.when == "call" or report.failed):
        result = {"outcome": report.outcome, "seconds": report.duration, "why": report.longreprtext}
        FINDINGS.setdefault("tests", {})[item.nodeid] = result
        write_whole(findings_path(item.config), json.dumps(FINDINGS))
    return report


def pytest_terminal_summary(terminalreporter, config):
    if FINDINGS:
        terminalreporter.write_line(f"What the card showed is in {findings_path(config)}.")
