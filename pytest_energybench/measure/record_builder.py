"""Builds the record of a measurement, and adds to it what a kind of item knows of its work."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import math
import os
import sys
from collections.abc import Mapping
from typing import Any

from pytest_energybench.errors import EnergybenchError, MeterError
from pytest_energybench.estimation.energy_curve import EnergyCurve
from pytest_energybench.estimation.observations import TRACE_POINTS, DeviceFigures, Fault, Measurement
from pytest_energybench.measure.meter_pool import MeterPool
from pytest_energybench.measure.sampler import Sampler
from pytest_energybench.measure.task import Task, Work
from pytest_energybench.results.intervals import Interval, Metric
from pytest_energybench.results.record import Device, LoadSearch, MeterInfo, Quality, Record, Sampling, Subject, Trace
from pytest_energybench.system import torch_state

_VERSION = importlib.metadata.version("pytest-energybench")
_LIBRARIES = ("torch", "triton", "transformers", "jax")

# Only these are stored, as any other variable may hold a secret.
_STORED_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING", "CUDA_DEVICE_MAX_CONNECTIONS", "CUBLAS_WORKSPACE_CONFIG"),
    *("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "TORCH_BLAS_PREFER_CUBLASLT"),
    *("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING"),
    *("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE", "TORCHINDUCTOR_MAX_AUTOTUNE", "TRITON_INTERPRET"),
    "VLLM_ATTENTION_BACKEND",
)


@dataclasses.dataclass(frozen=True)
class Measured:
    """One measurement of a task."""

    record: Record
    parts: Mapping[str, Mapping[str, Metric] | MeterError]
    """By name. A part that could not be measured has its error, since the whole's figures still stand."""
    since_s: float
    """When the calls that the figures come from began."""
    curve: EnergyCurve | None
    is_first_call: bool = False
    """Whether the work has been called only once, so that no other call could show its one-off costs."""


@dataclasses.dataclass
class Annotations:
    """What a kind of item adds to a record, under the record's own names."""

    metrics: dict[str, Metric] = dataclasses.field(default_factory=dict)
    counts: dict[str, int | float] = dataclasses.field(default_factory=dict)
    details: dict[str, Any] = dataclasses.field(default_factory=dict)
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    faults: list[Fault] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    blind_spots: list[str] = dataclasses.field(default_factory=list)
    unchecked: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    settings: dict[str, str] = dataclasses.field(default_factory=dict)
    slo: dict[str, float] | None = None
    load_search: LoadSearch | None = None
    quality: Quality | None = None
    contest: str | None = None
    position: int | None = None

    def added_to(self, record: Record) -> Record:
        return record.replaced(
            metrics=record.metrics | self.metrics,
            counts=self.counts,
            details=self.details,
            versions=record.versions | self.versions,
            settings=(record.settings or {}) | self.settings,
            slo=self.slo,
            load_search=self.load_search,
            quality=self.quality,
            contest=self.contest,
            position=self.position,
            faults=list(dict.fromkeys([*record.faults, *(fault.text for fault in self.faults)])),
            warnings=list(dict.fromkeys([*record.warnings, *self.blind_spots, *self.unchecked, *self.warnings])),
            blind_spots=[*record.blind_spots, *self.blind_spots],
            unchecked=self.unchecked,
            notes=list(dict.fromkeys([*record.notes, *self.notes])),
        )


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
        "energy": energy_j.scaled(1 / batch).in_unit("J"),
        "power": Interval.total(device.power_w for device in devices).in_unit("W"),
        "time": measurement.time_s.scaled(1 / batch).in_unit("s"),
    }
    if all(device.idle_w for device in devices):
        idle_j = Interval.total(device.idle_w for device in devices if device.idle_w).scaled(measurement.time_s.value)
        metrics["energy_above_idle"] = energy_j.minus(idle_j).scaled(1 / batch).in_unit("J")
    calls = sum(chunk.calls for chunk in measurement.chunks)
    counted = (sum(totals) / calls for totals in zip(*(chunk.units for chunk in measurement.chunks), strict=True))
    for unit, count in work.units.items():
        per_call = checked_count(unit, next(counted) if callable(count) else checked_count(unit, count) * work.cycle)
        metrics[f"energy_per_{unit}"] = energy_j.scaled(1 / per_call).in_unit("J")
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


def record_header(meter: MeterInfo, task: Task, driver: str | None = None) -> Record:
    """Make a record of all that is known before measuring. That is enough to tell that two cannot be compared."""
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


def part_metrics(measurement: Measurement, work: Work) -> dict[str, Metric] | MeterError:
    """The metrics of a part of a task, unless a fault discredits them."""
    return MeterError(measurement.faults[0].text) if measurement.faults else metrics_of(measurement, work)


def build_record(header: Record, work: Work, measurement: Measurement) -> Record:
    """Fill a record's header in with the measurement."""
    batch = work.calls_in_one
    return header.replaced(
        metrics=metrics_of(measurement, work),
        meter=header.meter.replaced(
            devices=[_device(device, batch) for device in measurement.devices],
            source="+".join(sorted({device.source for device in measurement.devices})),
        ),
        settings=_switches(),
        faults=list(dict.fromkeys(fault.text for fault in measurement.faults)),
        warnings=list(dict.fromkeys([*measurement.warnings, *measurement.blind_spots])),
        blind_spots=list(measurement.blind_spots),
        notes=list(dict.fromkeys(measurement.notes)),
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
    if not (points := measurement.trace[:: 1 + len(measurement.trace) // (TRACE_POINTS + 1)]):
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
        energy=figures.energy_j.scaled(1 / batch).in_unit("J"),
        power_w=figures.power_w.value,
        idle_w=figures.idle_w.value if figures.idle_w else None,
        idle_by_temperature=[(round(celsius, 1), round(watts, 2)) for celsius, watts in figures.idle_by_temperature],
        temperature_c=figures.temperature_c,
        sm_clock_mhz=figures.sm_clock_mhz,
        busy_share=figures.busy_share,
        capped_share=figures.capped_share,
        widened_by={cause: added_j / figures.energy_j.value for cause, added_j in figures.widened_j.items()},
        reference_s=figures.reference_s,
        threads_reference_s=figures.threads_reference_s,
    )


def _switches() -> dict[str, str]:
    """The switches of this process that bear on energy, so that a comparison can say which differ."""
    return {
        f"env.{name}": os.environ[name] for name in _STORED_VARIABLES if name in os.environ
    } | torch_state.switches()
