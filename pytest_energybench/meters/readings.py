"""What a GPU's sensors said and when, on the clock that every process of a host shares."""

from __future__ import annotations

import dataclasses
import enum
from typing import NamedTuple

CPU_METERS = ("rapl", "estimate")
STATUS_INTERVAL_S = 0.1


class SourceKind(enum.StrEnum):
    """What a source gives. They stand in the order of preference, where all pass their tests."""

    SAMPLES = "samples"
    """Watts that the driver has sampled and stamped itself."""
    COUNTER = "counter"
    """Joules so far."""
    POWER = "power"
    """Watts just now."""


class Source(NamedTuple):
    """What a back end states of one source. Each card's own period and window are then found by test."""

    name: str
    kind: SourceKind
    period_s: float
    """Between its updates, on most cards."""
    lag_s: float
    """The most that a reading is known to trail the work by."""
    window_s: float = 0.0
    """How long it may average over, where that is longer than its period."""


@dataclasses.dataclass(frozen=True)
class Datasheet:
    """What a back end states of its cards' sensors. A card may lack any of the sources."""

    sources: tuple[Source, ...]
    utilisation_period_s: float
    """Utilisation is the mean of the last whole period, of up to this long."""
    utilisation_lag_s: float
    """How old the work in a utilisation reading can be."""

    def __getitem__(self, name: str) -> Source:
        return {source.name: source for source in self.sources}[name]

    def of_kind(self, kind: SourceKind) -> list[str]:
        """The names of such sources, the promptest first."""
        return [source.name for source in self.sources if source.kind == kind]

    @property
    def longest_period_s(self) -> float:
        return max(source.period_s for source in self.sources)


RING, COUNTER, INSTANT, USAGE = "ring", "counter", "instant", "usage"
NVML_DATASHEET = Datasheet(
    (
        Source(RING, SourceKind.SAMPLES, period_s=0.02, lag_s=0.03),
        Source(COUNTER, SourceKind.COUNTER, period_s=0.1, lag_s=0.03),
        Source(INSTANT, SourceKind.POWER, period_s=0.1, lag_s=0.03),
        Source(USAGE, SourceKind.POWER, period_s=0.1, lag_s=0.03, window_s=1.0),  # on older drivers
    ),
    utilisation_period_s=1.0,
    utilisation_lag_s=2.1,
)
"""Here, and not in `nvml.py`, since a recording that holds no datasheet is of NVML."""


class ClockEvent(enum.IntFlag):
    """Why a GPU's clock is below its maximum. The values are stored in recordings."""

    IDLE = 0x1
    POWER_CAP = 0x4
    HARDWARE_SLOWDOWN = 0x8
    SOFTWARE_THERMAL = 0x20
    HARDWARE_THERMAL = 0x40
    POWER_BRAKE = 0x80


class Update(NamedTuple):
    """A new value, in joules for the counter and otherwise in watts. It appeared between the two times."""

    after_s: float
    seen_s: float
    value: float


class Status(NamedTuple):
    """A GPU's state at one moment. Each field is None where the card does not report it."""

    at_s: float
    temperature_c: float | None = None
    sm_clock_mhz: float | None = None
    clock_events: int | None = None
    busy_share: float | None = None
    pids: tuple[int, ...] | None = None

    def reports(self, event: ClockEvent) -> bool:
        return bool((self.clock_events or 0) & event.value)

    @property
    def says_idle(self) -> bool:
        """Nothing runs on the GPU just now. A card may be idle without saying so."""
        return self.reports(ClockEvent.IDLE)

    @property
    def says_capped(self) -> bool:
        return self.reports(ClockEvent.POWER_CAP)


@dataclasses.dataclass(frozen=True)
class Identity:
    name: str
    uuid: str
    power_limit_w: float | None = None
    mig: bool = False
    virtual: bool = False


@dataclasses.dataclass
class Readings:
    updates: dict[str, list[Update]] = dataclasses.field(default_factory=dict)
    status: list[Status] = dataclasses.field(default_factory=list)
    errors: dict[str, str] = dataclasses.field(default_factory=dict)
    """By source, why its last read failed."""
    read_s: dict[str, float] = dataclasses.field(default_factory=dict)
    """By source, how long a read takes."""
    datasheet: Datasheet = NVML_DATASHEET

    def status_between(self, start_s: float, end_s: float) -> list[Status]:
        return [status for status in self.status if start_s <= status.at_s <= end_s]

    def forget_before(self, at_s: float) -> None:
        self.status[:] = [status for status in self.status if status.at_s >= at_s]
        for updates in self.updates.values():
            updates[:] = [update for update in updates if update.seen_s >= at_s]
