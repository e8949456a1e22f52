"""Takes measurements on GPUs: runs the loop here, while the monitor process reads the sensors."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import random
import time
from collections.abc import Callable, Mapping, Sequence

from pytest_energybench.errors import MeterError
from pytest_energybench.estimation import diagnosis
from pytest_energybench.estimation.differences import RoundEnergies
from pytest_energybench.estimation.observations import Chunk, DeviceFigures, Measurement, Round, Widening
from pytest_energybench.measure import caveats
from pytest_energybench.measure.loop import Loop
from pytest_energybench.measure.monitor.client import Monitor
from pytest_energybench.measure.monitor.convergence import LONG_CALL_S
from pytest_energybench.measure.monitor.server import MonitorServer, SensorFacts
from pytest_energybench.measure.sampler import BlockPlan, Cycle
from pytest_energybench.measure.stopping import GPU_RULE, Limits
from pytest_energybench.meters.readings import STATUS_INTERVAL_S, Identity
from pytest_energybench.results.intervals import Interval
from pytest_energybench.system import host_cache
from pytest_energybench.system.clock import now_s, starved_s

_RAMP_S = 0.35
_PULSE_UPDATES, _LONGEST_PULSING_S = 12, 1.5
_FEWEST_PULSE_UPDATES, _SHORTEST_PULSING_S = 8, 0.6
_OFF_PERIODS, _ON_PERIODS = (0.3, 1.1), (0.3, 1.3)  # the ranges that the pulses are drawn from
_ADVICE_WAIT_S = 0.05
_NEGLIGIBLE_SETUP_SHARE = 0.002


def remembered_source(uuid: str) -> str:
    """The source that a card was first read by, so that every run reads the same one."""
    return host_cache.recall("sources", uuid)


class GpuSampler:
    is_gpu = True

    def __init__(self, kind: str, monitor: Monitor, identities: Sequence[Identity], external: bool = False) -> None:
        self.kind, self.identities = kind, identities
        self._monitor, self._external = monitor, external
        self._sources: dict[str, str] = {}
        self._facts = SensorFacts(surveyed=False)
        self._learning_s = 0.0

    def begin(self, sources: Mapping[str, str]) -> None:
        uuids = [identity.uuid for identity in self.identities]
        self._sources = {uuid: sources.get(uuid) or remembered_source(uuid) for uuid in uuids}
        self._facts = self._monitor.ask(MonitorServer.begin, uuids, self._sources, self._external)

    def end(self) -> None:
        with contextlib.suppress(MeterError):
            self._monitor.tell(MonitorServer.end)

    def measure(self, loop: Loop, limits: Limits, warm_up: Chunk | None) -> Measurement:
        if self._learn(loop, warm_up):
            warm_up = None
        measurement = self._repeat(loop, limits, warm_up)
        if loop.work.setup:
            self._leave_out_setup(measurement, loop, limits)
        return self._checked(measurement)

    def wait_until_undisturbed(self, most_s: float) -> bool:
        until_s = now_s() + self._facts.utilisation_lag_s + most_s  # at first its utilisation is that of our own work
        while not (is_undisturbed := self._monitor.ask(MonitorServer.is_undisturbed)) and now_s() < until_s:
            time.sleep(STATUS_INTERVAL_S)
        return is_undisturbed

    def open_window(self) -> None:
        self._learn(None, None)
        self._monitor.ask(MonitorServer.open_window)

    def close_window(self, chunk: Chunk) -> Measurement:
        measurement = self._monitor.ask(MonitorServer.close_window, [chunk])
        return self._checked(dataclasses.replace(measurement, stopped_by="window", seconds=chunk.end_s - chunk.start_s))

    def plan_blocks(self, loop: Loop, limits: Limits, warm_up: Chunk | None) -> BlockPlan:
        self._learn(loop, warm_up)
        return self._monitor.ask(MonitorServer.plan_blocks, loop.call_s)

    def block_energies(
        self, rounds: Sequence[Round], cycle_s: float, is_last: bool
    ) -> Callable[[], RoundEnergies | Cycle | None]:
        return self._monitor.ask_ahead(MonitorServer.block_energies, rounds, cycle_s, is_last)

    def close_blocks(self, energies: RoundEnergies, chunks: Sequence[Chunk]) -> tuple[RoundEnergies, list[Measurement]]:
        energies, measurements = self._monitor.ask(MonitorServer.close_blocks, chunks)
        self._checked(measurements[-1])
        return energies, measurements

    def _checked(self, measurement: Measurement) -> Measurement:
        if self._learning_s:
            measurement.learning_s, self._learning_s = self._learning_s, 0.0
        if self._external and measurement.is_idle:
            raise MeterError(diagnosis.stayed_idle(measurement.devices, are_named=True))
        return measurement

    def _learn(self, loop: Loop | None, warm_up: Chunk | None) -> bool:
        """Run whichever tests of the sensors are still owed, and say whether there were any."""
        began_s, owed = now_s(), not self._facts.surveyed
        if owed:
            for uuid, source in self._monitor.ask(MonitorServer.survey, warm_up, self._sources).items():
                if not remembered_source(uuid):
                    host_cache.remember("sources", uuid, source)
            self.begin(self._sources)
        period_s = self._facts.pulse_period_s or 0.0
        if loop and not loop.work.warm_up and loop.call_s < period_s < _LONGEST_PULSING_S / _FEWEST_PULSE_UPDATES:
            self._pulse(loop, period_s)
            self.begin(self._sources)
            owed = True
        self._learning_s += (now_s() - began_s) * owed
        return owed

    def _pulse(self, loop: Loop, period_s: float) -> None:
        """Switch the work on and off at uneven times, which shows how much of the time the sensor sees."""
        chunks = [loop.chunk(calls) for calls in loop.sizes(_RAMP_S)]
        uneven, steady = random.Random(0), len(chunks)
        until_s = now_s() + max(_SHORTEST_PULSING_S, min(_PULSE_UPDATES * period_s, _LONGEST_PULSING_S))
        while now_s() < until_s:
            time.sleep(period_s * uneven.uniform(*_OFF_PERIODS))
            chunks.append(loop.chunk(max(1, round(period_s * uneven.uniform(*_ON_PERIODS) / loop.call_s))))
        self._monitor.ask(MonitorServer.learn_windows, chunks, len(chunks) - steady)

    def _repeat(self, loop: Loop, limits: Limits, warm_up: Chunk | None) -> Measurement:
        began_s = now_s()
        can_fit = limits.max_s >= self._facts.shortest_fit_s and not loop.work.idles_by_design
        measurement = self._fitted(loop, limits, warm_up) if can_fit else None
        if measurement is None:
            self._monitor.ask(MonitorServer.open_window)
            chunks = [loop.chunk(calls) for calls in loop.sizes(limits.max_s)]
            measurement = dataclasses.replace(
                self._monitor.ask(MonitorServer.close_window, chunks[loop.one_offs.steady_from(chunks) :]),
                stopped_by="max-time",
            )
        measurement.seconds = now_s() - (warm_up.start_s if warm_up else began_s)
        return measurement

    def _fitted(self, loop: Loop, limits: Limits, warm_up: Chunk | None) -> Measurement | None:
        monitor = self._monitor
        monitor.tell(MonitorServer.start_repeating, GPU_RULE.under(limits), warm_up, loop.one_offs)
        cores_before = caveats.CoreTime.now()
        stopped_by, last_end_s, starved_before_s = "max-time", None, starved_s()
        for calls in loop.sizes(limits.max_s):
            chunk = loop.chunk(calls)
            if last_end_s:  # the microseconds between two chunks are no pause
                chunk = chunk._replace(start_s=last_end_s, lead_s=chunk.start_s - last_end_s)
            chunk = chunk._replace(starved_s=starved_s() - starved_before_s)
            starved_before_s += chunk.starved_s
            monitor.tell(MonitorServer.add, chunk)
            advice, last_end_s = monitor.advice(), chunk.end_s
            if loop.call_s > LONG_CALL_S and not advice.stop:
                time.sleep(_ADVICE_WAIT_S)
                advice, last_end_s = monitor.advice(), None
            if advice.stop:
                stopped_by = "precision"
                break
            if advice.pause_s:
                time.sleep(advice.pause_s)
                last_end_s = None
        stolen_share = caveats.CoreTime.now().stolen_share_since(cores_before)
        measurement = monitor.ask(MonitorServer.finish_repeating)
        if measurement:
            caveats.allow_for_stolen_time(measurement, stolen_share)
        return measurement and dataclasses.replace(measurement, stopped_by=stopped_by)

    def _leave_out_setup(self, measurement: Measurement, loop: Loop, limits: Limits) -> None:
        """Take the setup's energy out of the measurement.

        The sensor is too slow to tell a setup from its call, so the setup is measured alone and subtracted.
        """
        chunks = measurement.chunks
        share = sum(chunk.setup_s for chunk in chunks) / sum(chunk.end_s - chunk.start_s for chunk in chunks)
        if share < _NEGLIGIBLE_SETUP_SHARE:
            return
        self.begin({device.identity.uuid: device.source for device in measurement.devices})
        alone = loop.of_setups()
        setup = self._repeat(alone, limits, alone.warm_up())
        measurement.faults += [fault for fault in setup.faults if fault not in measurement.faults]
        by_uuid = {one.identity.uuid: one.energy_j for one in setup.devices}
        for device in measurement.devices:
            net_j = device.energy_j.minus(by_uuid[device.identity.uuid]) if device.identity.uuid in by_uuid else None
            if not net_j or net_j.low <= 0:
                net_j = _by_time_alone(device, measurement.time_s, net_j)
                measurement.warnings.append(
                    f"setup takes {share:.0%} of the time, which is too much to subtract. The interval is what the "
                    "card can have drawn during a call. Move that work out of setup, or put more work in each call."
                )
            own_j = Interval.plus_minus(net_j.value, device.energy_j.half_width)
            device.energy_j = own_j.replaced(low=max(own_j.low, net_j.low), high=min(own_j.high, net_j.high))
            device.widen(Widening.SETUP, net_j)
            device.power_w = net_j.scaled(1 / measurement.time_s.value)


def _by_time_alone(device: DeviceFigures, time_s: Interval, net_j: Interval | None) -> Interval:
    """A call's energy, between what its time costs at idle and at the power limit. `device` still holds the setup."""
    low_j = time_s.low * (device.idle_w.low if device.idle_w else 0.0)
    at_limit_j = time_s.high * (device.identity.power_limit_w or math.inf)
    high_j = min(at_limit_j, device.energy_j.high)
    value_j = net_j.value if net_j and low_j < net_j.value < high_j else (low_j + high_j) / 2
    return Interval(value_j, low_j, high_j)
