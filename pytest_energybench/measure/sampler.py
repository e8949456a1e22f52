"""The protocol of a sampler, which takes measurements with one meter."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from pytest_energybench.estimation.differences import RoundEnergies
from pytest_energybench.estimation.observations import Chunk, Measurement, Round
from pytest_energybench.measure.loop import Loop
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.meters.readings import Identity


class BlockPlan(NamedTuple):
    """How work should take turns on a meter."""

    block_s: float
    growth_share: float
    """A block lasts at least this share of the time so far, which bounds their number in a long run."""
    warm_up_s: float
    least_s: float
    """Of rounds that count, before the first check."""
    precision_share: float
    least_rounds: int = 4
    """Before the first check, unless they are long or hold twice as many chunks."""
    aliasing_s: float = 0.0
    """The cycle that pauses between rounds must walk the calls through, if the sensor misses part of the time."""


class Cycle(NamedTuple):
    """The meter's pace swings in a cycle, so that only blocks of this length can be compared."""

    seconds: float


class Sampler(Protocol):
    kind: str
    is_gpu: bool
    identities: Sequence[Identity]

    def begin(self, sources: Mapping[str, str]) -> None:
        """Work is about to start. `sources` names, by UUID, the source to read if it can be trusted."""

    def measure(self, loop: Loop, limits: Limits, warm_up: Chunk | None) -> Measurement:
        """Repeat the work. `warm_up` is the call that has been made since `begin`, if any."""

    def wait_until_undisturbed(self, most_s: float) -> bool:
        """Wait for other work and any throttling to end, and say whether they did."""

    def open_window(self) -> None: ...

    def close_window(self, chunk: Chunk) -> Measurement: ...

    def plan_blocks(self, loop: Loop, limits: Limits, warm_up: Chunk | None) -> BlockPlan:
        """Get ready for work that takes turns with this loop's."""

    def block_energies(
        self, rounds: Sequence[Round], cycle_s: float, is_last: bool
    ) -> Callable[[], RoundEnergies | Cycle | None]:
        """Start to find what each block spent. The result waits for that, and gives None if it is too early to say.

        `cycle_s` is that which each block spans. While it is 0, any estimate but the last may give a Cycle to span.
        """

    def close_blocks(self, energies: RoundEnergies, chunks: Sequence[Chunk]) -> tuple[RoundEnergies, list[Measurement]]:
        """The final energies, and each side's measurement. `chunks` are all that ran, warm-up included."""

    def end(self) -> None:
        """Stop reading, after a measurement or in place of one."""
