"""Work that runs once: which meter saw it, and the total of several such windows."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from pytest_energybench.errors import EnergybenchError, option
from pytest_energybench.estimation.intervals import Figure
from pytest_energybench.estimation.observations import Chunk, DeviceFigures, Measurement
from pytest_energybench.measure.record_builder import checked_count
from pytest_energybench.measure.sampler import Sampler
from pytest_energybench.results.record import Record

__tracebackhide__ = True

_SURELY_SEEN_S = 0.1  # in a longer window, a GPU that stayed idle did a negligible part of the work


class Closed(NamedTuple):
    """What a window showed."""

    sampler: Sampler
    measurement: Measurement
    units: Mapping[str, float]
    fingerprint: str


@dataclasses.dataclass
class Window:
    sync: Callable[[], object] | None
    units: Callable[[], Mapping[str, float]]
    """Asked at its end."""
    fingerprint: str
    closed: Closed | None = None
    record: Record | None = None
    """Of this window alone."""


def where_it_ran(
    seen: Sequence[tuple[Sampler, Measurement]], held_uuids: Collection[str], has_allocated: bool
) -> tuple[Sampler, Measurement]:
    """The GPUs that worked. If none did, those that torch used or may have used, or else the CPU, which comes last."""
    sampler, measurement = seen[0]
    if not sampler.is_gpu or not measurement.is_idle:
        return seen[0]
    held = [device for device in measurement.devices if device.identity.uuid in held_uuids]
    if held and (has_allocated or measurement.seconds < _SURELY_SEEN_S):
        return sampler, dataclasses.replace(measurement, devices=held)
    return seen[-1]


def total(windows: Sequence[Closed]) -> Closed:
    """Several windows as one, without the time between them."""
    first, parts = windows[0], [one.measurement for one in windows]
    if any(one.sampler.kind != first.sampler.kind for one in windows):
        raise EnergybenchError(
            "this test's windows are stored as their total, but one ran on a GPU and another on the CPU. "
            f"Put them in two tests, or name the GPU for both with {option('gpus')}."
        )
    time_s, by_uuid = Figure.total(one.time_s for one in parts), collections.defaultdict(list)
    for device in (device for one in parts for device in one.devices):
        by_uuid[device.identity.uuid].append(device)
    start_s, end_s = parts[0].chunks[0].start_s, parts[-1].chunks[-1].end_s
    measurement = Measurement(
        [_device_total(devices, time_s) for devices in by_uuid.values()],
        time_s,
        [Chunk(start_s, end_s, 1, setup_s=end_s - start_s - time_s.value)],
        trace=sorted(point for one in parts for point in one.trace),
        faults=[fault for one in parts for fault in one.faults],
        warnings=[text for one in parts for text in one.warnings],
        notes=[*(text for one in parts for text in one.notes), f"the figures are the total of {len(parts)} windows."],
        stopped_by="window",
        seconds=time_s.value,
        learning_s=sum(one.learning_s for one in parts),
    )
    units: dict[str, float] = collections.defaultdict(float)
    for unit, count in (pair for one in windows for pair in one.units.items()):
        units[unit] += checked_count(unit, count)
    return Closed(first.sampler, measurement, units, " ".join(filter(None, (one.fingerprint for one in windows))))


def _device_total(devices: Sequence[DeviceFigures], time_s: Figure) -> DeviceFigures:
    """Its state, such as its temperature, is that of its costliest window."""
    energy_j, costliest = Figure.total(one.energy_j for one in devices), max(devices, key=lambda one: one.energy_j)
    return dataclasses.replace(costliest, energy_j=energy_j, power_w=energy_j.scaled(1 / time_s.value))
