"""What one test is held to: its policy, and its place in the baseline."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.gate.baseline import Baseline, Result
from pytest_energybench.gate.change import NO_TRENDS
from pytest_energybench.gate.comparability import Reason, obstacles
from pytest_energybench.gate.policy import Policy
from pytest_energybench.gate.renames import Renames
from pytest_energybench.gate.verdicts import Evidence, in_words, is_gated, obstacles_in
from pytest_energybench.results.record import Record
from pytest_energybench.results.scope import call_id

__tracebackhide__ = True


class GateError(EnergybenchError):
    """The gate fails this test, by its `verdicts` or for a `problem` that none of them states."""

    def __init__(self, problem: str, verdicts: Sequence[str] = ()) -> None:
        super().__init__(problem, verdicts)
        self.problem, self._verdicts = problem, verdicts

    def __str__(self) -> str:
        return "\n".join(filter(None, [*self._verdicts, self.problem]))


@dataclasses.dataclass(frozen=True)
class Expectation:
    nodeid: str
    policy: Policy
    baseline: Baseline
    parameters: str | None = None
    all_parameters: Collection[str] = ()
    """The hashes of the parameters of this test, and of all that are there now."""
    renames: Renames = dataclasses.field(default_factory=Renames)

    @property
    def results(self) -> Sequence[Result]:
        if earlier_id := self.renames.earlier_ids.get(self.nodeid):
            return self.baseline.results.get(earlier_id, [])
        return self.baseline.results_for(self.nodeid, self.parameters, self.all_parameters)

    @property
    def must_measure(self) -> bool:
        """Whether the gate fails the test if it ends with no figure."""
        return any(one.nodeid in self.baseline.expected and self._is_gated(one.record) for one in self.results[:1])

    def of_call(self, call: str | None) -> Expectation:
        """What one of the test's calls is held to. It follows the test through a rename or a move."""
        if call is None:
            return self
        nodeid, earlier_id = call_id(self.nodeid, call), self.renames.earlier_ids.get(self.nodeid)
        return dataclasses.replace(
            self,
            nodeid=nodeid,
            parameters=self.parameters and call_id(self.parameters, call),
            all_parameters={call_id(one, call) for one in self.all_parameters},
            renames=Renames({nodeid: call_id(earlier_id, call)} if earlier_id else {}),
        )

    def gated_calls(self) -> list[str]:
        """The names of the calls after its first that the baseline has, and that the gate holds."""
        calls = (call for one in self.results[:1] for call in self.baseline.further_calls.get(one.nodeid, ()))
        return [call for call in calls if self.of_call(call).must_measure]

    def why_not_new(self) -> Reason | None:
        """Why a test with no result in the baseline cannot be taken for a new one, if so."""
        return self.baseline.why_not_new(self.nodeid) or self.renames.why_not_new()

    def evidence(self, record: Record) -> Evidence:
        """The record with the first result that it can be compared with, or else the first of all."""
        baseline, results = self.baseline, self.results
        if not results:
            return Evidence(record, baseline.name is not None, why_not_new=self.why_not_new())
        result = next((one for one in results if not obstacles(one.record, record, self.policy.other_card)), results[0])
        is_preferred = result is baseline.results[result.nodeid][0]
        return Evidence(
            record,
            is_compared=True,
            baseline=result.record,
            baseline_id=result.nodeid if result.nodeid != self.nodeid else None,
            history=baseline.trends_by_test.get(result.nodeid, NO_TRENDS) if is_preferred else NO_TRENDS,
            revisions=(result.revision, baseline.own_revision),
            notes=[f"the baseline's result is from {result.run_name}."] if result.run_name != baseline.name else [],
        )

    def labelled(self, record: Record) -> Record:
        """The record with what the gate knows of its test."""
        own = {metric: share for metric, share in self.policy.thresholds.items() if metric in self.policy.required}
        return record.replaced(parameters=self.parameters, thresholds=own)

    def precheck(self, header: Record) -> None:
        """Refuse a gated test that could not be compared, before it is measured."""
        evidence = self.evidence(self.labelled(header))
        if (
            evidence.baseline
            and self._is_gated(evidence.baseline)
            and (barred := obstacles_in(self.nodeid, evidence, self.policy))
        ):
            raise GateError(f"not comparable: {in_words(barred, self.nodeid)}")

    def _is_gated(self, baseline: Record) -> bool:
        return is_gated(baseline, self.policy) and not self.policy.accepts(self.nodeid)
