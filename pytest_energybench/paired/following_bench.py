"""One test's measurement in a follower: it runs blocks of calls when the leader asks, and judges nothing."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import NoReturn

from pytest_energybench import garbage
from pytest_energybench.gate.evidence import Evidence
from pytest_energybench.gate.expectation import Expectation
from pytest_energybench.gate.gated_bench import GatedBench
from pytest_energybench.measure import tracers
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.pairing.rival import Rival
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.task import Task
from pytest_energybench.meters.lock import SensorLocks
from pytest_energybench.paired.messages import Conclude, Prepare, Ready, RunBlock
from pytest_energybench.results.record import MeterInfo, Record


class FollowingBench(GatedBench):
    def __init__(
        self,
        expected: Expectation,
        meters: MeterPool,
        locks: SensorLocks,
        limits: Limits,
        meter: MeterInfo | None,
        exchange: Callable[[object], object],
        give_up: Callable[[], NoReturn],
    ) -> None:
        """With a `meter` it takes turns on the leader's.

        `exchange` sends an answer and returns the next request. `give_up` ends a test whose turns were called off.
        """
        super().__init__(expected, meters, locks, limits)
        self._meter, self._exchange, self.takes_turns = meter, exchange, meter is not None
        self._give_up = give_up

    def gather_evidence(self, record: Record) -> Evidence | None:
        return None

    def _measure(self, task: Task) -> object:
        if (meter := self._meter) is None:
            return super()._measure(task)
        rival = Rival(task, self.meters, self.bench.limits)
        answer: object
        answer = ready = Ready(
            json.dumps(rival.blank(meter).to_json()),
            rival.runs_elsewhere(meter),
            task.work.setup is not None,
            list(task.parts),
            rival.site.server_pid,
        )
        with tracers.paused(), garbage.old_objects_set_aside():
            while not isinstance(request := self._exchange(answer), Conclude):
                if isinstance(request, Prepare):
                    rival.prepare(request.part, meter.is_gpu)
                    answer = ready
                else:
                    answer = rival.block(*request) if isinstance(request, RunBlock) else rival.wakes_other_gpus()
        if not request.measurements:
            self._give_up()
        self.record = self.expected.labelled(rival.record(meter, request.measurements))
        return rival.result
