"""The protocol of a GPU back end. Another maker's GPUs take one file that follows it, and a line in BACKENDS."""

from __future__ import annotations

import contextlib
import pkgutil
from collections.abc import Sequence
from typing import Protocol

from pytest_energybench.errors import MeterError
from pytest_energybench.meters.readings import INSTANT, USAGE, Identity, MeterKind, Status

BACKENDS = {"nvml": "pytest_energybench.meters.nvml:Nvml"}
"""By the kind of meter. Each is imported only when it is opened."""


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

    def identity(self) -> Identity: ...

    def sources(self) -> list[str]:
        """The sources that this card has. Raises MeterError if it has none."""

    def read(self, source: str) -> float:
        """The counter in joules, or a power in watts. Raises ReadError."""

    def read_ring(self, after_s: float = 0.0) -> list[tuple[float, float]]:
        """The samples after a stamp, as (stamp in seconds, watts). The stamps are on a clock of the driver's."""

    def busy_share(self) -> float | None: ...

    def status(self) -> Status: ...

    def lost(self) -> MeterError:
        """The error for a card that no longer answers."""


class GpuBackend(Protocol):
    kind: MeterKind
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


def open_backend() -> GpuBackend:
    """The first back end that finds a GPU. Raises MeterError, with each one's cause, if none does."""
    causes = []
    for name in BACKENDS.values():
        try:
            backend: GpuBackend = pkgutil.resolve_name(name)()
        except MeterError as error:
            causes.append(str(error))
        else:
            return backend
    raise MeterError(" ".join(causes))


def watts_now(gpu: Gpu) -> float | None:
    """The promptest power reading, for a quick look at a GPU that is not metered."""
    for source in (INSTANT, USAGE):
        with contextlib.suppress(ReadError):
            return gpu.read(source)
    return None


def worker_pins(named: Sequence[str]) -> dict[str, dict[str, str]]:
    """The back end's `pins`. Empty on an error, which the worker then meets and reports itself."""
    try:
        with contextlib.closing(open_backend()) as backend:
            return backend.pins(named)
    except MeterError:
        return {}
