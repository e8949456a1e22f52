"""Measures one task: finds its meter, takes the sensors' locks, runs the loop, and makes the record."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_energybench import device
from pytest_energybench.clock import now_s
from pytest_energybench.errors import MeterError, option
from pytest_energybench.estimation import activity, diagnosis
from pytest_energybench.estimation.observations import Chunk, Fault, Measurement
from pytest_energybench.measure import caveats, stack, tracers, windows
from pytest_energybench.measure.device_selection import DeviceSelection
from pytest_energybench.measure.loop import Loop
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.record_builder import (
    annotations_of,
    blank_record,
    build_record,
    check_units,
    meter_info,
    part_metrics,
)
from pytest_energybench.measure.sampler import Sampler
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.task import Task
from pytest_energybench.measure.work import Site, Work
from pytest_energybench.meters.gpu import Gpu
from pytest_energybench.meters.lock import CPU, SensorLocks
from pytest_energybench.results.metrics import WHOLE
from pytest_energybench.results.record import MeterInfo, Metric, Record

__tracebackhide__ = True

_EXPENSIVE_CALL_S = 1.0  # too long to make again only to warm the card
_MOST_RESTARTS = 3  # after measurements that held one-off costs
_MOST_RETRIES = 2  # after measurements with a fault that may pass
_WAITING_SHARES = {"loop": activity.WAITING_SHARE, "function": 0.25, "model": 0.1, "window": 0.0}
"""A GPU that is busy for less of the time gets a warning. A looped kernel should fill it, and a window need not."""


class Opening(NamedTuple):
    """Work that is warmed up and about to be measured."""

    part: str
    sampler: Sampler
    loop: Loop
    warm_up: Chunk | None
    blank: Record


InTurns = Callable[[Opening], Measurement | None]
"""Measures the work in turns with other work. None leaves it to be measured alone."""


class _Placed(NamedTuple):
    """A task that has been warmed up, and whose meter is known."""

    task: Task
    loop: Loop
    sampler: Sampler
    blank: Record
    is_surely_there: bool
    """Whether the work is known to run on the metered GPUs, however idle they look."""
    left_out: Sequence[Gpu] = ()
    """The GPUs that it uses too, and that the user did not name."""


class Bench:
    def __init__(
        self,
        meters: MeterPool,
        locks: SensorLocks,
        limits: Limits,
        earlier_meter: MeterInfo | None = None,
        vet: Callable[[Record], None] = lambda _: None,
    ) -> None:
        """The sources of `earlier_meter` are read again, if they can be trusted. `vet` is shown the blank record
        once the meter is known. It may raise to spare the measurement. The caller releases the locks."""
        self._meters, self._locks, self.limits = meters, locks, limits
        self._earlier_meter, self._vet = earlier_meter, vet
        self._sources = {one.uuid: one.source for one in earlier_meter.devices if one.source} if earlier_meter else {}
        self._placed: _Placed | None = None
        # Each of these is from the latest measurement.
        self.seconds_per_call: list[float] = []
        self.calls_per_round = 1

    @property
    def result(self) -> object:
        """What the work's last call returned."""
        return self._placed.loop.result if self._placed else None

    def measure(self, task: Task, in_turns: InTurns | None = None) -> Record:
        """Warm up and measure, on another meter if the work turns out to run elsewhere."""
        check_units(task.work)
        loop = Loop(task.work, task.work.sync or device.synchronize, self.limits.max_s)
        selection = DeviceSelection(self._meters, loop)
        with contextlib.ExitStack() as sampling:

            def begin(sampler: Sampler) -> Sampler:
                sampling.close()
                self._locks.hold([*_sensors(sampler), *selection.other_suspects(sampler)])
                sampling.enter_context(self._sampling(sampler))
                return sampler

            begun = selection.sampler and begin(selection.sampler)  # the warm-up heats the card, so it is watched too
            warm_up: Chunk | None = loop.warm_up()
            sampler = selection.after_warm_up(self._earlier_meter)
            while True:
                if sampler is not begun:
                    begun = begin(sampler)
                    warm_up = loop.warm_up() if loop.call_s < _EXPENSIVE_CALL_S else warm_up
                self._vet(blank := self._blank(sampler, task))
                measurement = _taken(Opening(WHOLE, sampler, loop, warm_up, blank), self.limits, in_turns)
                warm_up = None
                if (sampler := selection.after_measuring(sampler, measurement)) is begun:
                    break
        is_surely_there = sampler.is_gpu and selection.is_known_to_run_on(sampler)
        self._placed = _Placed(task, loop, sampler, blank, is_surely_there, selection.left_out())
        return self._once_undisturbed(self._placed, measurement, self.limits, in_turns)

    def measure_again(self, limits: Limits, in_turns: InTurns | None = None) -> Record:
        """Measure the same task on the same meter, with no warm-up."""
        assert self._placed is not None
        return self._once_undisturbed(self._placed, self._retaken(self._placed, limits, in_turns), limits, in_turns)

    def measure_part(self, work: Work, limits: Limits) -> dict[str, Metric]:
        """The metrics of other work, on the meter of the task."""
        assert self._placed is not None
        if isinstance(metrics := self._part(self._placed, WHOLE, work, None, limits), MeterError):
            raise metrics
        return metrics

    @contextlib.contextmanager
    def reopened(self, part: str) -> Iterator[Opening]:
        """Read the task's meter again, while other processes do that part of its work."""
        assert self._placed is not None
        with self._sampling(self._placed.sampler):
            yield Opening(part, self._placed.sampler, self._placed.loop, None, self._placed.blank)

    def let_go(self) -> None:
        """Drop the work, with all that it holds."""
        self._placed = None

    @contextlib.contextmanager
    def window(self, window: windows.Window) -> Iterator[None]:
        """Measure all that happens inside it, on every meter that may see it, and fill `window` in."""
        wait, meters = window.sync or device.synchronize, self._meters
        self._locks.hold(meters.likely_sensors(cuda_index=0))
        wait()
        samplers = meters.window_samplers(device.uuids_in_use())
        with contextlib.ExitStack() as sampling:
            self._locks.hold([sensor for sampler in samplers for sensor in _sensors(sampler)])
            for sampler in samplers:
                sampling.enter_context(self._sampling(sampler))
                sampler.open_window()
            allocations = device.allocations()
            with tracers.paused():
                start_s = now_s()
                yield
                wait()
                chunk = Chunk(start_s, now_s(), 1)
            seen = [(sampler, sampler.close_window(chunk)) for sampler in reversed(samplers)][::-1]
        known = meters.sampler(Site(device.uuids_in_use()))  # raises what is wrong with metering torch's GPUs
        held = [one.uuid for one in known.identities] if known and device.uuids_in_use() else []
        has_allocated = device.allocations() != allocations
        sampler, measurement = windows.where_it_ran(seen, held, has_allocated)
        self._say_if_waiting(measurement, "window", is_surely_there=has_allocated and not meters.choice.gpus)
        measurement.faults += caveats.of_tracers()
        window.closed = windows.Closed(sampler, measurement, dict(window.units()), window.fingerprint)
        window.record = self.total_of([window])

    def total_of(self, some: Sequence[windows.Window]) -> Record:
        """The record of these closed windows together."""
        closed = [one.closed for one in some if one.closed]
        sampler, measurement, units, fingerprint = windows.total(closed) if closed[1:] else closed[0]
        task = _window_task(units, fingerprint)
        self._note_times(measurement, task.work)
        return build_record(self._blank(sampler, task), task.work, measurement, annotations_of(task, measurement, {}))

    @contextlib.contextmanager
    def _sampling(self, sampler: Sampler) -> Iterator[None]:
        try:
            sampler.begin(self._sources)
            yield
        finally:
            sampler.end()

    def _blank(self, sampler: Sampler, task: Task) -> Record:
        driver = self._meters.backend.driver if sampler.is_gpu else None
        return blank_record(meter_info(sampler, self._meters), task, driver)

    def _part(
        self, placed: _Placed, name: str, work: Work, in_turns: InTurns | None, limits: Limits
    ) -> dict[str, Metric] | MeterError:
        loop = Loop(work, work.sync or device.waiter_for_gpus_in_use(), self.limits.max_s)
        try:
            with self._sampling(placed.sampler):
                opening = Opening(name, placed.sampler, loop, loop.warm_up(), placed.blank)
                return part_metrics(_taken(opening, limits, in_turns), work)
        except MeterError as error:
            return error

    def _retaken(self, placed: _Placed, limits: Limits, in_turns: InTurns | None) -> Measurement:
        with self._sampling(placed.sampler):
            return _taken(Opening(WHOLE, placed.sampler, placed.loop, None, placed.blank), limits, in_turns)

    def _once_undisturbed(
        self, placed: _Placed, measurement: Measurement, limits: Limits, in_turns: InTurns | None
    ) -> Record:
        """The record of this measurement, or of a later one if this has only faults that may pass."""
        for retries_left in range(_MOST_RETRIES, -1, -1):
            record, faults = self._record(placed, measurement, in_turns)
            may_pass = faults and all(fault.may_pass for fault in faults)
            if not (may_pass and retries_left and placed.sampler.wait_until_undisturbed(self.limits.max_s)):
                break
            measurement = self._retaken(placed, limits, in_turns)
        return record

    def _record(
        self, placed: _Placed, measurement: Measurement, in_turns: InTurns | None
    ) -> tuple[Record, list[Fault]]:
        task, site = placed.task, placed.task.work.site
        parts = {name: self._part(placed, name, work, in_turns, self.limits) for name, work in task.parts.items()}
        if not (site and site.external):
            manner = task.method.get("launch") or (task.subject.kind if task.subject else "")
            self._say_if_waiting(measurement, manner, placed.is_surely_there)
        measurement.blind_spots += [
            f"the work also runs on {gpu}, which is not in the figures. Add it to {option('gpus')}."
            for gpu in placed.left_out
        ]
        self._note_times(measurement, task.work)
        added = annotations_of(task, measurement, parts)
        return build_record(placed.blank, task.work, measurement, added), [*measurement.faults, *added.faults]

    def _note_times(self, measurement: Measurement, work: Work) -> None:
        chunks, batch = measurement.chunks, work.calls_in_one
        self.seconds_per_call = [(one.end_s - one.start_s - one.setup_s) / one.calls / batch for one in chunks]
        self.calls_per_round = statistics.median_low(chunk.calls for chunk in chunks) * batch

    def _say_if_waiting(self, measurement: Measurement, manner: str, is_surely_there: bool) -> None:
        """Tell a GPU that waits for the host from one on which the work may not run at all."""
        busy_share = max((one.busy_share for one in measurement.devices if one.busy_share is not None), default=None)
        seconds = measurement.chunks[-1].end_s - measurement.chunks[0].start_s
        if measurement.is_idle and any(activity.may_have_worked(one, seconds) for one in measurement.devices):
            return  # its interval holds both
        if measurement.is_idle and not is_surely_there:
            measurement.faults.append(Fault(diagnosis.stayed_idle(measurement.devices, bool(self._meters.choice.gpus))))
        elif measurement.is_idle:
            measurement.warnings.append(diagnosis.waiting_for_host(busy_share))
        elif busy_share is not None and busy_share < activity.WAITING_SHARE:
            is_grave = busy_share < _WAITING_SHARES.get(manner, _WAITING_SHARES["function"])
            (measurement.warnings if is_grave else measurement.notes).append(diagnosis.waiting_for_host(busy_share))


def _window_task(units: Mapping[str, float], fingerprint: str) -> Task:
    return Task(Work(lambda: None, units=units), fingerprint, method={"launch": "window"})


def _taken(opening: Opening, limits: Limits, in_turns: InTurns | None) -> Measurement:
    _, sampler, loop, warm_up, _ = opening
    if in_turns is None or not (measurement := in_turns(opening)):
        return _measured(sampler, loop, limits, None if in_turns else warm_up)
    caveats.add_remarks(measurement, loop, limits)
    return measurement


def _measured(sampler: Sampler, loop: Loop, limits: Limits, warm_up: Chunk | None) -> Measurement:
    with tracers.paused():  # the warm-up is traced, so that the work still counts as covered
        measurement = stack.call_in_a_new_chunk(lambda: sampler.measure(loop, limits, warm_up))
        for _ in range(_MOST_RESTARTS):
            had_one_off = loop.work.had_one_off if loop.calls_made == 1 else None
            if not loop.compiled_since(measurement.chunks[0]) and not (had_one_off and had_one_off()):
                break
            first, measurement = measurement, stack.call_in_a_new_chunk(lambda: sampler.measure(loop, limits, None))
            measurement.seconds, measurement.learning_s = first.seconds + measurement.seconds, first.learning_s
    caveats.widen(measurement, loop)
    caveats.add_remarks(measurement, loop, limits)
    return measurement


def _sensors(sampler: Sampler) -> list[str]:
    return [one.uuid for one in sampler.identities] if sampler.is_gpu else [CPU]
