import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from report_samples import card, cpu_estimate, gated, history, kernel, metric, model, record

from pytest_energybench.gate.baseline import Baseline
from pytest_energybench.gate.policy import Policy
from pytest_energybench.gate.run_comparison import judge_saved_run
from pytest_energybench.reports.terminal import render
from pytest_energybench.reports.text import cells, shortened
from pytest_energybench.results.runs import Run


def shown(run, width=80):
    return "\n".join(render(run if isinstance(run, Run) else Run("now", run), width, colour=False))


def flat(run):
    return " ".join(shown(run).split())


def test_implementations_stand_under_their_entry_and_against_the_reference():
    records = kernel("fused", 0.004, 2.5e-5) | {"t.py::test_other": record(2, 0.01)} | kernel("reference", 0.01, 1e-4)
    assert shown(records).splitlines() == [
        "Energy of 3 tests.",
        "Meter: nvml counter on NVIDIA H100",
        "",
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
    assert "speed" not in shown(kernel("reference", 0.01, 1e-4) | kernel("fused", 0.004, 2.5e-5, **other))
    assert "speed" not in shown(kernel("reference", 0.01, 1e-4, **other) | kernel("fused", 0.004, 2.5e-5))


@pytest.mark.parametrize(
    ("joules", "said"),
    [(0.015, "50% more energy,"), (0.00994, "1% less energy (within noise),"), (0.00003, "99.7% less energy,")],
)
def test_a_saving_is_worded_for_what_it_is(joules, said):
    assert said in shown(kernel("reference", 0.01, 1e-4) | kernel("fused", joules, 1e-4))


def test_regressions_come_first():
    before = {f"t.py::test_{name}": record(1) for name in ("same", "better", "doubtful", "wrong", "worse")}
    costs = (record(1), record(0.5), record(1.05), record(1, outcome="failed"), record(1.2))
    rows = re.findall(r"^test_(\w+) .*s  (.*)$", shown(gated(before, dict(zip(before, costs, strict=True)))), re.M)
    assert rows == [
        ("worse", "+20.0% REGRESSED"),
        ("wrong", "FAILED"),
        ("doubtful", "+5.0% inconclusive"),
        ("same", "+0.0% unchanged"),
        ("better", "-50.0% improved"),
    ]


def test_a_regression_takes_its_group_to_the_top():
    assert re.search(r"change\nrmsnorm batch_size16-hidden4096-3fa9\n  fused .* REGRESSED", shown(history()[-1]))


def test_the_change_shown_is_the_one_that_decided():
    run = gated({"t.py::test_a": record(1, 1)}, {"t.py::test_a": record(1, 2)}, "energy:5%", "time:5%")
    assert "time +100.0% REGRESSED" in shown(run)


def test_an_accepted_change_is_shown_as_accepted():
    text = flat(gated({"t.py::test_a": record(1)}, {"t.py::test_a": record(2)}, accept=("test_a",)))
    assert "+100.0% accepted" in text
    assert "Accepted: test_a: energy +100.0%" in text
    assert "gate failed" not in text


def test_a_kept_budget_is_not_called_new():
    run = judge_saved_run(Run("now", {"t.py::test_a": record(1)}), Baseline(name=""), Policy(budgets={"energy": 2}))
    assert "1 in budget" in shown(run)
    assert "New" not in shown(run)


def test_a_model_shows_energy_per_token_and_its_other_figures():
    assert shown(model()).splitlines()[-4:] == [
        "  transformers  200 mJ/token  ±0.4%  320 W  2.00 s",
        "      64.0 J/request; 55.6 Wh/million tokens; 17.8 Wh/1,000 queries",
        "      1600 tokens/s; first token 31.0 ms; prefill 160 J/pass; decode 480 J/pass",
        "      dataset aienergyscore",
    ]


@pytest.mark.parametrize("width", [40, 80, 160])
def test_every_estimated_figure_is_marked(width):
    text = shown(model(meter=cpu_estimate()), width)
    figures = re.findall(r"(est\. )?[\d.]+ [mk]?(?:J|W)", text.partition("\n\n")[2])
    assert figures == ["est. "] * 7
    assert "estimated at 12.5 W for each busy core" in " ".join(text.split())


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
    text = flat(run)
    for remark in (
        "Gate failed: a cause.",
        "Partial run:",
        "Failed: t.py::test_broken: no figure",
        "New: test_1, test_2, test_3, test_4, test_5, test_6, test_7, test_8:",
        "Vanished: t.py::test_gone:",
        "Warning: all 9 tests: the card throttled.",
        "Note: test_0: driver changed from 1 to 2.",
        "Note: test_0, test_1, test_2 and 2 more: not checked.",
        "Time only: t.py::test_timed (2.00 ms)",
    ):
        assert text.count(remark) == 1, remark
    assert "no worse than" not in text


def test_colour_changes_nothing_but_the_colour():
    run = history()[-1]
    coloured = "\n".join(render(run, 80, colour=True))
    assert re.search(r"\x1b\[31m  fused .*REGRESSED\x1b\[0m", coloured)
    assert re.sub(r"\x1b\[\d+m", "", coloured) == shown(run)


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
    for line in render(gated(records, records), width, colour=False):
        assert line.isprintable()
        assert cells(line) <= width


def test_a_name_lines_up_however_its_accents_are_encoded():
    composed, decomposed = (
        shown({f"t.py::test_{name}": record(), "t.py::test_b": record()}) for name in ("é", "e\u0301")
    )
    assert decomposed.replace("e\u0301", "é") == composed


def test_a_launch_with_no_room_in_its_row_is_still_shown():
    graphs = kernel("a", 1, 1) | kernel("b", 1, 1)
    assert shown(graphs, 40).endswith("\nLaunch: graph, for every kernel.")
    assert re.findall(r"(\w+) launch", shown(graphs | kernel("c", 1, 1, launch="loop"), 40)) == [
        "graph",
        "graph",
        "loop",
    ]
