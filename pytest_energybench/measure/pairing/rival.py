"""A task that takes turns with the one that is being measured, on that one's meter."""

from __future__ import annotations

from collections.abc import Mapping

from pytest_energybench import device
from pytest_energybench.errors import MeterError
from pytest_energybench.estimation import diagnosis
from pytest_energybench.estimation.observations import Block, Fault, Measurement
from pytest_energybench.measure import caveats, heap
from pytest_energybench.measure.loop import Loop
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.pairing.side import Side, Turn
from pytest_energybench.measure.record_builder import (
    annotations_of,
    blank_record,
    build_record,
    check_units,
    part_metrics,
)
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.task import Task
from pytest_energybench.measure.waking import woken_by
from pytest_energybench.measure.work import Site
from pytest_energybench.meters.gpu import Gpu
from pytest_energybench.results.metrics import WHOLE
from pytest_energybench.results.record import MeterInfo, Record

__tracebackhide__ = True

_WATCHED_BLOCKS = 4


class Rival:
    def __init__(self, task: Task, meters: MeterPool, limits: Limits) -> None:
        """Warms the work up."""
        check_units(task.work)
        self.task, self._meters, self._limits = task, meters, limits
        self._loops: dict[str, Loop] = {}
        self._sides: dict[str, Side] = {}
        self._bystanders, self._stirred = meters.bystanders(), set[Gpu]()
        self._metered_uuids: set[str] = set()
        self._blocks_to_watch = 0 if meters.choice.gpus else _WATCHED_BLOCKS
        allocations = device.allocations()
        self._warmed_up(WHOLE)
        self._is_placed = task.work.site is not None or device.allocations() != allocations
        self.site = task.work.site or Site(device.uuids_in_use())

    @property
    def result(self) -> object:
        return self._loops[WHOLE].result

    def runs_elsewhere(self, meter: MeterInfo) -> bool:
        """Whether the work uses a GPU that this meter does not see. One that it sees and leaves idle shows later."""
        meters, site = self._meters, self.site
        metered = self._metered_uuids = {one.uuid for one in meter.devices if meter.is_gpu}
        if self._is_placed and site.gpu_uuids:
            return not meter.is_gpu or any(meters.backend.find(uuid).uuid not in metered for uuid in site.gpu_uuids)
        may_use_gpu = site.external or site.gpu_uuids or (self.task.work.sync and not self._is_placed)
        gpus = meters.visible_gpus() if may_use_gpu and not meter.is_gpu else []
        return bool(gpus and woken_by(self._loops[WHOLE].warm_up, gpus))

    def wakes_other_gpus(self) -> bool:
        """Whether the work proves to use a GPU that was not metered and that stirred during its first blocks."""
        woken = woken_by(self._loops[WHOLE].warm_up, list(self._stirred)) if self._stirred else []
        woken = woken and woken_by(self._loops[WHOLE].warm_up, woken)  # someone else's burst can fit one trial
        self._bystanders.clear([gpu for gpu in self._stirred if gpu not in woken])
        return bool(woken)

    def prepare(self, part: str, on_gpu: bool, shares_its_process: bool = False) -> None:
        """Get ready for blocks of this part."""
        loop = self._loops.get(part) or self._warmed_up(part)
        self._sides[part] = Side(loop, None if on_gpu else self._meters.cpu_sampler(self.site), shares_its_process)
        if not on_gpu:
            heap.hold()

    def block(self, part: str, turn: Turn) -> Block:
        block = self._sides[part].block(turn)
        if self._metered_uuids and self._blocks_to_watch:
            self._blocks_to_watch -= 1
            self._stirred.update(self._bystanders.stirred(self._metered_uuids))
        return block

    def blank(self, meter: MeterInfo) -> Record:
        return blank_record(meter, self.task)

    def record(self, meter: MeterInfo, measurements: Mapping[str, Measurement]) -> Record:
        """The record, from the measurements of the whole and of each part."""
        heap.release()
        parts = {
            name: part_metrics(measurements[name], work) if name in measurements else MeterError("it took no turns.")
            for name, work in self.task.parts.items()
        }
        whole = measurements[WHOLE]
        caveats.add_remarks(whole, self._loops[WHOLE], self._limits)
        if whole.is_idle and self._is_placed and self.site.gpu_uuids:
            whole.warnings.append(diagnosis.waiting_for_host(None))
        elif whole.is_idle:
            whole.faults.append(Fault(diagnosis.stayed_idle(whole.devices, bool(self._meters.choice.gpus))))
        return build_record(self.blank(meter), self.task.work, whole, annotations_of(self.task, whole, parts))

    def _warmed_up(self, part: str) -> Loop:
        work = self.task.parts[part] if part else self.task.work
        loop = self._loops[part] = Loop(work, work.sync or device.synchronize, self._limits.max_s)
        loop.warm_up()
        loop.sync = work.sync or device.waiter_for_gpus_in_use()
        return loop
