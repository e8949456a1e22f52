"""Work that wanders gets a wider interval, and a counter's jitter is learned from its steps."""

import numpy as np
import pytest

from pytest_energybench.estimation.observations import Chunk
from pytest_energybench.estimation.steps import learn_sensor, refine_grid
from pytest_energybench.estimation.wandering import pace_error_share
from pytest_energybench.meters.readings import COUNTER, Source, SourceKind, Update

CHUNK_S = 0.04


def chunks_of(draws, seconds, wandering, noise):
    kept, level, at_s, chunks = np.exp(-CHUNK_S / 0.9), draws.normal(), 0.0, []
    while at_s < seconds:
        level = kept * level + np.sqrt(1 - kept**2) * draws.normal()
        chunks.append(Chunk(at_s, at_s := at_s + CHUNK_S * (1 + wandering * level + noise * draws.normal()), 1))
    return chunks


@pytest.mark.parametrize("seconds", [0.8, 5])
def test_the_error_of_a_wandering_pace_covers_the_long_mean(seconds):
    draws = np.random.default_rng(0)
    trials = [chunks_of(draws, seconds, wandering=0.04, noise=0.003) for _ in range(100)]
    assert sum(abs(one[-1].end_s / len(one) / CHUNK_S - 1) < 2 * pace_error_share(one) for one in trials) >= 88


@pytest.mark.parametrize("noise", [0.001, 0.005])
def test_plain_scatter_is_not_taken_for_wandering(noise):
    draws = np.random.default_rng(0)
    assert np.median([pace_error_share(chunks_of(draws, 0.8, 0, noise)) for _ in range(40)]) < 0.001


@pytest.mark.parametrize(("jitter_ms", "swing", "least_ms", "most_ms"), [(0.2, 0, 0.2, 0.3), (0.2, 0.3, 0.7, 0.7)])
def test_a_counters_jitter_is_learned_from_steady_work_and_never_too_low(jitter_ms, swing, least_ms, most_ms):
    draws, ticks_s = np.random.default_rng(1), np.arange(200) * 0.1
    joules = np.cumsum(30 * (1 + swing * draws.uniform(-1, 1, 200))) + 300 * draws.normal(0, jitter_ms / 1e3, 200)
    updates = [Update(at_s, at_s + 0.002, value) for at_s, value in zip(ticks_s, joules, strict=True)]
    refine_grid(sensor := learn_sensor(Source(COUNTER, SourceKind.COUNTER, 0.1, 0.02), updates), updates)
    assert least_ms <= round(1e3 * sensor.jitter_s, 3) <= most_ms
