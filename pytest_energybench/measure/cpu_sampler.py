"""Takes measurements with a CPU's meter, which is cheap enough to read in the loop itself."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pytest_energybench.errors import MeterError, option
from pytest_energybench.estimation.differences import RoundEnergies, chunks_of
from pytest_energybench.estimation.observations import Chunk, DeviceFigures, Measurement, Round, Widening, time_per_call
from pytest_energybench.estimation.one_offs import on_a_cpu, seconds_of
from pytest_energybench.estimation.sampling_error import ratio
from pytest_energybench.measure import cpu_speed, heap
from pytest_energybench.measure.loop import CHUNK_S, Loop
from pytest_energybench.measure.sampler import BlockPlan
from pytest_energybench.measure.stopping import CPU_RULE, Limits
from pytest_energybench.meters.cpu import CpuMeter, CpuTimeEstimate, cpu_identity
from pytest_energybench.meters.readings import Identity
from pytest_energybench.results.intervals import Interval

_RERUN_SCATTER = 0.05  # taken for work on a CPU when there are too few calls to measure it
_WARM_UP_SHARE = 0.2
_WAIT_FOR_QUIET_S, _WAIT_FOR_QUIET_CORES_S = 2.5, 6.0
_FEWEST_SAMPLES = 4
_RESOLUTION_S = 0.01  # of other processes' CPU time; RAPL's is finer
_SHORTEST_WINDOW_S = 10 * _RESOLUTION_S
# Threads keep their cores for some rounds on end, so a few rounds can agree with each other and be far off.
_BLOCKS = BlockPlan(0.02, growth_share=0.001, warm_up_s=0.15, least_s=0.8, precision_share=0.04, least_rounds=16)


class _Sample(NamedTuple):
    chunk: Chunk
    joules: float
    reference_s: float
    """The slower of the references just before and just after it."""
    threads_reference_s: float | None = None
    """The same across cores, where it kept several virtual ones busy."""

    @property
    def pace_s(self) -> float:
        return self.threads_reference_s or self.reference_s


class CpuSampler:
    is_gpu = False

    def __init__(self, meter: CpuMeter, speed: cpu_speed.CpuSpeed) -> None:
        self.meter, self._speed, self._threads_speed = meter, speed, cpu_speed.CpuSpeed(of_threads=True)
        self.kind: str = meter.kind
        self.identities: Sequence[Identity] = [cpu_identity()]

    def begin(self, sources: Mapping[str, str]) -> None:
        heap.hold()

    def end(self) -> None:
        heap.release()

    def measure(self, loop: Loop, limits: Limits, warm_up: Chunk | None) -> Measurement:
        rule, began_s = CPU_RULE.under(limits), loop.clock.now_s()
        loop.one_offs.place_on_a_cpu()
        samples: list[_Sample] = []
        stopped_by, before_s, across_before_s = "max-time", cpu_speed.reference_s(), 0.0
        for calls in loop.sizes(limits.max_s):
            chunk, joules = self.metered_chunk(loop, calls)
            after_s = cpu_speed.reference_s()
            across_s = cpu_speed.threads_reference_s() if self._is_threaded_on_a_vm(samples, chunk, joules) else None
            samples.append(_Sample(chunk, joules, max(before_s, after_s), across_s and max(across_before_s, across_s)))
            steady = samples[loop.one_offs.steady_from([one.chunk for one in samples]) :]
            before_s, across_before_s, elapsed_s = (
                after_s,
                across_s or 0.0,
                loop.clock.now_s() - steady[0].chunk.start_s,
            )
            steady = [one for one in steady if bool(one.threads_reference_s) == bool(across_s)]
            speed, wanted_s, patience_s = (
                (self._threads_speed, limits.threads_reference_s, _WAIT_FOR_QUIET_CORES_S)
                if across_s
                else (self._speed, limits.reference_s, _WAIT_FOR_QUIET_S)
            )
            at_pace = _at_pace(steady, wanted_s)
            used = at_pace or _warm_and_quiet(steady)
            uncertainty_share = loop.one_offs.uncertainty_share([one.chunk for one in used])
            is_slowed = speed.is_slowed(pace_s := statistics.fmean(one.pace_s for one in used))
            waiting = not at_pace if wanted_s else is_slowed and elapsed_s < patience_s
            if not waiting and rule.is_met(elapsed_s, max(_per_call(used).half_width_share, uncertainty_share)):
                stopped_by = "precision"
                break
        speed.note(pace_s, waited=is_slowed and not waiting and not wanted_s)
        measurement = self._measurement([one.chunk for one in used], _per_call(used), _reference_s(used))
        measurement.devices[0].threads_reference_s = pace_s if across_s else None
        measurement.trace = _trace(samples)
        return dataclasses.replace(measurement, stopped_by=stopped_by, seconds=loop.clock.now_s() - began_s)

    def _is_threaded_on_a_vm(self, earlier: Sequence[_Sample], chunk: Chunk, joules: float) -> bool:
        """Whether the work so far, of which `chunk` is the latest, has kept several virtual cores busy."""
        if not (isinstance(self.meter, CpuTimeEstimate) and self.identities[0].virtual):
            return False
        cpu_s = (joules + sum(one.joules for one in earlier)) / self.meter.watts_per_core
        return cpu_s > cpu_speed.SEVERAL_CORES * (seconds_of(chunk) + sum(seconds_of(one.chunk) for one in earlier))

    def wait_until_undisturbed(self, most_s: float) -> bool:
        return True

    def open_window(self) -> None:
        self.meter.resume()

    def close_window(self, chunk: Chunk) -> Measurement:
        energy_j, seconds = self.meter.pause(), seconds_of(chunk)
        once_j = ratio([energy_j], [1], _RERUN_SCATTER)
        measurement = self._measurement([chunk], once_j, cpu_speed.reference_s())
        (cpu,) = measurement.devices
        cpu.widen(
            Widening.RESOLUTION, Interval.around(energy_j, min(1, once_j.half_width_share + _RESOLUTION_S / seconds))
        )
        cpu.power_w = cpu.energy_j.scaled(1 / measurement.time_s.value)
        if seconds < _SHORTEST_WINDOW_S:
            measurement.warnings.append(
                f"the window of {seconds * 1e3:.3g} ms is too short for the meter to resolve. "
                "Put more work in it, or repeat the work with the energybench fixture."
            )
        return dataclasses.replace(measurement, stopped_by="window", seconds=seconds)

    def plan_blocks(self, loop: Loop, limits: Limits, warm_up: Chunk | None) -> BlockPlan:
        return _BLOCKS._replace(block_s=min(_BLOCKS.block_s, limits.max_s / _FEWEST_SAMPLES))

    def block_energies(
        self, rounds: Sequence[Round], cycle_s: float, is_last: bool
    ) -> Callable[[], RoundEnergies | None]:
        joules = np.array([[block.joules for block in blocks] for blocks in rounds])
        if joules.sum(axis=0).min() <= 0:
            raise self._did_not_move()
        return lambda: RoundEnergies(rounds, joules, _RERUN_SCATTER)

    def close_blocks(self, energies: RoundEnergies, chunks: Sequence[Chunk]) -> tuple[RoundEnergies, list[Measurement]]:
        measurements = []
        for side, blocks in enumerate(zip(*energies.rounds, strict=True)):
            samples = [_Sample(block.chunks[0], block.joules, block.reference_s) for block in blocks]
            measurement = self._measurement(chunks_of(energies.rounds, side), _per_call(samples), _reference_s(samples))
            measurement.trace = _trace(samples)
            measurements.append(measurement)
        return energies, measurements

    def metered_chunk(self, loop: Loop, calls: int) -> tuple[Chunk, float]:
        """Make a chunk of about that many calls, and return it with its joules."""
        starved_before_s = loop.clock.starved_s()
        if not loop.work.setup:
            chunk, joules = self._metered(loop, calls)
        else:
            chunk, joules = self._less_setups(loop, calls) if loop.work.followers else self._with_setup(loop)
        loop.note(chunk := on_a_cpu(chunk._replace(starved_s=loop.clock.starved_s() - starved_before_s)))
        return chunk, joules

    def _metered(self, loop: Loop, calls: int) -> tuple[Chunk, float]:
        loop.work.tap.joules_so_far = lambda: self.meter.peek()
        self.meter.resume()
        try:
            chunk = loop.run(calls * loop.work.cycle, with_setup=False)._replace(calls=calls)
        finally:
            loop.work.tap.joules_so_far = None
        return chunk, self.meter.pause()

    def _less_setups(self, loop: Loop, calls: int) -> tuple[Chunk, float]:
        """Make a chunk with its setups, and subtract as many setups alone. Pausing the meter would take messages."""
        self.meter.resume()
        chunk = loop.run(calls * loop.work.cycle, with_setup=True)._replace(calls=calls)
        joules = self.meter.pause()
        return chunk, joules - self._metered(loop.of_setups(), calls)[1]

    def _with_setup(self, loop: Loop) -> tuple[Chunk, float]:
        """Make one chunk of calls, with the meter paused for each setup."""
        start_s = loop.clock.now_s()
        calls: list[tuple[Chunk, float]] = []
        while not calls or len(calls) % loop.work.cycle or loop.clock.now_s() - start_s < CHUNK_S:
            loop.set_up()
            self.meter.resume()
            calls.append((loop.run(1, with_setup=False), self.meter.pause()))
        seconds = loop.clock.now_s() - start_s
        units = tuple(map(sum, zip(*(call.units for call, _ in calls), strict=True)))
        setup_s = seconds - sum(seconds_of(call) for call, _ in calls)
        chunk = Chunk(start_s, start_s + seconds, len(calls) // loop.work.cycle, setup_s, units)
        return chunk, sum(joules for _, joules in calls)

    def _measurement(self, chunks: list[Chunk], energy_j: Interval, reference_s: float) -> Measurement:
        if energy_j.value <= 0:
            raise self._did_not_move()
        time_s = time_per_call(chunks, _RERUN_SCATTER)
        device = DeviceFigures(self.identities[0], self.meter.source, energy_j, energy_j.scaled(1 / time_s.value))
        device.reference_s = reference_s
        return Measurement([device], time_s, chunks)

    def _did_not_move(self) -> MeterError:
        return MeterError(
            f"the {self.kind} meter ({self.meter.source}) did not move during the work: it is frozen, or the "
            f"work is too short or runs elsewhere. Run `energybench doctor`, or pick another {option('meter')}."
        )


def _trace(samples: Sequence[_Sample]) -> list[tuple[float, float]]:
    return [(one.chunk.end_s, one.joules / seconds_of(one.chunk)) for one in samples]


def _at_pace(samples: Sequence[_Sample], reference_s: float | None) -> list[_Sample]:
    """The samples in which the machine ran as fast as it did for that reference. Empty unless there are a few."""
    ratios = ((one, one.pace_s / reference_s) for one in samples) if reference_s else ()
    alike = [one for one, ratio in ratios if 1 / cpu_speed.QUIET_SHARE <= ratio <= cpu_speed.QUIET_SHARE]
    return alike if len(alike) >= _FEWEST_SAMPLES else []


def _warm_and_quiet(samples: Sequence[_Sample]) -> list[_Sample]:
    """The samples after the warm-up in which the machine was not slowed.

    They are chosen by the reference alone, so the choice does not favour cheap calls.
    """
    start_s, end_s = samples[0].chunk.start_s, samples[-1].chunk.end_s
    warm = [one for one in samples if one.chunk.end_s >= start_s + _WARM_UP_SHARE * (end_s - start_s)]
    references_s = sorted(one.pace_s for one in warm)
    limit_s = max(cpu_speed.QUIET_SHARE * references_s[0], references_s[:_FEWEST_SAMPLES][-1])
    return [one for one in warm if one.pace_s <= limit_s]


def _reference_s(samples: Sequence[_Sample]) -> float:
    return statistics.fmean(one.reference_s for one in samples)


def _per_call(samples: Sequence[_Sample]) -> Interval:
    return ratio([one.joules for one in samples], [one.chunk.calls for one in samples], _RERUN_SCATTER)
