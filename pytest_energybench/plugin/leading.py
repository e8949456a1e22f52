"""The hooks of a paired run in the user's own pytest, which leads the other processes and judges the tests."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import pickle
import sys
from collections.abc import Callable, Collection, Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.gate.baseline import Baseline
from pytest_energybench.gate.gated_bench import GatedBench
from pytest_energybench.gate.run_comparison import nothing_shared
from pytest_energybench.kernels.options import KernelOptions
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.meters.lock import SensorLocks
from pytest_energybench.paired.leader import Leader
from pytest_energybench.paired.messages import ListedTest, Listing, RunTest
from pytest_energybench.paired.paired_bench import EXCLUSIVE_MODE, Counterpart, PairedBench, is_card_taken
from pytest_energybench.paired.sides import Invocation, Sides, prepare_sides, shared_flags
from pytest_energybench.plugin import benchmark_compat, options
from pytest_energybench.plugin.collect.functions import collected_item
from pytest_energybench.plugin.collect.selection import Selection, is_energy_test, will_measure
from pytest_energybench.plugin.gate import Gate
from pytest_energybench.plugin.isolation import release_everything
from pytest_energybench.plugin.messages import BASE
from pytest_energybench.plugin.runner import say
from pytest_energybench.plugin.settings import Settings
from pytest_energybench.results.runs import Run

_WORKERS_OWN = ("PYTEST_XDIST_", "CUDA_VISIBLE_DEVICES")  # variables, by their start


class Leading(Gate):
    def __init__(
        self, config: pytest.Config, settings: Settings, meters: MeterPool | None, selection: Selection
    ) -> None:
        if options.is_comparing(config):
            raise EnergybenchError("--energybench-against and --benchmark-compare each name a baseline. Drop one.")
        if any("popen" not in spec for spec in config.getoption("tx", None) or ()):
            raise EnergybenchError("--energybench-against needs its workers on this host. Use -n in place of --tx.")
        super().__init__(config, settings.policy, selection)
        self._config, self._options, self.is_asked = config, settings.options, True
        sent = getattr(config, "workerinput", {}).get(BASE)
        self._sides: Sides = pickle.loads(sent) if sent else _prepare(config, settings)
        name = f"{self._sides.name}, which is the same code" if self._sides.is_same_code else self._sides.name
        self.baseline = Baseline(name=name, own_revision=self._sides.own_revision)
        variables = {name: text for name, text in os.environ.items() if sent and name.startswith(_WORKERS_OWN)}
        self._leader = Leader(self._sides, config.rootpath.resolve(), meters.helpers if meters else set(), variables)
        config.add_cleanup(self._leader.close)
        self._next: pytest.Item | None = None

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[BASE] = pickle.dumps(self._sides)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        sent = getattr(node, "workeroutput", {}).get(BASE, ())
        self._leader.tests |= {nodeid: ListedTest(*one) for nodeid, one in sent}
        self._note_tests()

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if collector is collector.session and not self._config.getoption("collectonly") and not self._leader.base.pid:
            try:
                self._leader.witness.start()
            except EnergybenchError as error:
                raise pytest.UsageError(str(error)) from None
            self._leader.base.start()  # it collects while we do

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, nextitem: pytest.Item | None) -> Generator[None, object, object]:
        self._next = nextitem
        self._leader.witness.begin_test()
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        if is_energy_test(item) and call.when == "setup":
            self._leader.witness.note_set_up()
        report = yield
        if report.failed and call.excinfo and is_card_taken(str(call.excinfo.value)):  # the base was first on it
            report.sections.append(("energybench", EXCLUSIVE_MODE))
        return report

    # Outermost, so that whatever the base's plugins write at its end is overwritten by ours.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, None, None]:
        self._leader.close()
        return (yield)

    def load_baseline(
        self, session: benchmark_compat.Session, uuids: Collection[str], history: Sequence[Path], run: Run
    ) -> None:
        """There is no saved run to load."""

    def note_collection(self) -> None:
        leader, found = self._leader, self._selection.found
        ours = list(filter(None, map(collected_item, found)))
        named = {path for one in ours for path in one.kind.files_named(one.spec.job)}
        data_root = KernelOptions.of(self._options).data_root
        leader.share(sorted(named | ({data_root} if data_root else set())))
        test_files, is_worker = {one.path for one in found}, hasattr(self._config, "workerinput")
        leader.witness.note_collection({one.path for one in found if will_measure(one)}, test_files, is_worker)
        if isinstance(leader.listing, Listing):
            self.baseline.without_result = dict(leader.listing.errors)
        getattr(self._config, "workeroutput", {})[BASE] = [(key, tuple(one)) for key, one in leader.tests.items()]
        self._note_tests()
        super().note_collection()

    def problems(self, items: Sequence[pytest.Item]) -> list[str]:
        leader, thresholds = self._leader, [self._policy_for(item).thresholds for item in items]
        leader.comparisons = sum(map(len, thresholds))
        if isinstance(leader.listing, str):
            return [leader.listing]
        if not (self.policy.thresholds or any(thresholds)) or self._config.getoption("collectonly"):
            return []
        if any(self._in_base(item.nodeid) for item in items) or self._renames.unclaimed:
            return []
        unshared = nothing_shared(leader.tests, [item.nodeid for item in items], self.policy)
        errors = leader.collection_errors()
        first_error = [f"{place} {what}." for place, what in leader.listing.errors.items()][:1]
        return [
            " ".join([*first_error, leader.unfairness(errors) or leader.refusal_in(errors) or text])
            for text in unshared
        ]

    def bench_for(self, item: pytest.Item, meters: MeterPool, locks: SensorLocks, limits: Limits) -> GatedBench:
        in_base, ours = self._in_base(item.nodeid), collected_item(item)
        fills_the_card = bool(ours and ours.spec.fills_the_card and "against_both_fit" not in self._options.switches)
        if fills_the_card and meters.visible_gpus():
            self._leader.release()  # before this side's server looks at what is free
        test = Counterpart(
            in_base=RunTest(in_base, self._in_base(self._next.nodeid) if self._next else None) if in_base else None,
            in_change=RunTest(item.nodeid, None),
            fills_the_card=fills_the_card,
            release_own=functools.partial(release_everything, item.session, item),
        )
        return PairedBench(self._expectation_for(item), meters, locks, limits, self._leader, test)

    def gated(self, chosen: Callable[[str], bool]) -> list[str]:
        chosen_tests = (one for one in sorted(self.baseline.expected) if chosen(one) and not self.policy.accepts(one))
        return [one for one in chosen_tests if self.baseline.gates(one, self.policy)]

    def _note_tests(self) -> None:
        tests = self._leader.tests
        self.baseline.expected = {nodeid for nodeid, test in tests.items() if test.asks_for_a_fixture}
        self.baseline.with_thresholds = {nodeid for nodeid, test in tests.items() if test.has_thresholds}

    def _in_base(self, nodeid: str) -> str | None:
        return self._renames.earlier_ids.get(nodeid) or self._same_test(nodeid)

    def _same_test(self, nodeid: str) -> str | None:
        return self._leader.same_test(nodeid, self._parameters.get(nodeid), self._all_parameters)


def _prepare(config: pytest.Config, settings: Settings) -> Sides:
    for name in ("against_timeout", "against_python", "against"):
        if name not in settings.options.texts and config.getoption(f"energybench_{name}") is not None:
            raise EnergybenchError(f"{options.flag(name)}=: it is empty, perhaps because a variable is not set.")
    environment: Any = config.pluginmanager.get_plugin("energybench-environment")
    cwd = config.invocation_params.dir
    invocation = Invocation(
        arguments=[*shared_flags(settings.options, bool(settings.operators)), *map(str, config.invocation_params.args)],
        positional=config.args,
        variables=environment.variables(config),
        cwd=cwd,
        root=config.rootpath.resolve(),
        ini=config.inipath,
        has_cache=config.pluginmanager.has_plugin("cacheprovider"),
        imports_from_cwd=any(os.path.realpath(entry) == os.path.realpath(cwd) for entry in sys.path),
    )
    config.add_cleanup((cleanup := contextlib.ExitStack()).close)
    texts = settings.options.texts
    if config.getoption("collectonly"):  # the base is not started, so it need not be built
        texts = {name: text for name, text in texts.items() if name != "against_build"}
    return prepare_sides(
        dataclasses.replace(settings.options, texts=texts), invocation, cleanup, functools.partial(say, config)
    )
