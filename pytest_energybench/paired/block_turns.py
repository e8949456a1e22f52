"""One test's turns in short blocks: the leader's with the base, or those of two followers with each other."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import statistics
from collections.abc import Iterator, Sequence

import psutil

from pytest_energybench import device
from pytest_energybench.clock import now_s
from pytest_energybench.estimation.observations import Block, Measurement
from pytest_energybench.gate.comparability import obstacles
from pytest_energybench.measure.bench import Bench, Opening
from pytest_energybench.measure.pairing.blocks import Outcome, RunBlock, alternate
from pytest_energybench.measure.pairing.side import Side, Turn
from pytest_energybench.measure.pairing.turns import Look
from pytest_energybench.measure.sampler import BlockPlan
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.paired import messages
from pytest_energybench.paired.follower import Follower
from pytest_energybench.paired.judge import PairedJudge
from pytest_energybench.paired.messages import Conclude, FindOtherGpus, Finished, Prepare, Ready, RunTest
from pytest_energybench.results.metrics import WHOLE
from pytest_energybench.results.record import Pairing, Record

__tracebackhide__ = True

# Why the sides took no turns in blocks.
CROWDED = "the two sides could not be held at once"
SIZED_BY_FREE_MEMORY = "a server or an engine may size itself by the memory that is free"
BACKGROUND = "a side goes on working between its turns"
_HAS_SETUP = "a GPU's sensor cannot tell a call from its setup"
_OTHER_GPUS = "the sides use other GPUs"

# Of one core, between a side's turns. To keep a GPU busy takes a thread only some microseconds for each launch.
_CPU_BACKGROUND_SHARE, _GPU_BACKGROUND_SHARE = 0.05, 0.003
_RESTS_TO_JUDGE = 5


class _EndedError(Exception):
    """A follower's test failed or skipped before its turns were over."""


class _HinderedError(Exception):
    """Says why the sides cannot take turns in blocks."""


class FollowedTest:
    """A test that runs in a follower, and waits in its measurement to be given turns."""

    def __init__(self, follower: Follower, test: RunTest, began_s: float, is_frozen_between: bool = False) -> None:
        """`began_s` is when the leader's test began, which shows how long to wait for this one."""
        self.follower, self._test, self._began_s, self._is_frozen_between = follower, test, began_s, is_frozen_between
        self.ready: Ready | None = None
        self.finished: Finished | None = None
        self.measurements: dict[str, Measurement] = {}

    def open(self, opening: Opening) -> Ready:
        ready = self._ask(self._test._replace(meter=opening.blank.meter.model_dump_json()))
        assert isinstance(ready, Ready)
        self.ready, self.finished = ready, None
        return ready

    def prepared_for(self, opening: Opening) -> RunBlock:
        def block(turn: Turn) -> Block:
            answer = self._ask(messages.RunBlock(opening.part, turn), expected_s=max(turn.seconds, opening.loop.call_s))
            assert isinstance(answer, Block)
            return answer

        self._ask(Prepare(opening.part))
        return block

    def wakes_other_gpus(self) -> bool:
        return bool(self._ask(FindOtherGpus()))

    def conclude(self) -> None:
        """Give the test its figures, and wait for its end."""
        request = Conclude(self.measurements)
        with contextlib.suppress(_EndedError):
            while self.ready:  # more than once if a plugin runs the test again
                self._ask(request)
                request = Conclude({})

    def give_up(self) -> None:
        self.measurements = {}
        if self.ready and self.follower.pid:
            self.conclude()
            self.finished = None
        self.ready = None

    def _ask(self, request: object, expected_s: float | None = None) -> object:
        answer = self.follower.ask(request, expected_s or now_s() - self._began_s)
        if isinstance(answer, Finished):
            self.ready, self.finished = None, answer
            raise _EndedError
        if self._is_frozen_between:
            self.follower.freeze(has_new_processes=not isinstance(request, messages.RunBlock))
        return answer


@dataclasses.dataclass
class BlockTurns:
    """Takes the turns of each part of one test, and holds what they showed."""

    judge: PairedJudge
    limits: Limits
    base: FollowedTest
    looks: dict[str, Look] = dataclasses.field(default_factory=dict)
    """By part."""
    has_long_calls: bool = False
    host_share: float = 0.0
    hindrance: str | None = None
    """Why the sides took no turns."""

    @property
    def pairing(self) -> Pairing:
        return Pairing(turns="calls" if self.has_long_calls else "blocks", rounds=self.looks[WHOLE].rounds)

    def with_the_leader(self, opening: Opening) -> Measurement | None:
        """Take turns with this process's work. Returns its measurement, or None if it must be measured alone."""
        base, (part, sampler, loop, warm_up, _) = self.base, opening
        if part == WHOLE:
            self.give_up()  # the work turned out to run on another meter
            self.hindrance = base.finished = None
        elif not base.ready or part not in base.ready.parts:
            return None
        with self._unless_hindered():
            if loop.work.setup and sampler.is_gpu:
                raise _HinderedError(_HAS_SETUP)
            plan = sampler.plan_blocks(loop, self.limits, warm_up)  # first, as it may need the card idle
            if part == WHOLE and (hindrance := _hindrance(base.open(opening), opening, base.follower.pid)):
                raise _HinderedError(hindrance)
            most_share = _GPU_BACKGROUND_SHARE if sampler.is_gpu else _CPU_BACKGROUND_SHARE
            sides = [_Watched(one, most_share) for one in (base.prepared_for(opening), Side(loop, sampler).block)]
            theirs, ours = self._alternate(opening, plan, sides).measurements
            for side in sides:
                side.require_rest()
            if not ours.is_idle and (_used(theirs) != _used(ours) or (sampler.is_gpu and base.wakes_other_gpus())):
                raise _HinderedError(_OTHER_GPUS)
            base.measurements[part] = theirs
            return ours
        return None

    def with_a_follower(self, change: FollowedTest, bench: Bench) -> None:
        """Have the base take turns with another follower, on the bench's meter."""
        tests, parts = (self.base, change), [WHOLE]
        try:
            with self._unless_hindered():
                for part in parts:
                    with bench.reopened(part) as opening:
                        if part == WHOLE:
                            theirs, ours = (test.open(opening) for test in tests)
                            if hindrance := _hindrance(theirs, opening, None) or _hindrance(ours, opening, None):
                                raise _HinderedError(hindrance)
                            parts += [name for name in ours.parts if name in theirs.parts]
                        plan = opening.sampler.plan_blocks(opening.loop, self.limits, None)
                        outcome = self._alternate(opening, plan, [test.prepared_for(opening) for test in tests])
                    self.base.measurements[part], change.measurements[part] = outcome.measurements
                    if _used(self.base.measurements[part]) != _used(change.measurements[part]):
                        raise _HinderedError(_OTHER_GPUS)
                for test in tests:
                    test.conclude()
        finally:
            for test in tests:
                test.give_up()

    def give_up(self) -> None:
        self.looks = {}
        self.base.give_up()

    def _alternate(self, opening: Opening, plan: BlockPlan, sides: Sequence[RunBlock]) -> Outcome:
        is_sure = functools.partial(self.judge.is_sure, opening.part)
        outcome = alternate(opening.sampler, plan, sides, self.limits, lambda looks: is_sure(*looks), apart=True)
        self.looks[opening.part] = outcome.looks[0]
        self.has_long_calls |= outcome.has_long_calls
        self.host_share = max(self.host_share, outcome.host_share)
        return outcome

    @contextlib.contextmanager
    def _unless_hindered(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, _HinderedError | _EndedError) and not device.is_out_of_memory(error):
                raise
            self.hindrance = str(error) if isinstance(error, _HinderedError) else CROWDED
            self.give_up()


class _Watched:
    """Runs a side's blocks, and calls the turns off if it works between them, for which the other side would pay."""

    def __init__(self, block: RunBlock, most_share: float) -> None:
        self._block, self._most_share = block, most_share
        self._background_shares: list[float] = []

    def __call__(self, turn: Turn) -> Block:
        block = self._block(turn)
        self._background_shares.append(block.background_share)
        if len(self._background_shares) == 1 + _RESTS_TO_JUDGE:
            self.require_rest()
        return block

    def require_rest(self) -> None:
        if statistics.median_low(self._background_shares[1:] or [0]) > self._most_share:
            raise _HinderedError(BACKGROUND)


def _used(measurement: Measurement) -> list[bool]:
    return [not one.is_idle for one in measurement.devices]


def _hindrance(ready: Ready, opening: Opening, base_pid: int | None) -> str | None:
    if ready.runs_elsewhere or obstacles(Record.model_validate_json(ready.blank), opening.blank):
        return "the base's work runs on another device, or is other work"
    if ready.has_setup and opening.sampler.is_gpu:
        return _HAS_SETUP
    site = opening.loop.work.site
    if site and site.server_pid and site.server_pid == ready.server_pid:
        with contextlib.suppress(psutil.Error):
            family = {site.server_pid, *(one.pid for one in psutil.Process(site.server_pid).parents())}
            if family & {os.getpid(), base_pid}:  # one side's server has the port, and answers for both
                return CROWDED
    return None
