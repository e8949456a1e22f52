"""Tells one-off costs, such as compiling and autotuning, from the steady work. Pure functions of the calls' times."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pytest_energybench.estimation.observations import Chunk
from pytest_energybench.estimation.sampling_error import ratio

FIRST_CHUNKS = 32
"""A one-off is looked for in this many. A cost that comes later is part of the work."""
_SLOWER, _COLD_SLOWER = 1.5, 1.02
_PROOF_MULTIPLE = 3  # of the calls up to a slow one, which must follow with none like it: it may come round again
_DWARFING_MULTIPLE = 2
_FIRST_FEW_CALLS, _FAR_SLOWER = 12, 3
_BRIEF_S, _SAME_TIME_SHARE = 0.02, 0.02  # a warm-up this short, or this near the next calls in time, held none
_ENOUGH_CHUNKS = 4  # to show their own scatter
_MOST_PREEMPTED_SHARE = 0.95  # the wait may have come just outside the calls


def seconds_of(chunk: Chunk) -> float:
    return max(chunk.end_s - chunk.start_s - chunk.setup_s, 1e-9)


def on_a_cpu(chunk: Chunk) -> Chunk:
    """The chunk, for work that itself stands still while its thread waits for a core. A GPU would go on."""
    in_calls_share = seconds_of(chunk) / max(chunk.end_s - chunk.start_s, seconds_of(chunk))
    return chunk._replace(preempted_s=min(chunk.starved_s * in_calls_share, _MOST_PREEMPTED_SHARE * seconds_of(chunk)))


def _running_s(chunk: Chunk) -> float:
    """A busy host says nothing of how the calls differ."""
    return max(seconds_of(chunk) - chunk.preempted_s, 1e-9)


def pace_s(chunks: Sequence[Chunk]) -> float:
    return sum(map(_running_s, chunks)) / sum(chunk.calls for chunk in chunks)


class OneOffs:
    """Finds the one-off costs among the first chunks that a piece of work ever ran, warm-up included."""

    def __init__(self, is_cold: bool = False) -> None:
        """`is_cold` says that something else stood in for the warm-up, so that the very first call may hold some."""
        self.chunks: list[Chunk] = []
        self.compiled_s = -math.inf
        """When the last chunk ended in which torch.compile made a graph. Times alone cannot always show that."""
        self._is_cold = is_cold

    def add(self, chunk: Chunk, has_compiled: bool = False) -> None:
        if len(self.chunks) < FIRST_CHUNKS:
            self.chunks.append(chunk)
        if has_compiled:
            self.compiled_s = chunk.end_s

    def compiled_since(self, chunk: Chunk) -> bool:
        return self.compiled_s > chunk.start_s

    def is_ordinary(self, warm_up: Chunk, next_chunk: Chunk) -> bool:
        """Whether the warm-up was a call like those after it, and so may count as one of them."""
        warm_up_s = warm_up.end_s - warm_up.start_s
        call_s = next_chunk.call_s
        return warm_up in self.chunks and (warm_up_s < _BRIEF_S or abs(warm_up_s / call_s - 1) < _SAME_TIME_SHARE)

    def suspects(self, since_s: float) -> list[Chunk]:
        """The chunks among the first few calls that were far slower than the quickest. They may prove one-offs."""
        calls_before, found, slow_s = 0, [], _FAR_SLOWER * self.quickest_s
        for chunk in self.chunks:
            if calls_before < _FIRST_FEW_CALLS and chunk.start_s >= since_s and pace_s([chunk]) > slow_s:
                found.append(chunk)
            calls_before += chunk.calls
        return found

    @property
    def quickest_s(self) -> float:
        return min((pace_s([chunk]) for chunk in self.chunks), default=0.0)

    def place_on_a_cpu(self) -> None:
        """The warm-up ran before the device was known."""
        self.chunks = list(map(on_a_cpu, self.chunks))

    def steady_from(self, chunks: Sequence[Chunk]) -> int:
        """The index of the first of these chunks that comes after every one-off."""
        earlier = self._before(chunks)
        return max(0, self._steady_from([*earlier, *chunks]) - len(earlier))

    def uncertainty_share(self, used: Sequence[Chunk]) -> float:
        """The least half-width for a figure from so few chunks, given every call that was seen and is no one-off."""
        if len(used) >= _ENOUGH_CHUNKS:
            return 0.0
        seen = [*self._before(used), *used]
        seen = seen[min(self._steady_from(seen), len(seen) - len(used)) :]
        found = ratio(list(map(_running_s, seen)), [chunk.calls for chunk in seen], assumed_scatter=0)
        return (found.high - found.value) / pace_s(used)

    def one_off_s(self, used: Sequence[Chunk]) -> float:
        """How much longer than the steady pace the slow calls before these chunks took."""
        steady_s = pace_s(used)
        return sum(
            _running_s(chunk) - steady_s * chunk.calls
            for at, chunk in enumerate(self._before(used))
            if pace_s([chunk]) > steady_s * (_COLD_SLOWER if self._is_cold and not at else _SLOWER)
        )

    def _before(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        return [chunk for chunk in self.chunks if chunk.end_s <= chunks[0].start_s]

    def _steady_from(self, seen: Sequence[Chunk]) -> int:
        seconds, calls = list(map(_running_s, seen)), [chunk.calls for chunk in seen]
        all_s, all_calls = sum(seconds), sum(calls)
        for start in range(min(len(seen) - 1, FIRST_CHUNKS), 0, -1):
            calls_after = all_calls - sum(calls[:start])
            steady_s = (all_s - sum(seconds[:start])) / calls_after
            excess_s = seconds[start - 1] - steady_s * calls[start - 1]
            if start == 1 and self._is_cold:
                return int(seconds[0] / calls[0] > _COLD_SLOWER * max(pace_s([chunk]) for chunk in seen[1:]))
            if (
                calls_after >= _PROOF_MULTIPLE * (all_calls - calls_after)
                and seconds[start - 1] > _SLOWER * steady_s * calls[start - 1]
                and all(
                    excess_s > _DWARFING_MULTIPLE * (later_s - steady_s * count)
                    for later_s, count in zip(seconds[start:], calls[start:], strict=True)
                )
            ):
                return start
        return 0
