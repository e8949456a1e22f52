"""The baseline of this run, and the policy that each test is held to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import pytest

from pytest_energybench.errors import EnergybenchError, InputError
from pytest_energybench.gate.baseline import Baseline, find_baseline
from pytest_energybench.gate.expectation import Expectation
from pytest_energybench.gate.gated_bench import GatedBench
from pytest_energybench.gate.history import load_histories
from pytest_energybench.gate.lineage import Lineage
from pytest_energybench.gate.policy import Policy
from pytest_energybench.gate.renames import Renames
from pytest_energybench.gate.run_comparison import nothing_shared, renames_between, unknown_metrics
from pytest_energybench.gate.verdicts import is_gated
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.meters.lock import SensorLocks
from pytest_energybench.plugin import benchmark_compat, options
from pytest_energybench.plugin.collect.selection import Selection, is_energy_test, may_measure, will_measure
from pytest_energybench.plugin.messages import BASELINE
from pytest_energybench.results.parameters import parameters_hash
from pytest_energybench.results.runs import Run
from pytest_energybench.results.scope import enclosing
from pytest_energybench.results.storage import runs_named

_WAY_OUT = "Save one with --benchmark-save=NAME, or name one with --benchmark-compare=NUM."


class Gate:
    wants_operators = True
    """Whether --energybench-operators applies to the next test."""

    def __init__(self, config: pytest.Config, policy: Policy, selection: Selection) -> None:
        self.policy, self._selection = policy, selection
        self.is_asked = options.is_comparing(config)
        # We pick the run, and then give it to pytest-benchmark, which would pick the newest whatever it is.
        self._asked: str | bool = config.option.benchmark_compare
        config.option.benchmark_compare = []
        sent = getattr(config, "workerinput", {}).get(BASELINE)
        self.baseline = Baseline.model_validate_json(sent) if sent else Baseline()
        self._parameters: dict[str, str] = {}
        self._all_parameters: set[str] = set()
        self._with_energy_tests: set[str] = set()
        self._renames = Renames()

    def load_baseline(
        self, session: benchmark_compat.Session, uuids: Collection[str], history: Sequence[Path], run: Run
    ) -> None:
        """Find what --benchmark-compare asks for this run. With nothing, a run that has thresholds cannot start."""
        run.note_commit(session.commit_info())
        try:
            self.baseline = _baseline(session, self._asked, uuids, Lineage(Path.cwd(), run.sha, run.branch))
        except EnergybenchError as error:
            if self.policy.thresholds:
                raise pytest.UsageError(str(error)) from None
            self.baseline = Baseline(problem=str(error))
            session.compare_with(self._asked)
        else:
            self.baseline.histories = load_histories(self.baseline.records, history)
            self.baseline.own_revision = run.revision

    def note_collection(self) -> None:
        """Called before any test has run, and so before any could change its parameters."""
        for item in filter(may_measure, self._selection.found):
            self._with_energy_tests |= enclosing(item.nodeid)
            if hasattr(item, "callspec") and (found := parameters_hash(item.nodeid, item.callspec.params)):
                self._parameters[item.nodeid] = found
        self._all_parameters = set(self._parameters.values())
        same = {item.nodeid: self._same_test(item.nodeid) for item in filter(may_measure, self._selection.found)}
        ours = [item.nodeid for item in filter(will_measure, self._selection.found)]
        expected = self.baseline.expected
        self._renames = renames_between(
            {nodeid: same[nodeid] for nodeid in ours},
            (self._selection.gone(expected) | (expected & set(ours))) - set(same.values()),
            self.baseline,
            self.policy,
        )

    def bench_for(self, item: pytest.Item, meters: MeterPool, locks: SensorLocks, limits: Limits) -> GatedBench:
        return GatedBench(self._expectation_for(item), meters, locks, limits)

    def _same_test(self, nodeid: str) -> str | None:
        """The test's id in the baseline. It follows its parameters from one positional id to another."""
        results = self.baseline.results_for(nodeid, self._parameters.get(nodeid), self._all_parameters)
        return results[0].nodeid if results else None

    def _expectation_for(self, item: pytest.Item) -> Expectation:
        policy, parameters = self._policy_for(item), self._parameters.get(item.nodeid)
        return Expectation(item.nodeid, policy, self.baseline, parameters, self._all_parameters, self._renames)

    def has_limits(self, item: pytest.Item) -> bool:
        """Whether a mark's limits are meant for this test. A module's or a class's may be for the tests beside it."""
        is_benchmark = is_energy_test(item) or "benchmark" in getattr(item, "fixturenames", ())
        return any(
            is_benchmark or node is item or node.nodeid not in self._with_energy_tests
            for node, mark in item.iter_markers_with_node("energybench")
            if any(mark.kwargs.values())
        )

    def _policy_for(self, item: pytest.Item) -> Policy:
        policy = self.policy
        for mark in reversed(list(item.iter_markers("energybench"))):
            try:
                if mark.args or set(mark.kwargs) - {"fail", "budget"}:
                    raise EnergybenchError(f"it takes only fail= and budget=, not {[*mark.args, *mark.kwargs]}.")
                policy = policy.overridden_by(Policy.from_mark(**mark.kwargs))
            except EnergybenchError as error:
                raise EnergybenchError(f"{item.nodeid}: the energybench mark: {error}") from None
        return policy

    def gated(self, chosen: Callable[[str], bool]) -> list[str]:
        """The chosen tests that the baseline expects, and that the run's thresholds or their own hold."""
        return [
            nodeid
            for nodeid, record in self.baseline.records.items()
            if nodeid in self.baseline.expected and chosen(nodeid) and not self.policy.accepts(nodeid)
            if is_gated(record, self.policy) or record.thresholds
        ]

    def problems(self, items: Sequence[pytest.Item]) -> list[str]:
        """Why a gate over these items would pass without comparing, as far as that is known before they run."""
        own = {metric: share for item in items for metric, share in self._policy_for(item).thresholds.items()}
        if not self.is_asked or not (own or self.policy.thresholds):
            return []
        if self.baseline.problem:
            return [self.baseline.problem]
        expected = list(map(self._expectation_for, items))
        if shared := [result.record for one in expected for result in one.results[:1]]:
            here = {metric for record in shared for metric in record.metrics}
            return list(unknown_metrics(here, self.policy))
        if any(one.why_not_new() for one in expected):  # each says so itself
            return []
        return list(nothing_shared(self.baseline.records, [item.nodeid for item in items], self.policy))


def _baseline(
    session: benchmark_compat.Session, asked: str | bool, uuids: Collection[str], lineage: Lineage
) -> Baseline:
    """Load the baseline, and give its preferred run to pytest-benchmark. `asked` is True for all the saved runs."""
    try:
        saved = session.saved_runs()
        paths = _named_runs(session, asked) if isinstance(asked, str) else saved
        path, baseline = find_baseline(
            paths, saved, uuids, lineage, whatever_it_is=isinstance(asked, str) and len(paths) == 1
        )
        session.preload(path)
    except InputError as error:
        problem = f"the baseline is unreadable or corrupt: {error} Delete it, or name another run."
        raise EnergybenchError(problem) from None
    except EnergybenchError as error:
        place = session.folder or "this storage"
        raise EnergybenchError(f"there is no baseline in {place}: {error}. {_WAY_OUT}") from None
    session.compare_with(asked if isinstance(asked, str) and session.saved_runs(asked) else str(path))
    return baseline


def _named_runs(session: benchmark_compat.Session, pattern: str) -> list[Path]:
    """The runs that match pytest-benchmark's own glob, or else those of that number or name."""
    if not pattern:
        raise EnergybenchError("--benchmark-compare= names no run, perhaps because a variable is not set")
    if pattern.partition("::")[0].endswith(".py") or Path(pattern).is_dir():
        raise EnergybenchError(f"--benchmark-compare took {pattern!r} for a run's name; put that path before it")
    if paths := session.saved_runs(pattern) or runs_named(pattern, session.saved_runs()):
        return paths
    raise EnergybenchError(f"no saved run matches {pattern!r}")
