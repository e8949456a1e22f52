"""`energybench.compare` and `compare_energy`."""

import time

import pytest
from burning import QUICK

from pytest_energybench import compare_energy
from pytest_energybench.errors import EnergybenchError

MODULE = """
import time

def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass
    return seconds

def test_it(energybench):
    candidates = {"eager": burn, "fused": lambda s: burn(s / 2), "same": burn}
    comparison = energybench.compare(candidates, args=(0.002,), units={"token": 4}, threshold=20)
    assert {name: one.status for name, one in comparison.changes.items()} == {"fused": "improved", "same": "unchanged"}
    assert comparison.changes["fused"].low < comparison.changes["fused"].share < -0.4
    assert comparison.results == {"eager": 0.002, "fused": 0.001, "same": 0.002}
    assert "energy_per_token" in comparison.metric_changes["fused"]
"""


def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def test_the_fixture_stores_the_first_and_notes_the_others(pytester, saved, scripted_clock):
    pytester.makepyfile(MODULE)
    result = pytester.runpytest(*QUICK, "--benchmark-autosave")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["Note: test_it: the figures are those of eager. Against it, fused: energy -*"])
    assert saved()["test_it"]["details"]["comparison"]["fused"]["status"] == "improved"
    pytester.runpytest().assert_outcomes(skipped=1)


MANY = """
def test_it(energybench):
    costs_s = {f"tile{number}": 0.001 * (1 + (number * 7 + 5) % 20 / 4) for number in range(20)}
    comparison = energybench.compare({name: lambda s=s: burn(s) for name, s in costs_s.items()}, threshold=THRESHOLD)
    assert comparison.best == "tile5"
    assert comparison.first == "tile0"
    assert list(comparison.records) == sorted(costs_s, key=costs_s.get)
    assert repr(comparison).startswith("tile5 ")
    assert len(comparison.dropped) == (0 if THRESHOLD else 14)
    assert comparison.results == costs_s
    for name, change in comparison.changes.items():
        assert abs((1 + change.share) * costs_s["tile0"] / costs_s[name] - 1) < 0.1
"""


@pytest.mark.parametrize("threshold", [None, 20])
def test_of_many_the_dear_are_dropped_unless_a_threshold_asks_about_each(pytester, scripted_clock, threshold):
    pytester.makepyfile(MODULE.partition("def test_it")[0] + MANY.replace("THRESHOLD", str(threshold)))
    result = pytester.runpytest(*QUICK, "-v")
    result.assert_outcomes(passed=1)
    assert result.stdout.str().count("Against it") == (19 if threshold else 5)


def test_heats_on_a_gpu_see_past_a_one_off_cost_and_show_progress(pytester, gpus):
    gpus("h100-sxm")
    script = pytester.makepyfile("""
        import itertools, rig
        from pytest_energybench import compare_energy
        from pytest_energybench.reports import ticker

        ticker._FIRST_LINE_S = 3
        gpu = rig.Gpu(0)
        # The winner is the slowest, and its second call compiles.
        times_s = itertools.chain([1.2e-3, 0.6], itertools.repeat(1.2e-3))
        tiles = {f"tile{watts}": lambda watts=watts: gpu.launch(watts, 1e-3) for watts in range(630, 360, -20)}
        tiles["frugal"] = lambda: gpu.launch(280, next(times_s))
        print(compare_energy(tiles, sync=gpu.synchronize, gpus="0", max_time=1))
    """)
    result = pytester.runpython(script)
    assert [line.split()[0] for line in result.outlines[:3]] == ["frugal", "tile370", "tile390"]
    result.stdout.fnmatch_lines(["tile610 *dropped early"])
    result.stderr.fnmatch_lines(["energybench: compare_energy: measuring, * s, *candidates*"])


def test_a_one_off_cost_on_one_side_is_warm_up():
    costs_s = iter([0.002, 0.002, 0.5])
    candidates = {"steady": lambda: burn(0.002), "compiles": lambda: burn(next(costs_s, 0.002))}
    comparison = compare_energy(candidates, meter="estimate", max_time=0.3)
    assert comparison.changes["compiles"].share == pytest.approx(0, abs=0.05)
    assert "compiles" in repr(comparison)


@pytest.mark.parametrize(
    ("candidates", "more", "said"),
    [
        ({"alone": print}, {}, "two or more"),
        ([print, print], {}, "by name"),
        ({"a": print, "b": None}, {}, "'b' is a NoneType"),
        ({"a": print, "b": print}, {"threshold": "some"}, "not a percentage"),
    ],
)
def test_bad_arguments(candidates, more, said):
    with pytest.raises(EnergybenchError, match=said):
        compare_energy(candidates, meter="estimate", **more)
