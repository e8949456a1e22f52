"""Takes measurements with a CPU's meter, which is cheap enough to read in the loop itself."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytest_energybench.clock import now_s
from pytest_energybench.errors import MeterError, option
from pytest_energybench.estimation.intervals import Figure, ratio
from pytest_energybench.estimation.observations import Chunk, DeviceFigures, Measurement, time_per_call
from pytest_energybench.estimation.one_offs import seconds_of
from pytest_energybench.measure import cpu_speed, heap
from pytest_energybench.measure.loop import CHUNK_S, Loop
from pytest_energybench.measure.stopping import CPU_RULE, Limits
from pytest_energybench.meters.cpu import CpuMeter, cpu_identity
from pytest_energybench.meters.readings import Identity, MeterKind

_RERUN_SCATTER = 0.05  # taken for work on a CPU when there are too few calls to measure it
_WARM_UP_SHARE = 0.2
_WAIT_FOR_QUIET_S = 2.5
_FEWEST_ROUNDS = 4
_RESOLUTION_S = 0.01  # of other processes' CPU time; RAPL's is finer
_SHORTEST_WINDOW_S = 10 * _RESOLUTION_S


class _Round(NamedTuple):
    chunk: Chunk
    joules: float
    reference_s: float
    """The slower of the references just before and just after it."""


class CpuSampler:
    is_gpu = False

    def __init__(self, meter: CpuMeter, speed: cpu_speed.CpuSpeed) -> None:
        self.meter, self._speed = meter, speed
        self.kind: MeterKind = meter.kind
        self.identities: Sequence[Identity] = [cpu_identity()]

    def begin(self, sources: Mapping[str, str]) -> None:
        heap.hold()

    def end(self) -> None:
        heap.release()

    def measure(self, loop: Loop, limits: Limits, warm_up: Chunk | None) -> Measurement:
        rule, began_s = CPU_RULE.under(limits), now_s()
        rounds: list[_Round] = []
        stopped_by, before_s = "max-time", cpu_speed.reference_s()
        for calls in loop.sizes(limits.max_s):
            chunk, joules = self._with_setup(loop) if loop.work.setup else self._metered(loop, calls)
            loop.note(chunk)
            after_s = cpu_speed.reference_s()
            rounds.append(_Round(chunk, joules, max(before_s, after_s)))
            steady = rounds[loop.first_calls.steady_from([one.chunk for one in rounds]) :]
            before_s, elapsed_s, used = after_s, now_s() - steady[0].chunk.start_s, _warm_and_quiet(steady)
            doubt_share = loop.first_calls.doubt_share([one.chunk for one in used])
            waiting = self._speed.is_slowed(_reference_s(used)) and elapsed_s < _WAIT_FOR_QUIET_S
            if not waiting and rule.is_met(elapsed_s, max(_per_call(used).half_width_share, doubt_share)):
                stopped_by = "precision"
                break
        self._speed.note(_reference_s(used), waited=self._speed.is_slowed(_reference_s(used)) and not waiting)
        measurement = self._measurement([one.chunk for one in used], _per_call(used), _reference_s(used))
        measurement.trace = [(one.chunk.end_s, one.joules / seconds_of(one.chunk)) for one in rounds]
        return dataclasses.replace(measurement, stopped_by=stopped_by, seconds=now_s() - began_s)

    def open_window(self) -> None:
        self.meter.resume()

    def close_window(self, chunk: Chunk) -> Measurement:
        energy_j, seconds = self.meter.pause(), seconds_of(chunk)
        once = ratio([energy_j], [1], _RERUN_SCATTER).half_width_share
        figure = Figure.around(energy_j, min(1, once + _RESOLUTION_S / seconds))
        measurement = self._measurement([chunk], figure, cpu_speed.reference_s())
        if seconds < _SHORTEST_WINDOW_S:
            measurement.warnings.append(
                f"the window of {seconds * 1e3:.3g} ms is too short for the meter to resolve. "
                "Put more work in it, or repeat the work with the energybench fixture."
            )
        return dataclasses.replace(measurement, stopped_by="window", seconds=seconds)

    def _metered(self, loop: Loop, calls: int) -> tuple[Chunk, float]:
        self.meter.resume()
        chunk = loop.run(calls * loop.work.cycle, with_setup=False)._replace(calls=calls)
        return chunk, self.meter.pause()

    def _with_setup(self, loop: Loop) -> tuple[Chunk, float]:
        """Make one chunk of calls, with the meter paused for each setup."""
        start_s = now_s()
        calls: list[tuple[Chunk, float]] = []
        while not calls or len(calls) % loop.work.cycle or now_s() - start_s < CHUNK_S:
            loop.set_up()
            self.meter.resume()
            calls.append((loop.run(1, with_setup=False), self.meter.pause()))
        seconds = now_s() - start_s
        units = tuple(map(sum, zip(*(call.units for call, _ in calls), strict=True)))
        setup_s = seconds - sum(seconds_of(call) for call, _ in calls)
        chunk = Chunk(start_s, start_s + seconds, len(calls) // loop.work.cycle, setup_s, units)
        return chunk, sum(joules for _, joules in calls)

    def _measurement(self, chunks: list[Chunk], energy_j: Figure, reference_s: float) -> Measurement:
        if energy_j.value <= 0:
            raise MeterError(
                f"the {self.kind} meter ({self.meter.source}) did not move during the work: it is frozen, or the "
                f"work is too short or runs elsewhere. Run `energybench doctor`, or pick another {option('meter')}."
            )
        time_s = time_per_call(chunks, _RERUN_SCATTER)
        device = DeviceFigures(self.identities[0], self.meter.source, energy_j, energy_j.scaled(1 / time_s.value))
        device.reference_s = reference_s
        return Measurement([device], time_s, chunks)


def _warm_and_quiet(rounds: Sequence[_Round]) -> list[_Round]:
    """The rounds after the warm-up in which the machine was not slowed.

    They are chosen by the reference alone, so the choice does not favour cheap calls.
    """
    start_s, end_s = rounds[0].chunk.start_s, rounds[-1].chunk.end_s
    warm = [one for one in rounds if one.chunk.end_s >= start_s + _WARM_UP_SHARE * (end_s - start_s)]
    references_s = sorted(one.reference_s for one in warm)
    limit_s = max(cpu_speed.QUIET_SHARE * references_s[0], references_s[:_FEWEST_ROUNDS][-1])
    return [one for one in warm if one.reference_s <= limit_s]


def _reference_s(rounds: Sequence[_Round]) -> float:
    return statistics.fmean(one.reference_s for one in rounds)


def _per_call(rounds: Sequence[_Round]) -> Figure:
    return ratio([one.joules for one in rounds], [one.chunk.calls for one in rounds], _RERUN_SCATTER)
