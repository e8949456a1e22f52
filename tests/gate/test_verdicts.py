import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.gate.policy import Policy
from pytest_energybench.gate.verdicts import Evidence, judge
from pytest_energybench.results.intervals import Metric
from pytest_energybench.results.record import Device, MeterInfo, Record
from pytest_energybench.results.units import parse_amount, readable

TWO_PERCENT = Policy.from_flags(["energy:2%"])


def record(joules=1.0, width=0.005, celsius=50, idle=(), source="counter", **metrics):
    def metric(value, unit):
        return Metric(value=value, low=value * (1 - width), high=value * (1 + width), unit=unit)

    device = Device(name="Card", uuid="GPU-1", temperature_c=celsius, idle_by_temperature=list(idle))
    return Record(
        metrics={"energy": metric(joules, "J"), "power": metric(250, "W"), "time": metric(0.004, "s")}
        | {name: metric(value, "1/s") for name, value in metrics.items()},
        meter=MeterInfo(kind="nvml", source=source, estimated=False, devices=[device]),
    )


def verdict(before, after, policy=TWO_PERCENT):
    return judge("test_a.py::test_a[1]", Evidence(after, True, before), policy)


@pytest.mark.parametrize(
    ("joules", "status"), [(0.9, "improved"), (1.0, "unchanged"), (1.021, "inconclusive"), (1.04, "regressed")]
)
def test_regressed_is_past_the_threshold_and_beyond_the_noise(joules, status):
    found = verdict(record(), record(joules))
    assert (found.status, found.failed) == (status, status == "regressed")


def test_heat_alone_is_no_regression_and_hides_none():
    cold = {"celsius": 40, "idle": [(35, 60)]}
    hot = {"celsius": 70, "idle": [(68, 73.2)]}  # 0.4 W/K, so 4.8% at 250 W
    assert not verdict(record(celsius=40), record(1.048, celsius=70)).failed
    assert not verdict(record(**cold), record(1.048, **hot)).failed
    assert verdict(record(**cold), record(1.1 * 1.048, **hot)).status == "regressed"
    assert verdict(record(1.048, **hot), record(1.05, **cold)).status == "regressed"


@pytest.mark.parametrize(
    ("virtual", "joules", "slowdown", "is_regression"),
    [(True, 1.5, 1, False), (True, 2, 1, True), (False, 1.25, 1, True), (True, 2, 2, False), (True, 1.8, 1.3, True)],
)
def test_several_threads_on_a_virtual_machine_get_a_wider_interval(virtual, joules, slowdown, is_regression):
    def on_a_cpu(made, reference_s):
        device = Device(name="CPU", uuid="CPU-1", virtual=virtual, reference_s=reference_s)
        meter = MeterInfo(kind="estimate", source="cpu-time", estimated=True, devices=[device], watts_per_core=125)
        return made.replaced(meter=meter)

    assert (verdict(on_a_cpu(record(), 1), on_a_cpu(record(joules), slowdown)).status == "regressed") == is_regression


def test_another_source_is_not_comparable():
    found = verdict(record(source="ring"), record())
    assert (found.status, found.failed) == ("not comparable", True)


def test_more_tokens_a_second_is_better():
    policy = Policy.from_flags(["tokens_per_second:5%"])
    assert verdict(record(tokens_per_second=100), record(tokens_per_second=120), policy).status == "improved"
    assert verdict(record(tokens_per_second=100), record(tokens_per_second=80), policy).status == "regressed"


def test_changed_replies_are_reported():
    before, after = record(), record(0.5)
    before.details["replies_sha256"], after.details["replies_sha256"] = "a", "b"
    assert "replies changed" in verdict(before, after).notes[0]


@pytest.mark.parametrize(
    ("glob", "accepted"),
    [("*", True), ("test_a", True), ("test_a[1]", True), ("test_a.py", True), ("test_a[2]", False), ("test", False)],
)
def test_accept_globs(glob, accepted):
    assert Policy(accept=(glob,)).accepts("test_a.py::test_a[1]") == accepted


@pytest.mark.parametrize(
    ("typed", "joules"),
    [
        ("40 mJ", 0.04),
        ("0.2J", 0.2),
        ("3 µJ", 3e-6),
        ("3uj", 3e-6),
        ("1 Wh", 3600),
        ("2 kJ", 2e3),
        ("1 J/call", 1),
        ("250 pJ", 2.5e-10),
        (5, 5),
    ],
)
def test_amounts_as_people_type_them(typed, joules):
    assert parse_amount(typed, "J") == pytest.approx(joules)


@pytest.mark.parametrize("typed", ["40 W", "0,2 J", "-1 J", "0", "5%", "nan", "1e999", True, None])
def test_what_is_no_amount_of_energy_is_refused(typed):
    with pytest.raises(EnergybenchError, match="not a positive amount in J"):
        parse_amount(typed, "J")


@settings(derandomize=True, deadline=None)
@given(st.floats(1e-9, 1e8))
def test_a_readable_amount_reads_back(joules):
    assert parse_amount(readable(joules, "J"), "J") == pytest.approx(joules, rel=0.006)


records = st.builds(
    record,
    joules=st.floats(0, 1e6),
    width=st.floats(0, 1),
    celsius=st.none() | st.floats(0, 110),
    idle=st.lists(st.tuples(st.floats(0, 110), st.floats(0, 300)), max_size=3),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(records, records)
def test_any_two_records_get_a_verdict_that_can_be_stored(before, after):
    found = verdict(before, after)
    assert found.reason
    assert all(change.low <= change.high for change in found.changes.values())
    json.dumps(found.model_dump(), allow_nan=False)
    assert verdict(before, before).status != "regressed"


@pytest.mark.parametrize(
    ("before", "after", "policy", "codes"),
    [
        (record(), record(1.1), TWO_PERCENT, ["change"]),
        (record(), record(1.05, celsius=70), TWO_PERCENT, ["heat"]),
        (None, record(), TWO_PERCENT, ["no-baseline"]),
        (record(source="ring"), record(), TWO_PERCENT, ["other-meter"]),
        (record(), record().model_copy(update={"fingerprint": "other"}), TWO_PERCENT, ["other-inputs"]),
        (record(), record(1.1), Policy.from_flags(["energy:2%"], ["energy:1J"]), ["change", "budget"]),
    ],
)
def test_a_verdict_gives_its_reasons_as_codes(before, after, policy, codes):
    assert verdict(before, after, policy).codes == codes


@pytest.mark.parametrize(
    ("metric", "typed", "amount"),
    [
        ("energy_per_request", "1.38Wh/1000queries", 4.968),
        ("energy_per_request", "est. 263 mWh/1,000 queries", 0.9468),
        ("energy_per_token", "0.5 kWh per million tokens", 1.8),
        ("energy_per_token", "2 J/1k tok", 0.002),
        ("tokens_per_second", "1,040 tokens/s", 1040),
    ],
)
def test_a_budgets_unit_is_read_whole(metric, typed, amount):
    assert Policy.from_mark(budget={metric: typed}).budgets == {metric: pytest.approx(amount)}


@pytest.mark.parametrize(("metric", "typed"), [("energy", "1 J/token"), ("energy_per_token", "1 Wh/1000 queries")])
def test_a_budget_for_another_thing_than_its_metric_is_refused(metric, typed):
    with pytest.raises(EnergybenchError, match="is not for each"):
        Policy.from_mark(budget={metric: typed})


@settings(derandomize=True)
@given(st.floats(1e-16, 1e10), st.sampled_from([("J", "call"), ("J/token", "token"), ("W", "call"), ("s", "call")]))
def test_whatever_is_printed_can_be_typed(value, unit):
    assert parse_amount(readable(value, unit[0]), unit[0][0], unit[1]) == pytest.approx(value, rel=0.006)
