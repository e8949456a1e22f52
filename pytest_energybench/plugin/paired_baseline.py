"""The hooks of a paired run in the user's own pytest, which leads the other processes and judges the tests."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import pickle
import sys
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import Any

import pytest

from pytest_energybench.errors import EnergybenchError, option
from pytest_energybench.gate.baseline import Baseline
from pytest_energybench.gate.expectation import Expectation
from pytest_energybench.gate.renames import Renames
from pytest_energybench.gate.run_comparison import nothing_shared
from pytest_energybench.measure.bench import Bench
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.options import Options
from pytest_energybench.paired.against_base import EXCLUSIVE_MODE, AgainstBase, PairedTest, is_card_taken
from pytest_energybench.paired.head import Head
from pytest_energybench.paired.messages import ListedTest, Listing, RunTest
from pytest_energybench.paired.sides import PytestCommand, Sides, prepare_sides, shared_flags
from pytest_energybench.plugin.affected import AffectedTests
from pytest_energybench.plugin.data_tests import collected_item
from pytest_energybench.plugin.messages import BASE
from pytest_energybench.plugin.options import is_comparing, usage_errors
from pytest_energybench.plugin.runner import say
from pytest_energybench.plugin.selection import Selection, is_energy_test, will_measure
from pytest_energybench.plugin.serving_side import release_everything

_WORKERS_OWN = ("PYTEST_XDIST_", "CUDA_VISIBLE_DEVICES")  # variables, by their start


class PairedBaseline:
    """The baseline source of a paired run."""

    is_asked = True

    def __init__(self, config: pytest.Config, options: Options, meters: MeterPool | None, selection: Selection) -> None:
        if is_comparing(config):
            raise EnergybenchError("--energybench-against and --benchmark-compare each name a baseline. Drop one.")
        if any("popen" not in spec for spec in config.getoption("tx", None) or ()):
            raise EnergybenchError("--energybench-against needs its workers on this host. Use -n in place of --tx.")
        self._config, self._options, self._selection = config, options, selection
        sent = getattr(config, "workerinput", {}).get(BASE)
        self._leader: Any = config.pluginmanager.get_plugin("energybench-leader")  # of a comparison of two commits
        self._sides: Sides = (
            pickle.loads(sent) if sent else self._leader.plan.sides if self._leader else _prepare(config, options)
        )
        name = f"{self._sides.name}, which is the same code" if self._sides.is_same_code else self._sides.name
        self.baseline = Baseline(name=name, own_revision=self._sides.own_revision)
        variables = {name: text for name, text in os.environ.items() if sent and name.startswith(_WORKERS_OWN)}
        self._head = Head(self._sides, config.rootpath.resolve(), meters.helpers if meters else set(), variables)
        config.add_cleanup(self._head.close)
        self._next: pytest.Item | None = None
        if options.affected and not self._leader:
            config.pluginmanager.register(AffectedTests(config, self._sides, self._head, self.id_of))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[BASE] = pickle.dumps(self._sides)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        sent = getattr(node, "workeroutput", {}).get(BASE, ())
        self._head.tests |= {nodeid: ListedTest(*one) for nodeid, one in sent}
        self._note_tests()

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if collector is collector.session and not self._config.getoption("collectonly") and not self._head.base.pid:
            with usage_errors():
                self._head.witness.start()
            self._head.base.start()  # it collects while we do

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, nextitem: pytest.Item | None) -> Generator[None, object, object]:
        self._next = nextitem
        self._head.witness.begin_test()
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        if is_energy_test(item) and call.when == "setup":
            self._head.witness.note_set_up()
        report = yield
        if report.failed and call.excinfo and is_card_taken(str(call.excinfo.value)):  # the base was first on it
            report.sections.append(("energybench", EXCLUSIVE_MODE))
        return report

    # Outermost, so that whatever the base's plugins write at its end is overwritten by ours.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, None, None]:
        self._head.close()
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self) -> None:
        """Share the files that the items name with the base, and wait for its list of tests."""
        head, found = self._head, self._selection.found
        head.share([] if self._leader else files_named_by(found, self._options))
        test_files, is_worker = {one.path for one in found}, hasattr(self._config, "workerinput")
        head.witness.note_collection({one.path for one in found if will_measure(one)}, test_files, is_worker)
        if isinstance(head.listing, Listing):
            self.baseline.without_result = dict(head.listing.errors)
        getattr(self._config, "workeroutput", {})[BASE] = [(key, tuple(one)) for key, one in head.tests.items()]
        self._note_tests()

    def id_of(self, nodeid: str) -> str | None:
        return self._head.same_test(nodeid, self._selection.parameters.get(nodeid), self._selection.all_parameters)

    def gates(self, nodeid: str) -> bool:
        return self.baseline.gates(nodeid, self._options.policy)

    def problems(self, expected: Mapping[str, Expectation]) -> list[str]:
        head, policy = self._head, self._options.policy
        head.comparisons = sum(len(one.policy.thresholds) for one in expected.values())
        if isinstance(head.listing, str):
            return [head.listing]
        if not (policy.thresholds or head.comparisons) or self._config.getoption("collectonly"):
            return []
        if any(self._in_base(nodeid, one.renames) or one.renames.unclaimed for nodeid, one in expected.items()):
            return []
        unshared = nothing_shared(head.tests, expected, policy)
        errors = head.collection_errors()
        first_error = [f"{place} {what}." for place, what in head.listing.errors.items()][:1]
        return [
            " ".join([*first_error, head.unfairness(errors) or head.refusal_in(errors) or text]) for text in unshared
        ]

    def evidence_source(self, item: pytest.Item, expected: Expectation, call: str | None, bench: Bench) -> AgainstBase:
        in_base, ours = self._in_base(item.nodeid, expected.renames), collected_item(item)
        fills_the_card = bool(ours and ours.spec.fills_the_card and not self._options.against_both_fit)
        if fills_the_card and bench.meters.visible_gpus():
            self._head.release()  # before this side's server looks at what is free
        next_in_base = self._in_base(self._next.nodeid, expected.renames) if self._next else None
        test = PairedTest(
            in_base=RunTest(in_base, next_in_base, call=call) if in_base else None,
            in_change=RunTest(item.nodeid, None, call=call),
            fills_the_card=fills_the_card,
            release_own=functools.partial(release_everything, item.session, item),
        )
        return AgainstBase(expected.of_call(call), bench, self._head, test)

    def _note_tests(self) -> None:
        tests = self._head.tests
        self.baseline.expected = {nodeid for nodeid, test in tests.items() if test.asks_for_a_fixture}
        self.baseline.with_thresholds = {nodeid for nodeid, test in tests.items() if test.has_thresholds}

    def _in_base(self, nodeid: str, renames: Renames) -> str | None:
        return renames.earlier_ids.get(nodeid) or self.id_of(nodeid)


def files_named_by(items: Iterable[pytest.Item], options: Options) -> list[Path]:
    named = {path for one in filter(None, map(collected_item, items)) for path in one.kind.files_named(one.spec.job)}
    return sorted(named | ({options.data_root} if options.data_root else set()))


def command_of(config: pytest.Config, options: Options) -> PytestCommand:
    environment: Any = config.pluginmanager.get_plugin("energybench-environment")
    cwd = config.invocation_params.dir
    return PytestCommand(
        arguments=[*shared_flags(options), *map(str, config.invocation_params.args)],
        positional=config.args,
        variables=environment.variables(config),
        cwd=cwd,
        root=config.rootpath.resolve(),
        ini=config.inipath,
        has_cache=config.pluginmanager.has_plugin("cacheprovider"),
        imports_from_cwd=any(os.path.realpath(entry) == os.path.realpath(cwd) for entry in sys.path),
    )


def _prepare(config: pytest.Config, options: Options) -> Sides:
    for name in ("against_timeout", "against_python", "against"):
        if name not in options.texts and config.getoption(f"energybench_{name}") is not None:
            raise EnergybenchError(f"{option(name)}=: it is empty, perhaps because a variable is not set.")
    config.add_cleanup((cleanup := contextlib.ExitStack()).close)
    if config.getoption("collectonly"):  # the base is not started, so it need not be built
        options = dataclasses.replace(options, against_build=None)
    return prepare_sides(options, command_of(config, options), cleanup, functools.partial(say, config))
