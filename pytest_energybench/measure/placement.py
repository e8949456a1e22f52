"""The one answer to "where does the work run?", which decides its meter.

Collected kernels and models say where. For other work, torch's memory gives a guess that is free but can be wrong
both ways: tensors on a GPU may be another test's, and JAX or a child process holds none that torch can see. So a guess
that the sensors contradict gives way to the slower test of running the work and seeing which GPUs wake.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence

from pytest_energybench.errors import MeterError, option, under_pytest
from pytest_energybench.estimation.observations import Measurement
from pytest_energybench.measure.loop import Loop
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.sampler import Sampler
from pytest_energybench.measure.task import Site
from pytest_energybench.measure.waking import UnmeteredGpus, woken_by
from pytest_energybench.meters.gpu import Gpu
from pytest_energybench.results.record import MeterInfo
from pytest_energybench.system import device
from pytest_energybench.system.clock import now_s
from pytest_energybench.system.processes import family_of

_SURELY_SEEN_S = 0.1  # in a longer window, a GPU that stayed idle did a negligible part of the work
_SHORTEST_REST_S, _LONGEST_REST_S = 2.0, 20.0  # in which a GPU must stay quiet, to show that a server was its only user


def sampler_at(
    meters: MeterPool, site: Site, may_use_gpu: bool = False, work: Callable[[], object] | None = None
) -> Sampler | None:
    """The sampler for work at `site`. `may_use_gpu` is for work that torch cannot place.

    Finding such work's GPUs takes running it; without `work` to run, the answer is then None.
    """
    meter, demanded = meters.choice.meter, meters.choice.demands_gpus
    if not meters.choice.allows_gpus:
        if site.gpu_uuids:
            raise MeterError(
                f"the work runs on a GPU, and {option('meter', meter)} sees only the CPU. "
                f"Use {option('meter', 'auto')}{under_pytest(', or --energybench-device=cpu')}."
            )
        if meter == "estimate" or not site.external:
            return meters.cpu_sampler(site)
    gpus = meters.named_gpus if site.external else meters.own_named_gpus
    gpus = gpus or list(dict.fromkeys(meters.backend.find(uuid) for uuid in site.gpu_uuids))
    if not gpus and demanded and not site.external and len(meters.visible_gpus()) == 1:
        gpus = meters.visible_gpus()
    if not gpus and meters.all_gpus and (site.external or may_use_gpu or demanded):
        if site.server_pid is None or site not in meters.gpus_of_servers:
            if work is None:
                return None
            meters.gpus_of_servers[site] = woken_by(work, meters.all_gpus if site.external else meters.visible_gpus())
        gpus = meters.gpus_of_servers[site]
    if gpus:
        return meters.gpu_sampler(gpus, site.external)
    if demanded:
        raise MeterError(
            f"the work woke no GPU, so {meter.upper()} has nothing to measure. Name one with {option('gpus')}."
        )
    return meters.cpu_sampler(site)


class Placement:
    """Where work that can be repeated runs. It is made before the warm-up."""

    def __init__(self, meters: MeterPool, loop: Loop) -> None:
        self._meters, self._loop = meters, loop
        self._may_use_gpu = loop.work.site is None and loop.work.sync is not None
        self._allocations = device.allocations()
        is_external = bool(loop.work.site and loop.work.site.external)  # and so may use GPUs that are hidden from us
        self._unmetered = (
            UnmeteredGpus(meters.all_gpus, meters.foreign_gpus) if is_external else _unmetered_gpus(meters)
        )
        self._also_used: list[Gpu] = []
        """By a server in its last measurement, beside those that were metered."""
        self._seen_active: set[Gpu] = set()
        self.site = self._site_now()
        has_a_choice = meters.choice.meter == "auto" and not meters.named_gpus and meters.visible_gpus()
        self._is_sure = loop.work.site is not None or not has_a_choice
        self._was_found_by_waking = self._was_measured = False

    def before_warm_up(self) -> Sampler | None:
        """The likely sampler. None if finding it takes running the work."""
        return sampler_at(self._meters, self.site, self._may_use_gpu)

    def note_warm_up(self) -> None:
        self.site = self._site_now()
        self._loop.keep_to_gpus_in_use()

    def after_warm_up(self, likely: Sampler | None, earlier: MeterInfo | None) -> Sampler:
        """The sampler to measure with. Work that ran on other GPUs `earlier` is first tested for where it runs now."""
        site_before, sampler = self.site, likely
        self.note_warm_up()
        if sampler is None or self.site != site_before:
            self._was_found_by_waking = self._may_use_gpu and not self.site.gpu_uuids
            sampler = self._sampler_at(self.site, self._may_use_gpu)
        if self.site.external and earlier and earlier.is_gpu and sampler.is_gpu:
            used_earlier = [gpu for gpu in self._meters.all_gpus if gpu.uuid in earlier.uuids]
            if _uuids(sampler) < {gpu.uuid for gpu in used_earlier}:  # a replica may have had no request yet
                return self._widened(sampler, used_earlier)
        gpus = len(sampler.identities) if sampler.is_gpu else 0
        gpus_before = gpus if earlier is None else len(earlier.devices) if earlier.is_gpu else 0
        return self._reconsidered(sampler, may_be_elsewhere=not gpus_before and gpus > 0, wider=gpus_before > gpus)

    @contextlib.contextmanager
    def watching(self, sampler: Sampler) -> Iterator[None]:
        """Watch the other GPUs while a server is measured. It may hand any request to a replica on one of them."""
        if not self.site.external:
            yield
            return
        began_s = now_s()
        with self._unmetered.watching(_uuids(sampler)) as peaks:
            yield
        if (listed := self._listing_the_server()) and not listed.isdisjoint(
            map(self._meters.backend.find, _uuids(sampler))
        ):
            peaks, rest_s = {gpu: peak for gpu, peak in peaks.items() if gpu in listed}, 0.0
        else:
            rest_s = min(max(now_s() - began_s, _SHORTEST_REST_S), _LONGEST_REST_S)
        self._also_used = self._unmetered.resting_with_the_work(peaks, rest_s)

    def after_measuring(self, sampler: Sampler, measurement: Measurement) -> Sampler:
        """The same sampler, or another with which the work must be measured again."""
        if self.site.external:
            return self._widened(sampler, self._also_used)
        if not self._was_measured:  # a trial before this may have seen only calls that compile, and wake nothing
            self._was_found_by_waking, self._was_measured = False, True
        return self._reconsidered(sampler, may_be_elsewhere=measurement.is_idle, wider=False)

    def known_uuids(self) -> set[str]:
        """The GPUs on which the work said that it runs, or on which torch allocated as it ran."""
        is_placed = self._loop.work.site is not None or device.allocations() != self._allocations
        return {self._meters.backend.find(uuid).uuid for uuid in self.site.gpu_uuids} if is_placed else set()

    def left_out(self) -> list[Gpu]:
        """The GPUs that the work wakes, and that are not among those which the user named."""
        if not self._meters.named_gpus:
            return []
        if not self.site.external:
            return self._woken_among(self._unmetered.active(()))
        if not (suspects := self._also_used):
            return []
        with self._unmetered.watching([gpu.uuid for gpu in self._meters.all_gpus if gpu not in suspects]) as peaks:
            self._loop.run(1, with_setup=False)  # someone else's burst can fit one trial
        return self._unmetered.resting_with_the_work(peaks, 0)

    def other_sensors_to_lock(self, sampler: Sampler) -> list[str]:
        """Work that is only guessed to be on the CPU must not disturb a measurement on the default GPU."""
        is_settled = self._is_sure or self._was_found_by_waking or sampler.is_gpu
        return [] if is_settled else self._meters.likely_sensors(cuda_index=0)

    # These three are for work that takes turns on the meter of other work.

    def runs_beyond(self, meter: MeterInfo) -> bool:
        """Whether the work uses a GPU that this meter does not see. One that it sees and leaves idle shows later."""
        if known := self.known_uuids():
            return not meter.is_gpu or not known <= meter.uuids
        is_unplaced = self._may_use_gpu and device.allocations() == self._allocations
        may_use_gpu = self.site.external or self.site.gpu_uuids or is_unplaced
        return bool(may_use_gpu and not meter.is_gpu and woken_by(self._loop.warm_up, self._meters.visible_gpus()))

    def watch_beyond(self, meter: MeterInfo) -> None:
        """Note which other GPUs are active just after a turn."""
        self._seen_active.update(self._unmetered.active(meter.uuids))

    def wakes_watched_gpus(self) -> bool:
        return bool(self._woken_among(list(self._seen_active)))

    def _listing_the_server(self) -> set[Gpu]:
        """The GPUs that list one of its processes. In a container none may."""
        pids = {one.pid for one in family_of(self.site.server_pid)} if self.site.server_pid else set()
        return {gpu for gpu in self._meters.all_gpus if pids.intersection(gpu.status().pids or ())}

    def _widened(self, sampler: Sampler, more: Sequence[Gpu]) -> Sampler:
        """A server's sampler with these GPUs too. One that then stays idle is not counted."""
        if self._meters.named_gpus or not more:
            return sampler
        gpus = [gpu for gpu in self._meters.all_gpus if gpu in more or gpu.uuid in _uuids(sampler)]
        self._meters.gpus_of_servers[self.site] = gpus
        return self._meters.gpu_sampler(gpus, external=True)

    def _woken_among(self, suspects: Sequence[Gpu]) -> list[Gpu]:
        woken = woken_by(self._loop.warm_up, suspects)
        woken = woken_by(self._loop.warm_up, woken)  # someone else's burst can fit one trial
        self._unmetered.clear([gpu for gpu in suspects if gpu not in woken])
        return woken

    def _reconsidered(self, sampler: Sampler, may_be_elsewhere: bool, wider: bool) -> Sampler:
        """The same sampler, unless there is cause to doubt it and the work then wakes other GPUs.

        `wider` says that the work ran earlier on more GPUs than this sampler has.
        """
        on_gpu = sampler.is_gpu
        is_fixed = self._meters.named_gpus or self.site.external or (self._is_sure and not on_gpu)
        if is_fixed or self._was_found_by_waking:
            return sampler
        metered = [one.uuid for one in sampler.identities]
        stays = on_gpu and (self._is_sure or not self.known_uuids().isdisjoint(metered))
        if not (wider or (may_be_elsewhere and not stays) or self._unmetered.active(metered)):
            return sampler
        self._was_found_by_waking = True
        tried = [gpu for gpu in self._meters.visible_gpus() if not (stays and gpu.uuid in metered)]
        woken = woken_by(self._loop.warm_up, tried)
        if on_gpu and any(gpu.uuid not in metered for gpu in woken):  # someone else's burst can fit one trial
            woken = woken_by(self._loop.warm_up, woken)
        self._unmetered.clear([gpu for gpu in tried if gpu not in woken])
        uuids = dict.fromkeys([*(metered if stays else ()), *(gpu.uuid for gpu in woken)])
        if set(uuids) == (set(metered) if on_gpu else set()):
            return sampler
        return self._sampler_at(Site(tuple(uuids)), may_use_gpu=False)

    def _site_now(self) -> Site:
        site = self._loop.work.site or Site(device.uuids_in_use())
        return dataclasses.replace(site, gpu_uuids=self._meters.with_other_ranks(site.gpu_uuids))

    def _sampler_at(self, site: Site, may_use_gpu: bool) -> Sampler:
        if sampler := sampler_at(self._meters, site, may_use_gpu, self._loop.warm_up):
            return sampler
        raise MeterError(f"no meter fits this work. Name one with {option('meter')}.")


def samplers_for_a_window(meters: MeterPool) -> list[Sampler]:
    """Choose the samplers of work that runs once: the GPUs, then the CPU unless a GPU's meter was asked for.

    A GPU on which torch holds no memory is left out if someone else keeps it busy.
    """
    held_uuids = meters.with_other_ranks(device.uuids_in_use())
    known = sampler_at(meters, Site(held_uuids), may_use_gpu=True)
    if known and (meters.named_gpus or not known.is_gpu):
        return [known]
    gpus = list(dict.fromkeys([*map(meters.backend.find, held_uuids), *_unmetered_gpus(meters).unused()]))
    on_gpus = meters.gpu_sampler(gpus or meters.visible_gpus() or meters.all_gpus)
    return [on_gpus] if meters.choice.demands_gpus else [on_gpus, meters.cpu_sampler(Site())]


def where_a_window_ran(
    meters: MeterPool, seen: Sequence[tuple[Sampler, Measurement]], has_allocated: bool
) -> tuple[Sampler, Measurement]:
    """The GPUs that worked. If none did, those that torch used or may have used, or else the CPU, which comes last."""
    in_use = meters.with_other_ranks(device.uuids_in_use())
    known = sampler_at(meters, Site(in_use))  # raises what is wrong with metering torch's GPUs
    held_uuids: Collection[str] = [one.uuid for one in known.identities] if known and in_use else []
    sampler, measurement = seen[0]
    if not sampler.is_gpu or not measurement.is_idle:
        return seen[0]
    held = [one for one in measurement.devices if one.identity.uuid in held_uuids]
    if held and (has_allocated or measurement.seconds < _SURELY_SEEN_S):
        return sampler, dataclasses.replace(measurement, devices=held)
    return seen[-1]


def _uuids(sampler: Sampler) -> set[str]:
    return {one.uuid for one in sampler.identities} if sampler.is_gpu else set()


def _unmetered_gpus(meters: MeterPool) -> UnmeteredGpus:
    """The GPUs that work may turn out to use, beside any that the user has named."""
    return UnmeteredGpus([gpu for gpu in meters.usable_gpus() if gpu not in meters.own_named_gpus], meters.foreign_gpus)
