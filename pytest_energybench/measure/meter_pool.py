"""Chooses the meter for a piece of work, and keeps the meters open for a whole run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_energybench.errors import EnergybenchError, MeterError, option, suggestion, under_pytest
from pytest_energybench.measure.cpu_sampler import CpuSampler
from pytest_energybench.measure.cpu_speed import CpuSpeed
from pytest_energybench.measure.gpu_sampler import GpuSampler
from pytest_energybench.measure.monitor.client import Monitor
from pytest_energybench.measure.sampler import Sampler
from pytest_energybench.measure.waking import Bystanders, woken_by
from pytest_energybench.measure.work import Site
from pytest_energybench.meters.cpu import DEFAULT_WATTS_PER_CORE, CpuTimeEstimate
from pytest_energybench.meters.gpu import BACKENDS, Gpu, GpuBackend, open_backend
from pytest_energybench.meters.lock import CPU
from pytest_energybench.meters.rapl import POWERCAP, Rapl
from pytest_energybench.meters.readings import CPU_METERS

METERS = ("auto", *BACKENDS, *CPU_METERS)


@dataclasses.dataclass(frozen=True)
class MeterChoice:
    meter: str = "auto"
    gpus: tuple[str, ...] = ()
    watts_per_core: float = DEFAULT_WATTS_PER_CORE
    powercap: Path = POWERCAP
    pinned: str | None = None
    """The UUID of the one GPU that this process's own work may use, under xdist."""

    def __post_init__(self) -> None:
        if self.meter not in METERS:
            raise EnergybenchError(f"{option('meter')}: unknown meter {self.meter!r}. {suggestion(self.meter, METERS)}")
        if self.gpus and not self.allows_gpus:
            raise EnergybenchError(f"{option('gpus')} names GPUs, which the {self.meter} meter cannot see. Drop one.")

    @property
    def allows_gpus(self) -> bool:
        return self.meter not in CPU_METERS

    @property
    def demands_gpus(self) -> bool:
        return self.meter in BACKENDS


class MeterPool:
    def __init__(self, choice: MeterChoice) -> None:
        """Raises MeterError if a meter or a GPU that was named is not there."""
        self.choice = choice
        self.helpers: set[int] = set()
        """The ids of the plugin's own child processes."""
        self._monitor: Monitor | None = None
        self._cpu_speed = CpuSpeed()
        self._cleanup = contextlib.ExitStack()
        self._woken: dict[Site, list[Gpu]] = {}
        self._foreign: set[Gpu] = set()
        self._servers_gpus = list(dict.fromkeys(self.backend.find(name) for name in choice.gpus))
        self._named = [self.backend.find(choice.pinned)] if choice.pinned and choice.gpus else self._servers_gpus
        if choice.meter == "rapl":
            _ = self._rapl
        elif choice.demands_gpus or self._named:
            for gpu in self._named or self.visible_gpus()[:1] or self.backend.gpus[:1]:
                gpu.sources()

    def close(self) -> None:
        if self._monitor:
            self._monitor.close()
        self._cleanup.close()

    @functools.cached_property
    def backend(self) -> GpuBackend:
        backend = open_backend()
        self._cleanup.callback(backend.close)
        return backend

    @functools.cached_property
    def _rapl(self) -> Rapl:
        rapl = Rapl(self.choice.powercap)
        self._cleanup.callback(rapl.close)
        return rapl

    @functools.cached_property
    def _all_gpus(self) -> list[Gpu]:
        with contextlib.suppress(MeterError):
            return list(self.backend.gpus) if self.choice.allows_gpus else []
        return []

    def visible_gpus(self) -> list[Gpu]:
        """The GPUs that were named, or else those that this process may use."""
        return self._named or (self._all_gpus and list(self.backend.visible()))

    @property
    def is_free_to_choose(self) -> bool:
        """Whether work might be metered on a GPU or on the CPU, as nothing was named and there are both."""
        return self.choice.meter == "auto" and not self._named and bool(self.visible_gpus())

    def bystanders(self) -> Bystanders:
        """The GPUs that work may turn out to use, beside any that the user has named."""
        visible = self.backend.visible() if self._all_gpus else []
        return Bystanders([gpu for gpu in visible if gpu not in self._named], self._foreign)

    def likely_sensors(self, cuda_index: int | None) -> list[str]:
        """What to lock before the work has shown where it runs. `cuda_index` is None for work on the CPU."""
        gpus = self._named or (self.visible_gpus()[cuda_index : cuda_index + 1] if cuda_index is not None else [])
        return [gpu.uuid for gpu in gpus] or [CPU]

    def sampler(
        self, site: Site, may_use_gpu: bool = False, work: Callable[[], object] | None = None
    ) -> Sampler | None:
        """The sampler for work at `site`. `may_use_gpu` is for work that torch cannot place.

        Finding such work's GPUs takes running it; without `work` to run, the answer is then None.
        """
        meter, demanded = self.choice.meter, self.choice.demands_gpus
        if not self.choice.allows_gpus:
            if site.gpu_uuids:
                raise MeterError(
                    f"the work runs on a GPU, and {option('meter', meter)} sees only the CPU. "
                    f"Use {option('meter', next(iter(BACKENDS)))}{under_pytest(', or --energybench-device=cpu')}."
                )
            if meter == "estimate" or not site.external:
                return self.cpu_sampler(site)
        gpus = self._servers_gpus if site.external else self._named
        gpus = gpus or list(dict.fromkeys(self.backend.find(uuid) for uuid in site.gpu_uuids))
        if not gpus and demanded and not site.external and len(self.visible_gpus()) == 1:
            gpus = self.visible_gpus()
        if not gpus and self._all_gpus and (site.external or may_use_gpu or demanded):
            if site.server_pid is None or site not in self._woken:
                if work is None:
                    return None
                self._woken[site] = woken_by(work, self._all_gpus if site.external else self.visible_gpus())
            gpus = self._woken[site]
        if gpus:
            return self.gpu_sampler(gpus, site.external)
        if demanded:
            raise MeterError(
                f"the work woke no GPU, so {meter.upper()} has nothing to measure. Name one with {option('gpus')}."
            )
        return self.cpu_sampler(site)

    def window_samplers(self, held_uuids: Sequence[str]) -> list[Sampler]:
        """For work that runs once and may run anywhere: the GPUs, then the CPU unless a GPU's meter was asked for.

        `held_uuids` are the GPUs on which torch holds memory. Any other is left out if someone else keeps it busy.
        """
        known = self.sampler(Site(tuple(held_uuids)), may_use_gpu=True)
        if known and (self._named or not known.is_gpu):
            return [known]
        gpus = list(dict.fromkeys([*map(self.backend.find, held_uuids), *self.bystanders().unused()]))
        on_gpus = self.gpu_sampler(gpus or self.visible_gpus() or self._all_gpus)
        return [on_gpus] if self.choice.demands_gpus else [on_gpus, self.cpu_sampler(Site())]

    def gpu_sampler(self, gpus: Sequence[Gpu], external: bool = False) -> GpuSampler:
        if self._monitor is None or not self._monitor.alive:
            self._monitor = Monitor()
            self.helpers.add(self._monitor.pid)
        return GpuSampler(self.backend.kind, self._monitor, [gpu.identity() for gpu in gpus], external)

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
        return CpuSampler(CpuTimeEstimate(self.choice.watts_per_core, site.server_pid, self.helpers), self._cpu_speed)
