"""What each side spent in each round of turns, and the ratio between two sides with its interval."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytest_energybench.estimation.observations import Block, Chunk, Round, without_stalls
from pytest_energybench.estimation.one_offs import seconds_of
from pytest_energybench.estimation.sampling_error import ALPHA, Array, student_t
from pytest_energybench.results.intervals import Z95

_EXPECTATION_ROUNDS = 6  # how many rounds the expected error counts for, beside those that were seen
_FITTED_EXPECTATION_ROUNDS = 14  # the same, where it was itself fitted to a sensor's many readings
REFUTING_MULTIPLE = 4
"""A scatter of this many times the expected one shows that the expectation is not of this work."""
_MOST_GROUPS = 24
_FEWEST_TO_FIT_ORDER = 4

FEWEST_ROUNDS = 2
"""One in each order."""
PROCESS_BIAS = 0.018
"""The standard deviation by which the same code runs at another pace in another process, for its layout in memory."""
_NEGLIGIBLE_SHARE = 0.05
_CARRY_OVER_SHARE = 0.03  # of a difference in power, which the card's heat carries into the next block


class Difference(NamedTuple):
    """Errors are standard deviations of the log ratio."""

    log_ratio: float
    error: float
    degrees_of_freedom: int
    bias: float = 0.0
    """The part of the error that is the same in every round, and so does not show in their scatter."""

    def shares(self, alpha: float, comparisons: int = 1) -> tuple[float, float]:
        """The interval of the change. With several `comparisons`, one that holds for all of them at once.

        `alpha` is the chance of a miss that this look at the data may spend. The bias is the same at every look.
        """
        by_chance = student_t(alpha / comparisons, self.degrees_of_freedom) * self.error
        by_bias = statistics.NormalDist().inv_cdf(1 - ALPHA / comparisons / 2) * self.bias
        half_width = min(math.hypot(by_chance, by_bias), math.log(1e6))
        return math.expm1(self.log_ratio - half_width), math.expm1(self.log_ratio + half_width)


def difference(
    amounts: Array, counts: Array, went_later: Sequence[float], expected_error: float, least_error: float = 0.0
) -> Difference | None:
    """How the second column's amount for each count differs from the first's. None unless both are above zero.

    Each row is a round. `went_later` says by how many places the second side came after the first in it. That effect
    is fitted and taken out, and with it any steady drift. `expected_error` steadies the scatter of a few rounds.
    """
    # Neighbouring rounds are alike, so many are taken as a few long groups.
    starts = np.linspace(0, len(amounts), min(len(amounts), _MOST_GROUPS), endpoint=False).astype(int)
    order = np.add.reduceat(went_later, starts) / np.diff(starts, append=len(amounts))
    amounts, counts = np.add.reduceat(amounts, starts), np.add.reduceat(counts, starts)
    if min(*amounts.sum(axis=0), *counts.sum(axis=0)) <= 0:
        return None
    rates = amounts.sum(axis=0) / counts.sum(axis=0)
    misses = (amounts / rates - counts) / counts.mean(axis=0)
    paired = misses[:, 1] - misses[:, 0]
    fits_order = len(paired) >= _FEWEST_TO_FIT_ORDER and np.ptp(order) > 0
    design = np.column_stack([np.ones(len(paired)), *([order] if fits_order else [])])
    inverse = np.linalg.inv(design.T @ design)
    effects = inverse @ design.T @ paired
    freedom = len(paired) - design.shape[1]
    squares = ((paired - design @ effects) ** 2).sum() * inverse[0, 0]
    is_refuted = freedom and squares > freedom * (REFUTING_MULTIPLE * expected_error) ** 2
    is_fitted = least_error**2 > expected_error**2 / 2
    expected_rounds = 0 if is_refuted else _FITTED_EXPECTATION_ROUNDS if is_fitted else _EXPECTATION_ROUNDS
    variance = (squares + expected_rounds * expected_error**2) / (freedom + expected_rounds)
    log_ratio = math.log(rates[1] / rates[0]) + float(effects[0])
    return Difference(log_ratio, max(math.sqrt(variance), least_error), freedom + expected_rounds)


@dataclasses.dataclass(frozen=True)
class RoundEnergies:
    rounds: Sequence[Round]
    """Those that count, after the warm-up."""
    joules: Array
    """By round and side."""
    pace_scatter: float
    """What is expected of one round's difference in time, before any is seen."""
    host_share: float = 1.0
    """The share of the time for which the pace is the host's."""
    power_errors: Array | None = None
    """On a GPU: by side, the sensor's error in its power over the first side's."""
    idle_w: float | None = None
    spans_cycles: bool = False
    """Whether each block is one cycle of a hunting clock, so that its chunks differ whatever the work."""

    def differences(self, side: int, in_two_processes: bool) -> dict[str, Difference]:
        """By metric, how this side differs from the first."""
        pairs = [(blocks[0], blocks[side]) for blocks in self.rounds]
        order = [_place(blocks, blocks[side]) - _place(blocks, blocks[0]) for blocks in self.rounds]
        joules, seconds = self.joules[:, [0, side]], seconds_by_block(pairs)
        calls = np.array([[block.calls for block in pair] for pair in pairs], dtype=float)
        pace_error, pace_bias = self.pace_scatter / math.sqrt(len(pairs)), PROCESS_BIAS * self.host_share
        pace_bias *= in_two_processes
        costs = [self._chunk_costs(one) for one in (0, side)]
        if (uneven_error := math.hypot(*map(_uneven_error, costs))) > REFUTING_MULTIPLE * pace_error:
            pace_error = uneven_error * student_t(ALPHA, sum(map(len, costs)) - 2) / Z95  # few say little of it
        elif self.power_errors is not None:
            pace_error = max(pace_error, uneven_error)
        sensor_error = heat_bias = 0.0
        if self.power_errors is not None:
            watts = joules.sum(axis=0) / seconds.sum(axis=0)
            sensor_error = float(self.power_errors[side])
            heat_bias = _CARRY_OVER_SHARE * abs(math.log(watts[1] / watts[0]))

        def compared(amounts: Array, counts: Array, sensor_weight: float, pace_weight: float) -> Difference | None:
            expected = math.hypot(sensor_weight * sensor_error, pace_weight * pace_error)
            found = difference(amounts, counts, order, expected, least_error=sensor_weight * sensor_error)
            return found and found._replace(bias=math.hypot(sensor_weight * heat_bias, pace_weight * pace_bias))

        found = {
            "energy": compared(joules, calls, 1, 1),
            "power": compared(joules, seconds, 1, self.power_errors is None),
            "time": compared(seconds, calls, 0, 1),
        }
        if self.idle_w and (above_idle := joules - self.idle_w * seconds).sum(axis=0).min() > 0:
            weight = float((joules.sum(axis=0) / above_idle.sum(axis=0)).max())
            found["energy_above_idle"] = compared(above_idle, calls, weight, 1)
        for unit in pairs[0][0].units.keys() & pairs[0][1].units.keys():
            counts = np.array([[block.units[unit] for block in pair] for pair in pairs], dtype=float)
            found[f"energy_per_{unit}"] = compared(joules, counts, 1, 1)
        return {metric: one for metric, one in found.items() if one}

    def _chunk_costs(self, side: int) -> Array:
        """Each chunk's cost and calls. The cost is time on a GPU, and energy on a CPU, where a wait costs nothing."""
        if self.power_errors is None or self.spans_cycles:
            costs = seconds_by_block(self.rounds) if self.spans_cycles else self.joules
            return np.column_stack([costs[:, side], [blocks[side].calls for blocks in self.rounds]])
        return np.array([(seconds_of(chunk), chunk.calls) for chunk in chunks_of(self.rounds, side)])


def chunks_of(rounds: Sequence[Round], side: int) -> list[Chunk]:
    return [chunk for blocks in rounds for chunk in blocks[side].chunks]


def _uneven_error(chunk_costs: Array) -> float:
    """The error in the cost of a call that uneven calls cause, as a share. A few rounds of those can agree by chance.

    It comes from the steps between neighbouring chunks, which a drift hardly touches.
    """
    costs, calls = chunk_costs.T
    steps = np.diff(costs / costs.sum() - calls / calls.sum())
    return math.sqrt(len(costs) * float(np.mean(steps**2)) / 2) if len(steps) else 0.0


def seconds_by_block(rounds: Sequence[Round]) -> Array:
    return np.array([[sum(map(seconds_of, block.chunks)) for block in blocks] for blocks in rounds])


def unstalled(rounds: Sequence[Round]) -> list[Round]:
    """The rounds, less the time that the GPU stood idle because the host was elsewhere."""
    sides = [iter(without_stalls(chunks_of(rounds, side))) for side in range(len(rounds[0]))]
    return [
        [block._replace(chunks=[next(side) for _ in block.chunks]) for block, side in zip(blocks, sides, strict=True)]
        for blocks in rounds
    ]


def after(rounds: Sequence[Round], since_s: float) -> Sequence[Round]:
    """The rounds from that moment on. One that is so long that it hardly notices an earlier start counts too."""
    for at, blocks in enumerate(rounds):
        start_s, end_s = span_s([blocks])
        if since_s - start_s < _NEGLIGIBLE_SHARE * (end_s - start_s):
            return rounds[at:]
    return []


def span_s(rounds: Sequence[Round]) -> tuple[float, float]:
    return min(block.start_s for block in rounds[0]), max(block.end_s for block in rounds[-1])


def _place(blocks: Round, block: Block) -> int:
    return sum(other.start_s < block.start_s for other in blocks)
