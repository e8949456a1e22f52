"""Polls the GPUs in the monitor process, keeps their estimates current, and tells the loop when to stop."""

from __future__ import annotations

import copy
import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from pytest_energybench.estimation import calibration, diagnosis
from pytest_energybench.estimation.differences import RoundEnergies, chunks_of, span_s, unstalled
from pytest_energybench.estimation.energy_curve import EnergyCurve
from pytest_energybench.estimation.observations import (
    TRACE_POINTS,
    Chunk,
    DeviceFigures,
    Measurement,
    Round,
    Widening,
    time_per_call,
)
from pytest_energybench.estimation.one_offs import OneOffs
from pytest_energybench.estimation.sensor_model import RERUN_SCATTER, SensorModel
from pytest_energybench.measure.monitor import blocks
from pytest_energybench.measure.monitor.convergence import Advice, Convergence
from pytest_energybench.measure.monitor.live_gpu import LiveGpu
from pytest_energybench.measure.sampler import BlockPlan, Cycle
from pytest_energybench.measure.stopping import StoppingRule
from pytest_energybench.meters.gpu import open_backend
from pytest_energybench.results.intervals import Interval
from pytest_energybench.system.clock import now_s

_HISTORY_S = 20.0  # kept between measurements, to sharpen the grid
_TRACE_BEFORE_S, _TRACE_AFTER_S = 1, 0.2
_SHORTEST_FIT_PERIODS = 3.5
_RESERVE_WAIT_PERIODS = 3
_PATIENCE_S, _PATIENCE_PERIODS = 3, 6  # together, after which a source that shows nothing new is frozen
_FIRST_CALL_END_S = 0.01  # of a first call, only its end is sure to have been on the GPU
_NAP_S = 0.02


class Request(NamedTuple):
    number: int | None
    """None wants no answer. The number keeps a late answer to an interrupted request from passing for the next."""
    method: Callable[..., object]
    """Of MonitorServer."""
    args: Sequence[object]
    kwargs: Mapping[str, object]
    in_library_call: bool


class Response(NamedTuple):
    number: int | None
    """None for advice, which is sent unasked."""
    answer: object
    """What the method returned, or its MeterError."""


@dataclasses.dataclass(frozen=True)
class SensorFacts:
    """What the loop needs to know of the sensors."""

    surveyed: bool
    pulse_period_s: float | None = None
    """The period of a power reading whose window is still to be learned."""
    shortest_fit_s: float = 0.0
    utilisation_lag_s: float = 0.0


class MonitorServer:
    def __init__(self, backend_name: str) -> None:
        self._backend = open_backend(backend_name)
        self._known: dict[str, LiveGpu] = {}
        self._gpus: list[LiveGpu] = []
        self._convergence: Convergence | None = None
        self._blocks: blocks.FittedBlocks | None = None
        self._external = False

    @property
    def active(self) -> bool:
        return self._convergence is not None

    def begin(self, uuids: Sequence[str], sources: Mapping[str, str], external: bool) -> SensorFacts:
        self.end()
        for uuid in uuids:
            if uuid not in self._known:
                self._known[uuid] = LiveGpu(self._backend.find(uuid))
        self._gpus, self._external = [self._known[uuid] for uuid in uuids], external
        for live in self._gpus:
            live.card.readings.forget_before(now_s() - _HISTORY_S)
            live.start(sources.get(live.card.identity.uuid))
        cards = self._cards()
        if not all(card.trusted for card in cards):
            return SensorFacts(surveyed=False)
        unlearned_s = [live.card.sensor.period_s for live in self._gpus if live.needs_pulses]
        shortest_s = max(_SHORTEST_FIT_PERIODS * card.sensor.period_s + card.sensor.reach_s for card in cards)
        return SensorFacts(
            True, max(unlearned_s, default=None), shortest_s, cards[0].readings.datasheet.utilisation_lag_s
        )

    def end(self) -> None:
        self._convergence = None
        for live in self._gpus:
            live.poller.stop()

    def survey(self, work: Chunk | None, sources: Mapping[str, str]) -> dict[str, str]:
        """Learn the sensors while the GPUs idle, just after `work`. Returns the best source of each."""
        gpus = [live for live in self._gpus if not live.card.trusted]
        with ThreadPoolExecutor(len(self._gpus)) as pool:
            list(pool.map(lambda live: live.survey(sources.get(live.gpu.uuid), work), gpus))
        if work:
            for live in gpus:
                live.card.note_work([work._replace(start_s=max(work.start_s, work.end_s - _FIRST_CALL_END_S))])
        return {card.identity.uuid: card.sensor.source for card in self._cards()}

    def learn_windows(self, chunks: Sequence[Chunk], pulses: int) -> None:
        for live in self._gpus:
            card = live.card
            if live.needs_pulses:
                calibration.learn_window(card.sensor, card.readings.updates[card.sensor.source], chunks[-pulses:])
            live.pulsed = True
            card.note_work(chunks)

    def start_repeating(self, rule: StoppingRule, warm_up: Chunk | None, one_offs: OneOffs) -> None:
        self._convergence = Convergence(self._cards(), rule, warm_up, one_offs)

    def add(self, chunk: Chunk) -> None:
        if self._convergence:
            self._convergence.add(chunk)

    def advise(self) -> Advice:
        for live in self._gpus:
            live.check()
        return self._convergence.advise() if self._convergence else Advice()

    def finish_repeating(self) -> Measurement | None:
        """End the measurement, and give its figures. None if the work ended before the sensor had covered any of it."""
        assert self._convergence is not None
        convergence, self._convergence = self._convergence, None
        chunks = convergence.chunks
        for live in self._gpus:
            live.check()
            live.test_for_lag(chunks[-1].end_s)
        estimates = [estimate for card in self._cards() if (estimate := card.estimate(chunks))]
        if len(estimates) < len(self._gpus):
            return None
        own_warnings = []
        for card, estimate in zip(self._cards(), estimates, strict=True):
            power = calibration.power_source(card.sensors)
            check = card.estimate(chunks, power) if power and power != card.sensor.source else None
            figures = estimate.figures
            disagreements = list(diagnosis.disagreement_under_load(figures, check.figures)) if check else []
            if check and disagreements:
                figures.widen(Widening.SOURCES_DISAGREE, check.figures.energy_j)
                figures.power_w = figures.power_w.holding(check.figures.power_w)
            own_warnings.append([*disagreements, *diagnosis.busy_host(estimate.stalled_share)])
            card.note_work(chunks, None if estimate.figures.is_idle else estimate.fit.settling)
        measurement = self._measurement([one.figures for one in estimates], own_warnings, chunks, estimates[0].chunks)
        time_share = math.hypot(measurement.time_s.half_width_share, estimates[0].wandering_share)
        measurement.time_s = Interval.around(measurement.time_s.value, time_share)
        seconds = chunks[-1].end_s - chunks[0].start_s
        for live, estimate in zip(self._gpus, estimates, strict=True):
            if not estimate.clock_is_settled and not convergence.is_done:
                measurement.notes.append(f"{live.gpu}: {diagnosis.hunting_clock(seconds)}")
            if not estimate.activity_is_clear and not estimate.figures.is_idle and estimate.figures.busy_share is None:
                lag_s = live.gpu.datasheet.utilisation_lag_s
                measurement.notes.append(f"{live.gpu}: {diagnosis.may_wait_for_host(seconds, lag_s)}")
        return measurement

    def open_window(self) -> None:
        """Wait until each source that the figure may come from has shown the power before the window."""

        def has_shown(live: LiveGpu) -> bool:
            card, waited_s = live.card, now_s() - live.started_s
            reserves = [
                one for one in card.trusted[1:2] if waited_s < _RESERVE_WAIT_PERIODS * card.sensors[one].period_s
            ]
            sources = [card.sensor.source, *(reserves if card.needs_lag_test else ())]
            return all(len(card.steps(source, live.started_s)) for source in sources)

        self._wait_for(has_shown)

    def close_window(self, chunks: Sequence[Chunk]) -> Measurement:
        def has_passed_the_end(live: LiveGpu) -> bool:
            return live.card.window(chunks, live.started_s) is not None

        self._wait_for(has_passed_the_end)
        for live in self._gpus:
            live.test_for_lag(chunks[-1].end_s)
        self._wait_for(has_passed_the_end)  # by another source, if the first has just failed
        figures = [one for live in self._gpus if (one := live.card.window(chunks, live.started_s))]
        seconds = chunks[-1].end_s - chunks[0].start_s
        own_warnings = [list(diagnosis.window_limits(card, seconds)) for card in self._cards()]
        for card in self._cards():
            card.note_work(chunks)
        return self._measurement(figures, own_warnings, chunks, chunks)

    def is_undisturbed(self) -> bool:
        return all(live.is_undisturbed() for live in self._gpus)

    def plan_blocks(self, call_s: float) -> BlockPlan:
        return blocks.plan(self._cards(), call_s)

    def block_energies(self, rounds: Sequence[Round], cycle_s: float, is_last: bool) -> RoundEnergies | Cycle | None:
        _, end_s = span_s(rounds)
        self._wait_for(
            lambda live: bool((live.card.steps(live.card.sensor.source, live.started_s).end_s > end_s).any())
        )
        if not is_last and not cycle_s and (cycle := blocks.hunting_cycle(self._cards(), rounds)):
            return cycle
        settled = unstalled(rounds) if cycle_s else blocks.settled_rounds(self._cards(), rounds, is_last)
        fitted = self._blocks = blocks.FittedBlocks.of(self._cards(), settled, cycle_s) if settled else None
        return fitted.energies() if fitted and (is_last or fitted.activity_is_clear()) else None

    def close_blocks(self, chunks: Sequence[Chunk]) -> tuple[RoundEnergies, list[Measurement]]:
        """End a comparison on the rounds that were last fitted, and give each side's figures."""
        fitted = self._blocks
        assert fitted is not None
        for live in self._gpus:
            live.test_for_lag(chunks[-1].end_s)
            live.card.note_work(chunks)
        if fitted.sources != [card.sensor.source for card in self._cards()]:
            fitted = blocks.FittedBlocks.of(self._cards(), fitted.rounds, fitted.cycle_s) or fitted
        sides = [fitted.figures(side) for side in range(len(fitted.rounds[0]))]
        # The cards are inspected once, and one counts if any side used it.
        on_any = [min(figures, key=lambda one: one.is_idle) for figures in zip(*sides, strict=True)]
        shared = self._measurement(on_any, [[] for _ in on_any], chunks, chunks, len(sides))
        counted = {device.identity.uuid for device in shared.devices}
        measurements = []
        for side, figures in enumerate(sides):
            for card, device in zip(self._cards(), figures, strict=True):
                card.fill_idle(device)
            own, devices = chunks_of(fitted.rounds, side), [one for one in figures if one.identity.uuid in counted]
            time_s = time_per_call(own, RERUN_SCATTER)
            measurements.append(dataclasses.replace(copy.deepcopy(shared), devices=devices, time_s=time_s, chunks=own))
        return fitted.energies(), measurements

    def _cards(self) -> list[SensorModel]:
        return [live.card for live in self._gpus]

    def _wait_for(self, ready: Callable[[LiveGpu], bool]) -> None:
        deadline_s = now_s() + _PATIENCE_S + _PATIENCE_PERIODS * max(card.sensor.period_s for card in self._cards())
        for live in self._gpus:
            while not ready(live):
                live.check()
                if now_s() > deadline_s:
                    raise live.card.silent()
                time.sleep(_NAP_S)

    def _measurement(
        self,
        figures: list[DeviceFigures],
        own_warnings: list[list[str]],
        chunks: Sequence[Chunk],
        used: Sequence[Chunk],
        sides: int = 1,
    ) -> Measurement:
        start_s, end_s = chunks[0].start_s, chunks[-1].end_s
        measurement = Measurement([], time_per_call(used, RERUN_SCATTER), list(used))
        all_idle = all(device.is_idle for device in figures)
        trace: list[list[tuple[float, float]]] = []
        curves = []
        for live, device, warnings in zip(self._gpus, figures, own_warnings, strict=True):
            if device.is_idle and not all_idle:
                measurement.notes.append(f"{live.gpu} was idle, and is not counted.")
                continue
            faults, more_warnings, notes = live.inspect(device, start_s, end_s, self._external, sides)
            measurement.devices.append(device)
            measurement.faults += [fault._replace(text=f"{live.gpu}: {fault.text}") for fault in faults]
            measurement.warnings += [f"{live.gpu}: {text}" for text in warnings + more_warnings]
            measurement.notes += [f"{live.gpu}: {text}" for text in notes]
            steps = live.card.steps(device.source, start_s).within(start_s - _TRACE_BEFORE_S, end_s + _TRACE_AFTER_S)
            curves += [EnergyCurve.of(live.card.sensors[device.source], steps)] if len(steps) else []
            steps = steps.merged(TRACE_POINTS)
            trace.append(list(zip(steps.end_s.tolist(), steps.watts.tolist(), strict=True)))
        measurement.trace = _summed(trace)
        measurement.curve = EnergyCurve.total(curves) if len(curves) == len(measurement.devices) else None
        return measurement


def _summed(traces: list[list[tuple[float, float]]]) -> list[tuple[float, float]]:
    """Sum the cards' power traces. At the first card's times, with the nearest point of each other card."""
    others = [trace for trace in traces[1:] if trace]
    return [
        (at_s, watts + sum(min(trace, key=lambda point: abs(point[0] - at_s))[1] for trace in others))
        for at_s, watts in traces[0]
    ]
