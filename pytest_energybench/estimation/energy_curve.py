"""Energy over time within a measurement, for a figure on part of a call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytest_energybench.estimation.sampling_error import Array
from pytest_energybench.estimation.steps import Sensor, Steps
from pytest_energybench.results.intervals import Z95, Interval

_MOST_POINTS = 4000
_FEWEST_POINTS = 4
_EDGE_SHARE = 0.4  # the error at two edges together, in one reading's length times the swing of power


class EnergyCurve(NamedTuple):
    at_s: Array
    joules: Array
    """Spent by each of those moments, from any origin."""
    memory_s: float = 0.0
    """How long the readings still show earlier work."""
    time_error_s: float = 0.0
    unseen_share: float = 0.0
    """Of the time, which falls between the sensor's windows."""
    lag_s: float = 0.03
    """The most that a reading trails the work by. The default is for a CPU's meter."""

    @classmethod
    def of(cls, sensor: Sensor, steps: Steps) -> EnergyCurve:
        """Sum the steps up. Each stands for the time since the one before, seen or not."""
        joules = np.cumsum(steps.watts * np.diff(steps.end_s, prepend=steps.end_s[:1]))
        every = 1 + len(steps) // _MOST_POINTS
        memory_s = max(0.0, sensor.reach_s - sensor.period_s) + sensor.stated.lag_s
        return cls(
            steps.end_s[::every],
            joules[::every],
            memory_s,
            float(np.median(steps.end_error_s)),
            1 - sensor.seen_share,
            sensor.stated.lag_s,
        )

    @classmethod
    def total(cls, curves: Sequence[EnergyCurve]) -> EnergyCurve:
        """The sum of several cards, at the first one's times."""
        at_s = curves[0].at_s
        at_s = at_s[(at_s >= max(one.at_s[0] for one in curves)) & (at_s <= min(one.at_s[-1] for one in curves))]
        joules = np.sum([np.interp(at_s, one.at_s, one.joules) for one in curves], axis=0)
        return cls(at_s, joules, *np.max([one[2:] for one in curves], axis=0).tolist())

    def inside(self, start_s: float, end_s: float) -> tuple[float, float, Interval] | None:
        """The first and last readings that show only this span, and the joules between. None if there are too few."""
        within = (self.at_s >= start_s + self.memory_s) & (self.at_s <= end_s)
        if within.sum() < _FEWEST_POINTS:
            return None
        at_s, joules = self.at_s[within], self.joules[within]
        spent_j, seconds, widths_s = float(joules[-1] - joules[0]), at_s[-1] - at_s[0], np.diff(at_s)
        swing_w = float(np.std(np.diff(joules) / np.maximum(widths_s, 1e-6)))
        edges_j = _EDGE_SHARE * swing_w * min(float(widths_s.mean()), self.lag_s)
        unseen_j = self.unseen_share * swing_w * seconds / math.sqrt(len(widths_s))
        uncertainty_j = Z95 * math.hypot(edges_j, unseen_j, math.sqrt(2) * self.time_error_s * spent_j / seconds)
        return float(at_s[0]), float(at_s[-1]), Interval.plus_minus(spent_j, uncertainty_j)
