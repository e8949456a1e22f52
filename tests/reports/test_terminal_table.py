import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from report_samples import card, cpu_estimate, gated, history, kernel, metric, model, record, slo_sweep

from pytest_energybench.gate.baseline import Baseline
from pytest_energybench.gate.policy import Policy
from pytest_energybench.gate.run_comparison import judge_saved_run
from pytest_energybench.reports.terminal import render
from pytest_energybench.reports.text import cells, differing_words, shortened
from pytest_energybench.results.runs import Run


def shown(run, width=80, verbose=False):
    return "\n".join(render(run if isinstance(run, Run) else Run("now", run), width, False, verbose))


def flat(run, verbose=False):
    return " ".join(shown(run, verbose=verbose).split())


def saving(records):
    return shown(records, verbose=True)


def test_implementations_stand_under_their_entry_and_against_the_reference():
    records = kernel("fused", 0.004, 2.5e-5) | {"t.py::test_other": record(2, 0.01)} | kernel("reference", 0.01, 1e-4)
    assert shown(records, verbose=True).splitlines()[2:] == [
        "test          energy    95%  ranking   power     time  launch",
        "rmsnorm batch_size4-hidden4096-3fa9",
        "  fused      4.00 mJ  ±0.4%  cheapest  160 W  25.0 µs  graph",
        "      60% less energy, 4.00x speed vs reference",
        "  reference  10.0 mJ  ±0.4%  2.50x     100 W   100 µs  graph",
        "test_other    2.00 J  ±0.4%            200 W  10.0 ms",
    ]


@pytest.mark.parametrize(
    "other",
    [{"launch": "loop"}, {"meter": card("GPU-2222")}, {"outcome": "failed"}, {"fingerprint": "other inputs"}],
    ids=lambda other: next(iter(other)),
)
def test_no_saving_is_claimed_across_conditions_or_for_a_failure(other):
    assert "speed" not in saving(kernel("reference", 0.01, 1e-4) | kernel("fused", 0.004, 2.5e-5, **other))
    assert "speed" not in saving(kernel("reference", 0.01, 1e-4, **other) | kernel("fused", 0.004, 2.5e-5))


@pytest.mark.parametrize(
    ("joules", "said"),
    [(0.015, "50% more energy,"), (0.00994, "1% less energy (within noise),"), (0.00003, "99.7% less energy,")],
)
def test_a_saving_is_worded_for_what_it_is(joules, said):
    assert said in saving(kernel("reference", 0.01, 1e-4) | kernel("fused", joules, 1e-4))


def test_regressions_come_first():
    before = {f"t.py::test_{name}": record(1) for name in ("same", "better", "doubtful", "wrong", "worse")}
    costs = (record(1), record(0.5), record(1.05), record(1, outcome="failed"), record(1.2))
    text = shown(gated(before, dict(zip(before, costs, strict=True))), 100, verbose=True)
    rows = re.findall(r"^test_(\w+) .*±0.4%  (.*?)  +[\d.]+ kW", text, re.M)
    assert rows == [
        ("worse", "+20.0% REGRESSED"),
        ("wrong", "FAILED"),
        ("doubtful", "+5.0% inconclusive"),
        ("same", "+0.0% unchanged"),
        ("better", "-50.0% improved"),
    ]


def test_a_regression_takes_its_group_to_the_top():
    assert re.search(
        r"meter\nrmsnorm batch_size16-hidden4096-3fa9\n  fused .* REGRESSED", shown(history()[-1], 100, True)
    )


def test_the_change_shown_is_the_one_that_decided():
    run = gated({"t.py::test_a": record(1, 1)}, {"t.py::test_a": record(1, 2)}, "energy:5%", "time:5%")
    assert "time +100.0% REGRESSED" in shown(run, verbose=True)


def test_an_accepted_change_is_shown_as_accepted():
    text = flat(gated({"t.py::test_a": record(1)}, {"t.py::test_a": record(2)}, accept=("test_a",)))
    assert text.startswith("Energy gate passed against 0001_main: 1 accepted.")
    assert "test_a 1.00 J 2.00 J +100.0% accepted" in text


def test_a_gates_table_of_changes_names_each_entry():
    before, after = (kernel("fused", joules, 1, 4) | kernel("fused", joules, 1, 8) for joules in (2, 1))
    text = shown(gated(before, after), 120)
    assert re.findall(r"^rmsnorm\[batch_size(\d)\S+fused\] .*improved", text, re.M) == ["4", "8"]


def test_a_comparison_with_no_threshold_lists_every_test_and_passes_nothing():
    before = {"t.py::test_a": record(1), "t.py::test_b": record(1)}
    after = Run("now", before | {"t.py::test_b": record(2)})
    text = flat(judge_saved_run(after, Baseline.of([Run("0001_main", before)]), Policy()))
    assert text.startswith("Energy of 2 tests against 0001_main: 1 regressed, 1 unchanged.")
    assert re.findall(r"test_(\w) \S+ J", text) == ["b", "a"]


def test_tests_that_fail_alike_share_one_reason():
    before = {f"t.py::test_{n}": record(1) for n in range(3)}
    text = shown(gated(before, dict.fromkeys(before, record(1, meter=card("GPU-2222")))), 300)
    assert re.findall("^NOT COMPARABLE (.*)", text, re.M) == list(before)
    assert text.count("--energybench-other-card") == 1


def test_what_moved_without_failing_cannot_push_a_failure_off_the_screen():
    before = {f"t.py::test_{n}": record(1) for n in range(200)}
    after = {nodeid: record(1.05, warnings=[f"warning {n}."]) for n, nodeid in enumerate(before)}
    lines = shown(gated(before, after | {"t.py::test_7": record(2)}), 100).splitlines()
    assert lines[3] == "REGRESSED t.py::test_7"
    assert lines[-1].startswith("-v shows 193 more changes and ")
    assert len(lines) <= 25


@pytest.mark.parametrize(("metric_name", "limit"), [("energy", "600 J/pass"), ("energy_per_token", "100 mJ/token")])
def test_a_broken_budget_is_no_regression_and_is_in_its_figures_unit(metric_name, limit):
    policy = Policy(budgets={metric_name: {"energy": 600, "energy_per_token": 0.1}[metric_name]})
    text = flat(judge_saved_run(Run("now", model()), Baseline(name=""), policy))
    assert f"breaks its budget of {limit}." in text
    assert text.startswith("Energy gate failed: 1 over budget.")
    assert "regressed" not in text.lower()


@pytest.mark.parametrize(
    ("limit_s", "sentence"),
    [
        (1, "choose command=--max-num-seqs 256, the cheapest within the SLO at 156 mJ/token."),
        (0.1, "choose command=--max-num-seqs 8, the only setting within the SLO at 281 mJ/token."),
        (0.01, "no setting met the SLO."),
    ],
)
def test_a_sweep_ends_with_its_answer(limit_s, sentence):
    assert shown(slo_sweep(limit_s), 120).splitlines()[-1] == f"chat: {sentence}"


def test_a_sweep_names_its_last_point_when_the_others_died():
    run = slo_sweep(1)
    survivor, *run.unmeasured = run.records
    run.records = {survivor: run.records[survivor]}
    assert shown(run, 120).splitlines()[-1].startswith("chat: choose openai[chat-command_8], the only setting")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sets(st.lists(st.sampled_from(["a", "b", "-x", ""]), max_size=6).map(" ".join), max_size=5))
def test_texts_stay_apart_without_their_shared_words(texts):
    assert len(set(differing_words(texts).values())) == len(texts)


def test_a_kept_budget_is_not_called_new():
    run = judge_saved_run(Run("now", {"t.py::test_a": record(1)}), Baseline(name=""), Policy(budgets={"energy": 2}))
    assert "1 in budget" in shown(run)
    assert "New" not in shown(run)


@pytest.mark.parametrize("verbose", [False, True])
def test_estimates_are_marked_in_the_headings_unless_some_figures_are_readings(verbose):
    estimates = model(meter=cpu_estimate()) | {"t.py::test_a": record(meter=cpu_estimate())}
    marked = [line for line in shown(estimates, 160, verbose).splitlines() if "est. " in line]
    assert marked
    assert all(re.match(r"test +est. energy .*est. power", line) for line in marked)
    mixed = shown(estimates | {"t.py::test_b": record()}, 160, verbose)
    assert "est. energy" not in mixed
    assert re.search(r"test_a +est. 12.3 mJ.*\ntest_b +12.3 mJ", mixed)


def test_rows_on_two_cards_each_name_theirs():
    text = shown({"t.py::test_a": record(), "t.py::test_b": record(meter=card("GPU-2222"))})
    assert "Meter [2]: nvml counter on NVIDIA H100 (GPU-2222)" in text
    assert re.findall(r"test_(\w) .*(\[\d\])", text) == [("a", "[1]"), ("b", "[2]")]


def test_a_lopsided_interval_shows_its_longer_side_and_zero_has_one_too():
    lopsided, zero = record(1), record(0)
    lopsided.metrics["energy"] = metric(1, "J").replaced(high=1.5)
    zero.metrics["energy"] = metric(0, "J").replaced(high=0.002)
    text = shown({"t.py::test_a": lopsided, "t.py::test_b": zero})
    assert "±50%" in text
    assert "±2.00 mJ" in text


def test_each_remark_is_made_once():
    doubtful = {
        f"t.py::test_{n}": record(warnings=["the card throttled."], notes=["not checked."] * (n < 5)) for n in range(9)
    }
    before = {"t.py::test_0": record(versions={"driver": "1"})}
    doubtful["t.py::test_0"].versions["driver"] = "2"
    run = gated(before, doubtful)
    run.partial, run.problems, run.unmeasured = True, ["a cause."] * 2, ["t.py::test_broken"]
    run.plain_seconds, run.vanished = {"t.py::test_timed": 0.002}, ["t.py::test_gone"]
    text = flat(run, verbose=True)
    for remark in (
        "a cause.",
        "FAILED t.py::test_broken the test failed.",
        "8 new",
        "Vanished: t.py::test_gone:",
        "Warning: all 9 tests: the card throttled.",
        "Note: test_0: driver changed from 1 to 2.",
        "Note: test_0, test_1, test_2 and 2 more: not checked.",
        "Time only: t.py::test_timed (2.00 ms)",
    ):
        assert text.count(remark) == 1, remark
    assert "no worse than" not in text
    assert "Note:" not in flat(run)


def test_a_notes_advice_gives_way_to_the_verdicts():
    before, note = {"t.py::test_a": record(1)}, "it rests on one call. Measure for longer."
    assert note in flat(gated(before, {"t.py::test_a": record(1, notes=[note])}))
    assert note not in flat(gated(before, {"t.py::test_a": record(1.05, notes=[note])}))


def test_colour_changes_nothing_but_the_colour():
    run = history()[-1]
    coloured = "\n".join(render(run, 80, colour=True, verbose=True))
    assert re.search(r"\x1b\[31m  fused .*REGRESSED.*\x1b\[0m", coloured)
    assert re.sub(r"\x1b\[[\d;]+m", "", coloured) == shown(run, verbose=True)


def test_a_long_id_loses_its_parameters_before_its_functions_name():
    row = shown({f"t.py::test_fused_linear_cross_entropy[{'x' * 80}-4096]": record()}).splitlines()[-1]
    assert re.match(r"test_fused_linear_cross_entropy\[x*\.\.x*-4096\]  12.3 mJ", row)


def test_ids_that_differ_only_in_the_middle_stay_apart():
    names = [f"t.py::test_attention[causal-bfloat16-heads32-seq{n}-paged-cache-block16-seed0]" for n in (128, 256, 512)]
    rows = shown(dict.fromkeys(names, record())).splitlines()[-3:]
    assert [re.search(r"seq\d+", row)[0] for row in rows] == ["seq128", "seq256", "seq512"]
    assert all("12.3 mJ" in row for row in rows)


def test_tests_of_one_name_show_their_files():
    assert re.findall(r"^\w\.py::test_x", shown({"a.py::test_x": record(), "b.py::test_x": record()}), re.M) == [
        "a.py::test_x",
        "b.py::test_x",
    ]


def test_ten_thousand_rows_each_have_their_own_line():
    names = [f"t.py::test_{'long' * 9}[{n // 100}-{'x' * 30}-{n % 100}-{'y' * 30}]" for n in range(10_000)]
    text = shown(dict.fromkeys(names, record(warnings=["shared."])))
    assert text.count("12.3 mJ") == 10_000
    assert text.count("shared.") == 1


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.sets(st.text("ab-[.漢\u0301", min_size=1, max_size=40), max_size=12), st.integers(6, 30))
def test_shortening_never_makes_two_names_alike(names, width):
    short = shortened(names, width)
    assert len(set(short.values())) == len(names)
    assert all(cells(result) <= width or result == name for name, result in short.items())


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text(st.sampled_from("a 漢\u0301\x1b\r\n\t\x9b\u202e\udcff"), min_size=1, max_size=120), st.integers(32, 130))
def test_any_text_fits_the_width_and_stays_text(text, width):
    odd = {"meter": card(text, text), "warnings": [text]}
    records = kernel(text, 1, 1, launch=text, **odd) | model(precision=text) | {text: record(meter=cpu_estimate())}
    runs = (gated(records, records), Run("now", records))
    for line in (line for run in runs for verbose in (False, True) for line in render(run, width, False, verbose)):
        assert line.isprintable()
        assert cells(line) <= width


def test_a_name_lines_up_however_its_accents_are_encoded():
    composed, decomposed = (
        shown({f"t.py::test_{name}": record(), "t.py::test_b": record()}) for name in ("é", "e\u0301")
    )
    assert decomposed.replace("e\u0301", "é") == composed


def test_with_v_a_column_that_has_no_room_moves_under_its_row():
    records = kernel("a", 1, 1) | kernel("c", 1, 1, launch="loop")
    assert re.findall(r"(\w+) launch", shown(records, 40, verbose=True)) == ["graph", "loop"]
