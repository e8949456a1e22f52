"""One task's turns with other sides, part by part, and what to do when they cannot take any."""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from pytest_energybench.estimation.observations import Block, Chunk, Measurement
from pytest_energybench.measure.loop import Loop
from pytest_energybench.measure.sampler import BlockPlan, Sampler
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.turns.blocks import Outcome, RunBlock, alternate
from pytest_energybench.measure.turns.changes import ChangeRule, InterimCheck
from pytest_energybench.measure.turns.heats import MOST_WITHOUT_HEATS, after_heats
from pytest_energybench.measure.turns.side import Side, Turn
from pytest_energybench.results.metrics import WHOLE
from pytest_energybench.results.record import Record
from pytest_energybench.system import device

__tracebackhide__ = True

# Why the sides took no turns.
CROWDED = "the two sides could not be held at once"
BACKGROUND = "a side goes on working between its turns"
HAS_SETUP = "a GPU's sensor cannot tell a call from its setup"
_OTHER_GPUS = "the sides use other GPUs"

# Of one core, between a side's turns. To keep a GPU busy takes a thread only some microseconds for each launch.
_CPU_BACKGROUND_SHARE, _GPU_BACKGROUND_SHARE = 0.05, 0.003
_RESTS_TO_JUDGE = 5


class FallbackError(Exception):
    """Says why the sides cannot take turns."""


class WarmedUp(NamedTuple):
    """The whole of a task, or one part of it, about to be measured."""

    part: str
    sampler: Sampler
    loop: Loop
    warm_up: Chunk | None
    header: Record


class OtherSide(Protocol):
    """Work that takes turns on a task's meter: a candidate in this process, or a test in another.

    Any of its methods but `give_up` may raise FallbackError.
    """

    def warm_up(self, header: Record) -> Collection[str]:
        """Get ready for turns with the task of this header. Returns the names of its own parts."""

    def blocks_of(self, part: str, call_s: float) -> RunBlock:
        """What runs its turns at that part, of which the task's own calls take `call_s`."""

    def wakes_other_gpus(self) -> bool: ...

    def give_up(self) -> None:
        """Let go of the work, as it will have no figures."""


class Turns(NamedTuple):
    """What the turns showed."""

    outcomes: Mapping[str, Outcome]
    """By part. Empty if there were none."""
    fallback_reason: str | None = None

    def checks_of(self, side: int) -> dict[str, InterimCheck]:
        """By part, the last check of that side against the first."""
        return {part: outcome.checks[side - 1] for part, outcome in self.outcomes.items()}

    def measurements_of(self, side: int) -> dict[str, Measurement]:
        return {part: outcome.measurements[side] for part, outcome in self.outcomes.items()}


@dataclasses.dataclass
class Interleaving:
    """The sides that a task is to take turns with, and when they may stop."""

    others: Sequence[OtherSide]
    rule: ChangeRule
    are_apart: bool
    """Whether the others are in processes of their own. The task is then the last side, and otherwise the first."""
    turns: Turns = dataclasses.field(default=Turns({}), init=False)
    _shared_parts: set[str] = dataclasses.field(default_factory=set, init=False)

    def with_the_others(self, work: WarmedUp, limits: Limits) -> Measurement | None:
        """Take the turns of one part. Returns the task's own measurement, or None if it must be measured alone."""
        sampler, loop = work.sampler, work.loop
        if not self._begins(work.part):
            return None
        if not self.are_apart:
            plan, others = self._prepared(work, limits)
            own = Side(loop, sampler, shares_its_process=True).block
            return self._alternate(work, plan, [own, *others], limits).measurements[0]
        with self._or_falling_back():
            if loop.work.setup and sampler.is_gpu:
                raise FallbackError(HAS_SETUP)
            plan, others = self._prepared(work, limits)
            most_share = _GPU_BACKGROUND_SHARE if sampler.is_gpu else _CPU_BACKGROUND_SHARE
            sides = [_Watched(one, most_share) for one in (*others, Side(loop, sampler).block)]
            measurements = self._alternate(work, plan, sides, limits).measurements
            for side in sides:
                side.require_rest()
            if not measurements[-1].is_idle:
                _require_the_same_gpus(measurements)
                if sampler.is_gpu and any(other.wakes_other_gpus() for other in self.others):
                    raise FallbackError(_OTHER_GPUS)
            return measurements[-1]
        return None

    def among_the_others(self, work: WarmedUp, limits: Limits) -> None:
        """Take the turns of one part, with the task as no side."""
        if self._begins(work.part):
            with self._or_falling_back():
                _require_the_same_gpus(self._alternate(work, *self._prepared(work, limits), limits).measurements)

    def _begins(self, part: str) -> bool:
        """Whether that part takes turns. The whole starts afresh, as it is taken again on another meter."""
        if part == WHOLE:
            self._give_up(None)
        return part == WHOLE or part in self._shared_parts

    def _prepared(self, work: WarmedUp, limits: Limits) -> tuple[BlockPlan, list[RunBlock]]:
        plan = work.sampler.plan_blocks(work.loop, limits, work.warm_up)  # first, as it may need the card idle
        if work.part == WHOLE:
            self._shared_parts = set.intersection(*(set(other.warm_up(work.header)) for other in self.others))
        return plan, [other.blocks_of(work.part, work.loop.call_s) for other in self.others]

    def _alternate(self, work: WarmedUp, plan: BlockPlan, sides: Sequence[RunBlock], limits: Limits) -> Outcome:
        rule = dataclasses.replace(self.rule, part=work.part)
        # A threshold asks about each side, and so none is dropped.
        if len(sides) > MOST_WITHOUT_HEATS and not rule.thresholds:
            outcome = after_heats(work.sampler, plan, sides, limits, rule, work.loop.clock)
        else:
            outcome = alternate(work.sampler, plan, sides, limits, rule, self.are_apart, work.loop.clock)
        self.turns = Turns({**self.turns.outcomes, work.part: outcome})
        return outcome

    @contextlib.contextmanager
    def _or_falling_back(self) -> Iterator[None]:
        try:
            yield
        except FallbackError as error:
            self._give_up(str(error))
        except Exception as error:
            if not device.is_out_of_memory(error):
                raise
            self._give_up(CROWDED)

    def _give_up(self, reason: str | None) -> None:
        self.turns, self._shared_parts = Turns({}, reason), set()
        for other in self.others:
            other.give_up()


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
            raise FallbackError(BACKGROUND)


def _require_the_same_gpus(measurements: Sequence[Measurement]) -> None:
    if len({tuple(device.is_idle for device in one.devices) for one in measurements}) > 1:
        raise FallbackError(_OTHER_GPUS)
