"""Both ends of the turns of a test in another process: how the head asks for them, and how that process serves them."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Collection, Mapping
from typing import NoReturn

from pytest_energybench.estimation.observations import Block, Measurement
from pytest_energybench.gate.comparability import obstacles
from pytest_energybench.gate.expectation import Expectation
from pytest_energybench.measure import tracers
from pytest_energybench.measure.bench import Bench
from pytest_energybench.measure.record_builder import Measured
from pytest_energybench.measure.task import Task
from pytest_energybench.measure.turns.interleaving import CROWDED, HAS_SETUP, FallbackError
from pytest_energybench.measure.turns.side import Guest, Turn
from pytest_energybench.paired.messages import Conclude, FindOtherGpus, Finished, Prepare, Ready, RunBlock, RunTest
from pytest_energybench.paired.side_process import SideLostError, SideProcess
from pytest_energybench.results.record import MeterInfo, Record
from pytest_energybench.system import garbage
from pytest_energybench.system.clock import now_s
from pytest_energybench.system.processes import is_in_family_of

__tracebackhide__ = True

SIZED_BY_FREE_MEMORY = "a server or an engine may size itself by the memory that is free"


class RemoteSide:
    """In the head: a test that runs in another process, and waits in its measurement to be given turns."""

    def __init__(
        self,
        process: SideProcess,
        test: RunTest,
        began_s: float,
        *,
        heads_server_pid: int | None = None,
        fills_the_card: bool = False,
        is_frozen_between: bool = False,
    ) -> None:
        """`began_s` is when the head's test began, which shows how long to wait for this one."""
        self._process, self._test, self._began_s = process, test, began_s
        self._heads_server_pid, self._fills_the_card = heads_server_pid, fills_the_card
        self._is_frozen_between, self._is_waiting = is_frozen_between, False
        self.finished: Finished | None = None
        self.lost: str | None = None
        """How its process crashed or hung, if it did."""

    @property
    def record(self) -> Record | None:
        """The test's record, once it has been given its figures and has passed."""
        return Record.model_validate_json(self.finished.record) if self.finished and self.finished.record else None

    def warm_up(self, header: Record) -> Collection[str]:
        self.finished = None
        if self._fills_the_card and header.meter.is_gpu:
            raise FallbackError(SIZED_BY_FREE_MEMORY)
        ready = self._ask(self._test._replace(meter=header.meter.model_dump_json()))
        assert isinstance(ready, Ready)
        self._is_waiting = True
        if ready.runs_elsewhere or obstacles(Record.model_validate_json(ready.header), header):
            raise FallbackError("the base's work runs on another device, or is other work")
        if ready.has_setup and header.meter.is_gpu:
            raise FallbackError(HAS_SETUP)
        if ready.server_pid and ready.server_pid == self._heads_server_pid and self._is_a_sides_own(ready.server_pid):
            raise FallbackError(CROWDED)  # one side's server has the port, and answers for both
        return ready.parts

    def blocks_of(self, part: str, call_s: float) -> Callable[[Turn], Block]:
        def block(turn: Turn) -> Block:
            answer = self._ask(RunBlock(part, turn), expected_s=max(turn.seconds, call_s))
            assert isinstance(answer, Block)
            return answer

        self._ask(Prepare(part))
        return block

    def wakes_other_gpus(self) -> bool:
        return bool(self._ask(FindOtherGpus()))

    def conclude(self, measurements: Mapping[str, Measurement]) -> None:
        """Give the test its figures, and wait for its end."""
        with contextlib.suppress(FallbackError):
            while self._is_waiting:  # more than once if a plugin runs the test again
                self._ask(Conclude(measurements))
                measurements = {}

    def give_up(self) -> None:
        if self._is_waiting and self._process.pid:
            self.conclude({})
            self.finished = None
        self._is_waiting = False

    def _ask(self, request: object, expected_s: float | None = None) -> object:
        """The answer. A test that ends or is lost before its turns are over is taken to have lacked room."""
        try:
            answer = None if self.lost else self._process.ask(request, expected_s or now_s() - self._began_s)
        except SideLostError as error:
            answer, self.lost = None, str(error)
        if answer is None or isinstance(answer, Finished):
            self._is_waiting, self.finished = False, answer
            raise FallbackError(CROWDED)
        if self._is_frozen_between:
            self._process.freeze(has_new_processes=not isinstance(request, RunBlock))
        return answer

    def _is_a_sides_own(self, pid: int) -> bool:
        return is_in_family_of(pid, (os.getpid(), self._process.pid))


class ServedTurns:
    """In a side's process: the measurer of a test whose blocks the head asks for, and whose figures it sends."""

    takes_turns = True

    def __init__(
        self,
        expected: Expectation,
        bench: Bench,
        meter: MeterInfo,
        exchange: Callable[[object], object],
        give_up: Callable[[], NoReturn],
    ) -> None:
        """`exchange` sends an answer and returns the next request. `give_up` ends a test whose turns are off."""
        self.expected, self.bench, self._meter = expected, bench, meter
        self._exchange, self._give_up = exchange, give_up
        self.result: object = None

    def measure(self, task: Task) -> Measured:
        guest = Guest(task, self._meter, self.bench.meters, self.bench.limits)
        answer: object
        answer = ready = Ready(
            json.dumps(guest.header.to_json()),
            guest.placement.runs_beyond(self._meter),
            task.work.setup is not None,
            list(task.parts),
            guest.placement.site.server_pid,
        )
        with tracers.paused(), garbage.old_objects_set_aside():
            while not isinstance(request := self._exchange(answer), Conclude):
                if isinstance(request, Prepare):
                    guest.prepare(request.part)
                    answer = ready
                elif isinstance(request, RunBlock):
                    answer = guest.block(*request)
                else:
                    answer = guest.placement.wakes_watched_gpus()
        if not request.measurements:
            self._give_up()
        self.result = guest.result
        return guest.measured(request.measurements)

    def settle(self, record: Record, faults_may_pass: bool) -> Record:
        """Let the record stand. For more turns, the head runs the test again."""
        return record
