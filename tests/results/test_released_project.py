"""A user's project for each release, from its manual, with the files that it stored. Never renew them."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from pytest_benchmark.utils import get_machine_id

from pytest_energybench.cli import main
from pytest_energybench.meters.cpu import cpu_identity
from pytest_energybench.results.runs import load_run

RELEASED = Path(__file__).parent / "released"
GATE = "--energybench-compare-fail=energy:100000%"  # the work must compare, on a CPU of any speed
FLAGS = {"first": (), "second": ("--energybench-all", "--energybench-operators")}


def records(run):
    return {row["fullname"]: row["extra_info"]["energybench"] for row in run["benchmarks"]}


def keys(value, path=""):
    """The dotted path of every key."""
    if isinstance(value, list):
        return {key for one in value for key in keys(one, path)}
    if isinstance(value, dict):
        return {key for name, one in value.items() for key in (f"{path}.{name}", *keys(one, f"{path}.{name}"))}
    return set()


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, one in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(one, (*path, key))
    else:
        yield path, value


@pytest.fixture(params=FLAGS)
def release(request):
    return RELEASED / request.param


@pytest.fixture
def storage(pytester, monkeypatch, release):
    """Lays out the project on a CPU like the one that it was measured on, and gives its folder of saved runs."""
    shutil.copytree(release / "project", pytester.path, dirs_exist_ok=True)
    (cpu,) = next(iter(records(json.loads((release / "project-run.json").read_text())).values()))["meter"]["devices"]
    identity = dataclasses.replace(cpu_identity(), name=cpu["name"], uuid=cpu["uuid"])
    monkeypatch.setattr("pytest_energybench.measure.cpu_sampler.cpu_identity", lambda: identity)
    monkeypatch.setattr("pytest_energybench.measure.cpu_speed.reference_s", lambda: cpu["reference_s"])
    folder = pytester.path / ".benchmarks" / get_machine_id()
    folder.mkdir(parents=True)
    return folder


def test_it_runs_under_the_same_ids_and_compares_with_its_saved_run(pytester, release, storage, saved):
    shutil.copy(release / "project-run.json", storage / "0001_main.json")
    result = pytester.runpytest(*FLAGS[release.name], "--benchmark-compare=main", GATE, "--benchmark-save=now")
    assert result.ret == pytest.ExitCode.OK
    then, now = map(records, saved.runs())
    then.pop("own_work.py::test_run", None)  # it used methods that no manual has shown
    assert list(now) == list(then)
    for name, record in now.items():
        assert "energy" in record["verdict"]["changes"], name
        for key in ("fingerprint", "method", "subject", "counts"):
            assert record[key] == then[name][key], name
    noisy = (".metrics.decode", ".left_over.not_replayed.")  # these come and go with the machine's pace
    assert {key for key in keys(list(then.values())) if not key.startswith(noisy)} <= keys(list(now.values()))
    assert keys(saved.runs()[0]["energybench"]) <= keys(saved.runs()[1]["energybench"])


def test_its_crash_journal_is_recovered_whole_and_compares(pytester, release, storage, saved):
    journal = shutil.copy(release / "project.energybench-journal", storage / ".1.energybench-journal")
    then = records({"benchmarks": map(json.loads, journal.read_text().split("\n")[2:])})
    pytester.runpytest(*then, "--energybench", "--benchmark-compare=0001", GATE).assert_outcomes(passed=len(then))
    (recovered,) = saved.runs()
    assert recovered["energybench"]["partial"]
    assert records(recovered) == then


@pytest.mark.parametrize("name", ["first/project-run.json", "second/project-run.json", "second/paired-run.json"])
def test_a_saved_run_opens_whole_and_is_reported_and_compared(name, tmp_path, capsys):
    path = RELEASED / name
    then, now = records(json.loads(path.read_text())), load_run(path).records
    for nodeid, record in then.items():
        assert dict(leaves(record)).items() <= dict(leaves(now[nodeid].to_json())).items()
    assert main(["compare", str(path), str(path), "--fail=energy:100000%"]) == 0
    assert main(["report", str(path), "-o", str(tmp_path / "run.csv")]) == 0
    assert f"{len(then)} unchanged" in capsys.readouterr().out
    assert all(nodeid in (tmp_path / "run.csv").read_text() for nodeid in then)
