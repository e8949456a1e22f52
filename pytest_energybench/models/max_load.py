"""Finds a running server's highest load within the SLO, and keeps what each probe showed."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.gate.verdicts import untimed_limit
from pytest_energybench.measure.task import Load
from pytest_energybench.models import metrics
from pytest_energybench.models.engines import load_checks
from pytest_energybench.models.engines.base import Reply, mean_latency_s
from pytest_energybench.models.engines.server_reply import ServerError
from pytest_energybench.models.formats.model_config import MAX_CONCURRENCY, ModelConfig
from pytest_energybench.models.formats.prompt import Prompt
from pytest_energybench.models.load_probe import Probe, requests_in_a_pass
from pytest_energybench.models.load_search import Finding, Scale, Search
from pytest_energybench.models.passes import Passes
from pytest_energybench.results.intervals import Metric
from pytest_energybench.results.metrics import LOAD_UNITS, PERCENTILES
from pytest_energybench.results.record import LoadProbe
from pytest_energybench.system import progress
from pytest_energybench.system.clock import now_s

if TYPE_CHECKING:
    from pytest_energybench.models.engines.server_engine import ServerEngine

__tracebackhide__ = True

_FIRST_IN_FLIGHT = 8
_LEAST_IN_FLIGHT = 0.05  # on average in an open loop, at which requests seldom meet
_TIME_LIMITS_FOR_A_PROBE = 6
_NO_OVERLOAD = set(range(400, 500)) - {408, 429}  # the statuses of a request that is wrong at any load
_TOO_BUSY, _RETRY_S, _LONGEST_BUSY_S = (429, 503), 0.2, 60.0
_MOSTLY_WAITING = 4
_CLIENTS_MARGIN = 0.9  # of what a measured pass allows, so that the one at the answer is no fault

Metered = Callable[[Passes], Mapping[str, Metric]]
"""Runs a probe, and gives its metrics. Those may be empty."""


def at_load(config: ModelConfig, key: str, amount: float) -> ModelConfig:
    """The config with that load in place of `max`."""
    load = {"request_rate": amount} if key == "request_rate" else {"request_rate": None, "concurrency": round(amount)}
    return config.model_copy(update=load)


class MaxLoad:
    def __init__(self, engine: ServerEngine, prompts: Sequence[Prompt], metered: Metered, max_time_s: float) -> None:
        self._engine, self._prompts, self._metered = engine, prompts, metered
        self._config, self._limit_s = engine.config, _TIME_LIMITS_FOR_A_PROBE * max_time_s
        self.key = engine.config.searched_key or ""
        self._replies: dict[float, list[Reply]] = {}
        """By load, those of its last probe."""
        self.probes: list[LoadProbe] = []
        self.notes: list[str] = []
        self._one_request()  # the first may hold one-off costs
        alone_s = self._alone_s = self._latency_s = mean_latency_s(self._one_request())
        is_rate = self.key == "request_rate"
        self._per_request = 1 / alone_s if is_rate else 1
        """The load that one request in flight stands for."""
        least = float(f"{_LEAST_IN_FLIGHT / alone_s:.3g}") if is_rate else 1
        self._search = Search(self._probe, Scale(least, float(f"{MAX_CONCURRENCY * self._per_request:.3g}"), is_rate))

    def find(self, earlier: Load | None) -> Load:
        """Search, from an earlier answer if there is one. Returns the answer, or if there is none, the least load."""
        expected = earlier if earlier and earlier.key == self.key else None
        self._search.run(expected.amount if expected else _FIRST_IN_FLIGHT * self._per_request, bool(expected))
        if not (kept := self._search.kept):
            return Load("concurrency", 1, requests_in_a_pass(at_load(self._config, "concurrency", 1), self._prompts, 0))
        if expected and expected.amount == kept.load:
            return expected
        return Load(self.key, kept.load, self._requests(kept.load, mean_latency_s(self._replies[kept.load])))

    @property
    def metric(self) -> Metric | None:
        return found.in_unit(LOAD_UNITS[self.key]) if (found := self._search.max_load) else None

    @property
    def warnings(self) -> list[str]:
        ceiling = self._search.kept and self._search.ceiling
        return (
            [f"The server's limit was not reached, so max_load is only the least that it takes: {ceiling}"]
            if ceiling
            else []
        )

    def replies_at(self, load: Load) -> list[Reply] | None:
        """Those by which that load was judged, if it kept to the SLO for a whole pass."""
        whole = (one for one in self._search.findings[::-1] if one.load == load.amount and load.key == self.key)
        finding = next(whole, None)
        return self._replies[load.amount] if finding and finding.is_whole and finding.keeps else None

    def _requests(self, amount: float, latency_s: float) -> int:
        return requests_in_a_pass(at_load(self._config, self.key, amount), self._prompts, latency_s)

    def _one_request(self) -> list[Reply]:
        """It also waits for the server to work off any that were abandoned."""
        until_s = now_s() + _LONGEST_BUSY_S
        while True:
            try:
                return self._engine.prepare(self._prompts[:1], warm_up=True)()
            except ServerError as error:
                if error.status not in _TOO_BUSY or now_s() > until_s:
                    raise
                time.sleep(_RETRY_S)

    def _probe(self, amount: float, must_be_whole: bool) -> Finding:
        config, requests = at_load(self._config, self.key, amount), self._requests(amount, self._latency_s)
        probes: list[Probe] = []

        def run() -> list[Reply]:
            probes.append(Probe(config, requests, self._limit_s, must_be_whole))
            return self._engine.complete(self._prompts, probes[-1])

        passes = Passes(run)
        try:
            with progress.stage(lambda: f"probe {len(self.probes) + 1} at {self.key} {amount:g}"):
                measured = self._metered(passes)
        except ServerError as error:
            return self._refused(amount, error)
        [log] = passes.since(float("inf"))
        finding, replies = probes[-1].finding(amount), log.replies
        if probes[-1].has_abandoned_requests:
            self._one_request()
        if load_checks.fault_of_the_client(replies, log.busy_share / _CLIENTS_MARGIN):
            ceiling = f"at {amount:g}, the client was the limit. {load_checks.TO_RELIEVE_THE_CLIENT}"
            finding = dataclasses.replace(finding, keeps=False, is_sure=True, ceiling=ceiling)
        elif finding.keeps and self._only_queues(replies):
            ceiling = "it queues further requests, and the SLO does not limit their wait. Add a limit on ttft."
            finding = dataclasses.replace(finding, keeps=False, is_sure=True, ceiling=ceiling)
        self._replies[amount] = replies
        self._latency_s = mean_latency_s(replies) if finding.keeps else self._latency_s
        figures = metrics.percentiles(replies, dict.fromkeys(["latency_p50", *self._config.slo_s]))
        if untimed := [name for name in self._config.slo_s if name not in figures]:
            raise EnergybenchError(untimed_limit(untimed[0]))
        if "energy_per_token" in measured and not probes[-1].has_abandoned_requests:
            figures["energy_per_token"] = measured["energy_per_token"]
        self._note(finding, len(replies), figures)
        return finding

    def _refused(self, amount: float, error: ServerError) -> Finding:
        """An error is overload if the server answers again once the load is gone."""
        try:
            if error.status in _NO_OVERLOAD:
                raise error
            self._one_request()
        except ServerError:
            raise error from None
        how = f"with status {error.status}" if error.status else "with no whole reply"
        self.notes.append(f"At {self.key} {amount:g}, a request ended {how}, which counts as over the SLO.")
        self._note(finding := Finding(amount, keeps=False, is_sure=True, pressure=float("inf")), 0, {})
        return finding

    def _only_queues(self, replies: Sequence[Reply]) -> bool:
        """Whether the load only lengthens a wait that the SLO does not limit, so that none would break it."""
        if self._config.is_open_loop or {"ttft", "latency"} & {PERCENTILES[name][0] for name in self._config.slo_s}:
            return False
        waits_s = [wait_s for reply in replies for wait_s in metrics.SAMPLES_S["ttft"](reply)]
        wait_s = statistics.fmean(waits_s or [0])
        return wait_s > _MOSTLY_WAITING * max(mean_latency_s(replies) - wait_s, self._alone_s)

    def _note(self, finding: Finding, requests: int, figures: dict[str, Metric]) -> None:
        self.probes.append(
            LoadProbe(
                load=finding.load, kept=finding.keeps, is_sure=finding.is_sure, requests=requests, metrics=figures
            )
        )
