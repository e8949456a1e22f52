"""A paired comparison under way: the energy of its blocks on every card, and each side's figures."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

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
from pytest_energybench.measure.sampler import BlockPlan, Cycle
from pytest_energybench.measure.stopping import GPU_RULE
from pytest_energybench.results.intervals import Z95, Interval

_SHORTEST_BLOCK_S, _USUAL_BLOCK_S = 0.15, 0.25
_FEWEST_READINGS, _ENOUGH_READINGS = 2, 7  # in a block. With enough, the few at its edges matter little
_PLAN = BlockPlan(
    _SHORTEST_BLOCK_S, growth_share=0.04, warm_up_s=0.25, least_s=1.0, precision_share=GPU_RULE.precision_share
)
_PACE_SCATTER, _CYCLES_PACE_SCATTER = 0.001, 0.002
_UNSETTLED_SHARE = 0.01  # of a side's own figure, since nothing here waits for the card's power to settle


def plan(cards: Sequence[SensorModel], call_s: float) -> BlockPlan:
    sensors = [card.sensor for card in cards]
    reading_s = max(max(one.period_s, one.reach_s) for one in sensors)
    block_s = max(_SHORTEST_BLOCK_S, _FEWEST_READINGS * reading_s, min(_USUAL_BLOCK_S, _ENOUGH_READINGS * reading_s))
    aliasing_s = max(min(call_s, one.period_s) if phase_shift_s(one, call_s) else 0 for one in sensors)
    return _PLAN._replace(block_s=block_s, aliasing_s=aliasing_s)


class FittedBlocks:
    def __init__(
        self, cards: Sequence[SensorModel], rounds: Sequence[Round], powers: Sequence[BlockPower], cycle_s: float
    ) -> None:
        self._cards, self.rounds, self._powers, self.cycle_s = cards, rounds, powers, cycle_s
        self.sources = [card.sensor.source for card in cards]
        self._seconds = seconds_by_block(rounds)

    @classmethod
    def of(cls, cards: Sequence[SensorModel], rounds: Sequence[Round], cycle_s: float) -> FittedBlocks | None:
        """Fit the rounds on every card. None while a sensor has yet to show each side.

        `cycle_s` is that of a hunting clock, which each block spans, or else 0.
        """
        powers = [_power_on(card, rounds, cycle_s) for card in cards]
        return cls(cards, rounds, [one for one in powers if one], cycle_s) if all(powers) else None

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
            status = card.readings.status_between(min(fresh_s, end_s - _USUAL_BLOCK_S), end_s)
            busy_shares += [one.busy_share for one in status if one.busy_share is not None]
        host_share = 1 - max(busy_shares, default=1.0)
        joules = watts.sum(axis=0) * self._seconds
        pace_scatter = _CYCLES_PACE_SCATTER if self.cycle_s else _PACE_SCATTER
        return RoundEnergies(self.rounds, joules, pace_scatter, host_share, errors, idle_w, bool(self.cycle_s))

    def figures(self, side: int) -> list[DeviceFigures]:
        """That side's figures on each card."""
        return [figures for figures, _ in self._judged(side)]

    def activity_is_clear(self) -> bool:
        """False while a card seems idle for a side, and its utilisation is too old to say otherwise."""
        return all(is_clear for side in range(len(self.rounds[0])) for _, is_clear in self._judged(side))

    def _judged(self, side: int) -> Iterator[tuple[DeviceFigures, bool]]:
        seconds = self._seconds[:, side]
        calls = [sum(chunk.calls for chunk in blocks[side].chunks) for blocks in self.rounds]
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
            yield figures, card.judge_side(figures, chunks_of(self.rounds, side), float(power.watts.mean(axis=0).max()))


def _power_on(card: SensorModel, rounds: Sequence[Round], cycle_s: float) -> BlockPower | None:
    """A counter's updates come at uncertain times, so the power reading, which is polled as its check, is used too."""

    def read_by(source: str) -> BlockPower | None:
        steps = card.steps(source, span_s(rounds)[0])
        return block_power(card.sensors[source], steps, rounds, card.idle.latest_w, cycle_s)

    power, check = read_by(card.sensor.source), calibration.power_source(card.sensors)
    if power and card.sensor.is_counter and check and check in card.trusted and (other := read_by(check)):
        return power.sharpened_by(other)
    return power


def settled_rounds(cards: Sequence[SensorModel], rounds: Sequence[Round], is_last: bool) -> Sequence[Round]:
    """The rounds since the clocks stopped hunting at the power cap, without their stalls. Empty while they may hunt."""
    clocks = _clocks(cards, rounds)
    calm = after(rounds, max(clock.since_s for clock in clocks))
    if len(calm) >= FEWEST_ROUNDS and (is_last or all(clock.is_settled for clock in clocks)):
        return unstalled(calm)
    return unstalled(rounds) if is_last else []


def hunting_cycle(cards: Sequence[SensorModel], rounds: Sequence[Round]) -> Cycle | None:
    """The cycle of a clock that hunts at the power cap, once the rounds show one.

    A short block shows mostly where in the cycle it fell, and a side's blocks can keep falling in the same part.
    On a real H100, the energy of a call scatters by 2.8% between spans of 0.25 s, and by 0.13% between whole cycles.
    """
    if not any(clock.has_hunted for clock in _clocks(cards, rounds)):
        return None
    cycle_s = power_cap.cycle_s([chunks_of(rounds, side) for side in range(len(rounds[0]))])
    return Cycle(cycle_s) if cycle_s else None


def _clocks(cards: Sequence[SensorModel], rounds: Sequence[Round]) -> list[power_cap.Clock]:
    start_s, end_s = span_s(rounds)
    return [
        power_cap.clock(chunks_of(rounds, side), card.capped_share_between(start_s, end_s))
        for card in cards
        for side in range(len(rounds[0]))
    ]
