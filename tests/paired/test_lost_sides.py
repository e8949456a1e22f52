"""If either side crashes, hangs or is interrupted, finished results are kept and nothing is left behind."""

import json
import signal
import sys
import time

import pytest

BETWEEN_TWO = """
def test_before(energybench): energybench(work.burn)

def test_faulty(energybench):
    calls = itertools.count()
    def call():
        work.burn()
        if next(calls) == 20 and work.COST == {cost}:
            subprocess.Popen(["sleep", "600"], start_new_session=True) if work.COST == 1 else None
            open(os.environ["REACHED"], "w").close()
            {fault}
    energybench(call)

def test_after(energybench): energybench(work.burn)
"""
BASE, CHANGE = 1, 1.01


@pytest.fixture
def faulty(project, monkeypatch):
    def faulty(side, fault):
        monkeypatch.setenv("REACHED", str(reached := project.path.parent / "reached"))
        project.work(BASE)
        project.tests(BETWEEN_TWO.format(cost=side, fault=fault), imports="itertools, subprocess, work")
        project.commit()
        project.work(CHANGE)
        return reached

    return faulty


def wait_for(condition):
    until_s = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < until_s
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("fault", "said"), [("os.abort()", "killed by a signal"), ("time.sleep(600)", "no answer for")]
)
@pytest.mark.thorough
def test_a_lost_base_fails_that_test_alone(project, faulty, fault, said):
    faulty(BASE, fault)
    project.run("--energybench-against-timeout=8").assert_outcomes(passed=2, failed=1)
    assert project.statuses() == {
        "test_before": "unchanged",
        "test_faulty": "not comparable",
        "test_after": "unchanged",
    }
    assert said in project.verdicts()["test_faulty"]["reason"]


def test_a_test_that_now_skips_fails_even_if_the_base_is_lost_on_it(project, faulty):
    faulty(BASE, "os.abort()")
    skipping = BETWEEN_TWO.format(cost=BASE, fault="").replace("calls = itertools.count()", "pytest.skip()")
    project.tests(skipping)
    result = project.run("-k", "not after")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*now skips*"])


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.thorough
def test_a_run_that_is_ended_while_the_base_hangs(project, faulty, ending):
    reached = faulty(BASE, "time.sleep(600)")
    command = [sys.executable, "-m", "pytest", *project.arguments("--benchmark-autosave")]
    with project.pytester.popen(command, stdin=None) as leader:
        wait_for(reached.exists)
        assert project.left_over()
        leader.send_signal(ending)
        leader.communicate(timeout=60)
    wait_for(lambda: not project.left_over())
    project.pytester.runpytest("--energybench", "--collect-only")  # stores the journal of a run that was killed
    (path,) = project.path.glob(".benchmarks/*/*.json")
    (row,) = json.loads(path.read_text())["benchmarks"]
    assert row["extra_info"]["energybench"]["verdict"]["status"] == "unchanged"


@pytest.mark.thorough
def test_a_worker_that_crashes_takes_its_base_with_it(project, faulty):
    faulty(CHANGE, "os._exit(1)")
    project.pytester.runpytest_subprocess(*project.arguments("-n1")).assert_outcomes(passed=2, failed=1)
    assert project.statuses() == {"test_before": "unchanged", "test_after": "unchanged"}
    wait_for(lambda: not project.left_over())


def test_a_base_that_cannot_start_fails_the_gate_with_its_output(dearer):
    dearer.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--size')")
    result = dearer.run("--size=4")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["the base's tests cannot be collected: *", "*unrecognized arguments: --size=4"])
