"""Under xdist: pins each worker to a GPU, and sends a test to the card of its baseline or of its group."""

from __future__ import annotations

from typing import Any

import pytest
from xdist.scheduler import LoadScheduling

from pytest_energybench.options import Options
from pytest_energybench.plugin import benchmark_compat
from pytest_energybench.plugin.data_tests import collected_item
from pytest_energybench.plugin.gate import BaselineSource
from pytest_energybench.plugin.messages import BASELINE, GROUPS
from pytest_energybench.plugin.options import PINNED_GPU
from pytest_energybench.plugin.selection import is_energy_test

# Runs on the worker before pytest starts there, since CUDA reads its mask only once.
_PIN = """
import os, sys
from pytest_energybench.meters.gpu import worker_pins

pins = worker_pins(*channel.receive())
channel.send(list(pins))
os.environ.update(pins.get(channel.receive(), {}))
for name in [name for name in sys.modules if name.startswith("pytest_energybench")]:
    del sys.modules[name]  # pytest warns of a plugin that was imported before it
"""
_QUEUED = 2  # a worker starts a test only once it knows the next


class Workers:
    def __init__(self, options: Options, source: BaselineSource) -> None:
        self._options, self._source = options, source
        self._cards: dict[Any, str] = {}
        self._occupied: dict[Any, str] = {}
        """The cards of the workers that are still up."""
        self._faulted: set[str] = set()
        self._groups: dict[str, str] = {}
        """By test id, a name that it shares with the tests that it is ranked against."""

    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[BASELINE] = self._source.baseline.model_dump_json()  # its host may lack the storage
        if not self._options.meter_choice.allows_gpus:
            return
        channel = node.gateway.remote_exec(_PIN)
        channel.send((self._options.meter, list(self._options.gpus)))
        uuid = min(channel.receive(), key=list(self._occupied.values()).count, default=None)
        channel.send(uuid)
        channel.waitclose()
        if uuid:
            self._cards[node] = self._occupied[node] = node.workerinput[PINNED_GPU] = uuid
            node.workerinput[GROUPS] = node.gateway.newchannel()
            node.workerinput[GROUPS].setcallback(self._groups.update)

    def pytest_testnodedown(self, node: Any) -> None:
        self._occupied.pop(node, None)  # so that its replacement takes the same card

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if getattr(report, "energybench_cuda_fault", False) and report.when != "teardown":
            self._faulted.add(report.nodeid)
        else:
            self._faulted.discard(report.nodeid)

    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        """Take xdist's report of a crash for the teardown of a test with a CUDA fault.

        A test with a CUDA fault has failed already, and its worker left in place of its last report.
        """
        if crashitem in self._faulted:
            report.when, report.outcome, report.longrepr = "teardown", "passed", None

    @pytest.hookimpl(tryfirst=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        if config.getoption("dist") != "load" or not self._cards:
            return None
        homes = {nodeid: record.meter.devices[0].uuid for nodeid, record in self._source.baseline.records.items()}
        return _ByCard(config, log, self._cards, homes, self._groups)


class GroupReporter:
    """On a worker: tells the controller, which sees only ids, which tests are ranked against each other."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel

    @pytest.hookimpl(tryfirst=True)  # before xdist sends the ids
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        groups = {}
        for item in filter(is_energy_test, session.items):
            if ours := collected_item(item):
                groups[item.nodeid] = repr((ours.spec.workload, ours.spec.group or ours.spec.entry))
            elif marked := benchmark_compat.group_marked(item):
                groups[item.nodeid] = repr(marked)
        self._channel.send(groups)


class _ByCard(LoadScheduling):  # type: ignore[misc]
    """Deals tests one at a time. One whose baseline's card is among the workers' waits for that card.

    Any other waits for the card that its group has, as two cards of one model read up to 10% apart.
    """

    collection: list[str] | None

    def __init__(
        self, config: pytest.Config, log: Any, cards: dict[Any, str], homes: dict[str, str], groups: dict[str, str]
    ) -> None:
        super().__init__(config, log)
        self._cards, self._groups = cards, groups
        self._homes = {nodeid: card for nodeid, card in homes.items() if card in cards.values()}
        self._gpus_of_groups: dict[str, str] = {}
        """The card of each group that has one."""

    def schedule(self) -> None:
        if self.collection is None:
            if not self._check_nodes_have_same_collection():
                return
            self.collection = next(iter(self.node2collection.values()))
            self.pending[:] = range(len(self.collection))
            self._gpus_of_groups = {self._groups[one]: card for one, card in self._homes.items() if one in self._groups}
            for node in self.nodes:  # one each first, so that a few tests still spread over all the cards
                self._deal(node)
        for node in self.nodes:
            self.check_schedule(node)

    def check_schedule(self, node: Any, duration: float = 0) -> None:
        while node in self.node2collection and not node.shutting_down and len(self.node2pending[node]) < _QUEUED:
            if not self._deal(node):
                node.shutdown()

    def _deal(self, node: Any) -> bool:
        assert self.collection is not None
        others = set(self._cards.values()) - {self._cards.get(node)}
        for place, index in enumerate(self.pending):
            group = self._groups.get(nodeid := self.collection[index], nodeid)
            if (self._homes.get(nodeid) or self._gpus_of_groups.get(group)) not in others:
                if node in self._cards:
                    self._gpus_of_groups.setdefault(group, self._cards[node])
                self.node2pending[node].append(self.pending.pop(place))
                node.send_runtest_some([index])
                return True
        return False
