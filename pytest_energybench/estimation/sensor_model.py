"""The figures for work on one GPU, from its readings. Reads no sensor, so recordings replay through it."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from pytest_energybench.estimation import activity, calibration, power_cap, wandering
from pytest_energybench.estimation.calibration import CalibratedSensors
from pytest_energybench.estimation.estimator import Fit, Load, Settling, fit_power
from pytest_energybench.estimation.integrate import SEES_ALL_SHARE, window_energy
from pytest_energybench.estimation.observations import Chunk, DeviceFigures, Widening, without_stalls
from pytest_energybench.estimation.sampling_error import Array, mean_of_known, ratio
from pytest_energybench.estimation.steps import Sensor, Steps, uneven_sampling_share
from pytest_energybench.meters.readings import STATUS_INTERVAL_S, Identity, Readings
from pytest_energybench.results.intervals import Z95, Interval

RERUN_SCATTER = 0.01  # taken for a GPU call's time when there are too few calls to measure it
_WARM_DROP_S, _RESTED_DROP_S = 0.05, 0.25
_RESTED_CLOCK_SHARE = 0.7
_PAUSE_S = 0.001  # a gap between chunks that is longer than this was meant
_MAX_STEPS = 400
_STALL_UNCERTAINTY_SHARE = 0.5
_IDLE_TAIL_S = 1.5  # after that, clocks drop and idle is another state
_STATUS_LAG_S = 0.15
_RESTED_SHARE = 0.5  # of the quickest decay still to come
_WINDOW_ERROR_S = 0.002  # of a window that pulses have placed
_LONG_CALL_PERIODS = 20
_FEWEST_TEMPERATURES = 5


@dataclasses.dataclass(frozen=True)
class Estimate:
    figures: DeviceFigures
    chunks: list[Chunk]
    steps: Steps
    fit: Fit
    stalled_share: float
    wandering_share: float
    """What the wandering of its pace adds to the half-width of a call's time."""
    clock_is_settled: bool
    activity_is_clear: bool


class SensorModel(CalibratedSensors):
    def __init__(self, identity: Identity, readings: Readings) -> None:
        super().__init__(identity, readings)
        self._settling = Settling()
        self._worked_until_s = -math.inf

    def note_idle(self, start_s: float, end_s: float) -> None:
        """Take idle power from a pause that began as work ended."""
        steps = self._quiet_steps(self.sensor.source, start_s, min(end_s, start_s + _IDLE_TAIL_S))
        if len(steps):
            self.idle.clocks_up.append((self._temperature_c(start_s, end_s), calibration.steady_watts(steps)))
            self._note_resting(start_s, end_s)
            if leak := self.idle.leak_w_per_k():
                self._settling = self._settling.having_seen_leak(*leak)

    def fill_idle(self, figures: DeviceFigures) -> None:
        leak, variance = float(self._settling.mean[0]), self._settling.covariance[0, 0]
        figures.idle_w = self.idle.at(figures.temperature_c, leak, math.sqrt(variance))
        figures.idle_by_temperature = [(at_c, idle_w.value) for at_c, idle_w in self.idle.clocks_up if at_c is not None]

    def note_work(self, chunks: Sequence[Chunk], learned: Settling | None = None) -> None:
        """Remember how settled this work left the card."""
        at_s = chunks[0].start_s
        settling = learned.having_watched(chunks[-1].end_s - at_s) if learned else self._settling_at_start(chunks)
        for chunk in chunks:
            settling = settling.after_pause(chunk.start_s - at_s).after_work(chunk.end_s - chunk.start_s)
            at_s = chunk.end_s
        self._settling, self._worked_until_s = settling, at_s

    def _settling_at_start(self, chunks: Sequence[Chunk]) -> Settling:
        start_s = chunks[0].start_s
        before = [status.sm_clock_mhz for status in self.readings.status if status.at_s <= start_s]
        during = mean_of_known(
            status.sm_clock_mhz for status in self.readings.status_between(start_s, chunks[-1].end_s)
        )
        if before and before[-1] and during and before[-1] < _RESTED_CLOCK_SHARE * during:
            return self._settling.rested()
        return self._settling.after_pause(start_s - self._worked_until_s)

    def estimate(self, chunks: Sequence[Chunk], source: str | None = None) -> Estimate | None:
        """The figures for repeated calls. None while no step lies within them."""
        sensor = self.sensors[source or self.trusted[0]]
        settling, began_s, end_s = self._settling_at_start(chunks), chunks[0].start_s, chunks[-1].end_s
        drop_s = _RESTED_DROP_S if settling.unsettled[0] > _RESTED_SHARE else _WARM_DROP_S
        steps = self._clean_steps(sensor, chunks, began_s + drop_s)
        if not len(steps):
            return None
        clock = power_cap.clock(chunks, self._capped_share(began_s, end_s, steps.mean_watts()))
        may_wander = not clock.has_hunted and clock.is_settled and not activity.has_run_ahead(chunks)
        from_s = began_s
        if clock.since_s > began_s and len(calm := self._clean_steps(sensor, chunks, clock.since_s)):
            steps, from_s = calm, clock.since_s
        used = [chunk for chunk in chunks if chunk.end_s > steps.start_s[0]]
        idle_w = self.idle.latest_w
        warming_k = self._warming_k(steps, from_s, end_s)
        load = Load(chunks, began_s, idle_w, self.identity.power_limit_w, warming_k, may_wander)
        fit = fit_power(steps, load, settling)
        if fit.watts <= 0:
            return None
        power_share = Z95 * math.hypot(fit.error_share, sensor.scale_error_share)
        unstalled = without_stalls(used)
        wall_s, own_s = _wall_per_call(used), _wall_per_call(unstalled)
        stalled_s = wall_s.value - own_s.value
        value_j = fit.watts * wall_s.value - min(idle_w, fit.watts) * stalled_s
        stall_share = _STALL_UNCERTAINTY_SHARE * idle_w * stalled_s / value_j
        pace_share = own_s.half_width_share * (1 - fit.pace_share)
        energy_j = Interval.around(value_j, math.hypot(power_share, pace_share))
        wandering_share = Z95 * wandering.pace_error_share(unstalled) if may_wander else 0.0
        power_w = Interval.around(value_j / own_s.value, math.hypot(power_share, fit.pace_share * wandering_share))
        figures = self._figures(sensor, energy_j, power_w, from_s, end_s)
        # A longer wait costs idle power at least, whatever a few readings make of it.
        figures.allow_for(Widening.WANDERING, max(1 - fit.pace_share, idle_w / fit.watts) * wandering_share)
        figures.allow_for(Widening.HOST_STALLS, stall_share)
        figures.allow_for(Widening.POWER_CAP, clock.uncertainty_share)
        is_clear = self._judge_activity(figures, steps, chunks)
        stalled_share = stalled_s / wall_s.value
        return Estimate(figures, unstalled, steps, fit, stalled_share, wandering_share, clock.is_settled, is_clear)

    def window(self, chunks: Sequence[Chunk], polled_since_s: float) -> DeviceFigures | None:
        """The figures for all that happened during the chunks. None until the sensor has passed their end."""
        start_s, end_s = chunks[0].start_s, chunks[-1].end_s
        steps = self.steps(self.sensor.source, polled_since_s)
        energy_j = window_energy(
            self.sensor, steps, start_s, end_s, self.idle.latest_w, self.identity.power_limit_w or 0
        )
        if energy_j is None:
            return None
        per_call_j = energy_j.scaled(1 / sum(chunk.calls for chunk in chunks))
        power_w = energy_j.scaled(1 / (end_s - start_s))
        figures = self._figures(self.sensor, per_call_j, power_w, start_s, end_s + _STATUS_LAG_S)
        touched = steps[(steps.end_s > start_s) & (steps.start_s < end_s + self.sensor.stated.lag_s)]
        self._judge_activity(figures, touched, chunks)
        return figures

    def figures_between(self, energy_j: Interval, power_w: Interval, start_s: float, end_s: float) -> DeviceFigures:
        """The figures, with the card's state between the two moments."""
        return self._figures(self.sensor, energy_j, power_w, start_s, end_s)

    def capped_share_between(self, start_s: float, end_s: float) -> float:
        steps = self.steps(self.sensor.source, start_s).within(start_s, end_s)
        return self._capped_share(start_s, end_s, steps.mean_watts() if len(steps) else 0.0)

    def judge_side(self, figures: DeviceFigures, chunks: Sequence[Chunk], busiest_w: float) -> bool:
        """Set whether the GPU worked for one side of a comparison. Its utilisation holds the other sides' work too.

        False if it seems idle, and a longer run might show that it worked.
        """
        is_clear = self._judge_activity(figures, self._clean_steps(self.sensor, chunks, chunks[0].start_s), chunks)
        idle_w = self.idle.most_w(figures.temperature_c)
        figures.is_idle |= activity.was_only_used_by_others(figures.power_w.value, busiest_w, idle_w)
        return is_clear or not figures.is_idle

    def _capped_share(self, start_s: float, end_s: float, power_w: float) -> float:
        status = self.readings.status_between(start_s + _STATUS_LAG_S, end_s)
        return power_cap.capped_share(status, power_w, self.identity.power_limit_w)

    def _judge_activity(self, figures: DeviceFigures, steps: Steps, chunks: Sequence[Chunk]) -> bool:
        """Set whether the GPU worked, and for how much of the time. False if a longer run would tell better."""
        start_s, end_s = chunks[0].start_s, chunks[-1].end_s + _STATUS_LAG_S
        idle_w = self.idle.most_w(figures.temperature_c)
        peak_w = float(steps.least_watts.max(initial=0))
        power = activity.Power(figures.power_w.low, peak_w, idle_w, self.identity.power_limit_w)
        before = [status.busy_share for status in self.readings.status if status.at_s <= start_s]
        datasheet = self.readings.datasheet
        had_rested = before[-1:] == [0] and start_s > self._worked_until_s + datasheet.utilisation_lag_s
        figures.utilisation_is_fresh = chunks[-1].end_s - start_s >= datasheet.utilisation_lag_s
        found = activity.classify(power, self.readings.status_between(start_s, end_s), chunks, had_rested, datasheet)
        figures.is_idle, figures.busy_share = found.is_idle, found.busy_share
        return not found.is_unclear

    def _clean_steps(self, sensor: Sensor, chunks: Sequence[Chunk], start_s: float) -> Steps:
        """The steps that hold work and nothing else."""
        steps = self.steps(sensor.source, chunks[0].start_s)
        earliest_s = sensor.earliest_s(steps) - (_WINDOW_ERROR_S if sensor.window_s else sensor.stated.lag_s)
        clean = (earliest_s >= start_s) & (steps.end_s <= chunks[-1].end_s)
        for ended, begun in itertools.pairwise(chunks):
            if begun.start_s - ended.end_s > _PAUSE_S:
                clean &= (earliest_s > begun.start_s) | (steps.end_s + _WINDOW_ERROR_S < ended.end_s)
        steps = steps[clean]
        if sensor.seen_share > SEES_ALL_SHARE or chunks[-1].call_s > _LONG_CALL_PERIODS * sensor.period_s:
            return steps.merged(_MAX_STEPS // 2)
        return steps[-_MAX_STEPS:]  # merging would hide which part of a call each reading saw

    def _warming_k(self, steps: Steps, start_s: float, end_s: float) -> Array:
        """Temperatures come in whole degrees, so a smooth curve is drawn through them."""
        status = self.readings.status_between(start_s - STATUS_INTERVAL_S, end_s)
        points = [(one.at_s, one.temperature_c) for one in status if one.temperature_c is not None]
        if len(points) < _FEWEST_TEMPERATURES:
            return np.zeros(len(steps))
        at_s, celsius = np.array(points).T
        curve = np.polynomial.Polynomial.fit(at_s, celsius, min(3, 1 + int((end_s - start_s) / 2), len(points) - 2))
        warming_k: Array = curve((steps.start_s + steps.end_s) / 2) - curve(np.linspace(start_s, end_s, 20)).mean()
        return warming_k

    def _figures(
        self, sensor: Sensor, energy_j: Interval, power_w: Interval, start_s: float, end_s: float
    ) -> DeviceFigures:
        status = self.readings.status_between(start_s, end_s)
        settled = status[len(status) // 3 :]  # clocks trail the start of the work
        figures = DeviceFigures(
            self.identity,
            sensor.source,
            energy_j,
            power_w,
            temperature_c=self._temperature_c(start_s, end_s),
            sm_clock_mhz=mean_of_known(one.sm_clock_mhz for one in settled),
            capped_share=self._capped_share(start_s, end_s, power_w.value),
        )
        self.fill_idle(figures)
        updates = self.readings.updates[sensor.source][:]
        figures.allow_for(Widening.UNEVEN_SAMPLES, uneven_sampling_share(sensor, updates, start_s, end_s))
        return figures


def _wall_per_call(chunks: Sequence[Chunk]) -> Interval:
    return ratio([chunk.end_s - chunk.start_s for chunk in chunks], [chunk.calls for chunk in chunks], RERUN_SCATTER)
