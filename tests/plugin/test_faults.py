"""A figure that may be wrong is mended or fails its test, whether that is gated or not."""

import json
from pathlib import Path

import pytest

from pytest_energybench.gate.baseline import Baseline
from pytest_energybench.results.runs import load_run

QUICK = ("--energybench", "--energybench-meter=estimate", "--energybench-max-time=0.1", "--benchmark-autosave")
BURN = """
import time, pytest

def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass
"""


@pytest.fixture
def run(pytester, scripted_clock):
    def run(source, *flags):
        pytester.makepyfile(test_it=BURN + source)
        return pytester.runpytest(*QUICK, *flags)

    return run


@pytest.mark.parametrize(
    "call",
    [
        "energybench(lambda items: sum(burn(one) or 1 for one in items), iter([0.05]))",
        "energybench(lambda items: [burn(items.pop()) for _ in list(items)], [0.05])",
        "items = iter([0.05]); energybench(lambda: [burn(one) for one in items])",
    ],
    ids=["iterator", "list", "closure"],
)
def test_work_that_only_its_first_call_does_fails(run, call):
    result = run(f"def test_it(energybench): {call}")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["DISCREDITED *", "  *later calls *`setup`*"])


def test_a_slow_first_call_or_an_endless_iterator_is_no_fault(run):
    source = """
import itertools
def test_compiles(energybench):
    costs = iter([0.5])
    energybench(lambda: burn(next(costs, 0.002)) or 1)
def test_counts(energybench): energybench(lambda numbers: burn(0.002) or next(numbers), itertools.count(1))
"""
    run(source).assert_outcomes(passed=2)


def test_a_stock_benchmark_whose_work_ran_once_fails(pytester):
    source = "costs = iter([0.1])\ndef test_it(benchmark): benchmark.pedantic(lambda: burn(next(costs, 0)), rounds=1)"
    pytester.makepyfile(BURN + source)
    pytester.runpytest(*QUICK, "--energybench-all").stdout.fnmatch_lines(["DISCREDITED *", "  later calls do not do*"])


def test_a_discredited_result_is_not_accepted_ranked_or_a_baseline(run, pytester):
    source = """
pytestmark = pytest.mark.benchmark(group="g")
def test_used_up(energybench): energybench(lambda items: [burn(one) for one in items], iter([0.05]))
def test_sound(energybench): energybench(burn, 0.002)
def test_dear(energybench): energybench(burn, 0.006)
"""
    result = run(source, "--energybench-accept=*")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["* test_sound *cheapest*"])
    saved_run = load_run(next(pytester.path.glob(".benchmarks/*/*.json")))
    assert not saved_run.gate_failed
    assert set(Baseline.of([saved_run]).records) == {"test_it.py::test_sound", "test_it.py::test_dear"}


def test_several_windows_are_stored_as_their_total(run, saved):
    source = """
def test_it(energy_meter):
    for seconds in (0.6, 0.2):
        with energy_meter.window(units={"token": 10}) as window:
            burn(seconds)
        assert window.result.metrics["energy"].value == pytest.approx(10 * seconds, rel=0.3)
        burn(1)
"""
    run(source).assert_outcomes(passed=1)
    metrics = saved()["test_it"]["metrics"]
    assert metrics["energy"]["value"] == pytest.approx(8, rel=0.2)
    assert metrics["energy_per_token"]["value"] == pytest.approx(metrics["energy"]["value"] / 20)


def test_what_an_earlier_release_only_warned_of_is_no_baseline(tmp_path):
    document = json.loads((Path(__file__).parents[1] / "results/released/first/project-run.json").read_text())
    row = document["benchmarks"][0]
    warning = "GPU 0 (A100): another process is using it, and is in the figures. Stop that process, then rerun."
    row["extra_info"]["energybench"]["warnings"] = [warning]
    (path := tmp_path / "0001_main.json").write_text(json.dumps(document))
    old = load_run(path)
    assert old.records[row["fullname"]].warnings == old.records[row["fullname"]].faults == [warning]
    assert set(old.records) - set(old.passing()) == {row["fullname"]}
