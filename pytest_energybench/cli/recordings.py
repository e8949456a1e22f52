"""Raw readings in a file, so that what a real card did can be replayed through the estimator."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict

from pytest_energybench.errors import InputError
from pytest_energybench.estimation.observations import Chunk
from pytest_energybench.formats.text import read_json
from pytest_energybench.formats.validation import Location, place_in, validate
from pytest_energybench.meters.readings import Identity, Readings, SourceKind
from pytest_energybench.system.writing import write_whole

_SMALLEST, _LARGEST = 1e-12, 1e17  # around all that a driver can say: its counter has 64 bits of millijoules


@dataclasses.dataclass
class Recording:
    """One GPU, taken through the doctor's phases."""

    identity: Identity
    readings: Readings
    idle_s: tuple[float, float]
    unpolled_counter_w: float | None = None
    """At idle, by two reads with nothing polled between them."""
    steady: list[Chunk] = dataclasses.field(default_factory=list)
    pulsed: list[Chunk] = dataclasses.field(default_factory=list)
    """A square wave: each chunk is one period of it."""
    uneven: list[Chunk] = dataclasses.field(default_factory=list)
    """Pulses at uneven times: each chunk is one pulse."""


class RecordingFile(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    energybench_recording: Annotated[Literal[1], BeforeValidator(lambda value: 1 if value == "1" else value)]
    driver: str
    gpus: list[Recording]


def save_recordings(path: Path, driver: str, recordings: list[Recording]) -> None:
    try:
        write_whole(path, RecordingFile(energybench_recording=1, driver=driver, gpus=recordings).model_dump_json())
    except OSError as error:
        raise InputError(path, None, f"cannot be written: {error.strerror}. Pick another place.") from None


def load_recordings(path: Path) -> RecordingFile:
    data = read_json(path)
    if not isinstance(data, dict) or "energybench_recording" not in data:
        raise InputError(path, None, "this is not a recording. Make one with `energybench doctor --save FILE`.")
    file = validate(RecordingFile, data, path)
    for index, recording in enumerate(file.gpus):
        for location, problem in _impossibilities(recording):
            place = place_in(path, ["gpus", index, *location])
            raise InputError(path, place, f"the recording is corrupt: {problem}. Restore it, or record again.")
    return file


def _impossibilities(recording: Recording) -> Iterator[tuple[Location, str]]:
    """What no card gives, however faulty, and the estimator therefore does not expect."""
    if not _in_range(recording.identity.power_limit_w):
        yield ["identity", "power_limit_w"], "the number is out of range"
    if not _in_range(recording.unpolled_counter_w):
        yield ["unpolled_counter_w"], "the number is out of range"
    if not _in_range(*recording.idle_s) or recording.idle_s[0] > recording.idle_s[1]:
        yield ["idle_s"], "this is no span of time"
    for index, status in enumerate(recording.readings.status):
        if not _in_range(status.at_s, status.temperature_c, status.sm_clock_mhz, status.busy_share):
            yield ["readings", "status", index], "a number is out of range"
    datasheet = recording.readings.datasheet
    times_s = [time_s for one in datasheet.sources for time_s in (one.period_s, one.lag_s, one.window_s)]
    if not (
        _in_range(*times_s, datasheet.utilisation_lag_s, datasheet.utilisation_period_s)
        and min(times_s, default=-1) >= 0 < datasheet.utilisation_period_s
    ):
        yield ["readings", "datasheet"], "a number is out of range"
    for source, updates in recording.readings.updates.items():
        if source not in (known := [one.name for one in datasheet.sources]):
            yield ["readings", "updates", source], f"its sources are {', '.join(known)}"
        is_ring = source in datasheet.of_kind(SourceKind.SAMPLES)
        for index, update in enumerate(updates):
            place: Location = ["readings", "updates", source, index]
            if not _in_range(*update) or update.value <= 0:
                yield place, "a number is out of range"
            # The ring's times are the driver's, which may step back.
            if update.after_s > update.seen_s or (index and not is_ring and update.seen_s < updates[index - 1].seen_s):
                yield place, "the times are out of order"
    for phase in ("steady", "pulsed", "uneven"):
        chunks: list[Chunk] = getattr(recording, phase)
        for index, chunk in enumerate(chunks):
            waits_s = (chunk.setup_s, chunk.starved_s, chunk.lead_s)
            if not _in_range(chunk.start_s, chunk.end_s, chunk.calls, chunk.queued_s, *waits_s) or chunk.calls < 1:
                yield [phase, index], "a number is out of range"
            if min(waits_s) < 0 or max(waits_s) >= chunk.end_s - chunk.start_s:
                yield [phase, index], "the times are out of order"
        for index, (earlier, later) in enumerate(itertools.pairwise(chunks), start=1):
            if later.start_s < earlier.end_s:
                yield [phase, index], "the times are out of order"


def _in_range(*numbers: float | None) -> bool:
    return all(not number or _SMALLEST < abs(number) < _LARGEST for number in numbers)
