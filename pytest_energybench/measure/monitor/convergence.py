"""A measurement under way: whether it is precise enough yet, and whether the loop should shift its phase."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytest_energybench.estimation.estimator import WIDEST_PHASE_GAP
from pytest_energybench.estimation.observations import Chunk
from pytest_energybench.estimation.one_offs import OneOffs
from pytest_energybench.estimation.sensor_model import Estimate, SensorModel
from pytest_energybench.estimation.steps import Sensor
from pytest_energybench.measure.stopping import StoppingRule
from pytest_energybench.results.intervals import Interval

LONG_CALL_S = 1.0  # worth a short wait for the monitor's word, to save a whole call
_FEWEST_STEPS = 4
_DRIFT_S = 3.0  # how long we would wait for the calls to drift past the sensor unaided
_PAUSED_SHARE = 0.04  # more would let the card cool
_JUDGE_EVERY_SHARE = 0.02  # of the time so far: judging costs more as the data grows, and matters less
_TILING_SHARE = 0.015  # windows this near their period tile the time
_SHORTEST_PAUSE_S, _PAUSE_WINDOWS = 0.0015, 0.31  # no simple fraction, so that the phases do not repeat
_PAUSE_PHASE_SHARE = 0.8 * WIDEST_PHASE_GAP  # of a call, so that the pauses leave no part of it unseen
_CLEAR_REACHES = 1.5  # between pauses, so that some reading is touched by neither
_OVERLAPPING_PERIODS = 1.5  # readings that reach further back overlap, and so miss nothing
_DRIFT_GAP_PAUSES = 1.5  # phases that fall this close by themselves need no pauses


class Advice(NamedTuple):
    stop: bool = False
    pause_s: float = 0.0


class Convergence:
    def __init__(
        self, cards: Sequence[SensorModel], rule: StoppingRule, warm_up: Chunk | None, one_offs: OneOffs
    ) -> None:
        self._chunks: list[Chunk] = []
        self._cards, self._rule, self._warm_up, self._one_offs = cards, rule, warm_up, one_offs
        self._judged_s = self._paused_s = 0.0
        self.is_done = False

    @property
    def chunks(self) -> list[Chunk]:
        """Those that come after every one-off cost."""
        return self._chunks and self._chunks[self._one_offs.steady_from(self._chunks) :]

    def add(self, chunk: Chunk) -> None:
        if first := self._warm_up:
            self._warm_up = None
            if self._one_offs.is_ordinary(first, chunk):
                self._chunks.append(first._replace(end_s=min(chunk.start_s, first.end_s + 0.001)))
            else:  # it may have been compiling, with the GPU idle
                start_s = max(first.start_s, first.end_s - chunk.call_s)
                for card in self._cards:
                    card.note_work([first._replace(start_s=start_s)])
        self._chunks.append(chunk)
        self._one_offs.add(chunk)

    def advise(self) -> Advice:
        if not self._chunks or self._chunks[-1].end_s == self._judged_s:
            return Advice()
        chunks = self.chunks
        end_s = chunks[-1].end_s
        elapsed_s = end_s - chunks[0].start_s
        if elapsed_s < self._rule.min_s or end_s <= self._judged_s + _JUDGE_EVERY_SHARE * elapsed_s:
            return Advice()
        self._judged_s = end_s
        estimates = [card.estimate(chunks) for card in self._cards]
        ready = [one.figures for one in estimates if one and len(one.steps) >= _FEWEST_STEPS]
        if len(ready) < len(estimates):
            return Advice()
        busy = [figures for figures in ready if not figures.is_idle] or ready
        half_width_share = Interval.total(figures.energy_j for figures in busy).half_width_share
        half_width_share = max(
            half_width_share, *(self._one_offs.uncertainty_share(one.chunks) for one in estimates if one)
        )
        if self._rule.is_met(elapsed_s, half_width_share, self._under_way_s()):
            self.is_done = all(_has_seen_enough(one, elapsed_s) for one in estimates if one)
            return Advice(stop=self.is_done)
        return Advice(pause_s=self._phase_shift_s())

    def _under_way_s(self) -> float:
        """The work that will be done before the loop hears our advice. It waits for that only after a long call."""
        seconds = self._chunks[-1].end_s - self._chunks[-1].start_s
        return seconds if seconds <= LONG_CALL_S else 0.0

    def _phase_shift_s(self) -> float:
        last = self._chunks[-1]
        for card in self._cards:
            sensor = card.sensor
            pause_s = phase_shift_s(sensor, last.call_s)
            spacing_s = max(pause_s / _PAUSED_SHARE, sensor.period_s + _CLEAR_REACHES * sensor.reach_s)
            if pause_s and last.end_s - self._paused_s > spacing_s:
                self._paused_s = last.end_s
                return pause_s
        return 0.0


def _has_seen_enough(estimate: Estimate, elapsed_s: float) -> bool:
    """Whether nothing but precision was left to wait for."""
    return estimate.clock_is_settled and estimate.activity_is_clear and elapsed_s >= estimate.fit.settling.wanted_s


def phase_shift_s(sensor: Sensor, call_s: float) -> float:
    """How long to pause now and then, or 0 for no need.

    Unless a sensor's windows tile the time, it can keep giving one part of each call the wrong weight.
    Short pauses walk the calls past it, and the readings that a pause touches are left out.
    """
    window_s = sensor.reading_width_s
    if abs(window_s / sensor.period_s - 1) < _TILING_SHARE or sensor.reach_s > _OVERLAPPING_PERIODS * sensor.period_s:
        return 0.0
    pause_s = max(_SHORTEST_PAUSE_S, min(_PAUSE_WINDOWS * window_s, _PAUSE_PHASE_SHARE * call_s))
    phases_s = np.sort(np.arange(0, _DRIFT_S, sensor.period_s) % call_s)
    drifts_by_itself = np.diff(phases_s, append=call_s).max() < _DRIFT_GAP_PAUSES * pause_s
    return 0.0 if drifts_by_itself or call_s > _DRIFT_S / 3 else pause_s
