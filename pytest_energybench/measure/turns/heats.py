"""Narrows many sides down in heats of one block each, so that only the cheapest few take full turns."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from pytest_energybench.errors import MeterError
from pytest_energybench.estimation.differences import RoundEnergies
from pytest_energybench.estimation.observations import Measurement
from pytest_energybench.estimation.sampling_error import ALPHA
from pytest_energybench.measure import stack, tracers
from pytest_energybench.measure.sampler import BlockPlan, Sampler
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.turns.blocks import Outcome, RunBlock, alternate
from pytest_energybench.measure.turns.changes import ChangeRule, InterimCheck
from pytest_energybench.measure.turns.side import Turn
from pytest_energybench.system import garbage, progress
from pytest_energybench.system.clock import Clock

MOST_WITHOUT_HEATS = 12
_HEAT_SIDES, _FINALISTS, _KEPT_SHARE = 12, 5, 0.2
_LONGEST_FINAL_S = 3.5  # for each side; more would only sharpen a tie with the first
_MOST_BLOCKS_TO_SETTLE = 4  # while a side's one-off costs keep coming


def after_heats(
    sampler: Sampler, plan: BlockPlan, sides: Sequence[RunBlock], limits: Limits, rule: ChangeRule, clock: Clock
) -> Outcome:
    """Like `alternate`, but a side that is dropped has the figures of its last heat, which is a single round.

    The first side runs in every heat, so that heats on a colder and a warmer card can be compared.
    """
    measurements: dict[int, Measurement] = {}
    checks: dict[int, InterimCheck] = {}
    field, done = list(range(1, len(sides))), 0
    with progress.stage(lambda: f"{len(field)} of {len(sides) - 1} candidates left, {done} of them timed"):
        sides[0](Turn(plan.warm_up_s, None, stack.depth()))
        while len(field) > _FINALISTS:
            count = math.ceil(len(field) / _HEAT_SIDES)
            for heat in (field[start::count] for start in range(count)):
                energies, measured = _heat(sampler, plan, [sides[0], *(sides[side] for side in heat)], clock)
                for place, side in enumerate(heat, start=1):
                    measurements[side] = measured[place]
                    checks[side] = InterimCheck(energies.differences(place, False), ALPHA, 1, plan.precision_share)
                done += len(heat)
            field.sort(key=lambda side: checks[side].differences["energy"].log_ratio)
            field, done = field[: max(_FINALISTS, math.ceil(_KEPT_SHARE * len(field)))], 0
    if not limits.precision_share:
        limits = dataclasses.replace(limits, max_s=min(limits.max_s, _LONGEST_FINAL_S))
    with progress.stage(lambda: f"the cheapest {len(field)} candidates take turns"):
        final = alternate(sampler, plan, [sides[0], *(sides[side] for side in field)], limits, rule, False, clock)
    measurements |= zip([0, *field], final.measurements, strict=True)
    checks |= zip(field, final.checks, strict=True)
    return final._replace(
        measurements=[measurements[side] for side in sorted(measurements)],
        checks=[checks[side] for side in sorted(checks)],
    )


def _heat(
    sampler: Sampler, plan: BlockPlan, sides: Sequence[RunBlock], clock: Clock
) -> tuple[RoundEnergies, list[Measurement]]:
    turn, began_s, blocks, chunks = Turn(plan.block_s, None, stack.depth()), clock.now_s(), [], []
    with tracers.paused(), garbage.old_objects_set_aside():
        for run_block in sides:
            for _ in range(_MOST_BLOCKS_TO_SETTLE):
                block = run_block(turn)
                chunks += block.chunks
                if block.steady_from_s <= block.start_s:
                    break
            blocks.append(block)
    energies = sampler.block_energies([blocks], 0.0, is_last=True)()
    if not isinstance(energies, RoundEnergies):
        raise MeterError(
            f"the sensor gave too few readings to tell so many apart. Compare {MOST_WITHOUT_HEATS} at most."
        )
    energies, measurements = sampler.close_blocks(energies, chunks)
    for measurement in measurements:
        measurement.stopped_by, measurement.seconds = "dropped", clock.now_s() - began_s
    return energies, measurements
