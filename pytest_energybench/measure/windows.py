"""Work that runs once, in a window, and the total of several such windows."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pytest_energybench.errors import EnergybenchError, option
from pytest_energybench.estimation.observations import Chunk, DeviceFigures, Measurement
from pytest_energybench.measure.record_builder import checked_count
from pytest_energybench.measure.sampler import Sampler
from pytest_energybench.results.intervals import Interval
from pytest_energybench.results.record import Record

__tracebackhide__ = True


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


def total(windows: Sequence[Closed]) -> Closed:
    """Several windows as one, without the time between them."""
    first, parts = windows[0], [one.measurement for one in windows]
    if any(one.sampler.kind != first.sampler.kind for one in windows):
        raise EnergybenchError(
            "this test's windows are stored as their total, but one ran on a GPU and another on the CPU. "
            f"Put them in two tests, or name the GPU for both with {option('gpus')}."
        )
    time_s, by_uuid = Interval.total(one.time_s for one in parts), collections.defaultdict(list)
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


def _device_total(devices: Sequence[DeviceFigures], time_s: Interval) -> DeviceFigures:
    """Sum one device's windows. Its state, such as its temperature, is that of the costliest."""
    energy_j, costliest = (
        Interval.total(one.energy_j for one in devices),
        max(devices, key=lambda one: one.energy_j.value),
    )
    causes = {cause for one in devices for cause in one.widened_j}
    widened_j = {cause: sum(one.widened_j.get(cause, 0.0) for one in devices) for cause in sorted(causes)}
    return dataclasses.replace(
        costliest, energy_j=energy_j, widened_j=widened_j, power_w=energy_j.scaled(1 / time_s.value)
    )
