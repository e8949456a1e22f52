"""What a GPU's sensors said and when, on the clock that every process of a host shares."""

from __future__ import annotations

import dataclasses
import enum
from typing import Literal, NamedTuple

MeterKind = Literal["nvml", "rapl", "estimate"]
CPU_METERS = ("rapl", "estimate")

RING, COUNTER, INSTANT, USAGE = "ring", "counter", "instant", "usage"
"""The sources: the driver's sample ring, the energy counter, instant power, and plain power on older drivers."""
STATUS_INTERVAL_S = 0.1
UTILISATION_LAG_S = 2.1
"""How old the work in a utilisation reading can be. It is the mean of the last whole period, of up to a second."""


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

    def status_between(self, start_s: float, end_s: float) -> list[Status]:
        return [status for status in self.status if start_s <= status.at_s <= end_s]

    def forget_before(self, at_s: float) -> None:
        self.status[:] = [status for status in self.status if status.at_s >= at_s]
        for updates in self.updates.values():
            updates[:] = [update for update in updates if update.seen_s >= at_s]
