"""Runs the sides in alternating blocks, until their differences are sure or the time is up."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytest_energybench.clock import now_s
from pytest_energybench.errors import MeterError, option
from pytest_energybench.estimation.observations import Block, Measurement, Round
from pytest_energybench.estimation.round_energies import FEWEST_ROUNDS, RoundEnergies, after, span_s
from pytest_energybench.measure import tracers
from pytest_energybench.measure.monitor.convergence import LONG_CALL_S
from pytest_energybench.measure.pairing.looks import IsSure, Look, Looks, order
from pytest_energybench.measure.sampler import BlockPlan, Sampler
from pytest_energybench.measure.stopping import Limits

RunBlock = Callable[[float, int | None], Block]
"""`Side.block`, here or in another process."""

_ROUNDS_ON_A_CORE = 4  # one AB BA BA AB
_LONG_ROUNDS_S = 6.0  # the fewest rounds will do for a look if they took that long
_MOST_WARM_UP_ROUNDS = 4  # past the time limit, while one-off costs keep coming
_FIRST_BLOCK_SHARE = 0.625  # of the warm-up, so that two such blocks surely fill it
_PHASE_STEP = 0.382  # of a cycle; the golden section spreads the phases best


class Outcome(NamedTuple):
    measurements: list[Measurement]
    """By side."""
    looks: list[Look]
    """For each side but the first."""
    has_long_calls: bool
    """Whether a turn had to be one whole call, longer than a block."""


def alternate(
    sampler: Sampler, plan: BlockPlan, sides: Sequence[RunBlock], limits: Limits, is_sure: IsSure, apart: bool
) -> Outcome:
    """Each side has `limits` to itself. `apart` says that the sides are in processes of their own."""
    with tracers.paused():
        return _Alternation(sampler, plan, sides, limits, apart).run(is_sure)


class _Alternation:
    def __init__(
        self, sampler: Sampler, plan: BlockPlan, sides: Sequence[RunBlock], limits: Limits, apart: bool
    ) -> None:
        self._sampler, self._plan, self._sides, self._limits, self._apart = sampler, plan, sides, limits, apart
        self._rounds: list[Round] = []
        self._cores = sorted(os.sched_getaffinity(0))
        self._began_s = now_s()
        self._limit_s = len(sides) * limits.max_s
        self._looks = Looks(len(sides) * (limits.min_s or 0), self._limit_s)

    def run(self, is_sure: IsSure) -> Outcome:
        pending: Callable[[], RoundEnergies | None] | None = None
        while True:
            blocks: dict[int, Block] = {}
            for side in order(len(self._rounds), len(self._sides)):
                core = self._cores[len(self._rounds) // _ROUNDS_ON_A_CORE % len(self._cores)]
                blocks[side] = self._sides[side](self._block_s(), core)
                # The fit ran beside that block, since a pause for it would let the card cool.
                if pending and (outcome := self._early_outcome(pending(), is_sure, [blocks[side]])):
                    return outcome
                pending = None
            self._rounds.append([blocks[side] for side in sorted(blocks)])
            steady = self._steady_rounds()
            if self._is_out_of_time(steady):
                return self._last_outcome(steady if len(steady) >= FEWEST_ROUNDS else self._rounds[-FEWEST_ROUNDS:])
            if self._is_enough(steady) and self._looks.is_due(now_s() - self._began_s):
                pending = self._sampler.block_energies(steady, is_last=False)
                if self._has_long_calls():  # a block costs more than the pause
                    if outcome := self._early_outcome(pending(), is_sure, []):
                        return outcome
                    pending = None
            if self._plan.aliasing_s:
                time.sleep(_PHASE_STEP * self._plan.aliasing_s)

    def _block_s(self) -> float:
        if not self._rounds:  # a warm-up need not be long enough for the sensor to resolve
            return min(self._plan.block_s, _FIRST_BLOCK_SHARE * self._plan.warm_up_s)
        return max(self._plan.block_s, self._plan.growth_share * (now_s() - self._began_s))

    def _has_long_calls(self) -> bool:
        return any(
            len(block.chunks) == block.chunks[0].calls == 1 and block.end_s - block.start_s > LONG_CALL_S
            for block in self._rounds[-1]
        )

    def _steady_rounds(self) -> Sequence[Round]:
        warm = after(self._rounds, self._began_s + min(self._plan.warm_up_s, self._limits.max_s / 2))
        steady_from_s = max(block.steady_from_s for block in self._rounds[-1])
        return [blocks for blocks in warm if span_s([blocks])[0] >= steady_from_s]

    def _is_enough(self, rounds: Sequence[Round]) -> bool:
        if len(rounds) < FEWEST_ROUNDS or not _is_balanced(rounds):
            return False
        start_s, end_s = span_s(rounds)
        return end_s - start_s >= (self._plan.least_s if len(rounds) >= self._plan.least_rounds else _LONG_ROUNDS_S)

    def _is_out_of_time(self, steady: Sequence[Round]) -> bool:
        start_s, end_s = span_s(self._rounds[-1:])
        if len(steady) >= FEWEST_ROUNDS and _is_balanced(steady):
            counted_from_s = span_s(steady)[0] - self._plan.warm_up_s  # one-off costs come on top
            return 2 * end_s - start_s > max(self._began_s, counted_from_s) + self._limit_s
        late = [blocks for blocks in self._rounds if span_s([blocks])[1] > self._began_s + self._limit_s]
        return len(late) > FEWEST_ROUNDS + _MOST_WARM_UP_ROUNDS

    def _looked(self, energies: RoundEnergies, alpha: float) -> list[Look]:
        precision_share = self._limits.precision_share or self._plan.precision_share
        return [
            Look(energies.differences(side, self._apart), alpha, len(energies.rounds), precision_share)
            for side in range(1, len(self._sides))
        ]

    def _early_outcome(self, energies: RoundEnergies | None, is_sure: IsSure, extra: Sequence[Block]) -> Outcome | None:
        """`extra` holds the blocks that ran after the last whole round."""
        if energies is None or not self._is_enough(energies.rounds):
            return None
        alpha = self._looks.spend(span_s(energies.rounds)[1] - self._began_s)
        looks = self._looked(energies, alpha)
        if not all(look.satisfies(self._limits) for look in looks):
            return None
        return self._outcome(energies, extra, alpha, "precision") if is_sure(looks) else None

    def _last_outcome(self, rounds: Sequence[Round]) -> Outcome:
        if not (energies := self._sampler.block_energies(rounds, is_last=True)()):
            raise MeterError(f"the sensor gave too few readings to tell the sides apart. Raise {option('max_time')}.")
        return self._outcome(energies, [], self._looks.last_alpha, "max-time")

    def _outcome(self, energies: RoundEnergies, extra: Sequence[Block], alpha: float, stopped_by: str) -> Outcome:
        blocks = [*(block for blocks in self._rounds for block in blocks), *extra]
        energies, measurements = self._sampler.close_blocks(energies, sorted(c for one in blocks for c in one.chunks))
        for measurement in measurements:
            measurement.stopped_by, measurement.seconds = stopped_by, now_s() - self._began_s
        return Outcome(measurements, self._looked(energies, alpha), self._has_long_calls())


def _is_balanced(rounds: Sequence[Round]) -> bool:
    """Whether the first two sides have run in both orders."""
    return len({blocks[0].start_s < blocks[1].start_s for blocks in rounds}) > 1
