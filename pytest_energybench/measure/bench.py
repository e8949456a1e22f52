"""Measures one task: finds its meter, takes the sensors' locks, runs the loop, and makes the record."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from pytest_energybench import device
from pytest_energybench.clock import now_s
from pytest_energybench.errors import EnergybenchError, MeterError, option
from pytest_energybench.estimation import activity, diagnosis
from pytest_energybench.estimation.observations import Chunk, Measurement
from pytest_energybench.measure import caveats, tracers
from pytest_energybench.measure.device_selection import DeviceSelection
from pytest_energybench.measure.loop import Loop
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.record_builder import blank_record, build_record, check_units, meter_info, metrics_of
from pytest_energybench.measure.sampler import Sampler
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.task import Task
from pytest_energybench.measure.work import Site, Work
from pytest_energybench.meters.lock import CPU, SensorLocks
from pytest_energybench.results.metrics import WHOLE
from pytest_energybench.results.record import MeterInfo, Metric, Record

__tracebackhide__ = True

_EXPENSIVE_CALL_S = 1.0  # too long to make again only to warm the card
_MOST_RESTARTS = 3  # after measurements that held one-off costs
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
        once the meter is known. It may add to it, or raise to spare the measurement. The caller releases the locks."""
        self._meters, self._locks, self.limits = meters, locks, limits
        self._earlier_meter, self._vet = earlier_meter, vet
        self._sources = {one.uuid: one.source for one in earlier_meter.devices if one.source} if earlier_meter else {}
        self._placed: _Placed | None = None
        # Each of these is from the latest measurement.
        self.record: Record | None = None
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
                blank = self._vetted_blank(sampler, task)
                measurement, warm_up = self._taken(Opening(WHOLE, sampler, loop, warm_up, blank), in_turns), None
                if (sampler := selection.after_measuring(sampler, measurement)) is begun:
                    break
        self._placed = _Placed(task, loop, sampler, blank, sampler.is_gpu and selection.is_known_to_run_on(sampler))
        return self._keep(self._placed, measurement, in_turns)

    def measure_again(self, limits: Limits) -> Record:
        """Measure the same task on the same meter, with no warm-up."""
        assert self._placed is not None
        with self._sampling(self._placed.sampler):
            measurement = _measured(self._placed.sampler, self._placed.loop, limits, None)
        return self._keep(self._placed, measurement)

    def measure_part(self, work: Work, limits: Limits | None = None) -> dict[str, Metric]:
        """The metrics of other work, on the meter of the task."""
        if self._placed is None:
            raise EnergybenchError("measure_part uses the meter of the test's own measurement. Call it after that.")
        return self._part(self._placed, WHOLE, work, None, limits)

    def let_go(self) -> None:
        """Drop the work, with all that it holds. The record stays."""
        self._placed = None

    @contextlib.contextmanager
    def window(
        self, sync: Callable[[], object] | None, units: Callable[[], Mapping[str, float]], fingerprint: str
    ) -> Iterator[None]:
        """Measure all that happens inside it. `units` is asked at its end."""
        wait, meters = sync or device.synchronize, self._meters

        def task(units: Mapping[str, float]) -> Task:
            return Task(Work(wait, units=units), fingerprint, method={"launch": "window"})

        if known := meters.sampler(Site(device.uuids_in_use()), may_use_gpu=True):
            self._vetted_blank(known, task({}))
        samplers = [known] if known else meters.every_sampler()
        sensors = [sensor for sampler in samplers for sensor in _sensors(sampler)]
        with contextlib.ExitStack() as sampling:
            self._locks.hold(sensors)
            wait()
            for sampler in samplers:
                sampling.enter_context(self._sampling(sampler))
                sampler.open_window()
            bystanders, allocations = meters.bystanders(), device.allocations()
            with tracers.paused():
                start_s = now_s()
                yield
                wait()
                chunk = Chunk(start_s, now_s(), 1)
            unmetered = bystanders.were_quiet(bystanders.stirred(sensors))
            closed = [(sampler, sampler.close_window(chunk)) for sampler in reversed(samplers)]
        busy = [(sampler, measurement) for sampler, measurement in closed if sampler.is_gpu and not measurement.is_idle]
        sampler, measurement = (busy or closed)[0]
        if not sampler.is_gpu and device.uuids_in_use():
            meters.sampler(Site(device.uuids_in_use()))  # raises what is wrong with metering that GPU
        measurement.warnings += [
            f"{gpu} woke during the window, and is not in the figures. If the work runs there too, name all its GPUs "
            f"with {option('gpus')}."
            for gpu in unmetered
        ]
        if self.record:
            measurement.notes.append("this test opened several windows, and only the last is stored.")
        done, is_surely_there = task(units()), device.allocations() != allocations and not meters.choice.gpus
        blank = self._vetted_blank(sampler, done)
        self._keep(_Placed(done, Loop(done.work, wait), sampler, blank, is_surely_there), measurement)

    @contextlib.contextmanager
    def _sampling(self, sampler: Sampler) -> Iterator[None]:
        try:
            sampler.begin(self._sources)
            yield
        finally:
            sampler.end()

    def _vetted_blank(self, sampler: Sampler, task: Task) -> Record:
        driver = self._meters.backend.driver if sampler.is_gpu else None
        self._vet(blank := blank_record(meter_info(sampler, self._meters), task, driver))
        return blank

    def _part(
        self, placed: _Placed, name: str, work: Work, in_turns: InTurns | None, limits: Limits | None = None
    ) -> dict[str, Metric]:
        loop = Loop(work, work.sync or device.waiter_for_gpus_in_use(), self.limits.max_s)
        with self._sampling(placed.sampler):
            opening = Opening(name, placed.sampler, loop, loop.warm_up(), placed.blank)
            return metrics_of(self._taken(opening, in_turns, limits), work)

    def _taken(self, opening: Opening, in_turns: InTurns | None, limits: Limits | None = None) -> Measurement:
        _, sampler, loop, warm_up, _ = opening
        if in_turns is None or not (measurement := in_turns(opening)):
            return _measured(sampler, loop, limits or self.limits, None if in_turns else warm_up)
        caveats.add_notes(measurement, loop, self.limits)
        return measurement

    def _keep(self, placed: _Placed, measurement: Measurement, in_turns: InTurns | None = None) -> Record:
        parts: dict[str, dict[str, Metric] | MeterError] = {}
        for name, work in placed.task.parts.items():
            try:
                parts[name] = self._part(placed, name, work, in_turns)
            except MeterError as error:
                parts[name] = error
        self._say_if_waiting(placed, measurement)
        measurement.warnings += tracers.warnings()
        self.record = build_record(placed.blank, placed.task, measurement, parts)
        chunks, batch = measurement.chunks, placed.task.work.calls_in_one
        self.seconds_per_call = [(one.end_s - one.start_s - one.setup_s) / one.calls / batch for one in chunks]
        self.calls_per_round = statistics.median_low(chunk.calls for chunk in chunks) * batch
        return self.record

    def _say_if_waiting(self, placed: _Placed, measurement: Measurement) -> None:
        """Tell a GPU that waits for the host from one on which the work may not run at all."""
        busy_share = max((one.busy_share for one in measurement.devices if one.busy_share is not None), default=None)
        task, site = placed.task, placed.task.work.site
        manner = task.method.get("launch") or (task.subject.kind if task.subject else "")
        if measurement.is_idle and not placed.is_surely_there:
            advice = f" Check {option('gpus')}." * bool(self._meters.choice.gpus)
            measurement.warnings.append(diagnosis.stayed_idle(measurement.devices) + advice)
        elif measurement.is_idle:
            measurement.warnings.append(diagnosis.waiting_for_host(busy_share))
        elif busy_share is not None and busy_share < activity.WAITING_SHARE and not (site and site.external):
            is_grave = busy_share < _WAITING_SHARES.get(manner, _WAITING_SHARES["function"])
            (measurement.warnings if is_grave else measurement.notes).append(diagnosis.waiting_for_host(busy_share))


def _measured(sampler: Sampler, loop: Loop, limits: Limits, warm_up: Chunk | None) -> Measurement:
    with tracers.paused():  # the warm-up is traced, so that the work still counts as covered
        measurement = sampler.measure(loop, limits, warm_up)
        for _ in range(_MOST_RESTARTS):
            had_one_off = loop.work.had_one_off if loop.calls_made == 1 else None
            if not loop.compiled_since(measurement.chunks[0]) and not (had_one_off and had_one_off()):
                break
            first, measurement = measurement, sampler.measure(loop, limits, None)
            measurement.seconds, measurement.learning_s = first.seconds + measurement.seconds, first.learning_s
    caveats.widen(measurement, loop)
    caveats.add_notes(measurement, loop, limits)
    return measurement


def _sensors(sampler: Sampler) -> list[str]:
    return [one.uuid for one in sampler.identities] if sampler.is_gpu else [CPU]
