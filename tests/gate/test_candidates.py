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
