"""One test's turns with its base, in short blocks."""

from __future__ import annotations

import contextlib
import os

import psutil

from pytest_energybench import device
from pytest_energybench.against.follower import Follower
from pytest_energybench.against.messages import Conclude, Finished, Prepare, Ready, RunBlock, RunTest
from pytest_energybench.clock import now_s
from pytest_energybench.estimation.observations import Block, Measurement
from pytest_energybench.gate.comparability import obstacles
from pytest_energybench.gate.paired_change import PairedJudge
from pytest_energybench.measure.bench import Opening
from pytest_energybench.measure.pairing.alternation import alternate
from pytest_energybench.measure.pairing.looks import Look
from pytest_energybench.measure.pairing.side import Side
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.results.metrics import WHOLE
from pytest_energybench.results.record import Record

__tracebackhide__ = True

CROWDED = "the two sides could not be held at once"
_HAS_SETUP = "a GPU's sensor cannot tell a call from its setup"


class _BaseEndedError(Exception):
    """The base's test failed or skipped before its turns were over."""


class _HinderedError(Exception):
    """Says why the sides cannot take turns in blocks."""


class Turns:
    def __init__(self, base: Follower, test: RunTest, judge: PairedJudge, limits: Limits, began_s: float) -> None:
        """`began_s` is when this side's test began, which shows how long to wait for the base's."""
        self._base, self._test, self._judge, self._limits, self._began_s = base, test, judge, limits, began_s
        self._ready: Ready | None = None
        self._measurements: dict[str, Measurement] = {}
        self.looks: dict[str, Look] = {}
        """By part."""
        self.has_long_calls = False
        self.hindrance: str | None = None
        """Why the sides took no turns."""
        self.finished: Finished | None = None

    def take(self, opening: Opening) -> Measurement | None:
        """This side's measurement, or None if it must be measured alone."""
        if opening.part == WHOLE:
            self.give_up()  # the work turned out to run on another meter
            self.hindrance = self.finished = None
        elif not self._ready or opening.part not in self._ready.parts:
            return None
        try:
            return self._alternate(opening)
        except _HinderedError as error:
            self.hindrance = str(error)
        except Exception as error:
            if not isinstance(error, _BaseEndedError) and not device.is_out_of_memory(error):
                raise
            self.hindrance = CROWDED
        self.give_up()
        return None

    def conclude(self) -> None:
        """Give the base its figures, and wait for the end of its test."""
        if self._ready:
            self._end(Conclude(self._measurements))

    def give_up(self) -> None:
        self._measurements, self.looks = {}, {}
        if self._ready and self._base.pid:
            self._end(Conclude({}))
            self.finished = None
        self._ready = None

    def _alternate(self, opening: Opening) -> Measurement:
        part, sampler, loop = opening.part, opening.sampler, opening.loop
        if loop.work.setup and sampler.is_gpu:
            raise _HinderedError(_HAS_SETUP)
        plan = sampler.plan_blocks(loop, self._limits, opening.warm_up)  # first, as it may need the card idle
        if part == WHOLE:
            ready = self._ask(self._test._replace(meter=opening.blank.meter.model_dump_json()))
            assert isinstance(ready, Ready)
            self._ready = ready
            if hindrance := _hindrance(ready, opening, self._base.pid):
                raise _HinderedError(hindrance)
        self._ask(Prepare(part))

        def base_block(seconds: float, core: int | None) -> Block:
            block = self._ask(RunBlock(part, seconds, core), expected_s=max(seconds, loop.call_s))
            assert isinstance(block, Block)
            return block

        sides = [base_block, Side(loop, sampler).block]
        outcome = alternate(sampler, plan, sides, self._limits, lambda looks: self._judge.is_sure(part, *looks), True)
        theirs, ours = outcome.measurements
        if theirs.is_idle and not ours.is_idle:
            raise _HinderedError("the base left this GPU idle")
        self._measurements[part], self.looks[part] = theirs, outcome.looks[0]
        self.has_long_calls |= outcome.has_long_calls
        return ours

    def _ask(self, request: object, expected_s: float | None = None) -> object:
        answer = self._base.ask(request, expected_s or now_s() - self._began_s)
        if isinstance(answer, Finished):
            self._ready, self.finished = None, answer
            raise _BaseEndedError
        return answer

    def _end(self, request: Conclude) -> None:
        with contextlib.suppress(_BaseEndedError):
            self._ask(request)
            while True:  # a plugin runs the test again
                self._ask(Conclude({}))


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
