"""The search for a commit, on histories whose costs are known."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_energybench.gate.bisection import bisect
from pytest_energybench.results.record import Change


def searched(costs, parents=None, broken=(), metric="energy"):
    """Commits are numbered from the good one, which is 0. Returns the finding and the number of comparisons."""
    parents = parents or {str(at): [str(at - 1)] for at in range(1, len(costs))}
    made = []

    def compare(base, commit, threshold):
        made.append(commit)
        share = costs[int(commit)] / costs[int(base)] - 1
        found = Change(baseline=1, share=share, low=share - 0.005, high=share + 0.005, status="unchanged")
        return None if {int(base), int(commit)} & set(broken) else found.replaced(threshold=threshold)

    return bisect(parents, "0", metric, compare("0", str(len(costs) - 1), 0.01), compare), len(made)


@settings(derandomize=True, max_examples=60)
@given(st.integers(1, 200).flatmap(lambda count: st.tuples(st.just(count), st.integers(1, count))))
def test_a_step_is_named_in_two_comparisons_more_than_the_logarithm(case):
    count, culprit = case
    finding, made = searched([1.03 if at >= culprit else 1 for at in range(count + 1)])
    assert (finding.suspects, finding.explains_the_rise) == ([str(culprit)], True)
    assert made <= math.ceil(math.log2(count)) + 2


def test_a_fall_in_a_rate_is_a_regression():
    finding, _ = searched([10, 10, 10, 7, 7], metric="tokens_per_second")
    assert (finding.suspects, finding.explains_the_rise) == (["3"], True)


def test_a_rise_that_is_spread_or_follows_another_is_explained_by_no_commit():
    for costs in ([1.004**at for at in range(17)], [1, 1.1, 1.1, 1.21, 1.21], [1, 1.05, 1.05, 1.5, 1.5]):
        assert not searched(costs)[0].explains_the_rise


def test_commits_that_do_not_run_are_stepped_over_and_stay_suspects_beside_the_step():
    costs = [1] * 6 + [1.1] * 3
    assert searched(costs, broken=[3, 4, 7])[0].suspects == ["6"]
    finding, _ = searched(costs, broken=[5, 6])
    assert (finding.suspects, finding.parent) == (["5", "6", "7"], "4")


def test_the_search_goes_into_a_merged_branch():
    parents = {"1": ["0"], "2": ["1"], "3": ["0"], "4": ["3"], "5": ["4"], "6": ["2", "5"], "7": ["6"]}
    finding, _ = searched([1, 1, 1, 1, 1.1, 1.1, 1.1, 1.1], parents)
    assert (finding.suspects, finding.parent, finding.explains_the_rise) == (["4"], "3", True)
