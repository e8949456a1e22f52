import csv
import json
import re
import shlex
import xml.etree.ElementTree as ET

import pytest
from burning import DEARER, GATE, MODULE, QUICK, SAME


def assert_usage_error(result, message):
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([message])


@pytest.mark.parametrize("flags", [(), ("-q", "--no-summary"), ("-n2",)], ids=" ".join)
def test_twice_the_cost_fails_as_an_ordinary_failure(run, baseline, pytester, flags):
    baseline(lambda record: record["meter"]["devices"][0].pop("reference_s"))  # a worker's is not held steady
    result = run(DEARER, *GATE, "--junitxml=junit.xml", *flags, subprocess="-n2" in flags)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    cases = {case.get("name"): case.find("failure") for case in ET.parse(pytester.path / "junit.xml").iter("testcase")}
    assert cases["test_steady"] is None
    assert "regressed: energy_per_token +" in cases["test_it"].get("message")
    assert "(estimated)" in cases["test_it"].get("message")


def test_unchanged_code_passes_and_new_and_vanished_tests_are_listed(run, baseline):
    result = run(f"{SAME}\n{SAME.replace('test_it', 'test_fresh')}", *GATE)
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(["test_fresh*new"])
    result = run("", *GATE)
    assert result.ret == pytest.ExitCode.OK
    result.stdout.fnmatch_lines(["*anished*test_it*"])


def test_a_regression_is_confirmed_by_measuring_again(run, baseline, saved):
    source = """
def test_it(energybench):
    dear_until_s = time.thread_time() + 0.21  # the first measurement's time limit
    def burn():
        until = time.thread_time() + (0.006 if time.thread_time() < dear_until_s else 0.002)
        while time.thread_time() < until: pass
    energybench.pedantic(burn, units={"token": 4})
"""
    run(source, *GATE, "--benchmark-autosave").assert_outcomes(passed=2)
    assert saved()["test_it"]["sampling"]["attempts"] >= 2
    assert saved()["test_it"]["verdict"]["status"] == "unchanged"


def test_an_inconclusive_test_is_measured_for_longer_then_warns_or_fails_when_strict(run, baseline, saved, monkeypatch):
    monkeypatch.setattr("pytest_energybench.gate.confirming.is_on_a_vm", lambda _: False)  # there, time may not help
    at_the_threshold = "def test_it(energybench): measure(energybench, 1.41)"
    longer = ("--energybench-max-time=0.5", "--energybench-min-time=0.05", "--energybench-precision=50")
    result = run(at_the_threshold, *GATE, *longer, "--benchmark-autosave")
    result.assert_outcomes(passed=2, warnings=1)
    result.stdout.fnmatch_lines(
        ["Energy gate passed*1 inconclusive*", "test_it *% inconclusive *", "Inconclusive: test_it: *"]
    )
    result.stdout.no_fnmatch_line("*InconclusiveWarning*")
    assert saved()["test_it"]["sampling"]["attempts"] > 1
    strict = ("--benchmark-compare=0001", "--energybench-strict")
    run(at_the_threshold, *GATE, *strict).assert_outcomes(passed=1, failed=1)


def test_a_baseline_that_may_have_been_near_zero_rules_no_rise_out(run, baseline):
    baseline(lambda record: record["metrics"]["energy_per_token"].update(low=0.0))
    result = run(SAME, *GATE)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*which a pass must rule out. The baseline's own figure*"])


def test_a_slowed_machine_is_no_regression_and_hides_no_large_one(run, baseline, monkeypatch):
    monkeypatch.setattr("pytest_energybench.measure.cpu_speed.reference_s", lambda: 2e-9)
    result = run(DEARER, *GATE, "-v")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["*machine was much slower*"])
    run("def test_it(energybench): measure(energybench, 4)", *GATE).assert_outcomes(passed=1, failed=1)


def test_the_stock_flag_takes_our_metrics_beside_its_own(run, baseline):
    flags = ("--benchmark-compare", "--benchmark-compare-fail=energy_per_token:40.5%")
    run(DEARER, *flags, "--benchmark-compare-fail=min:9").assert_outcomes(passed=1, failed=1)
    assert_usage_error(run(SAME, "--benchmark-compare-fail=mean:2.5%"), "*Could not parse value*")


def test_thresholds_and_budgets_of_one_test(run, baseline):
    def marked(mark, body=SAME):
        return f"@pytest.mark.energybench({mark})\n{body}"

    run(marked("fail={'energy_per_token': '300%'}", DEARER), *GATE).assert_outcomes(passed=2)
    run(marked("fail={'energy': '40%'}", DEARER), "--benchmark-compare").assert_outcomes(passed=1, failed=1)
    run(marked("budget={'energy': '40 mJ'}")).assert_outcomes(passed=2)
    run(marked("budget={'energy': '10 mJ'}")).stdout.fnmatch_lines(["*breaks its budget of 10.0 mJ*", "*1 failed*"])
    run(marked("budget={'energy_per_tokn': 1}")).stdout.fnmatch_lines(["*Did you mean 'energy_per_token'*"])
    run(marked("fail={'energy': 0.03}")).stdout.fnmatch_lines(["*test_it: the energybench mark: 0.03 is not a perc*"])
    run(SAME, "--energybench-budget=energy:1mJ").assert_outcomes(failed=2)
    unused = run(SAME, "--energybench-budget=energy_per_image:1J", "--no-summary")
    assert unused.ret == pytest.ExitCode.TESTS_FAILED
    unused.stdout.fnmatch_lines(["*budget on energy_per_image checked nothing*"])


def test_accept_lets_a_change_through_and_the_run_becomes_the_baseline(run, baseline):
    result = run(DEARER, *GATE, "--energybench-accept=*test_it", "--benchmark-autosave")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["test_it*accepted*"])
    run(DEARER, *GATE).assert_outcomes(passed=2)


def test_a_run_that_failed_the_gate_does_not_become_the_baseline(run, baseline):
    for _ in range(2):
        result = run(DEARER, *GATE, "--benchmark-autosave")
        result.assert_outcomes(passed=1, failed=1)
        result.stdout.fnmatch_lines(["*baseline 0001_main"])


@pytest.mark.parametrize("body", ["measure(energybench, 2); assert False", "assert False"])
def test_a_failed_test_keeps_its_older_baseline(run, baseline, body):
    run(f"def test_it(energybench): {body}", "--benchmark-autosave").assert_outcomes(passed=1, failed=1)
    run(DEARER, *GATE).stdout.fnmatch_lines(["*baseline 0002*", "REGRESSED *"])


def test_a_baseline_from_this_device_is_preferred_to_a_newer_one(run, baseline):
    other = baseline.path.with_name("0002_elsewhere.json")
    other.write_text(baseline.path.read_text().replace('"uuid": "CPU-', '"uuid": "OTHER-'))
    run(SAME, *GATE, "--energybench-meter=estimate").stdout.fnmatch_lines(["*baseline 0001_main", "*2 passed*"])


def test_storage_outside_the_working_directory(run, tmp_path, monkeypatch):
    storage = f"--benchmark-storage={tmp_path / 'store'}"
    run(SAME, storage, "--benchmark-autosave")
    monkeypatch.setattr("pytest_benchmark.plugin.get_cpu_info", lambda: {"hz": 2})
    run(SAME, storage, *GATE).assert_outcomes(passed=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (GATE, "*there is no baseline in*--benchmark-save*"),
        (GATE[1:], "*has no baseline. Add --benchmark-compare*"),
        ((*GATE, "--benchmark-compare=0007"), "*no saved run matches '0007'*"),
        ((GATE[1], "--benchmark-compare", "test_cost.py"), "*took 'test_cost.py' for a run's name*"),
        ((*GATE, "--benchmark-disable"), "*--benchmark-disable switches measuring off*"),
        ((*GATE, "--benchmark-skip"), "*--benchmark-skip switches measuring off*"),
        (("--energybench-compare-fail=enrgy:5%",), "*unknown metric 'enrgy'. Did you mean 'energy'?"),
        (("--energybench-compare-fail=energy:5",), "*'5' is not a percentage*"),
        (("--energybench-compare-fail=5%",), "*lacks a metric or a limit*"),
    ],
)
def test_a_gate_that_cannot_work_is_refused_before_any_test(run, flags, message):
    assert_usage_error(run(SAME, *flags), message)


@pytest.mark.parametrize("flag", ["--energybench-compare-fail", "--benchmark-compare-fail"])
def test_a_gate_without_the_plugin_switched_on_is_refused(pytester, flag):
    assert_usage_error(pytester.runpytest(f"{flag}=energy:5%"), "*measuring is switched off. Add --energybench*")


def test_a_marked_test_with_no_baseline_fails(run):
    result = run(f"@pytest.mark.energybench(fail={{'energy': '5%'}})\n{SAME}", "--benchmark-compare")
    result.assert_outcomes(failed=1, deselected=2)
    result.stdout.fnmatch_lines(["there is no baseline*"])


def test_a_corrupt_or_newer_baseline_is_never_passed_over(run, baseline):
    newest = baseline.path.with_name("0002_cut.json")
    newest.write_text(baseline.path.read_text()[:500])
    assert_usage_error(run(SAME, *GATE), "*corrupt*0002_cut.json*")
    newest.unlink()
    baseline(lambda record: record.update(schema=2))
    assert_usage_error(run(SAME, *GATE), "*schema 2*Upgrade pytest-energybench*")


def test_nothing_compared_fails_before_measuring(run, baseline, pytester):
    unknown = run(SAME, "--benchmark-compare", "--energybench-compare-fail=energy_per_image:5%")
    unknown.assert_outcomes(failed=1, deselected=2)
    unknown.stdout.fnmatch_lines(["nothing was compared on energy_per_image*"])

    other = pytester.makepyfile(test_other=MODULE)
    unrelated = pytester.runpytest(*QUICK, *GATE, other)
    unrelated.assert_outcomes(failed=1, deselected=1)
    unrelated.stdout.fnmatch_lines(["nothing was compared*--energybench-accept=test_other.py::test_steady*"])
    assert pytester.runpytest(*QUICK, *GATE, other, "--energybench-accept=test_other.py").ret == pytest.ExitCode.OK


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (f"@pytest.mark.skip(reason='later')\n{SAME}", "*now skips*later*"),
        ("def test_it(energybench): pytest.skip('no triton')", "*now skips*no triton*"),
        (f"@pytest.mark.xfail\n{DEARER}", "*now skips*"),
        ("def test_it(): pass", "*measured nothing*"),
        ("def test_it(energybench): measure(energybench, units={})", "*energy_per_token is missing*"),
        ("def test_it(energybench): measure(energybench, fingerprint='other')", "*other inputs or prompts*"),
    ],
)
def test_a_test_of_the_baseline_cannot_slip_away(run, baseline, saved, source, message):
    result = run(source, *GATE, "--benchmark-autosave")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines([message])
    assert saved.runs()[-1]["energybench"]["gate_failed"]
    assert run(source, *GATE, "--energybench-accept=test_it").ret == pytest.ExitCode.OK


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record["meter"].update(kind="nvml"), "*meter was nvml*--energybench-meter=nvml*"),
        (lambda record: record["meter"].update(watts_per_core=7), "*--energybench-watts-per-core=7*"),
        (lambda record: record["method"].update(launch="graph"), "*launch was graph*"),
        (lambda record: record["meter"]["devices"][0].update(power_limit_w=300), "*power limit was 300*"),
        (lambda record: record["meter"]["devices"][0].update(uuid="X"), "*--energybench-other-card*"),
        (lambda record: record["meter"]["devices"][0].update(name="Z80"), "*another CPU: Z80*"),
    ],
)
def test_other_conditions_are_refused_before_measuring(run, baseline, saved, change, message):
    baseline(change)
    result = run(SAME, *GATE, "--benchmark-autosave")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines([f"  not comparable: {message}"])
    assert list(saved()) == ["test_steady"]


def test_a_module_of_the_baseline_cannot_skip_as_a_whole(run, pytester):
    pytester.makepyfile(test_triton=MODULE)
    run(SAME, "--benchmark-autosave").assert_outcomes(passed=3)
    pytester.makepyfile(test_triton=f"{MODULE}\npytest.importorskip('not_installed')")
    result = run(SAME, *GATE)
    result.assert_outcomes(passed=2, skipped=1, failed=1)
    result.stdout.fnmatch_lines(["test_triton.py has 1 gated tests*now skips*not_installed*"])
    run(SAME, *GATE, "--energybench-accept=test_triton.py").assert_outcomes(passed=2, skipped=1)


def test_another_card_is_allowed_by_option_and_a_changed_library_is_shown(run, baseline, saved):
    baseline(lambda record: (record["meter"]["devices"][0].update(uuid="X"), record["versions"].update(python="2.7")))
    result = run(SAME, *GATE, "--energybench-other-card", "--benchmark-autosave", "-v")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["*python changed from 2.7*"])
    change = saved()["test_it"]["verdict"]["changes"]["energy"]
    assert change["high"] - change["low"] > 0.2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_that_went_through_an_editor_serves_the_stock_gate_too(run, baseline, encoding):
    document = json.loads(baseline.path.read_text())
    del document["machine_info"]
    baseline.path.write_text(json.dumps(document), encoding=encoding)
    result = run(SAME, *GATE, "--benchmark-compare-fail=min:9")
    assert result.ret == pytest.ExitCode.OK
    result.stdout.fnmatch_lines(["test_it (0001_main)*"])


def test_a_baseline_without_the_stock_figures_is_corrupt(run, baseline):
    document = json.loads(baseline.path.read_text())
    del document["benchmarks"][0]["stats"]["min"]
    baseline.path.write_text(json.dumps(document))
    assert_usage_error(run(SAME, *GATE), "*corrupt*0001_main.json*test_steady*no number for min*")


@pytest.mark.parametrize("narrowed", [("-k", "test_steady"), ("test_cost.py::test_steady",)], ids=" ".join)
def test_a_run_of_some_tests_does_not_ungate_the_others(run, baseline, narrowed):
    for _ in range(2):
        some = run(DEARER, *narrowed, *GATE, "--benchmark-autosave")
        some.assert_outcomes(passed=1, deselected=len(narrowed) - 1)
        some.stdout.no_fnmatch_line("*anished*")
    result = run(DEARER, *GATE)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*against 0003_*: 1 regressed*"])


def test_a_test_that_was_removed_vanishes_only_once(run, baseline):
    run("", "test_cost.py", *GATE).stdout.fnmatch_lines(["Vanished: test_cost.py::test_it*"])
    run("", *GATE, "--benchmark-autosave").stdout.fnmatch_lines(["Energy gate passed*, 1 vanished."])
    run("", *GATE).stdout.no_fnmatch_line("*anished*")


def test_a_baseline_is_found_by_the_name_that_it_was_saved_under(run, baseline):
    run(DEARER, "--benchmark-save=main_later")
    result = run(DEARER, "--benchmark-compare=main", GATE[1])
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*against 0001_main: 1 regressed*"])


def test_the_advice_to_accept_works_as_printed_and_is_not_given_again(run, baseline):
    (flag,) = set(re.findall(r"pass (--energybench-accept=\S+)\.", run(DEARER, *GATE).stdout.str()))
    result = run(DEARER, *GATE, *shlex.split(flag))
    result.assert_outcomes(passed=2)
    result.stdout.no_fnmatch_line("*--energybench-accept*")


def test_the_energy_table_comes_last_and_a_report_names_its_saved_run(run, pytester):
    result = run(SAME, "--benchmark-save=head", "--energybench-report=run.csv", "--benchmark-sort=name")
    result.stdout.fnmatch_lines(["*- benchmark: 2 tests -*", "*= energy =*"])
    row = next(csv.DictReader((pytester.path / "run.csv").read_text().splitlines()))
    assert (row["run"], row["commit"]) == ("0001_head", "unversioned")
