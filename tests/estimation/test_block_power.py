"""The power of each side's blocks, from made-up readings whose truth is known."""

import numpy as np
import pytest

from pytest_energybench.estimation.block_power import block_power
from pytest_energybench.estimation.observations import Block, Chunk
from pytest_energybench.estimation.steps import Sensor, to_steps
from pytest_energybench.measure.turns.rounds import order
from pytest_energybench.meters.readings import INSTANT, NVML_DATASHEET, Update

IDLE_W, DEARER, TICK_S = 60, 1.02, 1e-4


def rounds_and_watts(call_s, gap_s):
    """20 rounds of calls with two phases, and the true power at every tick."""
    ticks = round(call_s / TICK_S)
    call_w, calls = np.where(np.arange(ticks) < 0.3 * ticks, 380, 170), max(1, round(0.4 / call_s))
    watts, rounds = [], []
    for number in range(20):
        blocks = {}
        for side in order(number, 2):
            start_s = sum(map(len, watts)) * TICK_S
            blocks[side] = Block([Chunk(start_s, start_s + calls * call_s, calls)], calls, {}, 0)
            watts += [np.tile(call_w * DEARER**side, calls), np.full(round(gap_s / TICK_S), IDLE_W)]
        rounds.append([blocks[0], blocks[1]])
    return rounds, np.concatenate(watts)


@pytest.mark.parametrize("gap_s", [0, 0.005], ids=["back to back", "with idle gaps"])
@pytest.mark.parametrize("window_s", [0.025, 0.1], ids=["sees a quarter", "sees all"])
@pytest.mark.parametrize("call_s", [0.002, 0.073, 0.53])
def test_two_per_cent_is_found_whatever_the_sensors_window(call_s, window_s, gap_s):
    rounds, watts = rounds_and_watts(call_s, gap_s)
    chance, sensor = np.random.default_rng(0), Sensor(NVML_DATASHEET[INSTANT], 0.1)
    updates = []
    for tick in range(2000, len(watts), 1000):
        reading_w = watts[tick - round(window_s / TICK_S) : tick].mean() * (1 + 0.003 * chance.standard_normal())
        updates.append(Update(tick * TICK_S, tick * TICK_S, reading_w))
    power = block_power(sensor, to_steps(sensor, updates, 0), rounds, IDLE_W)
    base_w, change_w = power.watts.mean(axis=0)
    assert power.ratio_errors[1] < 0.005
    assert change_w / base_w == pytest.approx(DEARER, abs=3 * power.ratio_errors[1])
