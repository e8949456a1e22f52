"""One side of a comparison, in whichever process holds its work."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from typing import NamedTuple

from pytest_energybench.errors import MeterError
from pytest_energybench.estimation import diagnosis
from pytest_energybench.estimation.observations import Block, Chunk, Fault, Measurement
from pytest_energybench.estimation.one_offs import FIRST_CHUNKS
from pytest_energybench.measure import caveats, cpu_speed, heap, stack
from pytest_energybench.measure.cpu_sampler import CpuSampler
from pytest_energybench.measure.loop import Loop
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.placement import Placement
from pytest_energybench.measure.record_builder import Measured, build_record, check_units, part_metrics, record_header
from pytest_energybench.measure.sampler import Sampler
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.task import Task, Work
from pytest_energybench.meters.cpu import CpuTimeEstimate
from pytest_energybench.results.metrics import WHOLE
from pytest_energybench.results.record import MeterInfo
from pytest_energybench.system.clock import Clock

__tracebackhide__ = True

_CHUNKS_TO_PROVE_A_ONE_OFF = 4 * FIRST_CHUNKS
_WATCHED_BLOCKS = 4
_POLL_S, _LONGEST_SPIN_S, _QUIET_SHARE = 0.005, 0.4, 0.2


class Turn(NamedTuple):
    """What a side is told, so that its block runs as the other sides' do."""

    seconds: float
    core: int | None
    stack_depth: int


class Side:
    """Runs the blocks of one piece of work."""

    def __init__(self, loop: Loop, sampler: Sampler | None, shares_its_process: bool = False) -> None:
        """A CPU's sampler is read here. A GPU's is not needed: its sensors are read elsewhere."""
        self._loop, self._cpu = loop, sampler if isinstance(sampler, CpuSampler) else None
        self._clock = loop.clock
        self._chunks: list[Chunk] = []
        self._steady_from_s = -math.inf
        self._waits_for_threads = shares_its_process
        self._rested_at: tuple[float, float] | None = None
        """When its last turn ended, and its background's CPU time until then."""
        if self._cpu:
            loop.one_offs.place_on_a_cpu()

    def block(self, turn: Turn) -> Block:
        """Make whole calls for about the turn's time, one at least."""
        background_share, depth = 0.0, stack.depth()
        if self._rested_at:
            at_s, background_s = self._rested_at
            background_share = (self._background_s() - background_s) / (self._clock.now_s() - at_s)
        # A virtual machine's cores have neighbours of their own. Two sides that each kept to one would differ.
        cpu_speed.move_to(turn.core)
        block = stack.call_in_a_new_chunk(lambda: self._block(turn.seconds), turn.stack_depth - depth)
        self._rested_at = self._clock.now_s(), self._background_s()
        return block._replace(stack_depth=depth, background_share=background_share)

    def _background_s(self) -> float:
        meter = self._cpu.meter if self._cpu else None
        return _other_threads_s(self._clock) + (meter.others_cpu_s() if isinstance(meter, CpuTimeEstimate) else 0.0)

    def _block(self, seconds: float) -> Block:
        loop, work, joules, reference_s = self._loop, self._loop.work, 0.0, 0.0
        if self._cpu:
            reference_s, others_before_s = cpu_speed.reference_s(), _other_threads_s(self._clock)
            chunk, joules = self._cpu.metered_chunk(loop, loop.calls_in(seconds))
            chunks, others_s = [chunk], _other_threads_s(self._clock) - others_before_s
            if self._waits_for_threads and others_s > _QUIET_SHARE * (self._clock.now_s() - chunk.start_s):
                self._waits_for_threads = _wait_for_threads(self._clock)
        else:
            chunks = [self._gpu_chunk(calls) for calls in loop.sizes(seconds, chunk_s=seconds)]
        if len(self._chunks) < _CHUNKS_TO_PROVE_A_ONE_OFF:
            self._chunks += chunks
            first_steady = loop.one_offs.steady_from(self._chunks)
            self._steady_from_s = self._chunks[first_steady - 1].end_s if first_steady else -math.inf
        calls = sum(chunk.calls for chunk in chunks)
        counted = map(sum, zip(*(chunk.units for chunk in chunks), strict=True))
        units = {
            unit: next(counted) if callable(count) else float(count) * work.cycle * calls
            for unit, count in work.units.items()
        }
        steady_from_s = max(self._steady_from_s, loop.one_offs.compiled_s)
        return Block(chunks, calls * work.calls_in_one, units, steady_from_s, joules, reference_s)

    def _gpu_chunk(self, calls: int) -> Chunk:
        before_s = self._clock.starved_s()
        return self._loop.chunk(calls)._replace(starved_s=self._clock.starved_s() - before_s)


class Guest:
    """A task that takes turns on the meter of another task, as a candidate or a base's test does."""

    def __init__(self, task: Task, meter: MeterInfo, meters: MeterPool, limits: Limits) -> None:
        """Warm the work up."""
        check_units(task.work)
        self.header = record_header(meter, task)
        self._task, self._meter, self._meters, self._limits = task, meter, meters, limits
        self._loops = {WHOLE: self._loop(task.work)}
        self.placement = Placement(meters, self._loops[WHOLE])
        self._loops[WHOLE].warm_up()
        self.placement.note_warm_up()
        self._is_surely_there = meter.is_gpu and bool(self.placement.known_uuids())
        self._blocks_to_watch = _WATCHED_BLOCKS if meter.is_gpu and not meters.named_gpus else 0
        self._sides: dict[str, Side] = {}

    @property
    def result(self) -> object:
        return self._loops[WHOLE].result

    def prepare(self, part: str, shares_its_process: bool = False) -> None:
        """Get ready for blocks of this part."""
        if part not in self._loops:
            loop = self._loops[part] = self._loop(self._task.parts[part])
            loop.warm_up()
            loop.keep_to_gpus_in_use()
        sampler = None if self._meter.is_gpu else self._meters.cpu_sampler(self.placement.site)
        self._sides[part] = Side(self._loops[part], sampler, shares_its_process)
        if sampler:
            heap.hold()

    def block(self, part: str, turn: Turn) -> Block:
        block = self._sides[part].block(turn)
        if self._blocks_to_watch:
            self._blocks_to_watch -= 1
            self.placement.watch_beyond(self._meter)
        return block

    def measured(self, measurements: Mapping[str, Measurement]) -> Measured:
        """Make its record, from the measurements of the whole and of each part."""
        heap.release()
        task, whole = self._task, measurements[WHOLE]
        parts = {
            name: part_metrics(measurements[name], work) if name in measurements else MeterError("it took no turns.")
            for name, work in task.parts.items()
        }
        caveats.add_remarks(whole, self._loops[WHOLE], self._limits)
        caveats.say_if_waiting(whole, task, self._is_surely_there, bool(self._meters.named_gpus))
        if whole.is_idle and self.placement.site.external:  # alone, its sampler would have refused that
            whole.faults.append(Fault(diagnosis.stayed_idle(whole.devices, are_named=True)))
        return Measured(build_record(self.header, task.work, whole), parts, whole.chunks[0].start_s, whole.curve)

    def _loop(self, work: Work) -> Loop:
        return Loop.of(work, self._limits.max_s, self._meters.clock)


def _other_threads_s(clock: Clock) -> float:
    return clock.process_cpu_s() - clock.thread_cpu_s()


def _wait_for_threads(clock: Clock) -> bool:
    """Wait while a BLAS's or OpenMP's threads spin on, as they would take the next block's cores. False if for good."""
    until_s = clock.now_s() + _LONGEST_SPIN_S
    while clock.now_s() < until_s:
        before_s = _other_threads_s(clock)
        time.sleep(_POLL_S)
        if _other_threads_s(clock) - before_s < _QUIET_SHARE * _POLL_S:
            return True
    return False
