"""Turns that are short blocks of calls, on one meter."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytest_energybench.errors import MeterError, option
from pytest_energybench.estimation.differences import FEWEST_ROUNDS, RoundEnergies, after, chunks_of, span_s
from pytest_energybench.estimation.observations import Block, Measurement, Round
from pytest_energybench.measure import tracers
from pytest_energybench.measure.monitor.convergence import LONG_CALL_S
from pytest_energybench.measure.sampler import BlockPlan, Cycle, Sampler
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.turns.changes import ChangeRule, InterimCheck
from pytest_energybench.measure.turns.rounds import Estimate, take_turns
from pytest_energybench.measure.turns.side import Turn
from pytest_energybench.system import garbage
from pytest_energybench.system.clock import Clock

RunBlock = Callable[[Turn], Block]
"""`Side.block`, here or in another process."""

_ROUNDS_ON_A_CORE = 4  # one AB BA BA AB
_LONG_ROUNDS_S = 6.0  # the fewest rounds will do for a check if they took that long
_MOST_WARM_UP_ROUNDS = 4  # past the time limit, while one-off costs keep coming
_FIRST_BLOCK_SHARE = 0.625  # of the warm-up, so that two such blocks surely fill it
_PHASE_STEP = 0.382  # of a cycle; the golden section spreads the phases best


class Outcome(NamedTuple):
    measurements: list[Measurement]
    """By side."""
    checks: list[InterimCheck]
    """For each side but the first."""
    has_long_calls: bool
    """Whether a turn had to be one whole call, longer than a block."""
    host_share: float
    """The share of the time for which the host set the pace."""


def alternate(
    sampler: Sampler,
    plan: BlockPlan,
    sides: Sequence[RunBlock],
    limits: Limits,
    rule: ChangeRule,
    apart: bool,
    clock: Clock,
) -> Outcome:
    """Run the sides' blocks in turns. Each side has `limits` to itself.

    `apart` says that the sides are in processes of their own.
    """
    blocks = _Blocks(sampler, plan, sides, limits, apart, clock)
    with tracers.paused(), garbage.old_objects_set_aside():
        return blocks.outcome(*take_turns(blocks, limits, rule, clock))


class _Blocks:
    def __init__(
        self, sampler: Sampler, plan: BlockPlan, sides: Sequence[RunBlock], limits: Limits, apart: bool, clock: Clock
    ) -> None:
        self._sampler, self._plan, self._run_block, self._limits, self._apart = sampler, plan, sides, limits, apart
        self.sides, self.precision_share = len(sides), plan.precision_share
        self._rounds: list[Round] = []
        self._open_round: dict[int, Block] = {}
        self._energies: RoundEnergies | None = None
        """Those of the latest estimate."""
        self._cores = sorted(os.sched_getaffinity(0))
        self._stack_depth = 0
        self._clock, self._began_s = clock, clock.now_s()
        self._warm_up_s = min(plan.warm_up_s, limits.max_s / 2)
        self._found_cycle: Cycle | None = None
        """One that the meter has found, and that the blocks are to span from the next round on."""
        self._cycle_s = 0.0
        """That which they do span."""

    def take(self, side: int, round_number: int) -> None:
        if self._rounds and not self._open_round:
            if self._plan.aliasing_s:
                time.sleep(_PHASE_STEP * self._plan.aliasing_s)
            self._span_the_cycle()
        core = self._cores[round_number // _ROUNDS_ON_A_CORE % len(self._cores)]
        block = self._open_round[side] = self._run_block[side](Turn(self._block_s(), core, self._stack_depth))
        self._stack_depth = max(self._stack_depth, block.stack_depth)
        if len(self._open_round) == self.sides:
            self._rounds.append([self._open_round.pop(one) for one in range(self.sides)])

    def is_out_of_time(self, limit_s: float) -> bool:
        steady, (start_s, end_s) = self._steady_rounds(), span_s(self._rounds[-1:])
        if len(steady) >= FEWEST_ROUNDS and _is_balanced(steady):
            counted_from_s = span_s(steady)[0] - self._warm_up_s  # one-off costs come on top
            return 2 * end_s - start_s > max(self._began_s, counted_from_s) + limit_s
        late = [blocks for blocks in self._rounds if span_s([blocks])[1] > self._began_s + limit_s]
        return len(late) > FEWEST_ROUNDS + _MOST_WARM_UP_ROUNDS

    def is_enough(self) -> bool:
        return self._will_do(self._steady_rounds())

    def are_long(self) -> bool:
        return any(
            len(block.chunks) == block.chunks[0].calls == 1 and block.end_s - block.start_s > LONG_CALL_S
            for block in self._rounds[-1]
        )

    def early_estimate(self) -> Callable[[], Estimate | None]:
        fitted = self._sampler.block_energies(self._steady_rounds(), self._cycle_s, is_last=False)

        def estimate() -> Estimate | None:
            found = fitted()
            if isinstance(found, Cycle):
                self._found_cycle = found
                return None
            return self._estimate(found) if found and self._will_do(found.rounds) else None

        return estimate

    def last_estimate(self) -> Estimate:
        steady = self._steady_rounds()
        rounds = steady if len(steady) >= FEWEST_ROUNDS else self._rounds[-FEWEST_ROUNDS:]
        energies = self._sampler.block_energies(rounds, self._cycle_s, is_last=True)()
        if not isinstance(energies, RoundEnergies):
            raise MeterError(f"the sensor gave too few readings to tell the sides apart. Raise {option('max_time')}.")
        return self._estimate(energies)

    def outcome(self, checks: Sequence[InterimCheck], stopped_by: str) -> Outcome:
        """Close the meter's blocks. That may change its source, so the checks are taken from its final energies."""
        assert self._energies is not None
        blocks = [*(block for blocks in self._rounds for block in blocks), *self._open_round.values()]
        chunks = sorted(chunk for block in blocks for chunk in block.chunks)
        energies, measurements = self._sampler.close_blocks(self._energies, chunks)
        for measurement in measurements:
            measurement.stopped_by, measurement.seconds = stopped_by, self._clock.now_s() - self._began_s
        final = zip(checks, self._estimate(energies).differences, strict=True)
        checks = [check._replace(differences=differences) for check, differences in final]
        return Outcome(measurements, checks, self.are_long(), energies.host_share)

    def _estimate(self, energies: RoundEnergies) -> Estimate:
        self._energies = energies
        differences = [energies.differences(side, self._apart) for side in range(1, self.sides)]
        return Estimate(differences, len(energies.rounds), span_s(energies.rounds)[1])

    def _span_the_cycle(self) -> None:
        """Start again with blocks of one cycle, if the time limit has room for them. The rounds so far are warm-up."""
        cycle, self._found_cycle, elapsed_s = self._found_cycle, None, self._clock.now_s() - self._began_s
        if cycle and elapsed_s / self.sides + FEWEST_ROUNDS * cycle.seconds <= self._limits.max_s:
            self._cycle_s, self._warm_up_s = cycle.seconds, elapsed_s

    def _block_s(self) -> float:
        if not self._rounds:  # a warm-up need not be long enough for the sensor to resolve
            return min(self._plan.block_s, _FIRST_BLOCK_SHARE * self._plan.warm_up_s)
        if self._cycle_s:
            return self._cycle_s * math.ceil(self._plan.block_s / self._cycle_s)
        return max(self._plan.block_s, self._plan.growth_share * (self._clock.now_s() - self._began_s))

    def _steady_rounds(self) -> Sequence[Round]:
        warm = after(self._rounds, self._began_s + self._warm_up_s)
        steady_from_s = max(block.steady_from_s for block in self._rounds[-1])
        return [blocks for blocks in warm if span_s([blocks])[0] >= steady_from_s]

    def _will_do(self, rounds: Sequence[Round]) -> bool:
        if len(rounds) < FEWEST_ROUNDS or not _is_balanced(rounds):
            return False
        start_s, end_s = span_s(rounds)
        # A block of several chunks shows by itself how even the calls are.
        chunks = min(len(chunks_of(rounds, side)) for side in range(self.sides))
        shows_scatter = len(rounds) >= self._plan.least_rounds or chunks >= 2 * self._plan.least_rounds
        return end_s - start_s >= (self._plan.least_s if shows_scatter else _LONG_ROUNDS_S)


def _is_balanced(rounds: Sequence[Round]) -> bool:
    """Whether the first two sides have run in both orders."""
    return len({blocks[0].start_s < blocks[1].start_s for blocks in rounds}) > 1
