"""What another package can add, each with a stand-in: a GPU back end, and a kind of item."""

import json
import os
from pathlib import Path

import pytest

from pytest_energybench.cli import main

BACK_ENDS = """
import pathlib, time
from pytest_energybench.errors import MeterError
from pytest_energybench.meters.readings import Datasheet, Identity, Source, SourceKind, Status

BUSY, PERIOD_S = pathlib.Path(__file__).with_name("busy"), 0.04

class Gpu:
    index = 0
    datasheet = Datasheet((Source("board", SourceKind.POWER, PERIOD_S, lag_s=0.005),), 0.1, utilisation_lag_s=0.25)

    def __init__(self, name, load_w):
        self.name, self.uuid, self._load_w, self._latest = name, f"{name}-0", load_w, (0, 0.0)

    def read(self, source):
        if (tick := time.monotonic() // PERIOD_S) != self._latest[0]:
            self._latest = tick, (self._load_w if BUSY.exists() else 50) + tick % 7 / 100
        return self._latest[1]

    def identity(self): return Identity(self.name, self.uuid, power_limit_w=600)
    def sources(self): return ["board"]
    def busy_share(self): return float(BUSY.exists())
    def status(self): return Status(time.monotonic(), busy_share=self.busy_share())
    def lost(self): return MeterError("lost")

class Acme:
    name, driver, load_w = "acme", "1.0", 200

    def __init__(self): self.gpus = [Gpu(self.name, self.load_w)]
    def find(self, name): return self.gpus[0]
    def visible(self): return self.gpus
    def pins(self, named): return {}
    def close(self): pass

class Zenith(Acme):
    name, load_w = "zenith", 300
"""
ON_A_STAND_IN = """
import time
from back_ends import BUSY

def test_load(energybench):
    energybench.pedantic(lambda: (BUSY.touch(), time.sleep(0.01)), sync=lambda: BUSY.unlink(missing_ok=True))
"""
SORTS = """
import json
from pytest_energybench.items import FunctionSpec, ItemKind, ItemSpec
from pytest_energybench.measure.record_builder import Annotations
from pytest_energybench.measure.task import Task, Work
from pytest_energybench.results.record import Subject

class Sorts(ItemKind):
    def claims(self, file):
        return file.path.name.endswith(".sorts.json")

    def functions(self, file, declared, warn):
        sizes = json.loads(file.path.read_text())["sizes"]
        items = [ItemSpec(size, "sorts", "builtin", f"n{size}", {"size": size}) for size in sizes]
        return [FunctionSpec("builtin", items, ["size"])]

    def run(self, size, test):
        work = Work(lambda: sorted(range(size)), units={"item": size})
        measured = test.begin(Task(work, str(size), Subject(kind="sort", workload="sorts", entry=f"n{size}")))
        while measured:
            measured = test.submit(Annotations(counts={"items": len(test.result)}))

def pytest_energybench_kinds():
    return [Sorts()]
"""


@pytest.fixture
def back_ends(pytester, monkeypatch):
    """Installs a package that offers two."""
    (info := pytester.path / "site/back_ends-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: back-ends\nVersion: 1")
    (info / "entry_points.txt").write_text(
        "[pytest_energybench.meters]\nacme = back_ends:Acme\nzenith = back_ends:Zenith"
    )
    (info.parent / "back_ends.py").write_text(BACK_ENDS)
    monkeypatch.setenv("PYTHONPATH", str(info.parent), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(pytester.path / "cache"))


def test_the_back_end_that_is_named_is_read_by_what_it_states(pytester, back_ends, saved, capsys):
    pytester.makepyfile(ON_A_STAND_IN)
    flags = ("--energybench", "--energybench-meter=zenith", "--energybench-max-time=1", "--benchmark-autosave")
    pytester.runpytest_subprocess(*flags).assert_outcomes(passed=1)
    record = saved()["test_load"]
    assert (record["meter"]["kind"], record["meter"]["source"]) == ("zenith", "board")
    assert record["metrics"]["power"]["value"] == pytest.approx(300, rel=0.05)
    assert record["meter"]["devices"][0]["busy_share"] > 0.8  # fresh in a run too short for NVML's

    assert main(["compare", "0001", "0001", "--fail=energy:50%"]) == 0  # in this process, which lacks the back end
    assert "zenith board on zenith" in capsys.readouterr().out


def test_a_kind_of_item_from_a_conftest_is_collected_measured_and_gated(pytester, saved):
    (folder := pytester.path / "below").mkdir()
    (folder / "conftest.py").write_text(SORTS)
    (folder / "small.sorts.json").write_text('{"sizes": [100, 1000], "dataset": "not a model\'s"}')
    flags = ("--energybench", "--energybench-meter=estimate", "--energybench-max-time=0.05", "--benchmark-autosave")
    pytester.runpytest(*flags).assert_outcomes(passed=2)
    gate = ("--benchmark-compare", "--energybench-compare-fail=energy_per_item:10000%", "-k", "n1000")
    pytester.runpytest(*flags, *gate).assert_outcomes(passed=1)
    record = saved()["builtin[n1000]"]
    assert (record["subject"]["kind"], record["counts"]) == ("sort", {"items": 1000})
    assert "energy_per_item" in record["verdict"]["changes"]
    assert pytester.runpytest().ret == pytest.ExitCode.NO_TESTS_COLLECTED


def test_a_saved_run_of_an_unknown_meter_and_kind_opens_and_is_not_compared_with_ours(tmp_path, capsys):
    ours = Path(__file__).parents[1] / "results/released/first/simulated-run.json"
    document = json.loads(ours.read_text())
    record = document["benchmarks"][0]["extra_info"]["energybench"]
    record["meter"]["kind"], record["subject"]["kind"] = "amdsmi", "training-step"
    (theirs := tmp_path / "theirs.json").write_text(json.dumps(document))
    assert main(["compare", str(theirs), str(theirs), "--fail=energy:10%"]) == 0
    assert main(["compare", str(theirs), str(ours), "--fail=energy:10%"]) == 1
    assert "the baseline's meter was amdsmi" in " ".join(capsys.readouterr().out.split())
