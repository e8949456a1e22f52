"""Tests the sources against each other as a load stops. Pure functions of readings.

At idle, a source that lags or that averages over a second agrees with any other. Once work has stopped it still shows
that work, while a prompt source shows none. Idle power is flat, so even a source that sees only part of
the time can be the witness.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from pytest_energybench.estimation.calibration import steady_watts
from pytest_energybench.estimation.steps import Sensor, Steps

VISIBLE_SWING_SHARE, PROVING_SWING_SHARE = 0.06, 0.25  # of idle power
_LAST_WORK_S, _SLOWEST_MEAN_S = 0.3, 1.0
_GAIN_SHARE = 0.03  # by which two trusted sources may differ at any load
_LATE_S = 0.02  # of the load, still shown after the source's stated lag
_LOYALTY = 2  # the source that was used before gets this many times the room, so that a card does not flip


class Swing(NamedTuple):
    """How far above idle the load was as it ended, in watts."""

    visible_w: float
    proving_w: float
    """As far as it would show in a source that lags and in one that averages, so that agreement rules out both."""


def swing(sensors: Mapping[str, Sensor], steps: Mapping[str, Steps], end_s: float, idle_w: float) -> Swing:
    def above_idle_w(source: str, span_s: float) -> float:
        last = steps[source].within(end_s - span_s, end_s + sensors[source].stated.lag_s + sensors[source].period_s)
        return float(np.sum(last.watts - idle_w)) * sensors[source].period_s / span_s

    recent_w, sustained_w = (
        max((above_idle_w(source, span_s) for source in steps), default=0.0)
        for span_s in (_LAST_WORK_S, _SLOWEST_MEAN_S)
    )
    return Swing(max(recent_w, sustained_w), min(recent_w, 2 * sustained_w))


def quiet_s(sensor: Sensor) -> float:
    """How long after work a source needs to give two readings that hold none of it."""
    return sensor.stated.lag_s + sensor.reach_s + 2 * sensor.period_s


def steps_after(sensor: Sensor, steps: Steps, end_s: float) -> Steps:
    """The steps that should hold nothing from before `end_s`."""
    return steps[sensor.earliest_s(steps) >= end_s + sensor.stated.lag_s]


def trailing_sources(
    sensors: Mapping[str, Sensor],
    steps: Mapping[str, Steps],
    witnesses: Collection[str],
    end_s: float,
    swing_w: float,
    preferred: str | None,
) -> dict[str, bool]:
    """For the ring and the counter, whether it trailed the `witnesses`. One that nothing could judge is absent."""
    after = {source: steps_after(sensors[source], steps[source], end_s) for source in steps}
    verdicts = {}
    for source in (one for one in steps if not sensors[one].is_power_reading):
        others = [other for other in witnesses if other != source and len(after[other])]
        if not others or not len(after[source]):
            continue
        idle_w = min(steady_watts(after[other]).high for other in others)
        allowed_j = _LATE_S * swing_w * (_LOYALTY if source == preferred else 1)
        is_late = _joules_above(after[source], idle_w * (1 + _GAIN_SHARE)) > allowed_j
        # A source that lags by more than the work lasted has yet to show it at all.
        own = steps[source]
        own_j = float(np.maximum(own.watts - idle_w * (1 - _GAIN_SHARE), 0) @ own.width_s)
        lag_s = sensors[source].stated.lag_s
        shared = (steps[other].within(own.start_s[0] + lag_s, end_s + lag_s) for other in others)
        seen_j = max(_joules_above(each, idle_w * (1 + _GAIN_SHARE)) for each in shared)
        verdicts[source] = is_late or 2 * own_j + allowed_j < seen_j
    return verdicts


def _joules_above(steps: Steps, level_w: float) -> float:
    return float(np.maximum(steps.least_watts - level_w, 0) @ steps.width_s)
