"""The protocol of a GPU back end, and how one is found by its name."""

from __future__ import annotations

import contextlib
import importlib.metadata
import pkgutil
from collections.abc import Sequence
from typing import Protocol

from pytest_energybench.errors import MeterError
from pytest_energybench.meters.readings import Datasheet, Identity, SourceKind, Status

ENTRY_POINTS = "pytest_energybench.meters"
"""The group under which a package offers a back end."""
_BUILT_IN = {"nvml": "pytest_energybench.meters.nvml:Nvml"}


class ReadError(Exception):
    """One read failed. `absent` means that this card has no such sensor; `lost`, that the card is gone."""

    def __init__(self, cause: str, absent: bool, lost: bool) -> None:
        super().__init__(cause)
        self.absent, self.lost = absent, lost


class Gpu(Protocol):
    """One card's sensors. Read-only: nothing sets a clock or a limit."""

    index: int
    name: str
    uuid: str
    datasheet: Datasheet

    def identity(self) -> Identity: ...

    def sources(self) -> list[str]:
        """The sources that this card has. Raises MeterError if it has none."""

    def read(self, source: str) -> float:
        """The counter in joules, or a power in watts. Raises ReadError."""

    def read_samples(self, source: str, after_s: float = 0.0) -> list[tuple[float, float]]:
        """The samples after a stamp, as (stamp in seconds, watts). The stamps are on a clock of the driver's."""

    def busy_share(self) -> float | None: ...

    def status(self) -> Status: ...

    def lost(self) -> MeterError:
        """The error for a card that no longer answers."""


class GpuBackend(Protocol):
    name: str
    """That of its entry point, which is stored as the meter's kind."""
    driver: str
    """Its version."""

    @property
    def gpus(self) -> Sequence[Gpu]: ...

    def find(self, name: str) -> Gpu:
        """The card of an index, a UUID or the start of one. Raises MeterError unless just one matches."""

    def visible(self) -> Sequence[Gpu]:
        """The cards that this process's environment lets it use."""

    def pins(self, named: Sequence[str]) -> dict[str, dict[str, str]]:
        """By UUID, the environment that confines a new process to each named card, or else to each visible one."""

    def close(self) -> None: ...


def backends() -> dict[str, str]:
    """By name, where each back end's class is. It is imported only when it is opened."""
    return _BUILT_IN | {one.name: one.value for one in importlib.metadata.entry_points(group=ENTRY_POINTS)}


def open_backend(name: str = "auto") -> GpuBackend:
    """Open that back end, or for auto the first that finds a GPU. Raises MeterError, with each cause, if none does."""
    causes = []
    for place in backends().values() if name == "auto" else [_BUILT_IN.get(name) or backends()[name]]:
        try:
            backend: GpuBackend = pkgutil.resolve_name(place)()
        except MeterError as error:
            causes.append(str(error))
        else:
            return backend
    raise MeterError(" ".join(causes))


def watts_now(gpu: Gpu) -> float | None:
    """The promptest power reading, for a quick look at a GPU that is not metered."""
    for source in gpu.datasheet.of_kind(SourceKind.POWER):
        with contextlib.suppress(ReadError):
            return gpu.read(source)
    return None


def worker_pins(meter: str, named: Sequence[str]) -> dict[str, dict[str, str]]:
    """The back end's `pins`. Empty on an error, which the worker then meets and reports itself."""
    try:
        with contextlib.closing(open_backend(meter)) as backend:
            return backend.pins(named)
    except MeterError:
        return {}
