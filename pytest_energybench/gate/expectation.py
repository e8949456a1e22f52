"""What one test is held to."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.gate.baseline import Baseline, Result
from pytest_energybench.gate.change import NO_HISTORY
from pytest_energybench.gate.comparability import obstacles
from pytest_energybench.gate.policy import Policy
from pytest_energybench.gate.verdicts import is_gated, judge
from pytest_energybench.results.record import Record, Verdict

__tracebackhide__ = True


class GateError(EnergybenchError):
    """The gate fails this test."""


@dataclasses.dataclass(frozen=True)
class Expectation:
    nodeid: str
    policy: Policy
    baseline: Baseline
    parameters: str | None = None
    all_parameters: Collection[str] = ()
    """The hashes of the parameters of this test, and of all that are there now."""

    @property
    def results(self) -> Sequence[Result]:
        return self.baseline.results_for(self.nodeid, self.parameters, self.all_parameters)

    @property
    def must_measure(self) -> bool:
        """Whether the gate fails the test if it ends with no figure."""
        return any(one.nodeid in self.baseline.expected and self._is_gated(one) for one in self.results[:1])

    def result_for(self, record: Record) -> Result | None:
        """The first result that the record can be compared with, or else the first of all."""
        results = self.results
        fitting = (one for one in results if not obstacles(one.record, record, self.policy.other_card))
        return next(fitting, results[0] if results else None)

    def verdict(self, record: Record) -> Verdict | None:
        baseline = self.baseline
        if not (result := self.result_for(record)):
            return judge(
                self.nodeid,
                record,
                None,
                self.policy,
                baseline.name is not None,
                why_incomplete=baseline.why_incomplete,
            )
        is_preferred = result is baseline.results[result.nodeid][0]
        history = baseline.histories.get(result.nodeid, NO_HISTORY) if is_preferred else NO_HISTORY
        verdict = judge(
            self.nodeid,
            record,
            result.record,
            self.policy,
            True,
            history,
            revisions=(result.revision, baseline.own_revision),
        )
        if verdict and result.run_name != baseline.name:
            verdict.notes.append(f"the baseline's result is from {result.run_name}.")
        if verdict and result.nodeid != self.nodeid:
            verdict.notes.append(moved_from(result.nodeid))
        return verdict

    def vet(self, blank: Record) -> None:
        """Add what the gate knows of the test to its record, and refuse one that could not be compared."""
        policy = self.policy
        blank.parameters = self.parameters
        blank.thresholds = {metric: share for metric, share in policy.thresholds.items() if metric in policy.required}
        result = self.result_for(blank)
        if result and self._is_gated(result) and (barred := obstacles(result.record, blank, self.policy.other_card)):
            raise GateError(f"not comparable: {' '.join(map(str, barred))}")

    def _is_gated(self, result: Result) -> bool:
        return is_gated(result.record, self.policy) and not self.policy.accepts(self.nodeid)


def moved_from(nodeid: str) -> str:
    """The note for a test whose parameters had this other id in the baseline."""
    return f"in the baseline, these parameters were {nodeid.partition('::')[2]}."
