"""Builds the record of a measurement."""

from __future__ import annotations

import contextlib
import importlib.metadata
import math
import sys
from collections.abc import Mapping

from pytest_energybench.errors import EnergybenchError, MeterError
from pytest_energybench.estimation.intervals import Figure
from pytest_energybench.estimation.observations import DeviceFigures, Measurement
from pytest_energybench.measure import environment
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.sampler import Sampler
from pytest_energybench.measure.task import Annotations, Measured, Task
from pytest_energybench.measure.work import Work
from pytest_energybench.results.record import Device, MeterInfo, Metric, Record, Sampling, Subject, Trace

_VERSION = importlib.metadata.version("pytest-energybench")
_TRACE_POINTS = 120
_LIBRARIES = ("torch", "triton", "transformers", "jax")


def _metric(figure: Figure, unit: str) -> Metric:
    return Metric(value=figure.value, low=figure.low, high=figure.high, unit=unit)


def checked_count(unit: object, count: object) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(unit, str) and unit and not isinstance(count, str) and 0 < float(count) < math.inf:  # type: ignore[arg-type]
            return float(count)  # type: ignore[arg-type]
    raise EnergybenchError(
        f"the count of {unit!r} is {count!r}, so there is no energy for each. Give a number above 0."
    )


def check_units(work: Work) -> None:
    for unit, count in work.units.items():
        checked_count(unit, 1 if callable(count) else count)


def metrics_of(measurement: Measurement, work: Work) -> dict[str, Metric]:
    devices, energy_j, batch = measurement.devices, measurement.energy_j, work.calls_in_one
    metrics = {
        "energy": _metric(energy_j.scaled(1 / batch), "J"),
        "power": _metric(Figure.total(device.power_w for device in devices), "W"),
        "time": _metric(measurement.time_s.scaled(1 / batch), "s"),
    }
    if all(device.idle_w for device in devices):
        idle_j = Figure.total(device.idle_w for device in devices if device.idle_w).scaled(measurement.time_s.value)
        metrics["energy_above_idle"] = _metric(energy_j.minus(idle_j).scaled(1 / batch), "J")
    calls = sum(chunk.calls for chunk in measurement.chunks)
    counted = (sum(totals) / calls for totals in zip(*(chunk.units for chunk in measurement.chunks), strict=True))
    for unit, count in work.units.items():
        per_call = checked_count(unit, next(counted) if callable(count) else checked_count(unit, count) * work.cycle)
        metrics[f"energy_per_{unit}"] = _metric(energy_j.scaled(1 / per_call), "J")
    return metrics


def meter_info(sampler: Sampler, meters: MeterPool) -> MeterInfo:
    is_estimate = sampler.kind == "estimate"
    return MeterInfo(
        kind=sampler.kind,
        source="",
        estimated=is_estimate,
        devices=[Device(**vars(identity)) for identity in sampler.identities],
        watts_per_core=meters.choice.watts_per_core if is_estimate else None,
    )


def blank_record(meter: MeterInfo, task: Task, driver: str | None = None) -> Record:
    """All that is known before measuring, which is enough to tell that two records cannot be compared."""
    versions = {"python": sys.version.split()[0], "pytest-energybench": _VERSION}
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    if driver:
        versions["driver"] = driver
    return Record(
        metrics={},
        meter=meter,
        versions=versions,
        fingerprint=task.fingerprint,
        recipe=task.recipe,
        thresholds={},
        subject=task.subject or Subject(),
        method=dict(task.method),
    )


def annotations_of(
    task: Task, measurement: Measurement, parts: Mapping[str, Mapping[str, Metric] | MeterError]
) -> Annotations:
    __tracebackhide__ = True
    metrics = metrics_of(measurement, task.work)
    return task.annotate(Measured(metrics, parts, measurement.chunks[0].start_s, measurement.curve))


def part_metrics(measurement: Measurement, work: Work) -> dict[str, Metric] | MeterError:
    """The metrics of a part of a task, unless a fault discredits them."""
    return MeterError(measurement.faults[0].text) if measurement.faults else metrics_of(measurement, work)


def build_record(blank: Record, work: Work, measurement: Measurement, added: Annotations) -> Record:
    """The blank record, filled with the measurement and with its task's annotations."""
    batch, blind_spots = work.calls_in_one, [*measurement.blind_spots, *added.blind_spots]
    return blank.replaced(
        metrics=metrics_of(measurement, work) | added.metrics,
        meter=blank.meter.replaced(
            devices=[_device(device, batch) for device in measurement.devices],
            source="+".join(sorted({device.source for device in measurement.devices})),
        ),
        counts=added.counts,
        details=added.details,
        versions=blank.versions | added.versions,
        settings=environment.switches() | added.settings,
        slo=added.slo,
        quality=added.quality,
        contest=added.contest,
        position=added.position,
        faults=list(dict.fromkeys(fault.text for fault in (*measurement.faults, *added.faults))),
        warnings=list(dict.fromkeys([*measurement.warnings, *blind_spots, *added.unchecked, *added.warnings])),
        blind_spots=blind_spots,
        unchecked=added.unchecked,
        notes=list(dict.fromkeys([*measurement.notes, *added.notes])),
        sampling=Sampling(
            calls=batch * sum(chunk.calls for chunk in measurement.chunks),
            seconds=measurement.seconds,
            learning_s=measurement.learning_s,
            one_off_s=measurement.one_off_s,
            stopped_by=measurement.stopped_by,
        ),
        trace=_trace(measurement),
    )


def _trace(measurement: Measurement) -> Trace | None:
    if not (points := measurement.trace[:: 1 + len(measurement.trace) // (_TRACE_POINTS + 1)]):
        return None
    chunks = measurement.chunks
    origin_s = min(points[0][0], chunks[0].start_s)
    return Trace(
        time_s=[round(at_s - origin_s, 3) for at_s, _ in points],
        power_w=[round(watts, 2) for _, watts in points],
        span_s=(round(chunks[0].start_s - origin_s, 3), round(chunks[-1].end_s - origin_s, 3)),
    )


def _device(figures: DeviceFigures, batch: int) -> Device:
    return Device(
        **vars(figures.identity),
        source=figures.source,
        energy=_metric(figures.energy_j.scaled(1 / batch), "J"),
        power_w=figures.power_w.value,
        idle_w=figures.idle_w.value if figures.idle_w else None,
        idle_by_temperature=[(round(celsius, 1), round(watts, 2)) for celsius, watts in figures.idle_by_temperature],
        temperature_c=figures.temperature_c,
        sm_clock_mhz=figures.sm_clock_mhz,
        busy_share=figures.busy_share,
        capped_share=figures.capped_share,
        reference_s=figures.reference_s,
        threads_reference_s=figures.threads_reference_s,
    )
