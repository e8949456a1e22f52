"""Tests that were written for pytest-benchmark's own fixture."""

import pytest

TESTS = """
import os
N = int(os.environ.get("N", 20_000))

def test_called(benchmark):
    assert benchmark(sum, range(N), start=1) == sum(range(N)) + 1

def test_pedantic(benchmark):
    left = []
    setup = lambda: left.append(1) or ((range(N),), {})
    benchmark.pedantic(sum, setup=setup, rounds=7, warmup_rounds=1)
    assert len(left) > 8

def test_other(): pass
"""
BRIEF = ("--energybench-max-time=0.3", "--benchmark-max-time=0.01", "--energybench-meter=estimate")


def test_with_all_they_get_a_record_in_their_own_row_and_are_gated(pytester, saved, monkeypatch):
    pytester.makepyfile(TESTS)
    result = pytester.runpytest("--energybench-all", "--benchmark-save=main", *BRIEF)
    result.assert_outcomes(passed=3, warnings=0)
    result.stdout.no_fnmatch_line("*Add --energybench-all*")
    called, pedantic = saved.runs()[0]["benchmarks"]
    assert pedantic["stats"]["rounds"] == 7
    assert called["extra_info"]["energybench"]["metrics"]["energy"]["value"] > 0

    gate = ("--benchmark-compare", "--energybench-compare-fail=energy:30%", *BRIEF)
    without = pytester.runpytest("--energybench", *gate)
    assert without.ret == pytest.ExitCode.TESTS_FAILED
    without.stdout.fnmatch_lines(["*--energybench-all*"])
    monkeypatch.setenv("N", "400000")
    result = pytester.runpytest("--energybench-all", *gate)
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines_random(["REGRESSED *test_called", "REGRESSED *test_pedantic"])


def test_work_that_cannot_be_repeated_is_told_why_it_was(pytester):
    pytester.makepyfile("def test_it(benchmark): benchmark.pedantic([1, 2].pop, rounds=2)")
    result = pytester.runpytest("--energybench-all", *BRIEF)
    result.stdout.fnmatch_lines(["*IndexError*", "*--energybench-all then calls it many more times*`setup`*"])


def test_without_it_one_line_counts_them(pytester):
    pytester.makepyfile(TESTS.replace("> 8", "== 8") + "def test_ours(energybench): energybench(sum, range(N))")
    result = pytester.runpytest("--energybench", *BRIEF)
    result.assert_outcomes(passed=4)
    result.stdout.fnmatch_lines(["Energy of 1 test.", "energybench: 2 tests of the stock*Add --energybench-all."])


def test_they_are_measured_under_xdist_where_the_stock_fixture_is_off(pytester, saved):
    pytester.makepyfile(TESTS)
    pytester.runpytest("--energybench-all", "-n1", "--benchmark-save=main", *BRIEF).assert_outcomes(passed=3)
    assert [record["meter"]["kind"] for record in saved().values()] == ["estimate"] * 2


@pytest.mark.parametrize("flags", [(), ("--energybench", *BRIEF)])
def test_renaming_the_fixture_works_and_teardown_follows_every_call(pytester, flags):
    pytester.makepyfile("""
        import itertools, time

        def test_renamed(energybench):
            numbers, called, torn_down = itertools.count(), [], []
            def teardown(number):
                torn_down.append(number)
                time.sleep(0.005)
            setup = lambda: ((next(numbers),), {})
            energybench.group = "renamed"
            energybench.pedantic(called.append, setup=setup, teardown=teardown, rounds=5, iterations=1, warmup_rounds=2)
            assert called == torn_down != []
            assert not energybench.result or energybench.result.metrics["time"].value < 0.005
    """)
    pytester.runpytest(*flags).assert_outcomes(passed=1)
