"""What a regression says of its cause, which saved run is the baseline, and drift over saved runs."""

import json
import subprocess

import pytest
from burning import DEARER, GATE, SAME
from report_samples import card, cpu_estimate, gated, model, record, save

from pytest_energybench.cli import main
from pytest_energybench.gate import drift
from pytest_energybench.gate.drift import with_drifts
from pytest_energybench.gate.explanation import moved_operators
from pytest_energybench.reports.files import write_report
from pytest_energybench.results.intervals import Metric
from pytest_energybench.results.record import LeftOver, Operator
from pytest_energybench.results.runs import Run

TEST = "t.py::test_step"


@pytest.fixture
def git(pytester):
    def git(*arguments):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], text=True, cwd=pytester.path).strip()

    def commit():
        git("commit", "--allow-empty", "-qm", f"{len(git('rev-list', '--all'))}")
        return git("rev-parse", "HEAD")

    git("init", "-qb", "main")
    git.commit = commit
    return git


def stored(pytester, *runs):
    """Each is a commit and its joules."""
    for number, (commit, joules) in enumerate(runs, start=1):
        run = Run("", {TEST: record(joules, joules / 300)}, datetime=f"2025-03-{number:02}", commit=commit)
        save(pytester.path / f".benchmarks/host/{number:04}_main.json", run)


def test_a_branch_is_compared_with_its_ancestor_and_main_never_with_a_branch(run, git, saved, monkeypatch):
    fork = git.commit()
    run(DEARER, "--benchmark-save=main")
    cheaper = git.commit()
    run(SAME, "--benchmark-save=main")
    git("checkout", "-qb", "topic", fork)
    git.commit()
    result = run(DEARER, *GATE, "--benchmark-save=topic")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["0001_main is the baseline, as the nearest saved ancestor. The newer*"])

    git("checkout", "-q", "main")
    head = git.commit()
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    monkeypatch.setenv("CUDA_TOKEN", "s3cret")
    result = run(DEARER, *GATE, "--benchmark-autosave")
    result.assert_outcomes(passed=1, failed=1)
    why = [
        f"Commits: from {cheaper[:7]} to {head[:7]}.",
        "  Differs: *env.CUDA_LAUNCH_BLOCKING changed from unset to 1*",
    ]
    result.stdout.fnmatch_lines(["*against 0002_main: *", *why, "  Where: in *time +*"])
    assert "s3cret" not in json.dumps(saved.runs())
    run(DEARER, *GATE, "--benchmark-compare=topic").assert_outcomes(passed=2)


def test_with_no_git_or_no_ancestor_the_newest_run_serves_and_says_so(run, git, pytester):
    run(SAME, "--benchmark-save=main")
    run(SAME, *GATE).stdout.fnmatch_lines(["0001_main is the baseline for being the newest, as there is no git*"])
    git.commit()
    run(SAME, *GATE).stdout.fnmatch_lines(["0001_main is the baseline for being the newest, as no saved run is*"])


def test_a_regression_names_settings_phases_and_clocks_in_every_report(tmp_path):
    before = model(settings={"precision": "fp32", "x": "1"}, versions={"torch": "2.6"}, meter=card(sm_clock_mhz=1400))
    after = model(800, 2.01, settings={"precision": "bf16"}, versions={"torch": "2.7"}, meter=card(sm_clock_mhz=1980))
    run = gated(before, after)
    assert next(iter(run.records.values())).verdict.explanation == [
        "Differs: torch changed from 2.6 to 2.7, precision changed from fp32 to bf16, x changed from 1 to unset.",
        "Where: in power +24.4%, with time +0.5%; prefill +40.0 J and decode +120 J for each pass.",
        "GPU: SM clock from 1,400 MHz to 1,980 MHz.",
    ]
    for suffix in ("md", "html", "txt", "csv"):
        write_report(tmp_path / f"report.{suffix}", [run])
        text = (tmp_path / f"report.{suffix}").read_text()
        assert all(words in text for words in ("fp32 to bf16", "Where: in power", "1,980 MHz"))


def test_a_step_is_marked_as_an_estimate_only_if_its_metric_is_one():
    runs = [Run(str(size), {"t.py::test_a": record(size, size, cpu_estimate())}) for size in (1, 2)]
    steps = {name: drift.moves(drift.series("t.py::test_a", name, runs), name)[0] for name in ("energy", "time")}
    assert [name for name, step in steps.items() if "(estimated)" in str(step)] == ["energy"]


def test_an_operator_that_was_not_replayed_has_not_moved():
    def profiled(left_j, not_replayed=(), **parts_j):
        def joules(value):
            return Metric(value=value, low=value * 0.99, high=value * 1.01, unit="J")

        operators = [
            Operator(name="aten.mm", module=module, shapes=[], calls=1, energy=joules(value))
            for module, value in parts_j.items()
        ]
        left_over = LeftOver(energy=joules(left_j), not_replayed=dict.fromkeys(not_replayed, "time"), seconds=1)
        return record(left_j + sum(parts_j.values()), operators=operators, left_over=left_over)

    whole, cut_short = profiled(0.1, up=2, down=1), profiled(1.1, ["aten.mm"], up=2)
    assert "down" not in moved_operators(whole, cut_short) + moved_operators(cut_short, whole)
    assert "aten.mm in down -1.00 J (gone)" in moved_operators(whole, profiled(0.1, up=2))
    assert "aten.mm in up +3.00 J (+150%)" in moved_operators(cut_short, profiled(0.1, up=5, down=1))


def test_creep_is_drift_until_a_step_that_the_gate_saw():
    def drift_after(*joules):
        *earlier, last = (Run(f"{number:04}", {TEST: record(one)}) for number, one in enumerate(joules, start=1))
        return with_drifts(earlier, gated(earlier[-1].records, last.records))[TEST].verdict.drift

    assert "+14.8% (+12.7% to +16.8%) over 4 runs since 0001" in drift_after(*(1.035**step for step in range(5)))
    assert "since 0003" in drift_after(1.1, 1.05, 1, 1.03, 1.06, 1.09)
    assert drift_after(1, 1.01, 0.99, 1.02, 1.01) is None
    assert drift_after(1, 1.03, 1.5, 1.52, 1.53) is None


def test_a_gated_run_mentions_drift(run, baseline, saved):
    document = json.loads(baseline.path.read_text())
    energy = document["benchmarks"][-1]["extra_info"]["energybench"]["metrics"]["energy_per_token"]
    for number in range(5, 0, -1):
        baseline.path.with_name(f"{number:04}_main.json").write_text(json.dumps(document))
        energy.update({key: energy[key] / 1.3 for key in ("value", "low", "high")})
    result = run(SAME, *GATE, "--benchmark-autosave")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["Drift: test_it: energy_per_token has drifted by +*"])
    assert "since 0001_main" in saved()["test_it"]["verdict"]["drift"]


def test_history_shows_steps_and_drift_along_this_branch(pytester, git, capsys):
    commits = [git.commit() for _ in range(7)]
    elsewhere = git("commit-tree", "HEAD^{tree}", "-m", "elsewhere")
    runs = list(zip(commits, [1, 1, 2, 2.03, 2.06, 2.12, 2.18], strict=True))
    stored(pytester, *runs[1:], (elsewhere, 9), runs[0])
    (pytester.path / ".benchmarks/host/0009_bad.json").write_text("{")
    assert main(["history", "test_st*"]) == 0
    pytest.LineMatcher(capsys.readouterr().out.splitlines()).fnmatch_lines(
        [
            "Left out: *0009_bad.json*",
            "Left out: 1 run of other branches*",
            f"  0008_main  {commits[0][:7]}  2025-03-08  1.00 J  ±0.4%",
            f"  0002_main  {commits[2][:7]}  2025-03-02  2.00 J  ±0.4%  +100.0%  step",
            f"  Step: +100.0% (*) between {commits[1][:7]} (0001_main) and {commits[2][:7]} (0002_main).",
            f"    To find the commit: energybench bisect {commits[1][:10]}..{commits[2][:10]} -- t.py::* *energy:50.0%",
            f"  Drift: energy has drifted by +9.0% (*) over 4 runs since {commits[2][:7]} (0002_main), *5%.",
        ]
    )
    assert main(["history", "--all-branches", "--metric=time", "--threshold=1%"]) == 0
    assert elsewhere[:7] in capsys.readouterr().out
    for wrong in (["test_setp"], ["--metric=goodput"], ["--metric=joules"], ["--threshold=5"]):
        assert main(["history", *wrong]) == 2


def test_the_stock_table_shows_only_where_it_adds_something(run):
    assert "Name (time" not in run(SAME).stdout.str()
    assert "Name (time" in run(SAME, "--benchmark-columns=min").stdout.str()
    stock = "def test_stock(benchmark): benchmark.pedantic(int)"
    assert "Name (time" in run(stock).stdout.str()
