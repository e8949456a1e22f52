"""Finding out by test what a card's sources do, and which to trust. Pure functions of readings."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from pytest_energybench.estimation.observations import Chunk
from pytest_energybench.estimation.steps import Sensor, Steps, to_steps
from pytest_energybench.meters.readings import SourceKind, Update
from pytest_energybench.results.intervals import Z95, Interval

AGREEMENT_SHARE = 0.015
_LOYALTY_SHARE = 0.01  # extra room for the source used before, so that a card near the limit does not flip
_SLOWEST_RING_S = 0.06
_PULSE_MISFIT_SHARE = 0.06
_UNEXPLAINED_SHARE = 0.3  # of the readings' scatter, at most, for a window to be believed
_FEWEST_PULSE_STEPS = 6
_CANDIDATE_WINDOW_PERIODS = np.concatenate([np.arange(0.1, 1.3, 0.01), [2, 5, 10]])
_CANDIDATE_LAGS_S = np.arange(-2, 21) / 1e3
_LEAST_SCATTER_SHARE = 0.002


def power_source(sensors: Mapping[str, Sensor]) -> str | None:
    """The source that others are checked against: the only one that has been tested against outside meters."""
    return next((source for source in _by_preference(sensors) if sensors[source].is_power_reading), None)


def _by_preference(sensors: Mapping[str, Sensor]) -> list[str]:
    stated = [sensor.stated for sensor in sensors.values()]
    return [one.name for one in sorted(stated, key=lambda one: (list(SourceKind).index(one.kind), one.window_s))]


def steady_watts(steps: Steps) -> Interval:
    """The mean of steps that should all be alike."""
    mean_w, seconds = steps.mean_watts(), steps.width_s.sum()
    if steps.end_error_s.any():  # a counter, whose inner errors cancel
        edges_s = np.hypot(steps.start_error_s[0], steps.end_error_s[-1])
        return Interval.around(mean_w, Z95 * float(edges_s / seconds))
    scatter_share = max(np.std(steps.watts) / mean_w, _LEAST_SCATTER_SHARE)
    return Interval.around(mean_w, Z95 * float(scatter_share / np.sqrt(len(steps))))


def disagreement(sensor: Sensor, steps: Steps, power: Steps) -> Interval | None:
    """How much more the source reads than the power reading, over the time that both cover. None if there is none."""
    if not len(steps) or not len(power):
        return None
    own, other = steady_watts(_firm(steps)), steady_watts(power)
    uncertainty_share = math.hypot(own.half_width_share, other.half_width_share, sensor.scale_error_share)
    return Interval.plus_minus(own.value / other.value - 1, uncertainty_share)


def _firm(steps: Steps) -> Steps:
    """The steps, without those at each end whose outer times are less sure than the rest."""
    sure_s = steps.end_error_s.min()
    starts, ends = np.flatnonzero(steps.start_error_s <= sure_s), np.flatnonzero(steps.end_error_s <= sure_s)
    return steps[starts[0] : ends[-1] + 1] if len(starts) and ends[-1] - starts[0] >= len(steps) / 3 else steps


def trusted_sources(
    sensors: Mapping[str, Sensor],
    disagreements: Mapping[str, Interval],
    trailing: Collection[str],
    preferred: str | None,
) -> list[str]:
    """The sources that passed their tests.

    Best first: the fine ring, then the counter, which sees all of the time, then a power reading.
    """

    def trusted(source: str) -> bool:
        if source in trailing or (sensors[source].is_ring and sensors[source].period_s > _SLOWEST_RING_S):
            return False
        limit_share = AGREEMENT_SHARE + _LOYALTY_SHARE * (source == preferred)
        return source not in disagreements or not disagreements[source].exceeds(limit_share)

    return list(filter(trusted, sorted(_by_preference(sensors), key=lambda source: source != preferred)))


def learn_window(sensor: Sensor, updates: Sequence[Update], pulses: Sequence[Chunk]) -> None:
    """Find how long a power reading averages over, from its answers to pulses of work at known times."""
    steps = to_steps(Sensor(sensor.stated, sensor.period_s, sensor.grid), updates, pulses[0].start_s)
    steps = steps[(steps.end_s > pulses[0].end_s) & (steps.end_s < pulses[-1].end_s)]
    if len(steps) < _FEWEST_PULSE_STEPS:
        return
    edges_s = np.array([pulse[:2] for pulse in pulses])
    busy_s = np.cumsum(np.column_stack([np.zeros(len(pulses)), np.diff(edges_s).ravel()]).ravel())
    candidates = np.meshgrid(_CANDIDATE_WINDOW_PERIODS * sensor.period_s, _CANDIDATE_LAGS_S)
    windows_s, lags_s = (grid.ravel() for grid in candidates)
    ends_s = steps.end_s - lags_s[:, None]
    busy = np.interp(ends_s, edges_s.ravel(), busy_s) - np.interp(ends_s - windows_s[:, None], edges_s.ravel(), busy_s)
    busy = (busy - busy.mean(axis=1, keepdims=True)) / windows_s[:, None]
    watts = steps.watts - steps.watts.mean()
    swings_w = busy @ watts / np.maximum((busy**2).sum(axis=1), 1e-12)
    misfits_w = np.sqrt(((watts - swings_w[:, None] * busy) ** 2).mean(axis=1))
    best = int(np.argmin(misfits_w))
    if misfits_w[best] < min(_PULSE_MISFIT_SHARE * swings_w[best], _UNEXPLAINED_SHARE * watts.std()):
        sensor.window_s, sensor.lag_s = float(windows_s[best]), float(lags_s[best])
