"""Decides whether CI may run a failed session's tests again: only if every one that failed ran in real time.

A shared host can stall such a test for seconds. Any other gives the same result each time, or has found a fault.
"""

import os
from pathlib import Path

import pytest

CACHE_KEY = "retries"
"""Holds the ids of the failed tests, if they may be run again."""
MARKS = ("real_time", "rig", "gpu", "simulated_cuda")
LOCKS = pytest.StashKey[Path]()
"""On an item: the folder of the sensors' locks, each of which names the process that measured last."""


def ran_in_real_time(item):
    """Whether it is marked so, or measured something on the host's clock."""
    holders = {path.read_text().strip() for path in item.stash[LOCKS].iterdir()} if LOCKS in item.stash else set()
    scripted = {str(os.getpid())} if "scripted_clock" in item.fixturenames else set()
    return any(map(item.get_closest_marker, MARKS)) or bool(holders - scripted)


class Retries:
    def __init__(self):
        self._failed = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        report.ran_in_real_time = report.failed and ran_in_real_time(item)
        return report

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self._failed[report.nodeid] = getattr(report, "ran_in_real_time", False)

    pytest_collectreport = pytest_runtest_logreport

    def pytest_sessionfinish(self, session, exitstatus):
        config, may_retry = session.config, exitstatus == pytest.ExitCode.TESTS_FAILED and all(self._failed.values())
        if may_retry and self._failed and hasattr(config, "cache") and not hasattr(config, "workerinput"):
            config.cache.set(CACHE_KEY, sorted(self._failed))


def pytest_configure(config):
    config.pluginmanager.register(Retries())
