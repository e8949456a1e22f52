"""Calls the work in chunks. Each is waited for, so the launch queue never holds more than a moment's work."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

from pytest_energybench.clock import now_s
from pytest_energybench.estimation.observations import Chunk
from pytest_energybench.estimation.one_offs import FirstCalls, pace_s
from pytest_energybench.measure.lazy import Finisher, is_lazy
from pytest_energybench.measure.repeats import FirstCall
from pytest_energybench.measure.work import Work
from pytest_energybench.meters.cpu import starved_s
from pytest_energybench.torch_state import graphs_compiled

CHUNK_S = 0.04  # long enough that the wait's few microseconds vanish
_GROWTH = 8
_FIRST_FEW_CALLS, _FAR_SLOWER = 12, 3


class Loop:
    """Where the work has a cycle, each call that the loop counts is one whole cycle."""

    def __init__(self, work: Work, sync: Callable[[], object], max_s: float = 0) -> None:
        self.work, self.sync = work, sync
        self.result: Any = None
        """What the last call returned."""
        self.call_s = 0.0
        self.calls_made = 0
        self.first_call: FirstCall | None = None
        self.first_calls = FirstCalls(is_cold=work.warm_up is not None)
        self._counters = [count for count in work.units.values() if callable(count)]
        self._finish, self._may_be_lazy = Finisher(max_s), True
        self._calls = 1
        self._graphs, self.compiled_s = graphs_compiled(), -math.inf

    def warm_up(self) -> Chunk:
        if self.work.warm_up is None:
            before_s = starved_s()
            chunk = self.run(self.work.cycle, self.work.setup is not None)._replace(calls=1)
            self.note(chunk._replace(starved_s=starved_s() - before_s))
            self.first_call = self.first_call or FirstCall.of(self.call_s / self.work.cycle, self.result)
            return chunk
        start_s = now_s()
        self._finish(self.work.warm_up())
        self.sync()
        self.call_s, self._graphs = now_s() - start_s, graphs_compiled()
        return Chunk(start_s, start_s + self.call_s, 1)

    def sizes(self, max_s: float, chunk_s: float = CHUNK_S) -> Iterator[int]:
        """How many calls to make next: one chunk at least, and then as many as end within `max_s`.

        The time of what may be one-offs does not count, or they would use it up and be all that was measured.
        """
        began_s = now_s()
        left_s = max_s
        while True:
            yield self.calls_in(min(chunk_s, max_s / 4, left_s))
            suspects, quickest_s = self._suspects(began_s)
            left_s = began_s + max_s + sum(chunk.end_s - chunk.start_s for chunk in suspects) - now_s()
            if (quickest_s if suspects and suspects[-1] is self.first_calls.chunks[-1] else self.call_s) > left_s:
                return

    def calls_in(self, seconds: float) -> int:
        """How many calls take about that long. The number grows by steps, as the pace of a few calls says little."""
        return max(1, min(_GROWTH * self._calls, round(seconds / max(self.call_s, 1e-9))))

    def chunk(self, calls: int) -> Chunk:
        chunk = self.run(calls * self.work.cycle, self.work.setup is not None)._replace(calls=calls)
        self.note(chunk)
        return chunk

    def note(self, chunk: Chunk) -> None:
        self._calls, self.call_s = chunk.calls, (chunk.end_s - chunk.start_s) / chunk.calls
        self.calls_made += chunk.calls
        self.first_calls.add(chunk)
        if self._graphs != (graphs := graphs_compiled()):
            self._graphs, self.compiled_s = graphs, chunk.end_s

    def compiled_since(self, chunk: Chunk) -> bool:
        """Whether torch.compile made a graph in this chunk or a later one. Times alone cannot always show it."""
        return self.compiled_s > chunk.start_s

    def run(self, calls: int, with_setup: bool) -> Chunk:
        """Make single calls, whatever the cycle, and wait for them."""
        call, finish = self.work.call, self._finish
        setup_s, totals, result = 0.0, [0.0] * len(self._counters), None
        self.result = None  # so that two large outputs are not held at once
        start_s = now_s()
        if with_setup or totals or self._may_be_lazy:
            self._may_be_lazy = False
            for _ in repeat(None, calls):
                if with_setup:
                    setup_s += self.set_up()
                if is_lazy(result := call()):
                    result, self._may_be_lazy = finish(result), True
                if with_setup:
                    self.sync()
                for place, count in enumerate(self._counters):
                    totals[place] += float(count(result))
        else:
            for _ in repeat(None, calls):
                result = call()
            self._may_be_lazy, result = is_lazy(result), finish(result)
        launched_s = now_s()
        self.sync()
        end_s = now_s()
        self.result = result
        return Chunk(start_s, end_s, calls, setup_s, tuple(totals), queued_s=end_s - launched_s)

    def set_up(self) -> float:
        """Run the setup, and return the seconds that it took."""
        start_s = now_s()
        if self.work.setup:
            self.work.setup()
            self.sync()
        return now_s() - start_s

    def _suspects(self, since_s: float) -> tuple[list[Chunk], float]:
        """The chunks among the first few calls that were far slower than the quickest, and that quickest pace."""
        chunks, calls_before, found = self.first_calls.chunks, 0, []
        quickest_s = min((pace_s([chunk]) for chunk in chunks), default=0.0)
        for chunk in chunks:
            if (
                calls_before < _FIRST_FEW_CALLS
                and chunk.start_s >= since_s
                and pace_s([chunk]) > _FAR_SLOWER * quickest_s
            ):
                found.append(chunk)
            calls_before += chunk.calls
        return found, quickest_s
