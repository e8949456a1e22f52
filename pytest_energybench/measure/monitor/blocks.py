"""A paired comparison under way: the energy of its blocks on every card, and each side's figures."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from pytest_energybench.estimation import calibration, power_cap
from pytest_energybench.estimation.block_power import BlockPower, block_power
from pytest_energybench.estimation.differences import (
    FEWEST_ROUNDS,
    RoundEnergies,
    after,
    chunks_of,
    seconds_by_block,
    span_s,
    unstalled,
)
from pytest_energybench.estimation.observations import DeviceFigures, Round, Widening
from pytest_energybench.estimation.sampling_error import ratio
from pytest_energybench.estimation.sensor_model import RERUN_SCATTER, SensorModel
from pytest_energybench.measure.monitor.convergence import phase_shift_s
from pytest_energybench.measure.sampler import BlockPlan
from pytest_energybench.measure.stopping import GPU_RULE
from pytest_energybench.results.intervals import Z95, Interval

_SHORTEST_BLOCK_S, _BLOCK_READINGS = 0.25, 2.5
_PLAN = BlockPlan(
    _SHORTEST_BLOCK_S, growth_share=0.04, warm_up_s=0.4, least_s=1.6, precision_share=GPU_RULE.precision_share
)
_PACE_SCATTER = 0.002
_UNSETTLED_SHARE = 0.01  # of a side's own figure, since nothing here waits for the card's power to settle


def plan(cards: Sequence[SensorModel], call_s: float) -> BlockPlan:
    sensors = [card.sensor for card in cards]
    block_s = max(_SHORTEST_BLOCK_S, *(_BLOCK_READINGS * max(one.period_s, one.reach_s) for one in sensors))
    aliasing_s = max(min(call_s, one.period_s) if phase_shift_s(one, call_s) else 0 for one in sensors)
    return _PLAN._replace(block_s=block_s, aliasing_s=aliasing_s)


class FittedBlocks:
    def __init__(self, cards: Sequence[SensorModel], rounds: Sequence[Round], powers: Sequence[BlockPower]) -> None:
        self._cards, self.rounds, self._powers = cards, rounds, powers
        self.sources = [card.sensor.source for card in cards]
        self._seconds = seconds_by_block(rounds)

    @classmethod
    def of(cls, cards: Sequence[SensorModel], rounds: Sequence[Round]) -> FittedBlocks | None:
        """Fit the rounds on every card. None while a sensor has yet to show each side."""
        powers = [_power_on(card, rounds) for card in cards]
        return cls(cards, rounds, [one for one in powers if one]) if all(powers) else None

    def energies(self) -> RoundEnergies:
        watts = np.array([power.watts for power in self._powers])
        weights = watts.mean(axis=(1, 2))  # cards that share a workload err together
        errors = np.average([power.ratio_errors for power in self._powers], axis=0, weights=weights)
        start_s, end_s = span_s(self.rounds)
        idle_w, busy_shares = 0.0, []
        for card in self._cards:
            figures = card.figures_between(Interval(0, 0, 0), Interval(0, 0, 0), start_s, end_s)
            idle_w += figures.idle_w.value if figures.idle_w else math.inf
            fresh_s = start_s + card.readings.datasheet.utilisation_lag_s
            status = card.readings.status_between(min(fresh_s, end_s - _SHORTEST_BLOCK_S), end_s)
            busy_shares += [one.busy_share for one in status if one.busy_share is not None]
        host_share = 1 - max(busy_shares, default=1.0)
        return RoundEnergies(self.rounds, watts.sum(axis=0) * self._seconds, _PACE_SCATTER, host_share, errors, idle_w)

    def figures(self, side: int) -> list[DeviceFigures]:
        """That side's figures on each card."""
        seconds = self._seconds[:, side]
        calls = [sum(chunk.calls for chunk in blocks[side].chunks) for blocks in self.rounds]
        found = []
        for card, power in zip(self._cards, self._powers, strict=True):
            joules = (power.watts[:, side] * seconds).tolist()
            uncertainty_share = Z95 * math.hypot(power.errors[side], card.sensor.scale_error_share)
            energy_j, power_w = (
                Interval.around(figure.value, math.hypot(figure.half_width_share, uncertainty_share))
                for figure in (ratio(joules, calls, RERUN_SCATTER), ratio(joules, seconds.tolist(), RERUN_SCATTER))
            )
            power_w = Interval.around(power_w.value, math.hypot(power_w.half_width_share, _UNSETTLED_SHARE))
            figures = card.figures_between(energy_j, power_w, *span_s(self.rounds))
            figures.allow_for(Widening.UNSETTLED, _UNSETTLED_SHARE)
            card.judge_side(figures, chunks_of(self.rounds, side), float(power.watts.mean(axis=0).max()))
            found.append(figures)
        return found


def _power_on(card: SensorModel, rounds: Sequence[Round]) -> BlockPower | None:
    """A counter's updates come at uncertain times, so the power reading, which is polled as its check, is used too."""

    def read_by(source: str) -> BlockPower | None:
        return block_power(card.sensors[source], card.steps(source, span_s(rounds)[0]), rounds, card.idle.latest_w)

    power, check = read_by(card.sensor.source), calibration.power_source(card.sensors)
    if power and card.sensor.is_counter and check and check in card.trusted and (other := read_by(check)):
        return power.sharpened_by(other)
    return power


def settled_rounds(cards: Sequence[SensorModel], rounds: Sequence[Round], is_last: bool) -> Sequence[Round]:
    """The rounds since the clocks stopped hunting at the power cap, without their stalls. Empty while they may hunt."""
    start_s, end_s = span_s(rounds)
    clocks = [
        power_cap.clock(chunks_of(rounds, side), card.capped_share_between(start_s, end_s))
        for card in cards
        for side in range(len(rounds[0]))
    ]
    calm = after(rounds, max(clock.since_s for clock in clocks))
    if len(calm) >= FEWEST_ROUNDS and (is_last or all(clock.is_settled for clock in clocks)):
        return unstalled(calm)
    return unstalled(rounds) if is_last else []
