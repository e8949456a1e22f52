"""The energy between two moments, by plain integration: for work that runs once, or too briefly to fit."""

from __future__ import annotations

import math

import numpy as np

from pytest_energybench.estimation.sampling_error import Array
from pytest_energybench.estimation.steps import MISSED_PERIODS, Sensor, Steps
from pytest_energybench.results.intervals import Z95, Interval

_OUTSIDE_UNCERTAINTY_SHARE = 0.05
_READING_UNCERTAINTY_SHARE = 0.003
_FEW_SAMPLES = 30
SEES_ALL_SHARE = 0.9  # a source that sees more of the time than this cannot alias much
_LEAST_POWER_SHARE = 0.25  # of the lowest reading, since a board never draws nothing


def window_energy(
    sensor: Sensor, steps: Steps, start_s: float, end_s: float, idle_w: float, limit_w: float
) -> Interval | None:
    """The energy between the two moments.

    None unless the steps reach past both ends. `idle_w` and `limit_w` are 0 where they are not known.

    The steps that straddle the ends are taken whole, and their outer parts are removed at the power of the step beyond.
    So the work's energy is all counted, wherever in those steps it fell.
    """
    before = np.flatnonzero(steps.end_s <= start_s)
    beyond = np.flatnonzero(sensor.earliest_s(steps) >= end_s + sensor.stated.lag_s)
    if not len(before) or not len(beyond):
        return None
    first, last = before[-1], beyond[0]
    # Each step stands for the time since the one before, seen or not.
    widths_s: Array = np.diff(steps.end_s[first:last])
    watts = steps.watts[first + 1 : last]
    before_w, beyond_w = steps.watts[first], steps.watts[last]
    head_s, tail_s = start_s - steps.end_s[first], steps.end_s[last - 1] - end_s
    outside_j = before_w * head_s + beyond_w * tail_s
    value_j = float(widths_s @ watts - outside_j)

    seconds = end_s - start_s
    # A mistimed update moves energy across the edge, and also skews the power at which the outer part is removed.
    head_share, tail_share = head_s / steps.width_s[first], tail_s / steps.width_s[last]
    timing_j = Z95 * math.hypot(
        before_w * steps.start_error_s[first] * head_share,
        before_w * steps.end_error_s[first] * (1 + head_share),
        beyond_w * steps.end_error_s[last - 1] * (1 + tail_share),
        beyond_w * steps.end_error_s[last] * tail_share,
    )
    uncertainty_j = (
        timing_j + _OUTSIDE_UNCERTAINTY_SHARE * abs(outside_j) + abs(beyond_w - before_w) * sensor.stated.lag_s
    )
    uncertainty_j += _READING_UNCERTAINTY_SHARE * abs(value_j)
    floor_w = float(min(before_w, beyond_w, *watts))
    peak_w = float(max(before_w, beyond_w, *watts))
    swing_w = peak_w - floor_w
    # Where updates were missed, one reading stood for a long time. A counter misses nothing but a reset.
    covered_s = np.maximum(steps.width_s[first + 1 : last], MISSED_PERIODS * sensor.period_s)
    missed_s = np.maximum(widths_s - covered_s, 0).sum()
    uncertainty_j += missed_s * swing_w
    below_j = above_j = uncertainty_j
    if sensor.seen_share < SEES_ALL_SHARE:
        unseen_s = (1 - sensor.seen_share) * seconds
        if len(watts) < _FEW_SAMPLES:  # the unseen time may have held anything
            below_j += unseen_s * max(0.0, value_j / seconds - min(floor_w, idle_w)) + swing_w * sensor.period_s
            above_j += unseen_s * max(0.0, max(peak_w, limit_w) - value_j / seconds) + swing_w * sensor.period_s
        else:  # aliasing repeats its error, so the scatter is not divided by the number of samples
            below_j = above_j = uncertainty_j + unseen_s * float(np.std(watts[2:-2])) + swing_w * sensor.period_s
    least_j = _LEAST_POWER_SHARE * floor_w * seconds
    value_j = max(value_j, floor_w * seconds * (1 - _OUTSIDE_UNCERTAINTY_SHARE))
    return Interval(value_j, float(max(least_j, value_j - below_j)), float(value_j + above_j))
