"""A gated test passes only if it was compared, and a large rise is ruled out."""

import json
import re
import shlex

import pytest
from burning import DEARER, GATE, MODULE, QUICK, SAME
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_energybench.cli import main
from pytest_energybench.gate.policy import Policy, accept_flag
from pytest_energybench.gate.renames import find_renames

TIGHT = ("--benchmark-compare", "--energybench-compare-fail=energy:5%")
UNEVEN = """
import random
def test_it(energybench):
    draws = random.Random({seed})
    def burn():
        until = time.thread_time() + {cost} * draws.uniform(0.01, 0.3)
        while time.thread_time() < until: pass
    energybench(burn)
"""


def printed_flags(result):
    ways_out = re.findall(r"^  \w.*pass (--energybench-accept=.+)\.$", result.stdout.str(), re.M)
    return [word for word in shlex.split(" ".join(ways_out)) if word.startswith("--")]


def test_long_uneven_calls_are_measured_until_a_large_rise_shows(run, saved):
    run(UNEVEN.format(seed=1, cost=1), "--benchmark-save=main")
    run(UNEVEN.format(seed=2, cost=3), *TIGHT, "--benchmark-autosave").assert_outcomes(passed=1, failed=1)
    assert saved()["test_it"]["verdict"]["status"] == "regressed"


@pytest.mark.parametrize(("low_share", "fails"), [(0.9, False), (0.5, True)])
def test_a_small_doubt_passes_and_a_large_one_says_what_would_help(run, baseline, low_share, fails):
    def widen(record):
        record["metrics"]["energy"]["low"] = low_share * record["metrics"]["energy"]["value"]
        record["metrics"]["energy"]["high"] = (2 - low_share) * record["metrics"]["energy"]["value"]

    baseline(widen)
    result = run(SAME, *TIGHT)
    result.assert_outcomes(passed=2 - fails, failed=fails)
    assert ("worse by 25% or more" in result.stdout.str()) == fails
    assert "Save it again" in result.stdout.str()


def test_a_budget_fails_a_window_too_short_to_show_that_it_holds(run):
    source = "def test_it(energy_meter):\n    with energy_meter.window(): sum(range(10_000))"
    assert run(source, "--energybench-budget=energy:1J").ret == pytest.ExitCode.OK
    marked = source.replace("sum(range(10_000))", "[time.thread_time() for _ in range(250)]")  # 5 ms
    run(marked, "--energybench-budget=energy:60mJ").stdout.fnmatch_lines(["*by 25% or more*more work in the window*"])


@pytest.mark.parametrize(
    "unmeasured",
    [
        "def test_it(energybench): pytest.skip()",
        f"{SAME}; assert False",
        "def test_it(energybench): pass",
        "def test_it(energybench, no_such_fixture): pass",
        f"@pytest.mark.xfail\n{SAME}; assert False",
        "import tracemalloc\ndef test_it(energybench): tracemalloc.start(); measure(energybench); tracemalloc.stop()",
    ],
    ids=["skipped", "failed", "measured nothing", "error", "xfail", "discredited"],
)
def test_what_the_baseline_could_not_measure_is_not_new(run, unmeasured):
    run(unmeasured, "--benchmark-save=main")
    result = run(DEARER, *GATE)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["NOT COMPARABLE *", "  it is not new*0001_main*"])
    run(DEARER, *GATE, *printed_flags(result)).assert_outcomes(passed=2)


def with_parameter(value, cost=1, name="test_it"):
    return f"@pytest.mark.parametrize('p', [{value!r}])\ndef {name}(energybench, p): measure(energybench, {cost})"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (with_parameter("a"), lambda cost: with_parameter("a", cost, "test_renamed")),
        (with_parameter("eager"), lambda cost: with_parameter("lazy", cost)),
        (with_parameter("/ci/run-17/x.bin"), lambda cost: with_parameter("/ci/run-18/x.bin", cost)),
        (SAME, lambda cost: f"class TestAll:\n    def test_it(self, energybench): measure(energybench, {cost})"),
    ],
    ids=["renamed", "edited parameter", "path", "moved into a class"],
)
def test_a_test_under_another_id_is_compared_with_the_one_that_vanished(run, pytester, before, after):
    run(before, "--benchmark-save=main")
    same = run(after(1), *GATE)
    same.assert_outcomes(passed=2)
    same.stdout.no_fnmatch_line("Vanished: *")
    run(after(5), *GATE).stdout.fnmatch_lines(["REGRESSED *", "*1 failed, 1 passed*"])
    run(after(5), "--benchmark-save=head")
    assert main(["compare", "main", "head", "--fail=energy:40%"]) == 1


@pytest.mark.parametrize(
    ("after", "code"),
    [
        (with_parameter(128), "renamed"),
        (with_parameter(64, 0.2, "test_other"), "unproven-saving"),
        (with_parameter(64, "1, fingerprint='x'", "test_other"), "other-inputs"),
    ],
    ids=["other numbers", "cheaper", "other inputs"],
)
def test_one_whose_work_may_be_other_fails_until_it_is_accepted(run, after, code):
    run(with_parameter(64), "--benchmark-save=main")
    result = run(after, *GATE)
    result.assert_outcomes(passed=1, failed=1)
    run(after, *GATE, *printed_flags(result), "--benchmark-json=run.out").assert_outcomes(passed=2)
    with open("run.out") as file:
        assert json.load(file)["benchmarks"][-1]["extra_info"]["energybench"]["verdict"]["codes"] == [code]


def test_a_moved_file_is_still_gated(run, pytester):
    run(SAME, "--benchmark-save=main")
    (pytester.path / "test_cost.py").unlink()
    pytester.makepyfile(test_moved=MODULE + DEARER)
    pytester.runpytest(*QUICK, *GATE, "test_moved.py").assert_outcomes(passed=1, failed=1)


def test_the_printed_flag_accepts_no_other_test(run, pytester):
    source = "@pytest.mark.parametrize('p', ['*', 'a b', 'a?b'])\ndef test_it(energybench, p): measure(energybench, {})"
    pytester.makepyfile(test_twin=MODULE + source.format(1))
    run(source.format(1), "--benchmark-save=main")
    pytester.makepyfile(test_twin=MODULE + source.format(3))
    flags = printed_flags(run(source.format(3), *GATE))
    assert len(set(flags)) == 6
    for flag in sorted(set(flags))[:3]:
        run(source.format(3), *GATE, flag).assert_outcomes(passed=3, failed=5)


def test_tests_that_fail_alike_keep_a_flag_each(run):
    source = "@pytest.mark.parametrize('p', ['*', 'a b'])\ndef test_it(energybench, p): {}"
    run(source.format("pytest.skip()"), "--benchmark-save=main")
    result = run(measured := source.format("measure(energybench)"), *GATE)
    assert result.stdout.str().count("pass --energybench-accept") == 1
    assert len(printed_flags(result)) == 2
    run(measured, *GATE, *printed_flags(result)).assert_outcomes(passed=3)


NAMES = st.text("ab*?\\[]. '", min_size=1, max_size=4)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(NAMES, NAMES)
def test_a_flag_accepts_exactly_its_own_id(one, other):
    nodeid, other_id = f"t.py::test[{one}]", f"t.py::test[{other}]"
    (flag,) = shlex.split(accept_flag(nodeid))
    policy = Policy(accept=(flag.partition("=")[2],))
    assert policy.accepts(nodeid)
    assert policy.accepts(other_id) == (one == other)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.sets(st.tuples(st.sampled_from(["fp8", "bf16", "f32"]), st.integers(1, 40)), min_size=1, max_size=30))
def test_every_case_of_a_renamed_function_finds_its_own(cases):
    earlier_ids = {f"t.py::test_new[{a}-{b}]": f"t.py::test_old[{a}-{b}]" for a, b in cases}
    assert find_renames(earlier_ids, earlier_ids.values()).earlier_ids == earlier_ids
