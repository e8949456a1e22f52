"""Finds where a piece of work runs, which decides its meter.

Collected kernels and models say where. For other work, torch's memory gives a guess that is free but can be wrong
both ways: tensors on a GPU may be another test's, and JAX or a child process holds none that torch can see. So a guess
that the sensors contradict gives way to the slower test of running the work and seeing which GPUs wake.
"""

from __future__ import annotations

from pytest_energybench import device
from pytest_energybench.errors import MeterError, option
from pytest_energybench.estimation.observations import Measurement
from pytest_energybench.measure.loop import Loop
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.sampler import Sampler
from pytest_energybench.measure.waking import woken_by
from pytest_energybench.measure.work import Site
from pytest_energybench.meters.gpu import Gpu
from pytest_energybench.results.record import MeterInfo


class DeviceSelection:
    def __init__(self, meters: MeterPool, loop: Loop) -> None:
        """Made before the warm-up. `sampler` is None if finding it takes running the work."""
        self._meters, self._loop = meters, loop
        self._may_use_gpu = loop.work.site is None and loop.work.sync is not None
        self._allocations = device.allocations()
        self._bystanders = meters.bystanders()
        self._site = self._site_now()
        self._is_sure = loop.work.site is not None or not meters.is_free_to_choose
        self._was_found_by_waking = self._was_measured = False
        self.sampler = meters.sampler(self._site, self._may_use_gpu)

    def after_warm_up(self, earlier: MeterInfo | None) -> Sampler:
        """The sampler to measure with. Work that ran on other GPUs `earlier` is first tested for where it runs now."""
        site_before, self._site = self._site, self._site_now()
        if self._loop.work.sync is None:
            self._loop.sync = device.waiter_for_gpus_in_use()
        if self.sampler is None or self._site != site_before:
            self._was_found_by_waking = self._may_use_gpu and not self._site.gpu_uuids
            self.sampler = self._sampler_at(self._site, self._may_use_gpu)
        gpus = len(self.sampler.identities) if self.sampler.is_gpu else 0
        gpus_before = gpus if earlier is None else len(earlier.devices) if earlier.is_gpu else 0
        return self._reconsidered(self.sampler, may_be_elsewhere=not gpus_before and gpus > 0, wider=gpus_before > gpus)

    def after_measuring(self, sampler: Sampler, measurement: Measurement) -> Sampler:
        if not self._was_measured:  # a trial before this may have seen only calls that compile, and wake nothing
            self._was_found_by_waking, self._was_measured = False, True
        return self._reconsidered(sampler, may_be_elsewhere=measurement.is_idle, wider=False)

    def is_known_to_run_on(self, sampler: Sampler) -> bool:
        """Whether the work said that it runs on these GPUs, or torch allocated on them as it ran."""
        is_placed = self._loop.work.site is not None or device.allocations() != self._allocations
        metered = {one.uuid for one in sampler.identities}
        return is_placed and any(self._meters.backend.find(uuid).uuid in metered for uuid in self._site.gpu_uuids)

    def left_out(self) -> list[Gpu]:
        """The GPUs that the work wakes, and that are not among those which the user named."""
        stirred = self._bystanders.stirred(()) if self._meters.choice.gpus and not self._site.external else []
        woken = woken_by(self._loop.warm_up, stirred) if stirred else []
        woken = woken and woken_by(self._loop.warm_up, woken)  # someone else's burst can fit one trial
        self._bystanders.clear([gpu for gpu in stirred if gpu not in woken])
        return woken

    def other_suspects(self, sampler: Sampler) -> list[str]:
        """The further sensors to lock.

        Work that is only guessed to be on the CPU must not disturb a measurement on the default GPU.
        """
        is_settled = self._is_sure or self._was_found_by_waking or sampler.is_gpu
        return [] if is_settled else self._meters.likely_sensors(cuda_index=0)

    def _reconsidered(self, sampler: Sampler, may_be_elsewhere: bool, wider: bool) -> Sampler:
        """The same sampler, unless there is cause to doubt it and the work then wakes other GPUs.

        `wider` says that the work ran earlier on more GPUs than this sampler has.
        """
        on_gpu = sampler.is_gpu
        is_fixed = self._meters.choice.gpus or self._site.external or (self._is_sure and not on_gpu)
        if is_fixed or self._was_found_by_waking:
            return sampler
        metered = [one.uuid for one in sampler.identities]
        stays = on_gpu and (self._is_sure or self.is_known_to_run_on(sampler))
        if not (wider or (may_be_elsewhere and not stays) or self._bystanders.stirred(metered)):
            return sampler
        self._was_found_by_waking = True
        tried = [gpu for gpu in self._meters.visible_gpus() if not (stays and gpu.uuid in metered)]
        woken = woken_by(self._loop.warm_up, tried) if tried else []
        if on_gpu and any(gpu.uuid not in metered for gpu in woken):  # someone else's burst can fit one trial
            woken = woken_by(self._loop.warm_up, woken)
        self._bystanders.clear([gpu for gpu in tried if gpu not in woken])
        uuids = dict.fromkeys([*(metered if stays else ()), *(gpu.uuid for gpu in woken)])
        if set(uuids) == (set(metered) if on_gpu else set()):
            return sampler
        return self._sampler_at(Site(tuple(uuids)), may_use_gpu=False)

    def _site_now(self) -> Site:
        return self._loop.work.site or Site(device.uuids_in_use())

    def _sampler_at(self, site: Site, may_use_gpu: bool) -> Sampler:
        if sampler := self._meters.sampler(site, may_use_gpu, self._loop.warm_up):
            return sampler
        raise MeterError(f"no meter fits this work. Name one with {option('meter')}.")
