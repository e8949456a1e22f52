"""Keeps the meters open for a whole run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Sequence
from pathlib import Path

from pytest_energybench.errors import EnergybenchError, MeterError, option
from pytest_energybench.measure.cpu_sampler import CpuSampler
from pytest_energybench.measure.cpu_speed import CpuSpeed
from pytest_energybench.measure.gpu_sampler import GpuSampler
from pytest_energybench.measure.monitor.client import Monitor
from pytest_energybench.measure.task import Site
from pytest_energybench.meters.cpu import DEFAULT_WATTS_PER_CORE, CpuTimeEstimate
from pytest_energybench.meters.gpu import Gpu, GpuBackend, open_backend
from pytest_energybench.meters.lock import CPU
from pytest_energybench.meters.rapl import POWERCAP, Rapl
from pytest_energybench.meters.readings import CPU_METERS
from pytest_energybench.system.clock import HOST_CLOCK, Clock


@dataclasses.dataclass(frozen=True)
class MeterChoice:
    meter: str = "auto"
    gpus: tuple[str, ...] = ()
    watts_per_core: float = DEFAULT_WATTS_PER_CORE
    powercap: Path = POWERCAP
    pinned: str | None = None
    """The UUID of the one GPU that this process's own work may use, under xdist."""

    def __post_init__(self) -> None:
        if self.gpus and not self.allows_gpus:
            raise EnergybenchError(f"{option('gpus')} names GPUs, which the {self.meter} meter cannot see. Drop one.")

    @property
    def allows_gpus(self) -> bool:
        return self.meter not in CPU_METERS

    @property
    def demands_gpus(self) -> bool:
        return self.allows_gpus and self.meter != "auto"


@dataclasses.dataclass
class OtherRanks:
    """What the ranks on this host add to the work of this process."""

    pids: Sequence[int] = ()
    visible_uuids: Collection[str] = ()
    used_uuids: set[str] = dataclasses.field(default_factory=set)
    """The GPUs on which their torch holds memory."""


class MeterPool:
    def __init__(self, choice: MeterChoice, clock: Clock = HOST_CLOCK) -> None:
        """Raises MeterError if a meter or a GPU that was named is not there."""
        self.choice, self.clock = choice, clock
        self.helpers: set[int] = set()
        """The ids of the plugin's own child processes."""
        self.other_ranks = OtherRanks()
        self._monitor: Monitor | None = None
        self._cpu_speed = CpuSpeed()
        self._cleanup = contextlib.ExitStack()
        self.gpus_of_servers: dict[Site, list[Gpu]] = {}
        """Those that each was found to run on."""
        self.foreign_gpus: set[Gpu] = set()
        """Those that other people's work keeps busy."""
        self.named_gpus = list(dict.fromkeys(self.backend.find(name) for name in choice.gpus))
        self.own_named_gpus = [self.backend.find(choice.pinned)] if choice.pinned and choice.gpus else self.named_gpus
        """Those of them that work in this process may use."""
        if choice.meter == "rapl":
            _ = self._rapl
        elif choice.demands_gpus or self.own_named_gpus:
            for gpu in self.own_named_gpus or self.visible_gpus()[:1] or self.backend.gpus[:1]:
                gpu.sources()

    def close(self) -> None:
        if self._monitor:
            self._monitor.close()
        self._cleanup.close()

    @functools.cached_property
    def backend(self) -> GpuBackend:
        backend = open_backend(self.choice.meter if self.choice.demands_gpus else "auto")
        self._cleanup.callback(backend.close)
        return backend

    @functools.cached_property
    def _rapl(self) -> Rapl:
        rapl = Rapl(self.choice.powercap)
        self._cleanup.callback(rapl.close)
        return rapl

    @functools.cached_property
    def all_gpus(self) -> list[Gpu]:
        with contextlib.suppress(MeterError):
            return list(self.backend.gpus) if self.choice.allows_gpus else []
        return []

    def visible_gpus(self) -> list[Gpu]:
        """The GPUs that were named, or else those that this process may use."""
        return self.own_named_gpus or self.usable_gpus()

    def usable_gpus(self) -> list[Gpu]:
        """Those that CUDA_VISIBLE_DEVICES leaves to this process, or to another rank on its host."""
        theirs = (gpu for gpu in self.all_gpus if gpu.uuid in self.other_ranks.visible_uuids)
        return self.all_gpus and list(dict.fromkeys([*self.backend.visible(), *theirs]))

    def with_other_ranks(self, uuids: Sequence[str]) -> tuple[str, ...]:
        """These GPUs, and those that the other ranks on this host use."""
        return tuple(dict.fromkeys([*uuids, *sorted(self.other_ranks.used_uuids)]))

    def likely_sensors(self, cuda_index: int | None) -> list[str]:
        """What to lock before the work has shown where it runs. `cuda_index` is None for work on the CPU."""
        gpus = self.own_named_gpus or (
            self.visible_gpus()[cuda_index : cuda_index + 1] if cuda_index is not None else []
        )
        return [gpu.uuid for gpu in gpus] or [CPU]

    def gpu_sampler(self, gpus: Sequence[Gpu], external: bool = False) -> GpuSampler:
        if self._monitor and not self._monitor.is_running:
            self._monitor.close()
        if self._monitor is None or self._monitor.is_closed:
            self._monitor = Monitor(self.backend.name)
            self.helpers.update(self._monitor.helper_pids)
        return GpuSampler(self.backend.name, self._monitor, [gpu.identity() for gpu in gpus], external)

    def cpu_sampler(self, site: Site) -> CpuSampler:
        if self.choice.meter == "rapl":
            return CpuSampler(self._rapl, self._cpu_speed)
        if self.choice.meter == "auto":
            with contextlib.suppress(MeterError):
                return CpuSampler(self._rapl, self._cpu_speed)
        if site.external and site.server_pid is None:
            raise MeterError(
                "the server woke no GPU, RAPL is not readable, and the server's process was not found, so there "
                f"is nothing to meter. Name its GPUs with {option('gpus')}, or run the server as this user."
            )
        estimate = CpuTimeEstimate(
            self.choice.watts_per_core, site.server_pid, self.helpers, self.clock, self.other_ranks.pids
        )
        return CpuSampler(estimate, self._cpu_speed)
