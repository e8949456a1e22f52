"""A source's updates as steps: mean power between known times."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from pytest_energybench.estimation.sampling_error import Array
from pytest_energybench.meters.readings import Source, SourceKind, Update

_MOST_JITTER_S, _LEAST_JITTER_S = 0.0007, 0.00015  # of an update that came on time. A real H100 showed 0.5 ms
_FEWEST_TO_SHOW_JITTER = 20
_MEDIAN_TO_SIGMA = 1.4826
_ON_TIME_S = 0.008  # an update seen this soon after its tick cannot have been a late one
_GRID_UPDATES = 300
_NARROWEST_WINDOW_SHARE = 0.2  # the least of its period that any card is known to see
MISSED_PERIODS = 1.5  # a longer gap between updates has one missing
_LATE_PERIODS = 1.6  # the same, before the period is known well
_FEWEST_UPDATES = 3
_EARLY_PERIODS = 0.05  # by which an update may be seen before the fitted tick
_PERIOD_SEARCH_SHARE, _PERIOD_SEARCH_ERRORS = 0.15, 5  # each way: at most, and in errors of a known period
_MOST_PERIODS_TRIED = 2000
_LEAST_TICK_ERROR_S = 0.0005
_GRID_SLACK_S = 0.004  # most updates must have come this near their ticks for the grid to be kept
_LATENESS_SEEN_S = 0.003  # the least that shows as extra energy in a counter's update
_EARLY_TICK_PERIODS = 0.35  # an update this far before its usual phase still belongs to that tick
_SHORTEST_STEP_S = 1e-4
_JITTER_PERIODS = 0.25  # by which a ring's sample may be off its time, and do no harm
_MISPLACED_ERROR_SHARE = 0.2  # with that, the interval holds the counter's figure for a real H100 under a 50 ms pulse
_LATE_STAMPS = 3  # in a row, at most. Looking further ahead would add up the error of the period


class Grid(NamedTuple):
    """The regular times of a source's updates. Updates are due at `tick_s` and every `period_s` from it."""

    period_s: float
    tick_s: float
    period_error_share: float

    def last_tick_s(self, at_s: Array) -> Array:
        return self.tick_s + self.period_s * np.floor((at_s - self.tick_s) / self.period_s + _EARLY_PERIODS)


@dataclasses.dataclass
class Sensor:
    """What has been learned of one source."""

    stated: Source
    period_s: float
    grid: Grid | None = None
    window_s: float | None = None
    """How long a power reading averages over, where a pulsed load has shown it."""
    lag_s: float = 0.0
    jitter_s: float = _MOST_JITTER_S
    """Of a counter's updates about their ticks: the most that is known of any card, until this one has shown less."""

    @property
    def source(self) -> str:
        return self.stated.name

    @property
    def is_counter(self) -> bool:
        return self.stated.kind == SourceKind.COUNTER

    @property
    def is_ring(self) -> bool:
        return self.stated.kind == SourceKind.SAMPLES

    @property
    def is_power_reading(self) -> bool:
        return self.stated.kind == SourceKind.POWER

    @property
    def seen_share(self) -> float:
        """The share of the time that the source sees. Until it is measured, the worst known case."""
        if self.is_counter or (self.is_ring and self.window_s is None):
            return 1.0
        return min(1.0, self.window_s / self.period_s) if self.window_s else _NARROWEST_WINDOW_SHARE

    @property
    def reading_width_s(self) -> float:
        """How long one reading is taken to be the mean of."""
        return self.window_s or self.seen_share * self.period_s

    @property
    def scale_error_share(self) -> float:
        """The uncertainty of the source's scale.

        A counter's power is its steps over its period, so it is no surer than that period.
        """
        return self.grid.period_error_share if self.grid and self.is_counter else 0.0

    @property
    def reach_s(self) -> float:
        """How far back a reading may depend on."""
        return self.window_s or self.stated.window_s or self.period_s

    def earliest_s(self, steps: Steps) -> Array:
        """For each step, the earliest moment that it may depend on."""
        return steps.start_s if self.is_counter else np.minimum(steps.start_s, steps.end_s - self.reach_s)


@dataclasses.dataclass(frozen=True)
class Steps:
    start_s: Array
    end_s: Array
    watts: Array
    start_error_s: Array
    end_error_s: Array
    """An error in a counter's update time is an error in the power of the steps on both sides."""

    def __len__(self) -> int:
        return len(self.watts)

    def __getitem__(self, which: slice | npt.NDArray[np.bool_]) -> Steps:
        return Steps(*(column[which] for column in vars(self).values()))

    @property
    def width_s(self) -> Array:
        return self.end_s - self.start_s

    @property
    def least_watts(self) -> Array:
        """The least that each step's power can have been, given the uncertainty of its times."""
        uncertainty_s = 2 * (self.start_error_s + self.end_error_s)
        least_w: Array = self.watts * self.width_s / (self.width_s + uncertainty_s)
        return least_w

    def within(self, start_s: float, end_s: float) -> Steps:
        return self[(self.start_s >= start_s) & (self.end_s <= end_s)]

    def mean_watts(self) -> float:
        return float(np.average(self.watts, weights=self.width_s))

    def merged(self, most: int) -> Steps:
        if len(self) <= most:
            return self
        first = np.linspace(0, len(self), most, endpoint=False).astype(int)
        last = np.append(first[1:], len(self)) - 1
        watts = np.add.reduceat(self.watts * self.width_s, first) / np.add.reduceat(self.width_s, first)
        return Steps(self.start_s[first], self.end_s[last], watts, self.start_error_s[first], self.end_error_s[last])


def learn_sensor(source: Source, updates: Sequence[Update]) -> Sensor | None:
    """Learn a source's timing from its updates. None if the source has updated too few times to tell its period."""
    changed = [new for old, new in itertools.pairwise(updates) if new.value != old.value]
    if len(changed) < len(updates) / 2:  # a ring that repeats a slower sensor is no finer than that sensor
        updates = changed
    if len(updates) < _FEWEST_UPDATES:
        return None
    gaps_s = np.diff([update.seen_s for update in updates])
    # Late updates skew the median, and repeated values the mean.
    sensor = Sensor(source, float(np.mean(gaps_s[gaps_s <= _LATE_PERIODS * np.median(gaps_s)])))
    if sensor.period_s <= 0:
        return None
    refine_grid(sensor, updates)
    return sensor


def refine_grid(sensor: Sensor, updates: Sequence[Update]) -> None:
    """Fit the updates to a regular grid, or drop the grid if they do not keep to one.

    Polling, slow reads and late updates can only make an update seem later than its tick. So the
    grid is the line that runs just under all of them, which no delay can disturb.
    """
    if sensor.is_ring or len(updates) < _FEWEST_UPDATES:  # the ring's samples carry their own times
        return
    known, sensor.grid = sensor.grid, None
    after_s, seen_s, values = np.array(updates[-_GRID_UPDATES:]).T
    if sensor.is_counter and known:
        sensor.jitter_s = min(sensor.jitter_s, _most_jitter_s(known, seen_s, values))
    prompt = seen_s - after_s < 0.5 * sensor.period_s
    after_s, seen_s = after_s[prompt], seen_s[prompt]
    if len(seen_s) < _FEWEST_UPDATES:
        sensor.grid = known
        return
    known_share = _PERIOD_SEARCH_ERRORS * known.period_error_share if known else np.inf
    ticks = _number_ticks(seen_s, sensor.period_s, min(_PERIOD_SEARCH_SHARE, known_share))
    if ticks[-1] == ticks[0]:
        return
    period_s = _slope_under(ticks, seen_s)
    tick_error_s = _LEAST_TICK_ERROR_S + 3 * np.median(seen_s - after_s) / len(ticks)
    error_share = float(tick_error_s / (seen_s[-1] - seen_s[0]))
    if known and known.period_error_share < error_share:
        period_s, error_share = known.period_s, known.period_error_share
    if period_s <= 0:
        return
    grid = Grid(period_s, float(np.min(seen_s - ticks * period_s)), error_share)
    if np.mean(after_s <= grid.last_tick_s(seen_s) + _GRID_SLACK_S) >= 0.5:
        sensor.grid, sensor.period_s = grid, period_s


def _most_jitter_s(grid: Grid, seen_s: Array, joules: Array) -> float:
    """A bound on a counter's jitter. A late update adds to one step what it takes from the next.

    Whatever the load does can only make neighbouring steps differ more, so the steadiest stretch bounds it best.
    """
    steps_j, is_one_period = np.diff(joules), np.diff(grid.last_tick_s(seen_s)) < MISSED_PERIODS * grid.period_s
    usable = is_one_period & (steps_j > 0)
    first_j, second_j = (one[usable[:-1] & usable[1:]] for one in (steps_j[:-1], steps_j[1:]))
    if len(first_j) < _FEWEST_TO_SHOW_JITTER:
        return _MOST_JITTER_S
    # Three updates make two steps, and their errors enter the difference with the weights 1, -2 and 1.
    seen_jitter_s = _MEDIAN_TO_SIGMA * np.median(2 * np.abs(second_j - first_j) / (second_j + first_j)) * grid.period_s
    return max(_LEAST_JITTER_S, float(seen_jitter_s / np.sqrt(6) * (1 + 3 / np.sqrt(len(first_j)))))


def _number_ticks(seen_s: Array, period_s: float, search_share: float) -> Array:
    """Number each update by its tick, at the period near `period_s` that lines up their phases best."""
    elapsed_s = seen_s - seen_s[-1]
    tries = int(min(_MOST_PERIODS_TRIED, 21 + 20 * search_share * -elapsed_s[0] / period_s))
    periods_s = period_s * (1 + np.linspace(-search_share, search_share, tries))
    combs = np.exp(2j * np.pi * elapsed_s / periods_s[:, None]).sum(axis=1)
    best = np.argmax(np.abs(combs))
    ticks: Array = np.floor(elapsed_s / periods_s[best] - np.angle(combs[best]) / (2 * np.pi) + _EARLY_TICK_PERIODS)
    return ticks


def _slope_under(x: Array, y: Array) -> float:
    """The slope of the points' lower convex hull at their mean x."""
    hull: list[tuple[float, float]] = []
    for px, py in zip(x.tolist(), y.tolist(), strict=True):
        if hull and px == hull[-1][0]:
            continue
        while len(hull) > 1:
            (ax, ay), (bx, by) = hull[-2:]
            if (by - ay) * (px - ax) < (py - ay) * (bx - ax):
                break
            hull.pop()
        hull.append((px, py))
    right = max(1, int(np.searchsorted([point[0] for point in hull], x.mean())))
    (ax, ay), (bx, by) = hull[right - 1 : right + 1]
    return (by - ay) / (bx - ax)


def to_steps(sensor: Sensor, updates: Sequence[Update], since_s: float) -> Steps:
    """The steps that the updates seen after `since_s` make."""
    after_s, seen_s, values = np.array([u for u in updates if u.seen_s >= since_s], dtype=float).reshape(-1, 3).T
    at_s = sensor.grid.last_tick_s(seen_s) if sensor.grid else (after_s + seen_s) / 2
    if sensor.is_counter:
        return _counter_steps(sensor, after_s, seen_s, at_s, values)
    end_s = (_when_taken_s(at_s, sensor.period_s) if sensor.is_ring else at_s) - sensor.lag_s
    width_s = np.full(len(end_s), sensor.reading_width_s)
    if sensor.is_ring and sensor.seen_share == 1 and len(end_s):
        gaps_s = np.diff(end_s, prepend=end_s[0] - sensor.period_s)
        width_s = np.where((gaps_s > 0) & (gaps_s < MISSED_PERIODS * sensor.period_s), gaps_s, sensor.period_s)
    exact = np.zeros(len(end_s))
    return Steps(end_s - width_s, end_s, values, exact, exact)


def _when_taken_s(stamps_s: Array, period_s: float) -> Array:
    """When the ring's samples were taken, which is a period at least before each next one.

    The card samples regularly, and the driver stamps a sample when it gets to it: on an H100, one in every 100 ms comes
    10 ms late. Weighing samples by the gaps between stamps would then favour one phase of work that repeats in step.
    """
    taken_s = stamps_s.copy()
    if len(stamps_s) > 1:  # a ring that repeats a slower sensor has that sensor's period, and stamps more often
        period_s = min(period_s, float(np.median(np.diff(stamps_s))))
    for ahead in range(1, _LATE_STAMPS + 1):
        taken_s[:-ahead] = np.minimum(taken_s[:-ahead], stamps_s[ahead:] - ahead * period_s)
    return taken_s


def uneven_sampling_share(sensor: Sensor, updates: Sequence[Update], start_s: float, end_s: float) -> float:
    """How far off a ring's mean may be between the two moments, for samples that came late or were lost.

    Each such sample misplaces some of the step in power beside it. In work that repeats, those errors add up.
    """
    _, stamps_s, watts = np.array([u for u in updates if start_s <= u.seen_s <= end_s], dtype=float).reshape(-1, 3).T
    if not sensor.is_ring or len(watts) < _FEWEST_UPDATES:
        return 0.0
    gaps_s = np.diff(stamps_s)
    usual_s = np.median(gaps_s)
    off_s = np.minimum(np.abs(gaps_s - usual_s), usual_s)
    misplaced_j = (off_s * (off_s > _JITTER_PERIODS * usual_s)) @ np.abs(np.diff(watts))
    return float(_MISPLACED_ERROR_SHARE * misplaced_j / (watts[1:] @ gaps_s))


def _counter_steps(sensor: Sensor, after_s: Array, seen_s: Array, at_s: Array, joules: Array) -> Steps:
    error_s = np.maximum((seen_s - after_s) / np.sqrt(12), _MOST_JITTER_S)
    if sensor.grid:
        on_time = _on_time(at_s, joules, surely=seen_s - at_s <= _ON_TIME_S)
        # The others lie somewhere between their tick and the read that showed them.
        earliest_s = np.minimum(np.maximum(at_s, after_s), seen_s)
        error_s = np.where(on_time, sensor.jitter_s, np.maximum((seen_s - earliest_s) / 2, 2 * _MOST_JITTER_S))
        at_s = np.where(on_time, at_s, (earliest_s + seen_s) / 2)
        # A read that spanned a tick may hold the update before that tick.
        error_s = np.where(seen_s - after_s > sensor.period_s, sensor.period_s / 2, error_s)
    width_s, step_j = np.diff(at_s), np.diff(joules)
    steps = Steps(at_s[:-1], at_s[1:], step_j / np.maximum(width_s, 1e-6), error_s[:-1], error_s[1:])
    return steps[(step_j > 0) & (width_s > _SHORTEST_STEP_S)]  # a counter that falls was reset: that step is lost


def _on_time(ticks_s: Array, joules: Array, surely: npt.NDArray[np.bool_]) -> npt.NDArray[np.bool_]:
    """Which updates came on time.

    A slow read hides whether an update was late. A late one holds extra energy, so one that lies on the line through
    its sure neighbours was on time.
    """
    sure = np.flatnonzero(surely)
    if len(sure) < 2:
        return surely
    right = np.clip(np.searchsorted(sure, np.arange(len(ticks_s))), 1, len(sure) - 1)
    a, b = sure[right - 1], sure[right]
    watts = (joules[b] - joules[a]) / np.maximum(ticks_s[b] - ticks_s[a], 1e-6)
    extra_j = joules - joules[a] - watts * (ticks_s - ticks_s[a])
    return surely | (np.abs(extra_j) < _LATENESS_SEEN_S * watts)
