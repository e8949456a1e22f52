"""What the validation recorded on a real H100, replayed through the estimator. The reference is its energy counter."""

import json
import math

import numpy as np
import pytest
import rig

from pytest_energybench.estimation.observations import Block, Chunk
from pytest_energybench.estimation.sensor_model import SensorModel
from pytest_energybench.measure.monitor import blocks
from pytest_energybench.measure.turns.rounds import order
from pytest_energybench.meters.readings import COUNTER, INSTANT, RING, Identity, Readings, Status, Update

RECORDED = json.loads((rig.HERE / "real" / "h100.json").read_text())["raw_readings"]
PERIODS_S = {"square_50_ms": 0.05, "square_2_s": 2}
LOAD_S, COUNTER_PERIOD_S = 6, 0.1


class Replay:
    """One load, on a card that was surveyed in the second before it. A square wave's period is one call."""

    def __init__(self, shape):
        found = RECORDED[shape]
        self.chunks = [Chunk(*chunk) for chunk in found["chunks"]]
        self.start_s = start_s = self.chunks[0].start_s
        self.work_end_s = self.chunks[-1].end_s
        if period_s := PERIODS_S.get(shape):
            periods = range(round(LOAD_S / period_s))
            self.chunks = [Chunk(start_s + at * period_s, start_s + (at + 1) * period_s, 1) for at in periods]
        updates = {one: [Update(*row) for row in found["readings"]["updates"][one]] for one in (RING, COUNTER, INSTANT)}
        readings = Readings(updates, [Status(*row) for row in found["readings"]["status"]])
        self.card = SensorModel(Identity(**found["identity"]), readings)
        self.card.survey(start_s - 1, start_s - 0.01)
        self.card.note_idle(start_s - 1, start_s - 0.01)

    def counted_j(self, start_s, end_s):
        """By plain interpolation between the counter's ticks, with none of the product's code."""
        _, seen_s, joules = np.array(self.card.readings.updates[COUNTER]).T
        ticks_s = np.arange(len(seen_s)) * COUNTER_PERIOD_S
        return np.diff(np.interp([start_s, end_s], ticks_s + min(seen_s - ticks_s), joules))[0]

    def settled_j(self):
        late = [chunk for chunk in self.chunks if chunk.start_s > self.start_s + 1.9]
        return self.counted_j(late[0].start_s, late[-1].end_s) / sum(chunk.calls for chunk in late)

    def as_two_sides(self, from_s, block_s, rounds):
        """The same work, cut into turns."""

        def block(number):
            start_s = self.start_s + from_s + number * block_s
            chunks = [chunk for chunk in self.chunks if start_s <= chunk.start_s < start_s + block_s]
            return Block(chunks, sum(chunk.calls for chunk in chunks), {}, -math.inf)

        return [[block(2 * at + order(at, 2).index(side)) for side in (0, 1)] for at in range(rounds)]


@pytest.mark.parametrize("shape", RECORDED)
def test_every_source_is_trusted_and_none_trails(shape):
    replay = Replay(shape)
    replay.card.note_falling_edge(replay.work_end_s, replay.work_end_s + 0.35)
    assert replay.card.trusted == [RING, COUNTER, INSTANT]
    assert replay.card.lag_tested == {RING, COUNTER}


@pytest.mark.parametrize("seconds", [1, 1.5, 2, 3, 4, 5, 6])
@pytest.mark.parametrize("shape", ["steady", "square_50_ms", "capped"])
def test_the_interval_of_repeated_calls_holds_the_counters_figure(shape, seconds):
    replay = Replay(shape)
    estimate = replay.card.estimate([one for one in replay.chunks if one.end_s < replay.start_s + seconds + 0.03])
    energy_j = estimate.figures.energy_j
    assert estimate.clock_is_settled or shape != "steady"
    if estimate.clock_is_settled or seconds >= 4:  # before that, a measurement goes on
        assert energy_j.low <= replay.settled_j() <= energy_j.high
    else:
        assert energy_j.value == pytest.approx(replay.settled_j(), rel=0.05)


@pytest.mark.parametrize(
    ("shape", "error_share"), [("steady", 0.001), ("capped", 0.003), ("square_2_s", 0.007), ("square_50_ms", 0.025)]
)
def test_the_figure_of_a_whole_load_is_near_the_counters(shape, error_share):
    replay = Replay(shape)
    assert replay.card.estimate(replay.chunks).figures.energy_j.value == pytest.approx(replay.settled_j(), error_share)


@pytest.mark.parametrize("shape", RECORDED)
def test_a_window_holds_the_counters_figure(shape):
    replay = Replay(shape)
    start_s, end_s = replay.start_s, replay.work_end_s
    energy_j = replay.card.window([Chunk(start_s, end_s, 1)], start_s - 1).energy_j
    counted_j = replay.counted_j(start_s - 0.2, end_s + 0.2) - 0.4 * replay.card.idle.latest_w
    assert energy_j.low <= counted_j <= energy_j.high
    assert energy_j.value == pytest.approx(counted_j, rel=0.01)


def test_late_samples_widen_pulsed_work_and_not_steady_work():
    widened = {}
    for shape in ("steady", "square_50_ms"):
        figures = (replay := Replay(shape)).card.estimate(replay.chunks).figures
        widened[shape] = figures.widened_j.get("uneven-samples", 0) / figures.energy_j.value
    assert widened["steady"] < 0.0001
    assert widened["square_50_ms"] > 0.01


@pytest.mark.parametrize("from_s", [0.4, 0.6, 1, 2.5])
def test_the_cycle_of_the_hunting_clock_is_found_in_three_seconds_of_turns(from_s):
    capped, steady = (
        blocks.hunting_cycle([replay.card], replay.as_two_sides(from_s, 0.25, rounds=6))
        for replay in map(Replay, ["capped", "steady"])
    )
    assert (capped.seconds, steady) == (pytest.approx(1.02, abs=0.05), None)


@pytest.mark.parametrize("from_s", [1, 1.3, 1.6, 1.9])
def test_turns_of_a_whole_cycle_find_capped_work_unchanged(from_s):
    replay = Replay("capped")
    rounds = replay.as_two_sides(from_s, 1, rounds=2)
    energy = blocks.FittedBlocks.of([replay.card], rounds, cycle_s=1).energies().differences(1, True)["energy"]
    assert abs(energy.log_ratio) < min(0.005, 2 * energy.error)
    assert energy.error < 0.01
