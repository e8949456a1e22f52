"""What the loop observes, and what a measurement gives back."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pytest_energybench.estimation.sampling_error import ratio
from pytest_energybench.meters.readings import Identity
from pytest_energybench.results.intervals import Interval

if TYPE_CHECKING:
    from pytest_energybench.estimation.energy_curve import EnergyCurve

TRACE_POINTS = 120
"""How many points of power over time a record keeps."""


class Chunk(NamedTuple):
    """Some calls, launched without a break and then waited for."""

    start_s: float
    end_s: float
    calls: int
    setup_s: float = 0.0
    units: tuple[float, ...] = ()
    """What the calls' results counted, for the units that are functions."""
    starved_s: float = 0.0
    """How long the launching thread was ready to run, and had no core."""
    lead_s: float = 0.0
    """How long after `start_s` the first call was made: the loop's own bookkeeping."""
    queued_s: float = 0.0
    """How long the device still took once the last call had returned."""
    preempted_s: float = 0.0
    """On a CPU: how long the work itself stood still, while other programs had its core."""

    @property
    def call_s(self) -> float:
        """The wall time of one call, with its setup and any waits."""
        return (self.end_s - self.start_s) / self.calls


class Block(NamedTuple):
    """One side's turn in a paired comparison."""

    chunks: list[Chunk]
    calls: int
    """Of the measured thing, which a CUDA graph or a cycle makes several of for each call that a chunk counts."""
    units: Mapping[str, float]
    """How many of each unit those calls did."""
    steady_from_s: float
    """The side's calls before this held one-off costs, as far as it knows by now."""
    joules: float = 0.0
    """On a CPU, whose meter each side reads itself."""
    reference_s: float = 0.0
    stack_depth: int = 0
    """In Python's frames, from which the side would call its work if left to itself."""
    background_share: float = 0.0
    """How many cores the side's other threads and processes kept busy since its last turn."""

    @property
    def start_s(self) -> float:
        return self.chunks[0].start_s

    @property
    def end_s(self) -> float:
        return self.chunks[-1].end_s


Round = Sequence[Block]
"""One block of each side, by the side's number and not in the order in which they ran."""


class Widening(enum.StrEnum):
    """Why an interval is wider than the scatter of its readings. The values are stored."""

    FEW_CALLS = "few-calls"
    HOST_STALLS = "host-stalls"
    STOLEN_TIME = "stolen-time"
    POWER_CAP = "power-cap"
    UNSETTLED = "unsettled"
    WANDERING = "wandering"
    SOURCES_DISAGREE = "sources-disagree"
    UNEVEN_SAMPLES = "uneven-samples"
    SETUP = "setup"
    RESOLUTION = "resolution"


@dataclasses.dataclass
class DeviceFigures:
    identity: Identity
    source: str
    energy_j: Interval
    """For one call."""
    power_w: Interval
    idle_w: Interval | None = None
    idle_by_temperature: list[tuple[float, float]] = dataclasses.field(default_factory=list)
    temperature_c: float | None = None
    sm_clock_mhz: float | None = None
    busy_share: float | None = None
    capped_share: float | None = None
    is_idle: bool = False
    """A GPU that showed no sign of the work."""
    reference_s: float | None = None
    threads_reference_s: float | None = None
    utilisation_is_fresh: bool = False
    """Whether the work lasted until its utilisation held nothing earlier."""
    widened_j: dict[str, float] = dataclasses.field(default_factory=dict)
    """By cause, what was added to the half-width of `energy_j`."""

    def widen(self, cause: Widening, to_hold_j: Interval) -> None:
        """Widen the energy's interval until it holds another, and note by how much. Nothing else may widen it."""
        before_j, self.energy_j = self.energy_j, self.energy_j.holding(to_hold_j)
        if added_j := self.energy_j.half_width - before_j.half_width:
            self.widened_j[cause.value] = self.widened_j.get(cause.value, 0.0) + added_j

    def allow_for(self, cause: Widening, error_share: float) -> None:
        """Widen the energy's interval for an error that is independent of those in it."""
        if (energy_j := self.energy_j).value:
            self.widen(cause, Interval.around(energy_j.value, math.hypot(energy_j.half_width_share, error_share)))


class Fault(NamedTuple):
    """Why the figures may be wrong, and the way out."""

    text: str
    may_pass: bool = False
    """Whether a later measurement may be free of it."""


@dataclasses.dataclass
class Measurement:
    devices: list[DeviceFigures]
    time_s: Interval
    chunks: list[Chunk]
    """Those that the figures come from."""
    trace: list[tuple[float, float]] = dataclasses.field(default_factory=list)
    """(time, watts), warm-up included."""
    faults: list[Fault] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    blind_spots: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    stopped_by: str = "precision"
    seconds: float = 0.0
    learning_s: float = 0.0
    """Spent on testing the sensors, which is done once a run."""
    one_off_s: float = 0.0
    curve: EnergyCurve | None = None
    """On GPUs. A CPU's meter is read by the work itself, through its tap."""

    @property
    def is_idle(self) -> bool:
        return all(device.is_idle for device in self.devices)

    @property
    def energy_j(self) -> Interval:
        return Interval.total(device.energy_j for device in self.devices)


def without_stalls(chunks: Sequence[Chunk]) -> list[Chunk]:
    """Each chunk, less the time that the GPU stood idle because the host was elsewhere.

    That is its lead, and the time by which it was slower than the quick ones as far as its thread was kept waiting.
    """
    chunks = [chunk._replace(start_s=chunk.start_s + chunk.lead_s, lead_s=0.0) for chunk in chunks]
    paces_s = sorted(chunk.call_s for chunk in chunks)
    pace_s = paces_s[len(paces_s) // 8]
    return [
        chunk._replace(end_s=max(chunk.end_s - chunk.starved_s, min(chunk.end_s, chunk.start_s + pace_s * chunk.calls)))
        for chunk in chunks
    ]


def mean_call_s(chunks: Sequence[Chunk]) -> float:
    return sum(chunk.end_s - chunk.start_s for chunk in chunks) / sum(chunk.calls for chunk in chunks)


def time_per_call(chunks: Sequence[Chunk], assumed_scatter: float) -> Interval:
    seconds = [chunk.end_s - chunk.start_s - chunk.setup_s for chunk in chunks]
    return ratio(seconds, [chunk.calls for chunk in chunks], assumed_scatter)
