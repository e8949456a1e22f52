"""Measures one task, alone or in turns with other work: finds its meter, takes the sensors' locks, and runs it."""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
from collections.abc import Iterator, Mapping, Sequence

from pytest_energybench.errors import MeterError, option
from pytest_energybench.estimation.observations import Chunk, Measurement
from pytest_energybench.measure import caveats, stack, tracers, windows
from pytest_energybench.measure.loop import Loop
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.placement import Placement, samplers_for_a_window, where_a_window_ran
from pytest_energybench.measure.record_builder import (
    Measured,
    build_record,
    check_units,
    meter_info,
    part_metrics,
    record_header,
)
from pytest_energybench.measure.sampler import Sampler
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.task import Task, Work
from pytest_energybench.measure.turns.interleaving import Interleaving, Turns, WarmedUp
from pytest_energybench.meters.gpu import Gpu
from pytest_energybench.meters.lock import CPU, SensorLocks
from pytest_energybench.results.intervals import Metric
from pytest_energybench.results.metrics import WHOLE
from pytest_energybench.results.record import MeterInfo, Record
from pytest_energybench.system import device

__tracebackhide__ = True

MOST_RETRIES = 2
"""After measurements with a fault that may pass."""
_MOST_RESTARTS = 3  # after measurements in which torch compiled
_EXPENSIVE_CALL_S = 1.0  # too long to make again only to warm the card


@dataclasses.dataclass
class _Placed:
    """A task that has been warmed up, and whose meter is known."""

    task: Task
    placement: Placement
    work: WarmedUp
    left_out: Sequence[Gpu] | None = None
    """The GPUs that it uses too, and that the user did not name. None until it has been measured."""


class Bench:
    def __init__(
        self, meters: MeterPool, locks: SensorLocks, limits: Limits, earlier_meter: MeterInfo | None = None
    ) -> None:
        """The sources of `earlier_meter` are read again, if they can be trusted. The caller releases the locks."""
        self.meters, self.locks, self.limits, self._earlier_meter = meters, locks, limits, earlier_meter
        self._sources = {one.uuid: one.source for one in earlier_meter.devices if one.source} if earlier_meter else {}
        self._placed: _Placed | None = None
        self._since_warm_up = contextlib.ExitStack()
        # Each of these is from the latest measurement.
        self.seconds_per_call: list[float] = []
        self.calls_per_round = 1

    @property
    def result(self) -> object:
        """What the work's last call returned."""
        return self._placed.work.loop.result if self._placed else None

    @contextlib.contextmanager
    def warmed_up(self, task: Task) -> Iterator[Record]:
        """Warm the task up, find its meter, and give its record's header. Measure it inside, for the first time."""
        check_units(task.work)
        loop = self._loop(task.work)
        placement = Placement(self.meters, loop)
        with self._since_warm_up:
            if likely := placement.before_warm_up():
                self._begin(likely, placement)  # the warm-up heats the card, so it is watched too
            warm_up = loop.warm_up()
            sampler = placement.after_warm_up(likely, self._earlier_meter)
            self._placed = _Placed(
                task, placement, WarmedUp(WHOLE, sampler, loop, warm_up, self._header(sampler, task))
            )
            if sampler is not likely:
                self._move(self._placed, sampler)
            yield self._placed.work.header

    def measure(self, limits: Limits) -> Measured:
        """Measure the task alone."""
        return self._measure(limits, None)

    def measure_in_turns(self, limits: Limits, interleaving: Interleaving) -> tuple[Measured, Turns]:
        """Measure the task in turns with other sides, or alone if they prove unable to take any."""
        return self._measure(limits, interleaving), interleaving.turns

    def measure_others(self, limits: Limits, interleaving: Interleaving) -> Turns:
        """Have other sides take turns on the task's meter, without the task itself."""
        assert self._placed is not None
        work = self._placed.work
        for part in (WHOLE, *self._placed.task.parts):
            with self._sampling(work.sampler):
                interleaving.among_the_others(work._replace(part=part, warm_up=None), limits)
        return interleaving.turns

    def measure_beside(self, work: Work, limits: Limits) -> dict[str, Metric]:
        """The metrics of other work, on the meter of the task."""
        assert self._placed is not None
        if isinstance(metrics := self._part(self._placed, WHOLE, work, limits, None), MeterError):
            raise metrics
        return metrics

    def for_other_work(self, limits: Limits) -> Bench:
        """Another bench, which reads the same sources."""
        return Bench(self.meters, self.locks, limits, self._earlier_meter)

    def let_go(self) -> None:
        """Drop the work, with all that it holds."""
        self._placed = None

    @contextlib.contextmanager
    def window(self, window: windows.Window) -> Iterator[None]:
        """Measure all that happens inside it, on every meter that may see it, and fill `window` in."""
        wait, meters = window.sync or device.synchronize, self.meters
        self.locks.hold(meters.likely_sensors(cuda_index=0))
        wait()
        samplers = samplers_for_a_window(meters)
        with contextlib.ExitStack() as sampling:
            self.locks.hold([sensor for sampler in samplers for sensor in _sensors(sampler)])
            for sampler in samplers:
                sampling.enter_context(self._sampling(sampler))
                sampler.open_window()
            allocations = device.allocations()
            with tracers.paused():
                start_s = meters.clock.now_s()
                yield
                wait()
                chunk = Chunk(start_s, meters.clock.now_s(), 1)
            seen = [(sampler, sampler.close_window(chunk)) for sampler in reversed(samplers)][::-1]
        has_allocated, are_named = device.allocations() != allocations, bool(meters.named_gpus)
        sampler, measurement = where_a_window_ran(meters, seen, has_allocated)
        caveats.say_if_waiting(measurement, _window_task({}, ""), has_allocated and not are_named, are_named)
        measurement.faults += caveats.of_tracers()
        window.closed = windows.Closed(sampler, measurement, dict(window.units()), window.fingerprint)
        window.record = self.total_of([window])

    def total_of(self, some: Sequence[windows.Window]) -> Record:
        """The record of these closed windows together."""
        closed = [one.closed for one in some if one.closed]
        sampler, measurement, units, fingerprint = windows.total(closed) if closed[1:] else closed[0]
        task = _window_task(units, fingerprint)
        self._note_times(measurement, task.work)
        return build_record(self._header(sampler, task), task.work, measurement)

    def _measure(self, limits: Limits, interleaving: Interleaving | None) -> Measured:
        """Measure the whole until no fault is left that may pass, and then each part."""
        assert self._placed is not None
        placed, task = self._placed, self._placed.task
        for retries_left in range(MOST_RETRIES, -1, -1):
            measurement = self._whole(placed, limits, interleaving)
            may_pass = measurement.faults and all(fault.may_pass for fault in measurement.faults)
            if not (may_pass and retries_left and placed.work.sampler.wait_until_undisturbed(self.limits.max_s)):
                break
        parts = {name: self._part(placed, name, work, self.limits, interleaving) for name, work in task.parts.items()}
        self._note_times(measurement, task.work)
        record = build_record(placed.work.header, task.work, measurement)
        return Measured(
            record, parts, measurement.chunks[0].start_s, measurement.curve, placed.work.loop.calls_made == 1
        )

    def _whole(self, placed: _Placed, limits: Limits, interleaving: Interleaving | None) -> Measurement:
        if placed.left_out is None:
            measurement = self._where_it_runs(placed, limits, interleaving)
            placed.left_out = placed.placement.left_out()
        elif placed.placement.site.external:
            self._begin(placed.work.sampler, placed.placement)
            measurement = self._where_it_runs(placed, limits, interleaving)
        else:
            with self._sampling(placed.work.sampler):
                measurement = _taken(placed.work, limits, interleaving)
        sampler = placed.work.sampler
        metered = [one.uuid for one in sampler.identities]
        is_surely_there = sampler.is_gpu and not placed.placement.known_uuids().isdisjoint(metered)
        caveats.say_if_waiting(measurement, placed.task, is_surely_there, bool(self.meters.named_gpus))
        measurement.blind_spots += [
            f"the work also runs on {gpu}, which is not in the figures. Add it to {option('gpus')}."
            for gpu in placed.left_out
        ]
        return measurement

    def _where_it_runs(self, placed: _Placed, limits: Limits, interleaving: Interleaving | None) -> Measurement:
        """A measurement that is taken again on another meter if the work turns out to run elsewhere."""
        with self._since_warm_up:
            while True:
                with placed.placement.watching(placed.work.sampler):
                    measurement = _taken(placed.work, limits, interleaving)
                placed.work = placed.work._replace(warm_up=None)
                if (
                    sampler := placed.placement.after_measuring(placed.work.sampler, measurement)
                ) is placed.work.sampler:
                    return measurement
                self._move(placed, sampler)

    def _part(
        self, placed: _Placed, name: str, work: Work, limits: Limits, interleaving: Interleaving | None
    ) -> dict[str, Metric] | MeterError:
        loop = self._loop(work)
        loop.keep_to_gpus_in_use()
        try:
            with self._sampling(placed.work.sampler):
                warmed_up = placed.work._replace(part=name, loop=loop, warm_up=loop.warm_up())
                return part_metrics(_taken(warmed_up, limits, interleaving), work)
        except MeterError as error:
            return error

    def _move(self, placed: _Placed, sampler: Sampler) -> None:
        """Go on with this sampler, which has not seen the warm-up."""
        self._begin(sampler, placed.placement)
        loop = placed.work.loop
        warm_up = loop.warm_up() if loop.call_s < _EXPENSIVE_CALL_S else placed.work.warm_up
        placed.work = WarmedUp(WHOLE, sampler, loop, warm_up, self._header(sampler, placed.task))

    def _begin(self, sampler: Sampler, placement: Placement) -> None:
        self._since_warm_up.close()
        self.locks.hold([*_sensors(sampler), *placement.other_sensors_to_lock(sampler)])
        self._since_warm_up.enter_context(self._sampling(sampler))

    @contextlib.contextmanager
    def _sampling(self, sampler: Sampler) -> Iterator[None]:
        try:
            sampler.begin(self._sources)
            yield
        finally:
            sampler.end()

    def _loop(self, work: Work) -> Loop:
        return Loop.of(work, self.limits.max_s, self.meters.clock)

    def _header(self, sampler: Sampler, task: Task) -> Record:
        driver = self.meters.backend.driver if sampler.is_gpu else None
        return record_header(meter_info(sampler, self.meters), task, driver)

    def _note_times(self, measurement: Measurement, work: Work) -> None:
        chunks, batch = measurement.chunks, work.calls_in_one
        self.seconds_per_call = [(one.end_s - one.start_s - one.setup_s) / one.calls / batch for one in chunks]
        self.calls_per_round = statistics.median_low(chunk.calls for chunk in chunks) * batch


def _window_task(units: Mapping[str, float], fingerprint: str) -> Task:
    return Task(Work(lambda: None, units=units), fingerprint, method={"launch": "window"})


def _taken(work: WarmedUp, limits: Limits, interleaving: Interleaving | None) -> Measurement:
    measurement = interleaving.with_the_others(work, limits) if interleaving else None
    measurement = measurement or _alone(work.sampler, work.loop, limits, None if interleaving else work.warm_up)
    caveats.add_remarks(measurement, work.loop, limits)
    return measurement


def _alone(sampler: Sampler, loop: Loop, limits: Limits, warm_up: Chunk | None) -> Measurement:
    with tracers.paused():  # the warm-up is traced, so that the work still counts as covered
        measurement = stack.call_in_a_new_chunk(lambda: sampler.measure(loop, limits, warm_up))
        for _ in range(_MOST_RESTARTS):
            if not loop.one_offs.compiled_since(measurement.chunks[0]):
                break
            first, measurement = measurement, stack.call_in_a_new_chunk(lambda: sampler.measure(loop, limits, None))
            measurement.seconds, measurement.learning_s = first.seconds + measurement.seconds, first.learning_s
    caveats.allow_for_few_calls(measurement, loop)
    return measurement


def _sensors(sampler: Sampler) -> list[str]:
    return [one.uuid for one in sampler.identities] if sampler.is_gpu else [CPU]
