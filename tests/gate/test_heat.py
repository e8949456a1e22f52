"""The gate on a card that leaks with heat, with and without saved runs to learn from."""

import json
import random
import sys
from pathlib import Path

import outside_data
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pytest_energybench import cli
from pytest_energybench.gate.policy import Policy
from pytest_energybench.gate.trends import trends_by_test
from pytest_energybench.gate.verdicts import Evidence, judge
from pytest_energybench.reports import phrases, rows
from pytest_energybench.results.intervals import Metric
from pytest_energybench.results.record import Device, MeterInfo, Record, Subject
from pytest_energybench.results.runs import Run

REAL_RUNS, needs_real_runs = outside_data.find("real-cards/a100-same-input.csv")
TEST = "test_a.py::test_a"


def record(celsius, leak_w_per_k=1.25, watts=240, seconds=0.002, uuid="GPU-1", **device):
    def metric(value, unit):
        return Metric(value=value, low=value * 0.994, high=value * 1.006, unit=unit)

    watts += leak_w_per_k * ((celsius or 50) - 50)
    return Record(
        metrics={"energy": metric(watts * seconds, "J"), "power": metric(watts, "W"), "time": metric(seconds, "s")},
        meter=MeterInfo(
            kind="nvml",
            source="counter",
            estimated=False,
            devices=[Device(name="Card", uuid=uuid, temperature_c=celsius, **device)],
        ),
    )


def verdict(before, after, earlier=(), limit="energy:2%"):
    history = trends_by_test({TEST: before}, [Run("", {TEST: one}) for one in earlier])[TEST]
    return judge(TEST, Evidence(after, True, before, history=history), Policy.from_flags([limit]))


@pytest.mark.parametrize("leak_w_per_k", [0, 0.4, 1.25, 2])
@pytest.mark.parametrize("warmer_k", [-25, -8, 8, 25])
def test_with_no_evidence_any_real_cards_heat_is_allowed_for_and_named(leak_w_per_k, warmer_k):
    found = verdict(record(55, leak_w_per_k), record(55 + warmer_k, leak_w_per_k))
    assert found.changes["energy"].low < 0 < found.changes["energy"].high
    if found.status != "unchanged":
        assert found.status == "inconclusive"
        assert (
            f"Heat is the cause: the card ran {abs(warmer_k)} K {'warmer' if warmer_k > 0 else 'cooler'}"
            in found.reason
        )


def test_heat_is_not_blamed_at_like_temperatures():
    found = verdict(record(50), record(50.5, watts=243))
    assert found.status == "inconclusive"
    assert "eat" not in found.reason


def test_time_at_the_power_cap_rises_with_heat_and_below_it_does_not():
    def status(limit_w):
        before, after = (record(c, 0, 300, s, power_limit_w=limit_w) for c, s in [(45, 0.002), (65, 0.0022)])
        return verdict(before, after, limit="time:2%").status

    assert (status(300), status(400)) == ("inconclusive", "regressed")


@pytest.mark.parametrize("leak_w_per_k", [0.1, 1.25, 1.9])
def test_five_saved_runs_catch_six_per_cent_and_raise_no_false_alarm(leak_w_per_k):
    chance, caught, holds, alarms = random.Random(0), 0, 0, 0

    def run(celsius, cost=1.0):
        step = chance.choice([1, 1.015]) * chance.gauss(1, 0.002)
        return record(celsius, leak_w_per_k, 240 * step, 0.002 * cost)

    for _ in range(1000):
        *earlier, before = (run(chance.uniform(45, 70)) for _ in range(5))
        at_c = before.meter.devices[0].temperature_c
        caught += verdict(before, run(at_c + chance.uniform(-10, 10), 1.06), earlier).failed
        same = verdict(before, run(at_c + chance.uniform(-25, 25)), earlier)
        alarms, holds = alarms + same.failed, holds + (same.changes["energy"].low < 0 < same.changes["energy"].high)
    assert (caught >= 900, holds >= 900, alarms <= 5) == (True, True, True), (caught, holds, alarms)


def test_a_card_learns_its_leak_from_its_other_tests():
    runs = [Run("", {"other": record(celsius)}) for celsius in (45, 52, 58, 64, 70)]
    before, after = record(60, watts=200), record(50, watts=200, seconds=0.00212)
    history = trends_by_test({TEST: before, "other": runs[-1].records["other"]}, runs)[TEST]
    policy = Policy.from_flags(["energy:2%"])
    assert judge(TEST, Evidence(after, True, before), policy).status == "inconclusive"
    assert judge(TEST, Evidence(after, True, before, history=history), policy).status == "regressed"


@pytest.mark.parametrize("unlike", [{"seconds": 0.0021}, {"watts": 400}, {"uuid": "GPU-2"}], ids=str)
def test_runs_of_other_code_or_cards_teach_nothing(unlike):
    before, after = record(50), record(60)
    earlier = [record(celsius, **unlike) for celsius in (58, 60, 62, 64)]
    assert verdict(before, after, earlier) == verdict(before, after)


def test_compare_learns_from_the_runs_beside_the_baseline_and_survives_a_corrupt_one(tmp_path, capsys):
    def save(number, one):
        row = {"fullname": TEST, "stats": {"mean": 0.002}, "extra_info": {"energybench": one.to_json()}}
        (path := tmp_path / f"{number:04}_run.json").write_text(json.dumps({"benchmarks": [row]}))
        return str(path)

    command = ["compare", save(6, record(60)), save(7, record(50, seconds=0.00212)), "--fail=energy:2%"]
    assert cli.main(command) == 0
    assert "Heat is the cause" in " ".join(capsys.readouterr().out.split())
    for number, celsius in enumerate((45, 52, 66, 70), start=1):
        save(number, record(celsius))
    (tmp_path / "0005_run.json").write_text("{")
    assert cli.main(command) == 1


@pytest.mark.parametrize(("celsius", "watts", "is_noise"), [(60, 240, True), (50, 252, False), (75, 216, True)])
def test_against_the_reference_a_card_that_warmed_is_within_noise(celsius, watts, is_noise):
    records = {"reference": record(50), "fused": record(celsius, watts=watts)}
    for name, one in records.items():
        records[name] = one.replaced(subject=Subject(kind="kernel", workload="op", entry="n4", implementation=name))
    row = rows.ordered_rows(Run("", records))[1]
    assert ("within noise" in phrases.against_reference(row, phrases.MeterLegend([row.record]))) == is_noise


numbers = st.sampled_from([1e-100, 1e100]) | st.floats(1e-3, 1e3)
celsius = st.none() | st.sampled_from([-1e300, 1e300]) | st.floats(0, 110)
idle = st.lists(st.tuples(celsius.filter(bool), numbers), max_size=3)
records = st.builds(record, celsius, st.just(0), numbers, numbers, idle_by_temperature=idle, capped_share=celsius)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(records, records, st.lists(records, max_size=4))
@example(record(None, 0, 1e-100, 1.0), record(None, 0, 1e100, 1e-100), [])
def test_any_saved_runs_give_a_verdict_that_can_be_stored(before, after, earlier):
    found = verdict(before, after, earlier)
    assert all(change.low <= change.high for change in found.changes.values())
    json.dumps(found.model_dump(), allow_nan=False)


@needs_real_runs
@pytest.mark.parametrize("with_idle", [False, True])
@pytest.mark.parametrize("saved_runs", [1, 5])
def test_the_gate_on_a_real_a100(saved_runs, with_idle, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path(__file__).parents[2] / "benchmarks"), *sys.path])
    import real_pairs

    rates = real_pairs.rates(REAL_RUNS, saved_runs, with_idle)
    assert rates.failed <= rates.pairs / 200
    assert rates.missed == 0
    assert rates.holds_zero >= 0.9 * rates.pairs
    assert saved_runs < 5 or rates.caught >= 0.9 * rates.near_pairs
