import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from report_samples import card, gated, record, save

from pytest_energybench.cli import main
from pytest_energybench.results.runs import Run

FOLDER = Path(".benchmarks/Linux-CPython-3.11-64bit")
TEST = "t.py::test_a"


@pytest.fixture(autouse=True)
def _storage(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("0001_main", record(1))
    saved("0002_worse", record(1.2))


def saved(name, made, **marks):
    return save(FOLDER / f"{name}.json", Run(name, {TEST: made}, datetime=f"2025-03-{name[2:4]}", **marks))


@pytest.fixture
def energybench(capsys):
    def run(line):
        status, output = main(line.split()), capsys.readouterr()
        return status, " ".join((output.out + output.err).split())

    return run


@pytest.mark.parametrize(
    "runs",
    ["1 2", "0001 0002", "main worse", "0001_main 0002_worse.json", f"{FOLDER}/0001_main.json {FOLDER.name}/2"],
)
def test_compare_finds_runs_by_number_name_or_path(energybench, runs):
    status, text = energybench(f"compare {runs}")
    assert status == 0
    assert "against 0001_main" in text
    assert "+20.0% regressed" in text


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--fail energy:5%", 1),
        ("--compare-fail energy:5%", 1),
        ("--energybench-compare-fail=energy:5%", 1),
        ("--fail energy:25%", 0),
        ("--fail energy:5% --compare-fail time:5%", 1),
        ("--fail energy:5% --accept test_a", 0),
        ("--fail energy:5% --energybench-accept test_b", 1),
        ("--budget energy:1J", 1),
        ("--energybench-budget energy:2J", 0),
        ("--fail energy:20%", 0),
        ("--fail energy:20% --strict", 1),
        ("--fail energy:20% --energybench-strict", 1),
        ("--fail energy_per_token:5%", 1),
    ],
)
def test_compare_gates(energybench, flags, expected):
    status, text = energybench(f"compare 1 2 {flags}")
    assert status == expected
    assert ("Energy gate failed" in text) == bool(expected)


def test_another_card_needs_its_flag(energybench):
    saved("0003_other", record(1, meter=card("GPU-2222")))
    status, text = energybench("compare 1 3 --fail energy:30% -v")
    assert status == 1
    assert "another card" in text
    assert energybench("compare 1 3 --fail energy:30% --other-card")[0] == 0


def test_a_name_never_picks_a_baseline_that_failed_its_gate_or_is_the_run_itself(energybench):
    saved("0003_main", record(1.2), gate_failed=True)
    saved("0004_main", record(1.2))
    status, text = energybench("compare main main --fail energy:5%")
    assert status == 1
    assert "against 0001_main" in text


def test_compare_writes_reports_even_when_it_fails(energybench):
    assert energybench("compare 1 2 --fail energy:5% --report a.md --energybench-report b.csv")[0] == 1
    assert "**REGRESSED** `t.py::test_a`\n\n- energy +20.0%" in Path("a.md").read_text()
    assert ",regressed," in Path("b.csv").read_text()


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("compare 1 9", "9: there is no such file, and no run of that number or name in .benchmarks"),
        ("compare 0001_mian 2", "Did you mean '0001_main'?"),
        ("compare 1 2 --storage elsewhere", "no run is saved in elsewhere"),
        ("compare 1 2 --fail enrgy:5%", "Did you mean 'energy'?"),
        ("compare 1 2 --fail energy:5", "percent sign"),
        ("compare 1 2 --report a.pdf", "a.pdf: the suffix names no form"),
        ("compare 1 cut.json", "cut.json: line 1"),
        ("compare 1 other.json", "other.json: this is not a saved run"),
        ("compare newer.json 1", "Upgrade pytest-energybench."),
        ("compare 1", "required: B"),
        ("report --storage elsewhere", "no run is saved in elsewhere"),
        ("schema confg", "Did you mean 'config'?"),
        ("schema -o cut.json", "cannot be written"),
        ("init cut.json", "the example cannot be written here"),
        ("doctor --load absent:busy", "No module named 'absent'"),
        ("doctor --load os", "not a function"),
        ("", "required: COMMAND"),
    ],
)
def test_bad_input_exits_2_with_its_cause(energybench, monkeypatch, line, said):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("cut.json").write_text('{"benchmarks": [')
    Path("other.json").write_text("[]")
    save(Path("newer.json"), Run("", {TEST: record(schema=99)}))
    status, text = energybench(line)
    assert status == 2
    assert said in text


def test_a_number_in_two_folders_is_ambiguous(energybench):
    save(Path(".benchmarks/Other/0001_main.json"), Run("", {TEST: record()}))
    status, text = energybench("compare 1 2")
    assert status == 2
    assert f"Write {FOLDER.name}/1 or Other/1." in text


def test_report_shows_the_newest_run_or_the_one_named(energybench):
    assert "1.20 J" in energybench("report")[1]
    assert "1.00 J" in energybench("report 1 --storage file://./.benchmarks")[1]


def test_report_draws_the_storage_as_history(energybench):
    assert energybench("report -o out/energy.html") == (0, "Wrote out/energy.html")
    assert '"x":[0,1],"y":[1.0,1.2]' in Path("out/energy.html").read_text()


def test_a_run_of_plain_pytest_benchmark_opens_beside_ours(energybench, pytester):
    pytester.makepyfile("def test_timed(benchmark): benchmark.pedantic(int)")
    pytester.runpytest("--benchmark-save=plain", f"--benchmark-storage={Path.cwd() / 'runs'}").assert_outcomes(passed=1)
    [plain] = Path("runs").glob("*/0001_plain.json")
    save(plain.with_name("0002_ours.json"), Run("", {TEST: record(1)}))
    assert "test_timed (" in energybench("report plain --storage runs")[1]
    assert "1.00 J" in energybench("report --storage runs")[1]
    assert "1 new" in energybench("compare plain ours --storage runs")[1]
    status, text = energybench("compare plain ours --storage runs --fail energy:5%")
    assert status == 1
    assert "nothing was compared" in text


def test_compare_imports_nothing_heavy_and_suits_an_ascii_terminal():
    command = [sys.executable, "-X", "importtime", "-m", "pytest_energybench", "compare", "1", "2", "--fail=energy:5%"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([*command, "--report=a.html"], capture_output=True, text=True, env=environment)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 1
    assert "REGRESSED t.py::test_a\n  energy +20.0%" in done.stdout
    assert "pydantic" in imported
    assert not imported & {"torch", "transformers", "pynvml", "pytest"}


def test_doctor_gets_its_arguments(energybench, monkeypatch):
    def doctor(backend_name, gpus, save, replay, load_for, write):
        write(json.dumps([gpus, str(save), replay, load_for("GPU-1111")(2.0)]))
        return 1

    monkeypatch.setattr("pytest_energybench.cli.doctor.doctor", doctor)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own_load.py").write_text("def busy(seconds): return seconds")
    assert energybench("doctor --gpus 0,1 --save a.json --load own_load:busy") == (
        1,
        '[["0", "1"], "a.json", null, 2.0]',
    )


def test_a_run_that_failed_its_own_gate_is_judged_afresh(energybench):
    failed = gated({TEST: record(1)}, {TEST: record(1.2)}).records[TEST]
    saved("0003_gated", failed.model_copy(update={"outcome": "failed"}), gate_failed=True)
    saved("0004_wrong", record(1.2, outcome="failed"))
    status, text = energybench("compare 1 3 --fail energy:30% -v")
    assert status == 0
    assert "+20.0% unchanged" in text
    assert energybench("compare 1 4 --fail energy:30%")[0] == 1
