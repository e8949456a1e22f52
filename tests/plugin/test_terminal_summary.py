"""The whole of pytest's output, and what the other reports say of a test that has no figure."""

import csv
import importlib.util
import json
import sys

import pytest

QUICK = ("--energybench", "--energybench-meter=estimate", "--energybench-max-time=0.02", "--energybench-min-time=0")
GATE = ("--benchmark-compare=main", "--energybench-compare-fail=energy:50%")
LONG_ENOUGH = "--energybench-max-time=1"  # of scripted time, beside which a real stall is small
SUITE = """
import time, pytest

def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass

@pytest.mark.parametrize("size", range({tests}))
def test_fused_linear_cross_entropy(energybench, size):
    print("chatter")
    energybench(burn, 0.1 * ({dearer} if size == 1 else 1))
"""
REPORTS = ["energy.md", "energy.txt", "energy.csv", *(["energy.html"] if importlib.util.find_spec("plotly") else [])]


@pytest.fixture
def regressed(pytester, scripted_clock):
    def regressed(tests, *flags):
        pytester.makepyfile(test_ops=SUITE.format(tests=tests, dearer=1))
        pytester.runpytest(*QUICK, LONG_ENOUGH, "--benchmark-save=main").assert_outcomes(passed=tests)
        pytester.makepyfile(test_ops=SUITE.format(tests=tests, dearer=10))
        result = pytester.runpytest(*QUICK, LONG_ENOUGH, *GATE, *flags)
        result.assert_outcomes(passed=tests - 1, failed=1)
        return result

    return regressed


@pytest.mark.thorough
def test_one_regression_among_200_takes_25_lines_and_is_told_once(regressed, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setenv("CI", "true")  # where pytest's short summary has whole messages
    result = regressed(200)
    assert len(result.outlines) <= 25
    assert result.stdout.str().count("energy +") == 1
    nodeid = "test_ops.py::test_fused_linear_cross_entropy?1?"
    result.stdout.fnmatch_lines(
        ["Energy gate failed *: 1 regressed, 199 unchanged.", f"REGRESSED {nodeid}", f"FAILED {nodeid}"]
    )


def test_junit_keeps_the_whole_failure(regressed, pytester):
    regressed(2, "--junitxml=junit.xml")
    assert "regressed: energy +" in (pytester.path / "junit.xml").read_text()


def test_v_gives_every_test_and_a_failures_output(regressed):
    regressed(2, "-v").stdout.fnmatch_lines(["chatter", "REGRESSED *", "test_fused*?0? *unchanged*"])


def test_a_failure_of_the_tests_own_keeps_its_traceback_beside_the_gates(regressed, pytester):
    pytester.makeconftest("def pytest_runtest_teardown(item):\n    assert '[1]' not in item.name, 'left a mess'")
    pytester.makepyfile(test_ops=SUITE.format(tests=2, dearer=1))
    pytester.runpytest(*QUICK, LONG_ENOUGH, "--benchmark-save=main", "--noconftest")
    pytester.makepyfile(test_ops=SUITE.format(tests=2, dearer=10))
    result = pytester.runpytest(*QUICK, LONG_ENOUGH, *GATE)
    result.assert_outcomes(passed=1, failed=1, errors=1)
    result.stdout.fnmatch_lines(["E *left a mess", "REGRESSED *", "  energy +*", "  AssertionError: left a mess"])


def reported(pytester, *flags):
    """The energy section, each report, and the saved run if there is one."""
    result = pytester.runpytest(*QUICK, *(f"--energybench-report={name}" for name in REPORTS), *flags)
    section = result.stdout.str().partition("= energy =")[2].partition("short test summary")[0]
    files = [*(pytester.path / name for name in REPORTS), *pytester.path.glob("run.out")]
    return [section, *(path.read_text() for path in files)]


@pytest.mark.parametrize(
    "test",
    [
        "def test_it(energybench): raise MemoryError('no room left')",
        "def test_it(energybench): energybench(lambda: pytest.fail('no room left'))",
        "def test_it(energybench): energybench(sum, [1]); assert False, 'no room left'",
        "@pytest.fixture\ndef inputs(): raise OSError('no room left')\ndef test_it(inputs, energybench): pass",
    ],
    ids=["before", "during", "after", "in a fixture"],
)
def test_every_report_has_the_cause(pytester, test):
    pytester.makepyfile(f"import pytest\n{test}\ndef test_plain(): assert False, 'not ours'")
    texts = reported(pytester)
    assert all("no room left" in text and "not ours" not in text for text in texts)
    assert "Energy of 1 test: 1 failed." in texts[0]
    assert {line["outcome"] for line in csv.DictReader(texts[3].splitlines())} == {"failed"}


def test_a_run_with_no_figure_replaces_an_earlier_runs_json(pytester):
    pytester.makepyfile("def test_it(energybench): energybench(sum, range(1000))")
    pytester.runpytest(*QUICK, "--benchmark-json=run.out", "--benchmark-save=main").assert_outcomes(passed=1)
    pytester.makepyfile("def test_it(energybench): raise MemoryError('no room left')")
    pytester.runpytest(*QUICK, "--benchmark-json=run.out").assert_outcomes(failed=1)
    command = (sys.executable, "-m", "pytest_energybench")
    report = pytester.run(*command, "report", "main", "run.out")
    report.stdout.fnmatch_lines(["Energy of 1 test: 1 failed.", "*no room left"])
    assert pytester.run(*command, "compare", "main", "run.out", "--fail=energy:5%").ret == 1


def test_a_file_that_cannot_be_collected_has_its_cause_in_the_files(pytester):
    pytester.makepyfile("import absent")
    assert all("No module named" in text for text in reported(pytester)[1:])


def test_a_cause_holds_no_secret_and_no_prompt(pytester, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "LEAK-inherited")
    pytester.makefile(".jsonl", tickets=json.dumps({"prompt": "my LEAK account is overdrawn"}))
    config = {"dataset": "tickets.jsonl", "n": "all", "options": {"auth": {"api_key": "LEAK-option"}}}
    pytester.makefile(".energy.yaml", chat=json.dumps(config))
    pytester.makeconftest("""
        from pytest_energybench import engine

        @engine
        def toy(config):
            def generate(prompt):
                raise ValueError(f"refused {prompt.text!r} with {config.options}")
            return generate
    """)
    pytester.makepyfile("""
        import os

        def test_sound(energybench):
            energybench(sum, range(1000))

        def test_download(energybench):
            urls = "https://me:LEAK@models.invalid/w.bin /w.bin?signature=LEAK"
            raise OSError(f"refused {urls} with {os.environ['HF_TOKEN']}")
    """)
    for text in reported(pytester, "--benchmark-json=run.out"):
        assert "OSError: refused" in text
        assert "ValueError: refused" in text
        assert "LEAK" not in text
