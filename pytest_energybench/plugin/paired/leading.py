"""The gate of a paired run: it checks the base out, starts its process, and finds each test's counterpart there."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_energybench.against.follower import Follower, FollowerLostError
from pytest_energybench.against.launch import Invocation
from pytest_energybench.against.messages import ListedTest, Listing, RunTest
from pytest_energybench.against.paired_bench import Counterpart, PairedBench, cannot_run_its_own
from pytest_energybench.against.sides import Sides, prepare_sides, shared_flags
from pytest_energybench.errors import EnergybenchError
from pytest_energybench.gate.baseline import Baseline
from pytest_energybench.gate.gated_bench import GatedBench
from pytest_energybench.gate.run_comparison import nothing_shared
from pytest_energybench.janitor import Scratch
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.meters.lock import SensorLocks
from pytest_energybench.plugin import benchmark_compat, options
from pytest_energybench.plugin.collect.selection import Selection
from pytest_energybench.plugin.gate import Gate
from pytest_energybench.plugin.isolation import release_everything
from pytest_energybench.plugin.messages import BASE
from pytest_energybench.plugin.settings import Settings
from pytest_energybench.results.runs import Run


class Leading(Gate):
    def __init__(
        self, config: pytest.Config, settings: Settings, meters: MeterPool | None, selection: Selection
    ) -> None:
        if options.is_comparing(config):
            raise EnergybenchError("--energybench-against and --benchmark-compare each name a baseline. Drop one.")
        if any("popen" not in spec for spec in config.getoption("tx", None) or ()):
            raise EnergybenchError("--energybench-against needs its workers on this host. Use -n in place of --tx.")
        super().__init__(config, settings.policy, selection)
        self._config, self.is_asked = config, True
        helpers = meters.helpers if meters else set()
        sent = getattr(config, "workerinput", {}).get(BASE)
        self._sides = Sides.model_validate_json(sent) if sent else _prepare(config, settings, helpers)
        self.baseline = Baseline(name=self._sides.name, own_revision=self._sides.own_revision)
        self._base = Follower("the base", self._sides.base, helpers, self._sides.timeout_s)
        self._twin = Follower("the change's whole runs", self._sides.twin, helpers, self._sides.timeout_s)
        config.add_cleanup(self._close)
        self._tests: dict[str, ListedTest] = {}
        self._comparisons = 1
        self._next: pytest.Item | None = None

    def pytest_report_header(self) -> list[str]:
        return [
            "energybench: the base has the same code as this tree, so no change can show"
        ] * self._sides.is_same_code

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[BASE] = self._sides.model_dump_json()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._note_tests({nodeid: ListedTest(*one) for nodeid, one in getattr(node, "workeroutput", {}).get(BASE, ())})

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if collector is collector.session and not self._config.getoption("collectonly"):
            self._base.start()  # it collects while we do

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, nextitem: pytest.Item | None) -> Generator[None, object, object]:
        self._next = nextitem
        return (yield)

    # Outermost, so that whatever the base's plugins write at its end is overwritten by ours.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, None, None]:
        self._close()
        return (yield)

    def load_baseline(
        self, session: benchmark_compat.Session, uuids: Collection[str], history: Sequence[Path], run: Run
    ) -> None:
        """There is no saved run to load."""

    def problems(self, items: Sequence[pytest.Item]) -> list[str]:
        thresholds = [self._policy_for(item).thresholds for item in items]
        self._comparisons = sum(map(len, thresholds))
        if isinstance(listing := self._listing, str):
            return [listing]
        if not (self.policy.thresholds or any(thresholds)) or self._config.getoption("collectonly"):
            return []
        if listing.shared_code and not all(self.policy.accepts(item.nodeid) for item in items):
            return [cannot_run_its_own(listing.shared_code)]
        if any(self._in_base(item.nodeid) for item in items) or self._renames.unclaimed:
            return []
        errors = [f"{place} {what}." for place, what in listing.errors.items()]
        nodeids = [item.nodeid for item in items]
        return [" ".join([*errors[:1], text]) for text in nothing_shared(self._tests, nodeids, self.policy)]

    def bench_for(self, item: pytest.Item, meters: MeterPool, locks: SensorLocks, limits: Limits) -> GatedBench:
        listing = self._listing if isinstance(self._listing, Listing) else Listing({}, {}, ())
        in_base = self._in_base(item.nodeid)
        other = Counterpart(
            base=self._base,
            twin=self._twin,
            in_base=RunTest(in_base, self._in_base(self._next.nodeid) if self._next else None) if in_base else None,
            in_twin=RunTest(item.nodeid, None),
            shared_code=listing.shared_code,
            comparisons=self._comparisons,
            release_own=functools.partial(release_everything, item.session, item),
        )
        return PairedBench(self._expectation_for(item), meters, locks, limits, other)

    def gated(self, chosen: Callable[[str], bool]) -> list[str]:
        tests = sorted(self.baseline.expected) if isinstance(self._listing, Listing) else []
        chosen_tests = (one for one in tests if chosen(one) and not self.policy.accepts(one))
        return [one for one in chosen_tests if self.baseline.gates(one, self.policy)]

    @functools.cached_property
    def _listing(self) -> Listing | str:
        """What the base collected, or why it could not."""
        try:
            listing = self._base.listing() if self._base.pid else Listing({}, {}, ())
        except FollowerLostError as error:
            return f"the base's tests cannot be collected: {error}"
        self._note_tests(listing.tests)
        self.baseline.without_result = dict(listing.errors)
        getattr(self._config, "workeroutput", {})[BASE] = [(key, tuple(one)) for key, one in listing.tests.items()]
        return listing

    def _note_tests(self, tests: Mapping[str, ListedTest]) -> None:
        self._tests |= tests
        self.baseline.expected = {nodeid for nodeid, test in self._tests.items() if test.asks_for_a_fixture}
        self.baseline.with_thresholds = {nodeid for nodeid, test in self._tests.items() if test.has_thresholds}

    @functools.cached_property
    def _by_parameters(self) -> dict[str | None, str]:
        return {test.parameters: nodeid for nodeid, test in self._tests.items()}

    def _in_base(self, nodeid: str) -> str | None:
        return self._renames.earlier_ids.get(nodeid) or self._same_test(nodeid)

    def _same_test(self, nodeid: str) -> str | None:
        if isinstance(self._listing, str):
            return None
        parameters, same_id = self._parameters.get(nodeid), self._tests.get(nodeid)
        if parameters and not (same_id and same_id.parameters == parameters):
            if moved := self._by_parameters.get(parameters):
                return moved
            if same_id and same_id.parameters in self._all_parameters:
                return None
        return nodeid if same_id else None

    def _close(self) -> None:
        try:
            self._twin.close()
        finally:
            self._base.close()


def _prepare(config: pytest.Config, settings: Settings, helpers: set[int]) -> Sides:
    for name in ("against_timeout", "against_python", "against"):
        if name not in settings.options.texts and config.getoption(f"energybench_{name}") is not None:
            raise EnergybenchError(f"{options.flag(name)}=: it is empty, perhaps because a variable is not set.")

    def new_scratch() -> Path:
        config.add_cleanup((scratch := Scratch()).close)
        helpers.add(scratch.janitor.pid)
        return scratch.path

    cwd = config.invocation_params.dir
    invocation = Invocation(
        arguments=[*shared_flags(settings.options, bool(settings.operators)), *map(str, config.invocation_params.args)],
        positional=config.args,
        cwd=cwd,
        root=config.rootpath.resolve(),
        ini=config.inipath,
        has_cache=config.pluginmanager.has_plugin("cacheprovider"),
        imports_from_cwd=any(os.path.realpath(entry) == os.path.realpath(cwd) for entry in sys.path),
    )
    return prepare_sides(settings.options, invocation, new_scratch)
