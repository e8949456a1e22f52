"""`energybench doctor`: takes each GPU through known loads, and says what its sensors do, live or from a recording."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pytest_energybench.cli.recordings import Recording, load_recordings, save_recordings
from pytest_energybench.errors import EnergybenchError, MeterError
from pytest_energybench.estimation import activity, calibration, diagnosis
from pytest_energybench.estimation.observations import Chunk
from pytest_energybench.estimation.sensor_model import SensorModel
from pytest_energybench.measure.gpu_sampler import remembered_source
from pytest_energybench.measure.monitor.live_gpu import LiveGpu
from pytest_energybench.meters.cpu import DEFAULT_WATTS_PER_CORE
from pytest_energybench.meters.gpu import Gpu, open_backend
from pytest_energybench.meters.lock import SensorLocks
from pytest_energybench.meters.rapl import Rapl
from pytest_energybench.system import device
from pytest_energybench.system.clock import now_s

LoadFunction = Callable[[float], object]
"""Keeps a GPU busy for about that many seconds, and waits for it."""
Write = Callable[[str], None]

_PULSE_S = 0.025  # a square wave of twice this divides the usual 100 ms, so a sensor that sees part of it aliases
_STEADY_CALL_S = 0.038  # divides no usual period, so such a sensor comes to see every part of a call
_PHASE_S = 2.5
_TIME_FOR_ALL_S = 45.0
_TIME_FOR_ONE_S = 10.0
_LONGEST_PERIOD_S, _UNEVEN_PERIODS = 0.15, (0.3, 1.2)  # uneven pulses last so many of the sensor's periods

_SETTLE_S = 0.4
_COLUMNS = "  {:8} {:>9} {:>9} {:>6} {:>8} {:>8} {:>8}"

_SIDE = 4096
_CALLS_BETWEEN_WAITS = 4


def doctor(
    backend_name: str,
    gpus: Sequence[str],
    save: Path | None,
    replay: Path | None,
    load_for: Callable[[str], LoadFunction | None],
    write: Write,
) -> int:
    """Test the GPUs' sensors, or replay a recording, and print the findings.

    `load_for` gives the load for the GPU of a UUID, if there is one. The status is 1 if a GPU cannot be measured.
    """
    if replay:
        file = load_recordings(replay)
        write(f"Replaying {replay}, recorded with driver {file.driver}.")
        return max([_report(one.identity.name, lambda one=one: one, write, live=False) for one in file.gpus], default=0)  # type: ignore[misc]
    write(_cpu_line())
    try:
        backend = open_backend(backend_name)
    except MeterError as error:
        if gpus or save:
            raise
        write(f"GPU: {error}")
        return 0
    with contextlib.closing(backend):
        write(f"Driver {backend.driver}.")
        chosen = [backend.find(name) for name in gpus] or backend.visible()
        recordings: list[Recording] = []
        status, deadline_s = 0, now_s() + _TIME_FOR_ALL_S
        for gpu in chosen:
            if not gpus and now_s() + _TIME_FOR_ONE_S > deadline_s:
                write(f"{gpu}: left out, to save time. Test it with --gpus {gpu.index}.")
                continue

            def recorded(gpu: Gpu = gpu) -> Recording:
                recordings.append(record(gpu, load_for(gpu.uuid), write))
                return recordings[-1]

            status |= _report(f"{gpu} {gpu.uuid}", recorded, write, live=True)
        if save:
            save_recordings(save, backend.driver, recordings)
            write(f"Saved the readings in {save}.")
    return status


def _report(title: str, recorded: Callable[[], Recording], write: Write, live: bool) -> int:
    write(f"\n{title}")
    try:
        recording = recorded()
        card = replayed(recording, remembered_source(recording.identity.uuid) if live else None)
    except EnergybenchError as error:
        write(f"  Cannot be measured: {error}")
        return 1
    for line in describe(recording, card):
        write(line)
    if not recording.steady:
        write("  No load was run: that takes torch with CUDA, or --load MODULE:FUNCTION.")
    return 0


def _cpu_line() -> str:
    try:
        with contextlib.closing(Rapl()) as rapl:
            return f"CPU: measured by RAPL ({rapl.source})."
    except MeterError as error:
        return f"CPU: estimated from CPU time at {DEFAULT_WATTS_PER_CORE:g} W for each core, because {error}"


def record(gpu: Gpu, load: LoadFunction | None, write: Write) -> Recording:
    locks, live = SensorLocks(on_wait=lambda text: write(f"  {text}")), LiveGpu(gpu)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(locks.release)
        cleanup.callback(live.poller.stop)
        locks.hold([gpu.uuid])
        if load:
            load(0.001)  # so that idle is taken with a context, as it is in a test
        live.poll_all()
        idle_s = live.wait_for_updates()
        recording = Recording(live.card.identity, live.card.readings, idle_s)
        with contextlib.suppress(MeterError):  # the readings of a frozen card are worth saving too
            live.card.survey(*idle_s)
        if live.card.counter:
            recording.unpolled_counter_w = live.unpolled_counter_watts()
        if load and live.card.trusted:
            live.poll_all()
            period_s = min(_LONGEST_PERIOD_S, max(one.period_s for one in live.card.sensors.values()))
            uneven = functools.partial(random.Random(0).uniform, *_UNEVEN_PERIODS)
            recording.steady = _phase(lambda: _pulse(load, _STEADY_CALL_S))
            time.sleep(max(map(calibration.quiet_s, live.card.sensors.values())))
            recording.pulsed = _phase(lambda: _square_period(load))
            recording.uneven = _phase(lambda: _pulse(load, period_s * uneven(), period_s * uneven()))
        live.poller.check()
    return recording


def _phase(step: Callable[[], Chunk]) -> list[Chunk]:
    chunks = [step()]
    while now_s() < chunks[0].start_s + _PHASE_S:
        chunks.append(step())
    return chunks


def _pulse(load: LoadFunction, seconds: float, after_s: float = 0.0) -> Chunk:
    if after_s:
        time.sleep(after_s)
    start_s = now_s()
    load(seconds)
    return Chunk(start_s, now_s(), 1)


def _square_period(load: LoadFunction) -> Chunk:
    start_s = _pulse(load, _PULSE_S).start_s
    time.sleep(max(0.0, start_s + 2 * _PULSE_S - now_s()))
    return Chunk(start_s, now_s(), 1)


def replayed(recording: Recording, preferred: str | None = None) -> SensorModel:
    """The card as the estimator would know it after these readings."""
    card = SensorModel(recording.identity, recording.readings)
    card.survey(*recording.idle_s, preferred)
    card.note_unpolled_counter(recording.unpolled_counter_w, *recording.idle_s)
    if recording.steady and recording.pulsed:
        card.note_falling_edge(recording.steady[-1].end_s, recording.pulsed[0].start_s)
    card.note_idle(*recording.idle_s)
    power = calibration.power_source(card.sensors)
    if power and recording.uneven:
        card.steps(power, recording.uneven[0].start_s)  # which brings its grid up to date
        calibration.learn_window(card.sensors[power], card.readings.updates[power], recording.uneven)
    return card


def describe(recording: Recording, card: SensorModel) -> Iterator[str]:
    yield _COLUMNS.format("source", "period", "read cost", "sees", "idle", "steady", "pulsed")
    spans = [recording.idle_s, _span(recording.steady), _span(recording.pulsed)]
    for source, sensor in card.sensors.items():
        is_known = sensor.window_s or sensor.seen_share == 1
        yield _COLUMNS.format(
            source,
            f"{sensor.period_s * 1e3:.1f} ms",
            f"{card.readings.read_s.get(source, 0) * 1e3:.1f} ms",
            f"{sensor.seen_share:.0%}" if is_known else "?",
            *(_watts(card, source, span) for span in spans),
        )
    if card.unpolled_share is not None and (gap := card.disagreements.get(card.counter)):
        kept_share = (1 + gap.value) / (1 + card.unpolled_share)
        yield f"  Polled, the counter keeps {kept_share:.0%} of what it shows unpolled."
    yield f"  We will read the {card.sensor.source} source."
    if recording.steady and (estimate := card.estimate(recording.steady)):
        power_w = estimate.figures.power_w
        yield f"  The steady load settles at {power_w.value:.1f} W ({power_w.low:.1f} to {power_w.high:.1f})."
    yield from (f"  Note: {text}" for doubtful, text in diagnosis.distrusted_sources(card) if not doubtful)
    yield from (f"  To fix: {text}" for text in _faults(recording, card))


def _faults(recording: Recording, card: SensorModel) -> Iterator[str]:
    yield from (text for doubtful, text in diagnosis.distrusted_sources(card) if doubtful)
    yield from (fault.text for fault in diagnosis.throttling(card.readings.status))
    for source, error in card.readings.errors.items():
        yield f"its {source} does not answer ({error}). Reloading the driver may help."
    last_at_idle = card.readings.status_between(*recording.idle_s)[-1:]
    if any((status.busy_share or 0) > activity.IN_USE_SHARE for status in last_at_idle):
        yield "another process is using it. Stop that process before measuring."
    if card.identity.mig:
        yield diagnosis.MIG.text


def _span(chunks: Sequence[Chunk]) -> tuple[float, float] | None:
    return (chunks[0].start_s + _SETTLE_S, chunks[-1].end_s) if chunks else None


def _watts(card: SensorModel, source: str, span: tuple[float, float] | None) -> str:
    steps = card.steps(source, span[0]).within(*span) if span else None
    return f"{steps.mean_watts():.1f} W" if steps else "-"


def gemm_load(uuid: str) -> Callable[[float], None] | None:
    """What multiplies matrices on that GPU for the given seconds. None if torch cannot use the GPU."""
    import torch

    try:
        devices = (device.resolve(f"cuda:{index}") for index in itertools.count())
        target = next(one for one in devices if uuid.endswith(device.uuid_of(one)))
    except EnergybenchError:
        return None
    seeded = torch.Generator().manual_seed(0)
    a, b, out = (torch.randn(_SIDE, _SIDE, generator=seeded).to(target, torch.float16) for _ in range(3))
    wait = device.waiter(target)

    def load(seconds: float) -> None:
        until_s = now_s() + seconds
        while now_s() < until_s:
            for _ in range(_CALLS_BETWEEN_WAITS):
                torch.matmul(a, b, out=out)
            wait()

    return load
