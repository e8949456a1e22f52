import csv
import itertools
import math

import numpy as np
import outside_data
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_energybench.errors import MeterError
from pytest_energybench.estimation.calibration import learn_window
from pytest_energybench.estimation.observations import Chunk
from pytest_energybench.estimation.sensor_model import SensorModel
from pytest_energybench.estimation.steps import learn_sensor
from pytest_energybench.measure.loop import Loop
from pytest_energybench.measure.task import Work
from pytest_energybench.meters.readings import COUNTER, INSTANT, NVML_DATASHEET, RING, Identity, Readings, Update
from pytest_energybench.system.clock import Clock

TRACES, needs_traces = outside_data.find("sensor-traces")


def card_of(source, updates, limit_w=400):
    card = SensorModel(Identity("Card", "GPU-1", limit_w), Readings({source: updates}))
    card.survey(updates[0].seen_s, updates[0].seen_s + 3)
    return card


def counter_updates(joules_at, period_s, seconds, seed, late_chance=0.2):
    random = np.random.default_rng(seed)
    for tick in np.arange(0.013, seconds, period_s):
        due_s = tick + (random.uniform(0.012, 0.037) if random.random() < late_chance else random.uniform(0, 0.002))
        seen_s = due_s + random.uniform(0, 0.004)
        yield Update(min(tick, seen_s - 0.004), seen_s, joules_at(due_s))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(period_s=st.floats(0.09, 0.11), call_s=st.floats(0.001, 0.4), swing=st.floats(0, 0.5), seed=st.integers(0, 99))
def test_a_late_and_jittery_counter_gives_the_energy_of_any_periodic_load(period_s, call_s, swing, seed):
    def joules_at(at_s):
        return 300 * (at_s + swing * call_s / (2 * math.pi) * math.sin(2 * math.pi * at_s / call_s))

    card = card_of(COUNTER, list(counter_updates(joules_at, period_s, 12, seed)))
    assert card.sensor.period_s == pytest.approx(period_s, rel=0.001)
    calls = max(1, round(0.04 / call_s))
    edges_s = np.arange(0, 12, calls * call_s).tolist()
    energy_j = card.estimate([Chunk(a, b, calls) for a, b in itertools.pairwise(edges_s)]).figures.energy_j
    assert energy_j.value == pytest.approx(300 * call_s, rel=0.005)
    assert energy_j.low < energy_j.value < energy_j.high


def test_a_short_windows_interval_allows_for_late_updates_around_it():
    missed = 0
    for seed in range(300):
        start_s = 3.3 + seed / 3000

        def joules_at(at_s, start_s=start_s):
            return 115 * at_s + 285 * min(max(at_s - start_s, 0), 0.02)

        card = card_of(COUNTER, list(counter_updates(joules_at, 0.1, 4, seed)))
        energy_j = card.window([Chunk(start_s, start_s + 0.02, 1)], 2).energy_j
        missed += not energy_j.low <= 8 <= energy_j.high
    assert missed <= 0.03 * 300


def test_a_ring_that_only_repeats_the_power_reading_is_not_taken_for_a_fine_one():
    ring = [Update(at_s, at_s, 60 + 0.01 * (at_s // 0.1)) for at_s in np.arange(0.005, 3, 0.02)]
    counter = list(counter_updates(lambda at_s: 60 * at_s, 0.1, 3, seed=0))
    card = SensorModel(Identity("Card", "GPU-1"), Readings({RING: ring, COUNTER: counter}))
    card.survey(0, 3)
    assert card.trusted == [COUNTER]


def test_a_sensor_that_only_ever_sees_one_part_of_a_call_claims_no_precision():
    updates = [Update(at_s - 0.002, at_s, 380 + 0.01 * place) for place, at_s in enumerate(np.arange(0.03, 5, 0.1))]
    chunks = [Chunk(0.1 * call, 0.1 * (call + 1), 1) for call in range(50)]
    assert card_of(INSTANT, updates).estimate(chunks).figures.energy_j.half_width_share > 0.25


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    source=st.sampled_from([COUNTER, INSTANT]),
    readings=st.lists(st.tuples(st.floats(0.001, 0.5), st.floats(1, 1000)), min_size=3, max_size=40),
    call_s=st.floats(1e-3, 2),
)
def test_any_readings_give_a_positive_figure_within_its_interval_or_none(source, readings, call_s):
    gaps_s, values = np.array(readings).T
    seen_s = np.cumsum(gaps_s)
    updates = [Update(*row) for row in zip(seen_s - gaps_s / 10, seen_s, values, strict=True)]
    if len(set(values)) == 1:
        with pytest.raises(MeterError, match="frozen"):
            card_of(source, updates)
        return
    try:
        card = card_of(source, updates)
    except MeterError:  # too few of them differ
        return
    chunks = [Chunk(call_s * place, call_s * (place + 1), 1) for place in range(min(200, int(seen_s[-1] / call_s) + 1))]
    estimate, window = card.estimate(chunks), card.window([Chunk(seen_s[-1] / 3, seen_s[-1] / 2, 1)], 0)
    for figures in filter(None, [estimate and estimate.figures, window]):
        assert 0 <= figures.energy_j.low <= figures.energy_j.value <= figures.energy_j.high < math.inf
        assert figures.energy_j.value > 0


def test_the_loop_queues_no_more_than_a_moment_of_asynchronous_work():
    clock = {"now": 0.0, "queue_end": 0.0, "deepest": 0.0}

    def launch():
        clock["queue_end"] = max(clock["queue_end"], clock["now"]) + 0.003
        clock["deepest"] = max(clock["deepest"], clock["queue_end"] - clock["now"])

    loop = Loop(Work(launch), lambda: clock.update(now=clock["queue_end"]), clock=Clock(lambda: clock["now"]))
    loop.warm_up()
    for calls in loop.sizes(max_s=1):
        loop.chunk(calls)
    assert clock["now"] == pytest.approx(1, abs=0.01)
    assert clock["deepest"] < 0.05


def recorded(name):
    """A real card's instant power as updates, the outside meter's watts between two times, and the load's edges."""

    def columns(file, *names):
        rows = list(csv.DictReader((TRACES / name / file).open()))
        return [np.array([float(row[column]) for row in rows]) for column in names]

    at_s, watts = columns("nvml.csv", "t_s", "usage_w" if name == "rtx4090_step" else "instant_w")
    updates = [Update(at_s[i - 1], at_s[i], watts[i]) for i in range(1, len(at_s)) if watts[i] != watts[i - 1]]
    if name.endswith("cadence"):
        return updates
    meter_s, meter_w = columns("meter_1ms.csv", "t_s", "power_w")
    return updates, lambda a, b: meter_w[(meter_s >= a) & (meter_s < b)].mean(), columns("edges.csv", "t_s")[0]


@needs_traces
@pytest.mark.parametrize(("name", "period_s"), [("a100pcie_cadence", 0.1011), ("v100_cadence", 0.0199)])
def test_real_sensors_periods_are_found(name, period_s):
    assert learn_sensor(NVML_DATASHEET[INSTANT], recorded(name)[:100]).period_s == pytest.approx(period_s, rel=0.02)


@needs_traces
@pytest.mark.parametrize("name", ["a100pcie_step", "rtx3090_step", "rtx4090_step"])
def test_real_step_loads_agree_with_the_outside_meter(name):
    updates, meter_w, (start_s, end_s, _) = recorded(name)
    card = card_of(INSTANT, updates)

    # The card's fixed gain and offset come from spans that the figures below mostly do not use.
    spans = [(end_s - 1.2, end_s - 0.2), (end_s + 3, end_s + 5)]
    card_w = [card.steps(INSTANT, a).within(a, b).mean_watts() for a, b in spans]
    gain, offset_w = np.polyfit(card_w, [meter_w(*span) for span in spans], 1)

    window = card.window([Chunk(start_s, end_s, 1)], -2)
    assert gain * window.power_w.value + offset_w == pytest.approx(
        meter_w(start_s - 0.02, end_s + 0.2) * (1 + 0.22 / end_s) - meter_w(end_s + 0.3, end_s + 0.5) * 0.22 / end_s,
        rel=0.01,
    )
    chunks = [Chunk(a, a + 0.04, 40) for a in np.arange(start_s, 4, 0.04)]
    settled_w = gain * card.estimate(chunks).figures.power_w.value + offset_w
    assert settled_w == pytest.approx(meter_w(2, end_s - 0.2), rel=0.01)


@needs_traces
def test_on_the_real_a100s_square_wave_no_false_precision_is_claimed():
    updates, meter_w, edges_s = recorded("a100pcie_square")
    periods = [Chunk(a, b, 1) for a, b in itertools.pairwise(edges_s[::2])]
    gain = 0.948  # this card against the meter, from its step load
    held = []
    for count in (10, 20, 45):
        for first in range(0, len(periods) - count, 2):
            chunks, card = periods[first : first + count], card_of(INSTANT, updates, limit_w=250)
            true_w = gain * meter_w(chunks[0].start_s, chunks[-1].end_s)
            for figures in filter(None, [card.estimate(chunks).figures, card.window(chunks, -2)]):
                held.append(figures.power_w.low <= true_w <= figures.power_w.high)
                assert abs(figures.power_w.value - true_w) < figures.power_w.high - figures.power_w.low
    assert np.mean(held) >= 0.95


@needs_traces
@pytest.mark.parametrize(("name", "least", "most"), [("a100pcie_square", 0.15, 0.35), ("rtx3090_square", 0, 1.3)])
def test_real_windows_are_found_or_left_unknown(name, least, most):
    updates, _, edges_s = recorded(name)
    sensor = learn_sensor(NVML_DATASHEET[INSTANT], updates)
    learn_window(sensor, updates, [Chunk(a, b, 1) for a, b in zip(edges_s[::2], edges_s[1::2], strict=False)])
    assert least <= sensor.seen_share <= most
