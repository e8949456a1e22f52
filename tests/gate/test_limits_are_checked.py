"""A limit that checked nothing is an error, and other plugins do not sway the gate."""

import importlib.util

import pytest
from burning import DEARER, GATE, MODULE, SAME

BUDGET = "@pytest.mark.energybench(budget={'energy': '1 mJ'})"
# Reports a failed attempt as pytest-rerunfailures does. That plugin leaves a thread behind in each in-process run.
RERUNNING = """
from _pytest.runner import runtestprotocol

def pytest_runtest_protocol(item, nextitem):
    for attempt in range(2):
        reports = runtestprotocol(item, nextitem=nextitem, log=False)
        again = not attempt and reports[1].failed
        reports[1].outcome = "rerun" if again else reports[1].outcome
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        if not again:
            return True
"""


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("def test_it(request): measure(request.getfixturevalue('energybench'))", "*breaks its budget*"),
        ("def test_it(energybench): pass", "*mark checked nothing*"),
        ("def test_it(benchmark): benchmark.pedantic(int)", "*mark checked nothing*"),
        ("def test_it(): pass", "*mark checked nothing*"),
    ],
)
def test_a_mark_is_enforced_or_fails(run, test, message):
    result = run(f"{BUDGET}\n{test}")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines([message])


@pytest.mark.parametrize(("chosen", "passed"), [("test_cost.py", 2), ("test_cost.py::test_plain", 1)])
def test_a_modules_mark_spares_the_plain_tests_beside_its_energy_tests(run, chosen, passed):
    source = "pytestmark = pytest.mark.energybench(budget={'energy': '1 kJ'})\ndef test_plain(): pass"
    run(source, chosen).assert_outcomes(passed=passed)


def test_a_fixture_that_is_asked_for_late_is_gated(run, baseline):
    late = "def test_it(request): measure(request.getfixturevalue('energybench'), {})"
    run(late.format(1), *GATE).assert_outcomes(passed=2)
    run(late.format(2), *GATE).assert_outcomes(passed=1, failed=1)


@pytest.mark.parametrize("off", [(), ("--energybench", "--benchmark-disable")], ids=["no flag", "disabled"])
def test_with_measuring_off_a_mark_fails_only_a_run_that_is_meant_as_a_gate(baseline, pytester, off):
    pytester.makepyfile(test_cost=f"{MODULE}{BUDGET}\n{SAME}")
    pytester.runpytest(*off).assert_outcomes(passed=2)
    result = pytester.runpytest(*off, "--benchmark-compare")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*test_it has limits, but*"])


def test_an_empty_name_for_the_baseline_is_an_error(run, baseline):
    result = run(f"@pytest.mark.energybench(fail={{'energy': '40%'}})\n{DEARER}", "--benchmark-compare=")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*names no run*"])


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_a_skipped_subtest_is_no_skipped_test(run, baseline):
    source = "def test_it(energybench, subtests):\n with subtests.test(): pytest.skip()\n measure(energybench, {})"
    assert run(source.format(1), *GATE).ret == pytest.ExitCode.OK
    assert run(source.format(2), *GATE).ret == pytest.ExitCode.TESTS_FAILED


def test_a_test_that_passes_on_a_rerun_has_passed(run, baseline, saved, pytester):
    pytester.makeconftest(RERUNNING)
    source = "tries = []\ndef test_it(energybench):\n tries.append(1)\n assert tries[1:]\n measure(energybench)"
    result = run(source, *GATE, "--benchmark-autosave")
    assert result.ret == pytest.ExitCode.OK
    result.stdout.no_fnmatch_line("Failed: *")
    assert saved()["test_it"]["outcome"] == "passed"
    assert saved.runs()[-1]["energybench"]["unmeasured"] == []


@needs("pytest_socket")
def test_the_gate_works_without_sockets(run, baseline):
    baseline(lambda record: record["meter"]["devices"][0].pop("reference_s"))  # a new process's is not held steady
    dearer = "def test_it(energybench): measure(energybench, 5)"
    run(dearer, *GATE, "--disable-socket", "-k", "test_it", subprocess=True).assert_outcomes(failed=1)


@needs("pytest_forked")
@pytest.mark.timeout(60)
def test_a_fork_is_refused_at_once(run):
    run(SAME, "--forked").stderr.fnmatch_lines(["*--forked cannot be used while measuring*"])
    result = run(f"@pytest.mark.forked\n{SAME}", "-k", "test_it", subprocess=True)
    assert result.ret == pytest.ExitCode.TESTS_FAILED  # and not a wait for its parent's lock
