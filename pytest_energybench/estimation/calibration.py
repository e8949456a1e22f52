"""Finds out by test what a card's sources do, and which to trust. It reads no sensor itself.

At idle, a source that lags or that averages over a second agrees with any other. So the lag test is made as a load
stops: such a source still shows that work, while a prompt one shows none. Idle power is flat, so even a source that
sees only part of the time can be the reference.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pytest_energybench.errors import MeterError
from pytest_energybench.estimation.idle_power import IdlePower
from pytest_energybench.estimation.observations import Chunk
from pytest_energybench.estimation.sampling_error import mean_of_known
from pytest_energybench.estimation.steps import Sensor, Steps, learn_sensor, refine_grid, to_steps
from pytest_energybench.meters.readings import Identity, Readings, SourceKind, Update
from pytest_energybench.results.intervals import Z95, Interval

_POLLING_LOSS_SHARE = 0.1
_IDLE_SETTLE_S = 0.06
_EDGE_HISTORY_S = 1.2
_GROSS_LOSS_SHARE = 0.25  # more than any error of gain
_HEALTHY_LOSS_SHARE = 0.06
_RECOVERY_SHARE = 0.03  # gained when the polling stops
_LONGEST_REFERENCE_WAIT_S = 0.5
_GAP_REACHES = 3
_LONGEST_UNSURE_S = 0.1

AGREEMENT_SHARE = 0.015
_STALL_SHARE = 0.06  # 50 ms of the shortest survey
_HYSTERESIS_SHARE = 0.01  # extra room for the source used before, so that a card near the limit does not flip
_SLOWEST_RING_S = 0.06
_PULSE_MISFIT_SHARE = 0.06
_UNEXPLAINED_SHARE = 0.3  # of the readings' scatter, at most, for a window to be believed
_FEWEST_PULSE_STEPS = 6
_CANDIDATE_WINDOW_PERIODS = np.concatenate([np.arange(0.1, 1.3, 0.01), [2, 5, 10]])
_CANDIDATE_LAGS_S = np.arange(-2, 21) / 1e3
_LEAST_SCATTER_SHARE = 0.002
_FEWEST_TO_SHOW_LEVEL = 4
_LEVEL_NOISES = 5  # times the usual difference between two readings, by which one may be off and still be level

VISIBLE_SWING_SHARE, PROVING_SWING_SHARE = 0.06, 0.25  # of idle power
_LAST_WORK_S, _SLOWEST_MEAN_S = 0.3, 1.0
_GAIN_SHARE = 0.03  # by which two trusted sources may differ at any load
_LATE_S = 0.02  # of the load, still shown after the source's stated lag
_HYSTERESIS = 2  # the source that was used before gets this many times the room, so that a card does not flip


class CalibratedSensors:
    """One GPU's readings, and which of its sources can be trusted."""

    def __init__(self, identity: Identity, readings: Readings) -> None:
        self.identity, self.readings = identity, readings
        self.sensors: dict[str, Sensor] = {}
        self.disagreements: dict[str, Interval] = {}
        """By source, the share by which it reads more than the power reading does."""
        self.unpolled_share: float | None = None
        """How much more the counter shows when nothing is polled than the power reading does."""
        self.trusted: list[str] = []
        self.trailing: set[str] = set()
        """The sources that still showed a load after another had shown its end."""
        self.lag_tested: set[str] = set()
        """Those that agreed with another as a large load ended."""
        self._preferred: str | None = None
        self.idle = IdlePower()

    @property
    def sensor(self) -> Sensor:
        return self.sensors[self.trusted[0]]

    @property
    def counter(self) -> str:
        """The name of its energy counter. Empty if it has none that updates."""
        return next((source for source, sensor in self.sensors.items() if sensor.is_counter), "")

    def steps(self, source: str, since_s: float) -> Steps:
        sensor, updates = self.sensors[source], self.readings.updates[source][:]
        refine_grid(sensor, updates)
        return to_steps(sensor, updates, since_s)

    def survey(self, start_s: float, end_s: float, preferred: str | None = None) -> None:
        """Learn the sources from a span in which all were polled and the load, if any, was steady."""
        for source, updates in self.readings.updates.items():
            within = [update for update in updates if start_s <= update.seen_s <= end_s]
            if sensor := learn_sensor(self.readings.datasheet[source], within):
                self.sensors[source] = sensor
        if power := power_source(self.sensors):
            steps = {source: self._quiet_steps(source, start_s, end_s) for source in self.sensors}
            level_s = level_span_s(steps[power])
            level = {source: each.within(*level_s) for source, each in steps.items() if len(each)}
            steps |= level if all(map(len, level.values())) else {}
            found = {
                source: disagreement(sensor, steps[source], steps[power])
                for source, sensor in self.sensors.items()
                if source != power
            }
            self.disagreements = {source: gap for source, gap in found.items() if gap}
        self.prefer(preferred)
        self.idle.forget_rests()
        self._note_resting(start_s, end_s)

    @property
    def undecided(self) -> bool:
        """Whether a longer survey could change which sources are trusted.

        A counter's small disagreement is not believed at once: a stall of the host at the survey's end gives one.
        """
        return any(
            abs(abs(gap.value) - AGREEMENT_SHARE) < gap.half_width
            or (source == self.counter and AGREEMENT_SHARE < abs(gap.value) < _STALL_SHARE)
            for source, gap in self.disagreements.items()
        )

    @property
    def counter_loses_when_polled(self) -> bool:
        """Whether polling makes the counter lose energy.

        It lacks more than any error of gain would explain, or it recovers once the polling stops.
        """
        gap, unpolled = self.disagreements.get(self.counter), self.unpolled_share
        if gap is None or gap.value > 0:
            return False
        recovered_share = max(-_HEALTHY_LOSS_SHARE, gap.value + _RECOVERY_SHARE)
        return gap.value < -_GROSS_LOSS_SHARE or (unpolled is not None and unpolled > recovered_share)

    def note_unpolled_counter(self, watts: float | None, start_s: float, end_s: float) -> None:
        """Set the counter's power when nothing was polled against that of the survey's span."""
        if not watts or watts < 0 or not self.counter:
            return
        power = power_source(self.sensors)
        polled = self._quiet_steps(power or self.counter, start_s, end_s)
        self.unpolled_share = watts / polled.mean_watts() - 1 if len(polled) else None
        if power is None and (self.unpolled_share or 0) > _POLLING_LOSS_SHARE:
            self.trusted = []
            raise MeterError(
                f"the counter of {self.identity.name} loses energy when it is polled, and there is no power reading "
                "to use in its place. Use another GPU."
            )

    def prefer(self, source: str | None) -> None:
        self._preferred = source
        self.trusted = trusted_sources(self.sensors, self.disagreements, self.trailing, source)
        if not self.trusted:
            raise self.silent()

    @property
    def references(self) -> list[str]:
        """The sources that another can be tested against."""
        return list(dict.fromkeys([*self.trusted, *filter(None, [power_source(self.sensors)])]))

    @property
    def needs_lag_test(self) -> bool:
        """Whether the source in use has yet to agree with another under a changing load, and could be made to."""
        return (
            not self.sensor.is_power_reading and self.sensor.source not in self.lag_tested and len(self.references) > 1
        )

    def lag_test_takes_s(self, end_s: float) -> float:
        """How long to idle after work that ended then, to test the sources by it. 0 if it was too light for that."""
        steps, idle_w = self._steps_around(end_s, math.inf), self.idle.least_w
        if swing_of(self.sensors, steps, end_s, idle_w).visible_w < VISIBLE_SWING_SHARE * idle_w:
            return 0.0
        others_s = [quiet_s(self.sensors[source]) for source in self.references[1:]]
        quick_s = [one for one in others_s if one < _LONGEST_REFERENCE_WAIT_S]
        return max(quiet_s(self.sensor), min(others_s), *quick_s)

    def note_falling_edge(self, end_s: float, until_s: float) -> None:
        """Test the sources on a load that ended at `end_s`, after which the card idled until `until_s`."""
        steps = self._steps_around(end_s, until_s)
        references = [source for source in self.references if source in steps]
        quiet = (steps_after(self.sensors[source], steps[source], end_s) for source in references)
        if not (idle_w := min((each.mean_watts() for each in quiet if len(each)), default=0.0)):
            return
        swing = swing_of(self.sensors, steps, end_s, idle_w)
        if swing.visible_w < VISIBLE_SWING_SHARE * idle_w:
            return
        trails = trailing_sources(self.sensors, steps, references, end_s, swing.visible_w, self._preferred)
        if swing.proving_w >= PROVING_SWING_SHARE * idle_w:
            self.lag_tested |= {source for source, is_late in trails.items() if not is_late}
        late = {source for source, is_late in trails.items() if is_late}
        if late < set(self.references) | late:  # one source at least must be left
            if self.sensor.source in late:
                self.idle.forget()
            self.trailing |= late
            self.prefer(self._preferred)
        self._note_resting(end_s, until_s)

    def _steps_around(self, end_s: float, until_s: float) -> dict[str, Steps]:
        since_s = end_s - _EDGE_HISTORY_S
        steps = {source: self.steps(source, since_s).within(since_s, until_s) for source in self.sensors}
        # A counter's step across a pause in the polling holds what the other sources never saw.
        steps = {
            source: each[each.width_s < _GAP_REACHES * self.sensors[source].reach_s] for source, each in steps.items()
        }
        return {source: each for source, each in steps.items() if len(each)}

    def silent(self) -> MeterError:
        causes = "; ".join(f"{source}: {error}" for source, error in self.readings.errors.items())
        return MeterError(
            f"the sensors of {self.identity.name} are frozen: they stopped updating{f' ({causes})' if causes else ''}. "
            "Run `energybench doctor`; if it finds the same, the driver needs reloading."
        )

    def _quiet_steps(self, source: str, start_s: float, end_s: float) -> Steps:
        sensor = self.sensors[source]
        unsure_s = max(0.0, min(sensor.reach_s, _LONGEST_UNSURE_S) - sensor.seen_share * sensor.period_s)
        return self.steps(source, start_s).within(start_s + _IDLE_SETTLE_S + unsure_s, end_s)

    def _note_resting(self, start_s: float, end_s: float) -> None:
        if len(steps := self._quiet_steps(self.sensor.source, start_s, end_s)):
            self.idle.note_rest(self._temperature_c(start_s, end_s), steps.mean_watts())

    def _temperature_c(self, start_s: float, end_s: float) -> float | None:
        return mean_of_known(status.temperature_c for status in self.readings.status_between(start_s, end_s))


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


def level_span_s(power: Steps) -> tuple[float, float]:
    """When the power reading kept longest to its usual level. Unbounded on a side where it never left that.

    An idle card soon lowers its clocks. That step in power would pass for scatter, and hide any disagreement.
    """
    if len(power) < _FEWEST_TO_SHOW_LEVEL:
        return -math.inf, math.inf
    level_w = np.sort(power.watts)[len(power) // 2]
    allowed_w = max(VISIBLE_SWING_SHARE * level_w, _LEVEL_NOISES * np.median(np.abs(np.diff(power.watts))))
    away = np.concatenate([[-1], np.flatnonzero(np.abs(power.watts - level_w) > allowed_w), [len(power)]])
    longest = np.argmax(np.diff(away))
    first, last = away[longest] + 1, away[longest + 1] - 1
    return power.start_s[first] if first else -math.inf, power.end_s[last] if last < len(power) - 1 else math.inf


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
        limit_share = AGREEMENT_SHARE + _HYSTERESIS_SHARE * (source == preferred)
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


class Swing(NamedTuple):
    """How far above idle the load was as it ended, in watts."""

    visible_w: float
    proving_w: float
    """As far as it would show in a source that lags and in one that averages, so that agreement rules out both."""


def swing_of(sensors: Mapping[str, Sensor], steps: Mapping[str, Steps], end_s: float, idle_w: float) -> Swing:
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
    references: Collection[str],
    end_s: float,
    swing_w: float,
    preferred: str | None,
) -> dict[str, bool]:
    """For the ring and the counter, whether it trailed the `references`. One that nothing could judge is absent."""
    after = {source: steps_after(sensors[source], steps[source], end_s) for source in steps}
    verdicts = {}
    for source in (one for one in steps if not sensors[one].is_power_reading):
        others = [other for other in references if other != source and len(after[other])]
        if not others or not len(after[source]):
            continue
        idle_w = min(steady_watts(after[other]).high for other in others)
        allowed_j = _LATE_S * swing_w * (_HYSTERESIS if source == preferred else 1)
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
