"""What each side spent in each round of a paired comparison, and the differences that follow."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from pytest_energybench.estimation.differences import REFUTING_MULTIPLE, Difference, difference
from pytest_energybench.estimation.observations import Block, Chunk, Round, without_stalls
from pytest_energybench.estimation.one_offs import seconds_of
from pytest_energybench.estimation.sampling_error import ALPHA, Array, student_t
from pytest_energybench.results.intervals import Z95

FEWEST_ROUNDS = 2
"""One in each order."""
PROCESS_BIAS = 0.012
"""The standard deviation by which the same code runs at another pace in another process, for its layout in memory."""
_NEGLIGIBLE_SHARE = 0.05
_CARRY_OVER_SHARE = 0.03  # of a difference in power, which the card's heat carries into the next block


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
        if self.power_errors is None:
            return np.column_stack([self.joules[:, side], [blocks[side].calls for blocks in self.rounds]])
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
