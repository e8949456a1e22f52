"""Runs one side's blocks, in whichever process holds its work."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from pytest_energybench.clock import now_s, process_cpu_s, thread_cpu_s
from pytest_energybench.estimation.observations import Block, Chunk
from pytest_energybench.estimation.one_offs import FIRST_CHUNKS
from pytest_energybench.measure import cpu_speed, stack
from pytest_energybench.measure.cpu_sampler import CpuSampler
from pytest_energybench.measure.loop import Loop
from pytest_energybench.measure.sampler import Sampler
from pytest_energybench.meters.cpu import CpuTimeEstimate, starved_s

_CHUNKS_TO_PROVE_A_ONE_OFF = 4 * FIRST_CHUNKS
_POLL_S, _LONGEST_SPIN_S, _QUIET_SHARE = 0.005, 0.4, 0.2


class Turn(NamedTuple):
    """What a side is told, so that its block runs as the other sides' do."""

    seconds: float
    core: int | None
    stack_depth: int


class Side:
    def __init__(self, loop: Loop, sampler: Sampler | None, shares_its_process: bool = False) -> None:
        """A CPU's sampler is read here. A GPU's is not needed: its sensors are read elsewhere."""
        self._loop, self._cpu = loop, sampler if isinstance(sampler, CpuSampler) else None
        self._chunks: list[Chunk] = []
        self._steady_from_s = -math.inf
        self._waits_for_threads = shares_its_process
        self._rested_at: tuple[float, float] | None = None
        """When its last turn ended, and its background's CPU time until then."""
        if self._cpu:
            loop.first_calls.place_on_a_cpu()

    def block(self, turn: Turn) -> Block:
        """Make whole calls for about the turn's time, one at least."""
        background_share, depth = 0.0, stack.depth()
        if self._rested_at:
            at_s, background_s = self._rested_at
            background_share = (self._background_s() - background_s) / (now_s() - at_s)
        # A virtual machine's cores have neighbours of their own. Two sides that each kept to one would differ.
        cpu_speed.move_to(turn.core)
        block = stack.call_in_a_new_chunk(lambda: self._block(turn.seconds), turn.stack_depth - depth)
        self._rested_at = now_s(), self._background_s()
        return block._replace(stack_depth=depth, background_share=background_share)

    def _background_s(self) -> float:
        meter = self._cpu.meter if self._cpu else None
        return _other_threads_s() + (meter.others_cpu_s() if isinstance(meter, CpuTimeEstimate) else 0.0)

    def _block(self, seconds: float) -> Block:
        loop, work, joules, reference_s = self._loop, self._loop.work, 0.0, 0.0
        if self._cpu:
            reference_s, others_before_s = cpu_speed.reference_s(), _other_threads_s()
            chunk, joules = self._cpu.metered_chunk(loop, loop.calls_in(seconds))
            chunks, others_s = [chunk], _other_threads_s() - others_before_s
            if self._waits_for_threads and others_s > _QUIET_SHARE * (now_s() - chunk.start_s):
                self._waits_for_threads = _wait_for_threads()
        else:
            chunks = [self._gpu_chunk(calls) for calls in loop.sizes(seconds, chunk_s=seconds)]
        if len(self._chunks) < _CHUNKS_TO_PROVE_A_ONE_OFF:
            self._chunks += chunks
            first_steady = loop.first_calls.steady_from(self._chunks)
            self._steady_from_s = self._chunks[first_steady - 1].end_s if first_steady else -math.inf
        calls = sum(chunk.calls for chunk in chunks)
        counted = map(sum, zip(*(chunk.units for chunk in chunks), strict=True))
        units = {
            unit: next(counted) if callable(count) else float(count) * work.cycle * calls
            for unit, count in work.units.items()
        }
        steady_from_s = max(self._steady_from_s, loop.compiled_s)
        return Block(chunks, calls * work.calls_in_one, units, steady_from_s, joules, reference_s)

    def _gpu_chunk(self, calls: int) -> Chunk:
        before_s = starved_s()
        return self._loop.chunk(calls)._replace(starved_s=starved_s() - before_s)


def _other_threads_s() -> float:
    return process_cpu_s() - thread_cpu_s()


def _wait_for_threads() -> bool:
    """Wait while a BLAS's or OpenMP's threads spin on, as they would take the next block's cores. False if for good."""
    until_s = now_s() + _LONGEST_SPIN_S
    while now_s() < until_s:
        before_s = _other_threads_s()
        time.sleep(_POLL_S)
        if _other_threads_s() - before_s < _QUIET_SHARE * _POLL_S:
            return True
    return False
