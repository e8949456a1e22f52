"""Saved runs and recordings: any file gives a result or one of our own errors."""

import copy
import json
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pytest_energybench.cli.doctor import doctor
from pytest_energybench.cli.recordings import load_recordings
from pytest_energybench.cli.runs import compare
from pytest_energybench.errors import InputError
from pytest_energybench.gate.policy import Policy
from pytest_energybench.results.costs import Factors
from pytest_energybench.results.runs import load_run

UNITS = {"energy": "J", "power": "W", "time": "s", "energy_per_request": "J/request"}
RECORD = {
    "schema": 1,
    "metrics": {name: {"value": 2, "low": 1.99, "high": 2.01, "unit": unit} for name, unit in UNITS.items()},
    "meter": {"kind": "nvml", "source": "counter", "estimated": False, "devices": [{"name": "H100", "uuid": "GPU-1"}]},
    "subject": {"kind": "model", "workload": "chat", "entry": "one", "implementation": "mine", "axes": {"n": 1}},
    "details": {"wh_per_1000_queries": 0.5},
    "outcome": "passed",
}
ROW = {"fullname": "a.yaml::mine[one]", "stats": {"mean": 2}, "extra_info": {"energybench": RECORD}}
RUN = {
    "benchmarks": [ROW, {"fullname": "test_a.py::test_plain", "stats": {"mean": 0.5}}],
    "energybench": {"partial": False, "unmeasured": ["other"], "problems": []},
    "commit_info": {"id": "abc"},
    "datetime": "2025-03-01T10:00:00",
}
GPU = {
    "identity": {"name": "H100", "uuid": "GPU-1", "power_limit_w": 700},
    "readings": {
        "updates": {
            "counter": [[tick / 10 - 0.001, tick / 10 + 0.001, 10 * tick] for tick in range(1, 30)],
            "instant": [[tick / 10 - 0.001, tick / 10 + 0.001, 100 + tick % 3 / 10] for tick in range(1, 30)],
        },
        "status": [[0.5, 40, 1900, 0, 0, [1]]],
        "read_s": {"counter": 0.002},
    },
    "idle_s": [0, 1],
    "unpolled_counter_w": 100,
    **{
        phase: [[tick / 4, (tick + 1) / 4, 1] for tick in ticks]
        for phase, ticks in {"steady": range(4, 8), "pulsed": range(8, 10), "uneven": range(10, 12)}.items()
    },
}
RECORDING = {"energybench_recording": 1, "driver": "550", "gpus": [GPU]}
IN_RECORD, IN_GPU = ("benchmarks", 0, "extra_info", "energybench"), ("gpus", 0)

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)
NUMBERS = st.integers(-1, 3) | st.floats() | st.sampled_from([10**400, 1e16, 1e-11, 5e-324])
LEAVES = NUMBERS | st.none() | st.booleans() | st.sampled_from(["", "4", "\ud800", "failed"])
VALUES = NUMBERS | LEAVES | st.lists(LEAVES, max_size=3) | st.dictionaries(st.just("a"), LEAVES)


def places(value, trail=()):
    steps = value if isinstance(value, dict) else []
    if isinstance(value, list) and value:
        steps = range(len(value)) if len(value) < 7 else [0, 5, -1]
    for step in steps:
        yield (*trail, step)
        yield from places(value[step], (*trail, step))


def saved(path, document, place=(), value=None):
    changed = parent = copy.deepcopy(document)
    for step in place[:-1]:
        parent = parent[step]
    if place:
        parent[place[-1]] = value
    path.write_text(json.dumps(changed))
    return path


@quick
@given(st.sampled_from(list(places(RUN))), VALUES)
@example((*IN_RECORD, "details", "wh_per_1000_queries"), float("nan"))
@example(("benchmarks", 1, "stats", "mean"), 10**400)
@example(("energybench", "unmeasured", 0), [])
def test_a_run_with_any_one_change_is_compared_or_refused(tmp_path_factory, place, value):
    folder = tmp_path_factory.getbasetemp()
    paths = [saved(folder / "sound.json", RUN), saved(folder / "changed.json", RUN, place, value)]
    try:
        load_run(paths[1])
    except InputError:
        return
    reports = [folder / "report.md", folder / "report.csv"]
    for baseline, current in (paths, paths[::-1]):
        policy = Policy.from_flags(["energy:5%"])
        assert compare(str(baseline), str(current), Path(), policy, reports, Factors(), verbose=True) in (0, 1)


@quick
@given(st.sampled_from(list(places(RECORDING))), VALUES)
@example((*IN_GPU, "identity", "power_limit_w"), 1e308)
@example((*IN_GPU, "unpolled_counter_w"), 5e-324)
@example((*IN_GPU, "readings", "updates", "counter", -1), [0, 0, 1])
@example((*IN_GPU, "steady", 3, 2), 0)
def test_a_recording_with_any_one_change_is_replayed_or_refused(tmp_path_factory, place, value):
    path = saved(tmp_path_factory.getbasetemp() / "card.json", RECORDING, place, value)
    try:
        load_recordings(path)
    except InputError:
        return
    assert doctor("auto", [], None, path, lambda _: None, lambda _: None) in (0, 1)


def test_a_recording_reads_as_it_was_saved(tmp_path):
    lines = []
    assert (
        doctor(
            "auto", [], None, saved(tmp_path / "a.json", RECORDING, ["energybench_recording"], "1"), None, lines.append
        )
        == 0
    )
    assert any("settles at 100" in line for line in lines)
    with pytest.raises(InputError, match=r"gpus\[0\]\.steady\[1\]: the recording is corrupt: the times are out of"):
        load_recordings(saved(tmp_path / "a.json", RECORDING, (*IN_GPU, "steady", 1, 0), 9))


def test_a_runs_numbers_and_marks_may_be_text(tmp_path):
    assert load_run(saved(tmp_path / "a.json", RUN, ("energybench", "partial"), "true")).partial is True
    run = load_run(saved(tmp_path / "a.json", RUN, ("benchmarks", 1, "stats", "mean"), "0.25"))
    assert run.plain_seconds == {"test_a.py::test_plain": 0.25}


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ((*IN_RECORD, "schema"), 2.0, "schema 2, newer"),
        ((*IN_RECORD, "schema"), "2", "schema 2, newer"),
        (("energybench", "partial"), "maybe", "energybench.partial: the run is corrupt"),
        (("benchmarks", 1), ROW, "this test has two rows"),
    ],
)
def test_a_run_is_never_misread_in_silence(tmp_path, place, value, message):
    with pytest.raises(InputError, match=message):
        load_run(saved(tmp_path / "a.json", RUN, place, value))
