"""Under xdist: pins each worker to a GPU, and sends a compared test to the card that its baseline came from."""

from __future__ import annotations

from typing import Any

import pytest
from xdist.scheduler import LoadScheduling

from pytest_energybench.plugin.gate import Gate
from pytest_energybench.plugin.messages import BASELINE, PINNED_GPU
from pytest_energybench.plugin.settings import Settings

# Runs on the worker before pytest starts there, since CUDA reads its mask only once.
_PIN = """
import os, sys
from pytest_energybench.meters.gpu import worker_pins

pins = worker_pins(channel.receive())
channel.send(list(pins))
os.environ.update(pins.get(channel.receive(), {}))
for name in [name for name in sys.modules if name.startswith("pytest_energybench")]:
    del sys.modules[name]  # pytest warns of a plugin that was imported before it
"""
_QUEUED = 2  # a worker starts a test only once it knows the next


class Workers:
    def __init__(self, settings: Settings, gate: Gate) -> None:
        self._settings, self._gate = settings, gate
        self._cards: dict[Any, str] = {}
        self._occupied: dict[Any, str] = {}
        """The cards of the workers that are still up."""
        self._poisoners: set[str] = set()

    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[BASELINE] = self._gate.baseline.model_dump_json()  # its host may lack the storage
        if not self._settings.choice.allows_gpus:
            return
        channel = node.gateway.remote_exec(_PIN)
        channel.send(list(self._settings.choice.gpus))
        uuid = min(channel.receive(), key=list(self._occupied.values()).count, default=None)
        channel.send(uuid)
        channel.waitclose()
        if uuid:
            self._cards[node] = self._occupied[node] = node.workerinput[PINNED_GPU] = uuid

    def pytest_testnodedown(self, node: Any) -> None:
        self._occupied.pop(node, None)  # so that its replacement takes the same card

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if getattr(report, "energybench_poisoned", False) and report.when != "teardown":
            self._poisoners.add(report.nodeid)
        else:
            self._poisoners.discard(report.nodeid)

    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        """A test that poisoned its worker has failed already, and the worker left in place of its last report."""
        if crashitem in self._poisoners:
            report.when, report.outcome, report.longrepr = "teardown", "passed", None

    @pytest.hookimpl(tryfirst=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        if config.getoption("dist") != "load" or not self._cards:
            return None
        homes = {nodeid: record.meter.devices[0].uuid for nodeid, record in self._gate.baseline.records.items()}
        return _ByCard(config, log, self._cards, homes)


class _ByCard(LoadScheduling):  # type: ignore[misc]
    """Deals tests one at a time. One whose baseline's card is among the workers' waits for that card."""

    collection: list[str] | None

    def __init__(self, config: pytest.Config, log: Any, cards: dict[Any, str], homes: dict[str, str]) -> None:
        super().__init__(config, log)
        self._cards, self._homes = cards, homes

    def schedule(self) -> None:
        if self.collection is None:
            if not self._check_nodes_have_same_collection():
                return
            self.collection = next(iter(self.node2collection.values()))
            self.pending[:] = range(len(self.collection))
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
            if self._homes.get(self.collection[index]) not in others:
                self.node2pending[node].append(self.pending.pop(place))
                node.send_runtest_some([index])
                return True
        return False
