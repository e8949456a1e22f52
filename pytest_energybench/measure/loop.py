"""Calls the work in chunks. Each is waited for, so the launch queue never holds more than a moment's work."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

from pytest_energybench.estimation.observations import Chunk
from pytest_energybench.estimation.one_offs import OneOffs
from pytest_energybench.measure.lazy import Finisher, is_lazy
from pytest_energybench.measure.repeats import FirstCall
from pytest_energybench.measure.task import Work
from pytest_energybench.system import device
from pytest_energybench.system.clock import HOST_CLOCK, Clock
from pytest_energybench.system.torch_state import graphs_compiled

CHUNK_S = 0.04  # long enough that the wait's few microseconds vanish
_CHUNK_WITH_FOLLOWERS_S = 0.2  # and the same for two messages between ranks
_GROWTH = 8


class Loop:
    """Where the work has a cycle, each call that the loop counts is one whole cycle."""

    def __init__(self, work: Work, sync: Callable[[], object], max_s: float = 0, clock: Clock = HOST_CLOCK) -> None:
        self.work, self.sync, self.clock = work, sync, clock
        self.result: Any = None
        """What the last call returned."""
        self.call_s = 0.0
        self.calls_made = 0
        self.first_call: FirstCall | None = None
        self.one_offs = OneOffs(is_cold=work.warm_up is not None)
        self._counters = [count for count in work.units.values() if callable(count)]
        self._finish, self._may_be_lazy = Finisher(max_s), True
        self._calls = 1
        self._graphs = graphs_compiled()

    @classmethod
    def of(cls, work: Work, max_s: float, clock: Clock = HOST_CLOCK) -> Loop:
        """A loop that waits as the work says, or else for torch's GPUs."""
        return cls(work, work.sync or device.synchronize, max_s, clock)

    def keep_to_gpus_in_use(self) -> None:
        """Stop looking for torch's GPUs at each wait, which is too slow once calls are measured."""
        self.sync = self.work.sync or device.waiter_for_gpus_in_use()

    def warm_up(self) -> Chunk:
        if self.work.warm_up is None:
            before_s = self.clock.starved_s()
            chunk = self.run(self.work.cycle, self.work.setup is not None)._replace(calls=1)
            self.note(chunk._replace(starved_s=self.clock.starved_s() - before_s))
            self.first_call = self.first_call or FirstCall.of(self.call_s / self.work.cycle, self.result)
            return chunk
        start_s = self.clock.now_s()
        self._finish(self.work.warm_up())
        self.sync()
        self.call_s, self._graphs = self.clock.now_s() - start_s, graphs_compiled()
        return Chunk(start_s, start_s + self.call_s, 1)

    def sizes(self, max_s: float, chunk_s: float | None = None) -> Iterator[int]:
        """How many calls to make next: one chunk at least, and then as many as end within `max_s`.

        The time of what may be one-offs does not count, or they would use it up and be all that was measured.
        """
        began_s = self.clock.now_s()
        left_s, chunk_s = max_s, chunk_s or (_CHUNK_WITH_FOLLOWERS_S if self.work.followers else CHUNK_S)
        while True:
            yield self.calls_in(min(chunk_s, max_s / 4, left_s))
            suspects = self.one_offs.suspects(began_s)
            left_s = began_s + max_s + sum(chunk.end_s - chunk.start_s for chunk in suspects) - self.clock.now_s()
            is_last_a_suspect = suspects and suspects[-1] is self.one_offs.chunks[-1]
            if (self.one_offs.quickest_s if is_last_a_suspect else self.call_s) > left_s:
                return

    def calls_in(self, seconds: float) -> int:
        """How many calls take about that long. The number grows by steps, as the pace of a few calls says little."""
        return max(1, min(_GROWTH * self._calls, round(seconds / max(self.call_s, 1e-9))))

    def chunk(self, calls: int) -> Chunk:
        chunk = self.run(calls * self.work.cycle, self.work.setup is not None)._replace(calls=calls)
        self.note(chunk)
        return chunk

    def note(self, chunk: Chunk) -> None:
        self._calls, self.call_s = chunk.calls, chunk.call_s
        self.calls_made += chunk.calls
        graphs_before, self._graphs = self._graphs, graphs_compiled()
        self.one_offs.add(chunk, has_compiled=self._graphs != graphs_before)

    def run(self, calls: int, with_setup: bool) -> Chunk:
        """Make single calls, whatever the cycle, and wait for them."""
        call, finish = self.work.call, self._finish
        setup_s, totals, result = 0.0, [0.0] * len(self._counters), None
        self.result = None  # so that two large outputs are not held at once
        if followers := self.work.followers:
            followers.start(calls, with_setup)
        start_s = self.clock.now_s()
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
        launched_s = self.clock.now_s()
        self.sync()
        if followers:
            followers.wait()
        end_s = self.clock.now_s()
        self.result = result
        return Chunk(start_s, end_s, calls, setup_s, tuple(totals), queued_s=end_s - launched_s)

    def of_setups(self) -> Loop:
        """A loop of the setup alone."""
        followers = self.work.followers and self.work.followers.of_setups()
        return Loop(Work(self.set_up, cycle=self.work.cycle, followers=followers), self.sync, clock=self.clock)

    def set_up(self) -> float:
        """Run the setup, and return the seconds that it took."""
        start_s = self.clock.now_s()
        if self.work.setup:
            self.work.setup()
            self.sync()
        return self.clock.now_s() - start_s
