"""What the loop is given to measure."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pytest_energybench import device
from pytest_energybench.clock import now_s
from pytest_energybench.measure import lazy
from pytest_energybench.measure.repeats import Repeats
from pytest_energybench.measure.stopping import DEFAULT_MAX_S

Count = float | Callable[[Any], float]


@dataclasses.dataclass(frozen=True)
class Site:
    """Where work runs, which decides the meter. The default is this process, on the CPU."""

    gpu_uuids: tuple[str, ...] = ()
    external: bool = False
    """Another process does the work. Unless GPUs are named, those that the warm-up wakes are metered."""
    server_pid: int | None = None
    """That process, if known. Needed to estimate its energy on a CPU."""


class MeterTap:
    """Lets a call read a CPU's meter as it goes, since no other process watches that meter."""

    def __init__(self) -> None:
        self.joules_so_far: Callable[[], float] | None = None
        """Set while a CPU is metered."""
        self.readings: list[tuple[float, float]] = []
        """(time, joules). Two readings can be subtracted if they are from one call."""

    def read(self) -> None:
        if self.joules_so_far:
            self.readings.append((now_s(), self.joules_so_far()))


@dataclasses.dataclass(frozen=True)
class Work:
    call: Callable[[], Any]
    sync: Callable[[], object] | None = None
    """Waits for the device. None suits torch."""
    setup: Callable[[], object] | None = None
    """Runs before every call, and is left out of the figures."""
    units: Mapping[str, Count] = dataclasses.field(default_factory=dict)
    """How many of each unit one call does: a number, or a function of the call's result."""
    batch: int = 1
    """How many calls of the measured thing one `call` makes, as a CUDA graph does. Figures are for one."""
    warm_up: Callable[[], object] | None = None
    """Stands in for the unmeasured first call, so that a long call need run only once."""
    site: Site | None = None
    """None finds it from torch, after the first call."""
    cycle: int = 1
    """Calls differ, and repeat after this many. Only whole cycles are measured."""
    idles_by_design: bool = False
    """Its pauses are part of it, as a server's between requests are. It never settles, so its energy is integrated."""
    repeats: Repeats | None = None
    """For a user's function: tells whether its later calls do the work of the first."""
    tap: MeterTap = dataclasses.field(default_factory=MeterTap)

    @property
    def calls_in_one(self) -> int:
        """How many calls of the measured thing the loop makes for each one that it counts."""
        return self.batch * self.cycle

    def run_once(self) -> Any:
        """Make one unmeasured call, and return its result."""
        __tracebackhide__ = True
        if self.setup:
            self.setup()
        if not lazy.awaits_its_caller(result := self.call()):
            result = lazy.Finisher(DEFAULT_MAX_S)(result)
        (self.sync or device.synchronize)()
        return result


def shapes_fingerprint(arguments: Iterable[Any]) -> str:
    """A hash of the shapes and dtypes of the arguments that are arrays. Their values may be random on each run."""
    arrays = [one for one in arguments if isinstance(getattr(one, "shape", None), tuple) and hasattr(one, "dtype")]
    return hashlib.sha256(repr([(tuple(one.shape), str(one.dtype)) for one in arrays]).encode()).hexdigest()[:16]
