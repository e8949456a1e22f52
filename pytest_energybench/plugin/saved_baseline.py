"""A baseline from the runs that pytest-benchmark has saved."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import pytest

from pytest_energybench.errors import EnergybenchError, InputError
from pytest_energybench.gate.attempts import Alone
from pytest_energybench.gate.baseline import Baseline, Lineage, find_baseline
from pytest_energybench.gate.expectation import Expectation
from pytest_energybench.gate.policy import Policy
from pytest_energybench.gate.run_comparison import nothing_shared, unknown_metrics
from pytest_energybench.gate.trends import load_trends
from pytest_energybench.gate.verdicts import is_gated
from pytest_energybench.measure.bench import Bench
from pytest_energybench.plugin import benchmark_compat
from pytest_energybench.plugin.messages import BASELINE
from pytest_energybench.plugin.options import is_comparing
from pytest_energybench.plugin.selection import Selection
from pytest_energybench.results.runs import Run
from pytest_energybench.results.storage import runs_named

_WAY_OUT = "Save one with --benchmark-save=NAME, or name one with --benchmark-compare=NUM."


class SavedBaseline:
    """The baseline source of a run that is not paired. Its baseline is empty without --benchmark-compare."""

    def __init__(self, config: pytest.Config, policy: Policy, selection: Selection) -> None:
        self._policy, self._selection, self.is_asked = policy, selection, is_comparing(config)
        # We pick the run, and then give it to pytest-benchmark, which would pick the newest whatever it is.
        self._asked: str | bool = config.option.benchmark_compare
        config.option.benchmark_compare = []
        sent = getattr(config, "workerinput", {}).get(BASELINE)
        self.baseline = Baseline.model_validate_json(sent) if sent else Baseline()

    def load(
        self, session: benchmark_compat.Session, uuids: Collection[str], history: Sequence[Path], run: Run
    ) -> None:
        """Find what --benchmark-compare asks for this run. With nothing, a run that has thresholds cannot start."""
        run.note_commit(session.commit_info())
        try:
            self.baseline = _baseline(session, self._asked, uuids, Lineage(Path.cwd(), run.sha, run.branch))
        except EnergybenchError as error:
            if self._policy.thresholds:
                raise pytest.UsageError(str(error)) from None
            self.baseline = Baseline(problem=str(error))
            session.compare_with(self._asked)
        else:
            self.baseline.trends_by_test = load_trends(self.baseline.records, history)
            self.baseline.own_revision = run.revision

    def id_of(self, nodeid: str) -> str | None:
        selection = self._selection
        results = self.baseline.results_for(nodeid, selection.parameters.get(nodeid), selection.all_parameters)
        return results[0].nodeid if results else None

    def gates(self, nodeid: str) -> bool:
        record = self.baseline.records.get(nodeid)
        return record is not None and (is_gated(record, self._policy) or bool(record.thresholds))

    def problems(self, expected: Mapping[str, Expectation]) -> list[str]:
        if not self.is_asked or not (
            self._policy.thresholds or any(one.policy.thresholds for one in expected.values())
        ):
            return []
        if self.baseline.problem:
            return [self.baseline.problem]
        if shared := [result.record for one in expected.values() for result in one.results[:1]]:
            here = {metric for record in shared for metric in record.metrics}
            return list(unknown_metrics(here, self._policy))
        if any(one.why_not_new() for one in expected.values()):  # each says so itself
            return []
        return list(nothing_shared(self.baseline.records, expected, self._policy))

    def evidence_source(self, item: pytest.Item, expected: Expectation, call: str | None, bench: Bench) -> Alone:
        return Alone(expected.of_call(call), bench)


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
