"""Watches the collection, to tell a test that was left out of this run from one that is gone.

It compares what was found with what is run, and so knows no filter by name: any plugin's shards and flags count.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import os
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

import pytest

from pytest_energybench.plugin import benchmark_compat
from pytest_energybench.plugin.data_tests import collected_item
from pytest_energybench.plugin.fixtures import BENCHMARK
from pytest_energybench.plugin.messages import LEFT_OUT
from pytest_energybench.plugin.options import read_options
from pytest_energybench.results.parameters import parameters_hash
from pytest_energybench.results.scope import EVERYTHING, Scope


def is_energy_test(item: pytest.Item) -> bool:
    names = getattr(item, "fixturenames", ())
    if BENCHMARK in item.stash or "energybench" in names or "energy_meter" in names:
        return True
    return "benchmark" in names and read_options(item.config).all


def was_only_timed(item: pytest.Item) -> bool:
    """Whether it called pytest-benchmark's own fixture, and is no energy test."""
    benchmark = (getattr(item, "funcargs", None) or {}).get("benchmark")
    return benchmark_compat.was_timed(benchmark) and not is_energy_test(item)


def will_measure(item: pytest.Item) -> bool:
    """Whether it is an energy test, and is not marked to skip."""
    return is_energy_test(item) and not item.get_closest_marker("skip")


def may_measure(item: pytest.Item) -> bool:
    """Whether it is an energy test, or could become one through `request.getfixturevalue`."""
    if is_energy_test(item):
        return True
    has_request = isinstance(item, pytest.Function) and "request" in item.fixturenames
    return has_request and "request" in inspect.signature(item.function).parameters  # type: ignore[attr-defined]


def make_up_of(item: pytest.Item) -> str | None:
    """A hash of what pytest and the item's file put into a test, beside its code. None if its kind cannot say."""
    definitions = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    fixtures = [(name, [one.baseid for one in each]) for name, each in definitions.items()]
    if (content := ours.kind.content_of(ours.spec.job) if (ours := collected_item(item)) else ()) is None:
        return None
    return hashlib.sha256(ascii([fixtures, content]).replace(str(item.config.rootpath), "").encode()).hexdigest()


class Selection:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.found: list[pytest.Item] = []
        """Every test that was collected, selected or not."""
        self._left_out: set[str] = set()
        self._opened: set[str] = set()
        """The files and classes whose tests were all found."""

    @functools.cached_property
    def parameters(self) -> dict[str, str]:
        """By test id, the hash of the parameters behind a positional one. Ask before a test can change its own."""
        items = (item for item in filter(may_measure, self.found) if hasattr(item, "callspec"))
        hashes = {item.nodeid: parameters_hash(item.nodeid, item.callspec.params) for item in items}
        return {nodeid: found for nodeid, found in hashes.items() if found}

    @functools.cached_property
    def all_parameters(self) -> set[str]:
        return set(self.parameters.values())

    def scope(self) -> Scope:
        config = self._config
        paths = {self._id_of(config.invocation_params.dir / path) for path in config.args}
        is_whole = config.args_source == pytest.Config.ArgsSource.TESTPATHS or EVERYTHING in paths
        # --lf does not open the files that had no failure, and tells no hook so.
        left_out = {EVERYTHING} if config.getoption("lf", False) else self._left_out
        return Scope(paths=[] if is_whole else sorted(paths), left_out=sorted(left_out))

    def gone(self, nodeids: Iterable[str]) -> set[str]:
        """Those of these tests that no longer exist, as far as the collection shows."""
        found, scope = {item.nodeid for item in self.found}, self.scope()

        def was_looked_for(nodeid: str) -> bool:
            return scope.covers(nodeid) or nodeid.partition("[")[0].rpartition("::")[0] in self._opened

        return {one for one in nodeids if one not in found and (was_looked_for(one) or self.has_no_file(one))}

    def has_no_file(self, nodeid: str) -> bool:
        return not (self._config.rootpath / nodeid.partition("::")[0]).exists()

    @pytest.hookimpl(wrapper=True)
    def pytest_ignore_collect(self, collection_path: Path) -> Generator[None, bool | None, bool | None]:
        is_ignored = yield
        if is_ignored and not collection_path.name.startswith((".", "__pycache__")):
            self._left_out.add(self._id_of(collection_path))
        return is_ignored

    # Innermost, to see the tests before another plugin filters them.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        self.found += (node for node in report.result if isinstance(node, pytest.Item))
        if report.passed:
            self._opened.add(report.nodeid)
        elif report.failed:
            self._left_out.add(report.nodeid or EVERYTHING)
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        chosen = {item.nodeid for item in session.items}
        self._left_out.update(item.nodeid for item in self.found if item.nodeid not in chosen and may_measure(item))
        getattr(self._config, "workeroutput", {})[LEFT_OUT] = list(self._left_out)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._left_out.update(getattr(node, "workeroutput", {}).get(LEFT_OUT, ()))

    def _id_of(self, path: Path) -> str:
        return os.path.relpath(path, self._config.rootpath)
