"""A user's project, written against the first release, with the files that release stored. Never renew them."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from pytest_benchmark.utils import get_machine_id

from pytest_energybench.meters.cpu import cpu_identity

RELEASED = Path(__file__).parent / "released"
RUN = RELEASED / "schema1-project-run.json"
GATE = "--energybench-compare-fail=energy:100000%"  # the work must compare, on a CPU of any speed


def records(run):
    return {row["fullname"]: row["extra_info"]["energybench"] for row in run["benchmarks"]}


def keys(value, path=""):
    """The dotted path of every key."""
    if isinstance(value, list):
        return {key for one in value for key in keys(one, path)}
    if isinstance(value, dict):
        return {key for name, one in value.items() for key in (f"{path}.{name}", *keys(one, f"{path}.{name}"))}
    return set()


@pytest.fixture
def storage(pytester, monkeypatch):
    """Lays out the project on a CPU like the one that it was measured on, and gives its folder of saved runs."""
    shutil.copytree(RELEASED / "project", pytester.path, dirs_exist_ok=True)
    (cpu,) = records(json.loads(RUN.read_text()))["own_work.py::test_call"]["meter"]["devices"]
    identity = dataclasses.replace(cpu_identity(), name=cpu["name"], uuid=cpu["uuid"])
    monkeypatch.setattr("pytest_energybench.measure.cpu_sampler.cpu_identity", lambda: identity)
    monkeypatch.setattr("pytest_energybench.measure.cpu_speed.reference_s", lambda: cpu["reference_s"])
    folder = pytester.path / ".benchmarks" / get_machine_id()
    folder.mkdir(parents=True)
    return folder


def test_it_runs_under_the_same_ids_and_compares_with_its_saved_run(pytester, storage, saved):
    shutil.copy(RUN, storage / "0001_main.json")
    assert pytester.runpytest("--benchmark-compare=main", GATE, "--benchmark-save=now").ret == pytest.ExitCode.OK
    then, now = map(records, saved.runs())
    del then["own_work.py::test_run"]  # it used methods that no manual has shown
    assert list(now) == list(then)
    for name, record in now.items():
        assert "energy" in record["verdict"]["changes"], name
        for key in ("fingerprint", "method", "subject", "counts"):
            assert record[key] == then[name][key], name
    noisy = ".metrics.decode"  # absent when it cannot be told from zero
    assert {key for key in keys(list(then.values())) if not key.startswith(noisy)} <= keys(list(now.values()))
    assert keys(saved.runs()[0]["energybench"]) <= keys(saved.runs()[1]["energybench"])


def test_its_crash_journal_is_recovered_whole_and_compares(pytester, storage, saved):
    journal = shutil.copy(RELEASED / "schema1-project.energybench-journal", storage / ".1.energybench-journal")
    lines = [json.loads(line) for line in journal.read_text().split("\n")[2:]]
    tests = ("own_work.py::test_call", "own_work.py::test_pedantic")
    pytester.runpytest(*tests, "--benchmark-compare=0001", GATE).assert_outcomes(passed=2)
    (recovered,) = saved.runs()
    assert recovered["energybench"]["partial"]
    assert list(records(recovered)) == list(tests)
    assert all(json.dumps(record) in json.dumps(lines) for record in records(recovered).values())


def test_the_command_line_reads_its_saved_run(pytester, capsys):
    from pytest_energybench.cli import main

    assert main(["compare", str(RUN), str(RUN), "--fail=energy:100000%"]) == 0
    assert "test_window" in capsys.readouterr().out
