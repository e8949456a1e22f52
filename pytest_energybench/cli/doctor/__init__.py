"""`energybench doctor`: takes each GPU through known loads, and says what its sensors do."""

from __future__ import annotations

import contextlib
import functools
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_energybench.cli.doctor.findings import describe, replayed
from pytest_energybench.cli.doctor.recordings import Recording, load_recordings, save_recordings
from pytest_energybench.clock import now_s
from pytest_energybench.errors import EnergybenchError, MeterError
from pytest_energybench.estimation import falling_edge
from pytest_energybench.estimation.observations import Chunk
from pytest_energybench.measure.gpu_sampler import remembered_source
from pytest_energybench.measure.monitor.live_gpu import LiveGpu
from pytest_energybench.meters.cpu import DEFAULT_WATTS_PER_CORE
from pytest_energybench.meters.gpu import Gpu, open_backend
from pytest_energybench.meters.lock import SensorLocks
from pytest_energybench.meters.rapl import Rapl

LoadFunction = Callable[[float], object]
"""Keeps a GPU busy for about that many seconds, and waits for it."""
Write = Callable[[str], None]

_PULSE_S = 0.025  # a square wave of twice this divides the usual 100 ms, so a sensor that sees part of it aliases
_STEADY_CALL_S = 0.038  # divides no usual period, so such a sensor comes to see every part of a call
_PHASE_S = 2.5
_TIME_FOR_ALL_S = 45.0
_TIME_FOR_ONE_S = 10.0
_LONGEST_PERIOD_S, _UNEVEN_PERIODS = 0.15, (0.3, 1.2)  # uneven pulses last so many of the sensor's periods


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
            time.sleep(max(map(falling_edge.quiet_s, live.card.sensors.values())))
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
