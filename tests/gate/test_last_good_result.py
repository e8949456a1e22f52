"""Each test's baseline is its last good result that can be compared, and that did the same work."""

import json

import pytest
from burning import DEARER, GATE, MODULE, QUICK, SAME

from pytest_energybench.cli import main

SHARD = "def pytest_collection_modifyitems(items): del items[1:]"


def assert_regressed_against_the_first_run(result):
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["REGRESSED *", "*result is from 0001_main*"])


@pytest.mark.parametrize(
    ("source", "conftest", "flags"),
    [
        ("def test_it(energybench): pytest.skip()", "", ()),
        (f"@pytest.mark.xfail\n{DEARER}; assert False", "", ()),
        (f"@pytest.mark.xfail(run=False)\n{SAME}", "", ()),
        (f"{DEARER}; pytest.skip()", "", ()),
        ("def test_it(energybench, no_such_fixture): pass", "", ()),
        (SAME, SHARD, ()),
        (SAME, "", ("--deselect=test_cost.py::test_it",)),
        ("", "", ()),
    ],
    ids=["skip", "xfail", "not run", "late skip", "error", "shard", "deselected", "removed and put back"],
)
def test_however_a_later_run_lacks_it(run, baseline, pytester, source, conftest, flags):
    pytester.makeconftest(conftest)
    run(source, "--benchmark-save=main", *flags)
    pytester.makeconftest("")
    assert_regressed_against_the_first_run(run(DEARER, *GATE))
    assert_regressed_against_the_first_run(run(DEARER, "--benchmark-compare=main", GATE[1]))


def test_after_a_collection_error_it_is_still_expected(run, baseline, pytester):
    other = pytester.makepyfile(test_other=MODULE)
    run("import not_installed", "--benchmark-save=main", "--continue-on-collection-errors")
    run("", *GATE).stdout.fnmatch_lines(["Vanished: test_cost.py::test_it*"])
    other.unlink()
    assert_regressed_against_the_first_run(run(DEARER, *GATE))


def test_a_result_that_cannot_be_compared_gives_way_to_an_earlier_one(run, baseline):
    run(SAME, "--benchmark-save=main", "--energybench-watts-per-core=7")
    assert_regressed_against_the_first_run(run(DEARER, *GATE))


def test_a_test_that_a_partial_run_never_reached_is_not_new(run):
    run(f"def test_breaks(): assert False\n{SAME}", "-x", "--benchmark-save=main")
    result = run(DEARER, "--benchmark-compare=main", GATE[1])
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*0001_main stopped early*"])


def test_under_strict_a_gated_test_cannot_vanish_until_that_is_accepted(run, baseline):
    strict = (*GATE, "--energybench-strict")
    result = run("", *strict, "--benchmark-autosave")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*test_it is gated, and has vanished*"])
    assert run("", *strict).ret == pytest.ExitCode.TESTS_FAILED
    narrow = ("-k", "steady", "--benchmark-autosave")
    assert run("", *strict, *narrow, "--energybench-accept=test_it").ret == pytest.ExitCode.OK
    result = run("", *strict)
    assert result.ret == pytest.ExitCode.OK
    result.stdout.no_fnmatch_line("*anished*")


def parametrised(costs, factor=1):
    return f"""
@pytest.mark.parametrize("cfg", [{{"cost": cost}} for cost in {costs}])
def test_it(energybench, cfg): measure(energybench, cfg["cost"] * {factor})
"""


@pytest.mark.parametrize("is_of_an_earlier_release", [False, True])
def test_results_follow_their_parameters_from_one_position_to_another(run, pytester, saved, is_of_an_earlier_release):
    run(parametrised([4, 2, 1]), "--benchmark-save=main")
    if is_of_an_earlier_release:
        (document,) = saved.runs()
        for row in document["benchmarks"]:
            row["extra_info"]["energybench"].pop("parameters", None)
        next(pytester.path.glob(".benchmarks/*/*.json")).write_text(json.dumps(document))
    run(parametrised([2, 1], factor=2), *GATE).assert_outcomes(passed=1, failed=2)
    run(parametrised([8, 4, 2, 1]), *GATE, "--benchmark-autosave").assert_outcomes(passed=5)
    new, *moved = (saved()[f"test_it[cfg{at}]"]["verdict"] for at in range(4))
    assert new["status"] == "new"
    assert [one["changes"]["energy"]["share"] for one in moved] == pytest.approx([0] * 3, abs=0.3)


def test_other_parameters_at_the_same_position_are_not_comparable(run):
    run(parametrised([4]), "--benchmark-save=main")
    run(parametrised([1]), *GATE).stdout.fnmatch_lines(["  not comparable: *position in a list*"])


def test_last_failed_misses_no_test(run, pytester):
    pytester.makepyfile(test_other=MODULE)
    run(SAME, "--benchmark-save=main")
    run(DEARER, *GATE).assert_outcomes(passed=2, failed=1)
    result = pytester.runpytest(*QUICK, *GATE, "--lf")
    assert result.parseoutcomes()["failed"] == 1
    result.stdout.no_fnmatch_line("*anished*")


def copied(pytester, name, copies):
    """Save the newest run again that many times."""
    newest = max(pytester.path.glob(".benchmarks/*/*.json"))
    for number in range(int(newest.name[:4]) + 1, int(newest.name[:4]) + 1 + copies):
        newest.with_name(f"{number:04}_{name}.json").write_text(newest.read_text())


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        ("def test_it(energybench): pytest.skip()", ()),
        (f"{DEARER}; assert False", ()),
        (SAME, ("--energybench-watts-per-core=7",)),
    ],
    ids=["skipped", "failed", "other conditions"],
)
def test_however_long_the_history_since(run, baseline, pytester, source, flags):
    run(source, "--benchmark-save=main", *flags)
    copied(pytester, "main", 60)
    assert_regressed_against_the_first_run(run(DEARER, *GATE))


def test_a_test_that_was_removed_long_ago_has_not_vanished_now(run, baseline, pytester):
    run("", "--benchmark-save=main")
    copied(pytester, "main", 3)
    run("", "--benchmark-save=main", "--deselect=test_cost.py::test_it")
    copied(pytester, "main", 60)
    result = run("", *GATE)
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("Vanished*")


def test_the_records_of_runs_that_add_nothing_are_not_read(run, baseline, pytester, capsys):
    copied(pytester, "main", 60)
    [oldest] = pytester.path.glob(".benchmarks/*/0001_main.json")
    oldest.write_text(oldest.read_text().replace('"metrics"', '"lost"'))
    run(f"{SAME}\ndef test_new(energybench): energybench(int)", *GATE).assert_outcomes(passed=3)
    for command in (["report"], ["report", "-o", "page.html"], ["history"]):
        assert main(command) == 0
    assert "all but each test's last 50 runs. Add --runs=61." in capsys.readouterr().out
    assert main(["history", "--runs=61"]) == 0
    assert "0001_main.json" in capsys.readouterr().out
