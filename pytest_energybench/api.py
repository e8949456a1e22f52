"""Measuring from a script or a notebook. It imports neither pytest nor torch."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_energybench.errors import EnergybenchError, MeterError, in_library_call
from pytest_energybench.measure.bench import Bench
from pytest_energybench.measure.meter_pool import MeterChoice, MeterPool
from pytest_energybench.measure.task import Count, Task, candidate_tasks
from pytest_energybench.meters.lock import SensorLocks
from pytest_energybench.options import Options
from pytest_energybench.paired.candidates import Comparison, compare
from pytest_energybench.reports import ticker
from pytest_energybench.results.record import Record

_one_thread_at_a_time = threading.Lock()  # the sensors' locks only keep other processes out


def measure_energy(
    function: Callable[..., object],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    setup: Callable[[], Any] | None = None,
    sync: Callable[[], object] | None = None,
    units: Mapping[str, Count] | None = None,
    fingerprint: str | None = None,
    cycle: int = 1,
    *,
    meter: str = "auto",
    gpus: int | str | Sequence[int | str] = (),
    max_time: float | str | None = None,
    min_time: float | str | None = None,
    precision: float | str | None = None,
    watts_per_core: float | str | None = None,
    powercap: str | Path | None = None,
) -> Record:
    """Repeat `function(*args, **kwargs)` until the energy of one call is known, and return its record.

    The first arguments are those of `energybench.pedantic`. Each of the keyword-only ones is the pytest option of
    that name, so times are in seconds and `precision` is in percent. The sensors are tested on the first call only.
    """
    if not callable(function):
        raise EnergybenchError(
            f"measure_energy was given a {type(function).__name__}, which cannot be called. "
            "Pass the function itself, as in measure_energy(step, args=(batch,))."
        )
    task = Task.of_function(function, args, kwargs, setup, sync, units, fingerprint, cycle)
    with _bench(meter, gpus, max_time, min_time, precision, watts_per_core, powercap) as bench, bench.warmed_up(task):
        record = bench.measure(bench.limits).record
    if record.faults:
        raise MeterError(f"the figures may be wrong, so there are none: {' '.join(record.faults)}")
    return record


def compare_energy(
    candidates: Mapping[str, Callable[..., object]],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    sync: Callable[[], object] | None = None,
    units: Mapping[str, Count] | None = None,
    cycle: int = 1,
    threshold: float | str | None = None,
    *,
    meter: str = "auto",
    gpus: int | str | Sequence[int | str] = (),
    max_time: float | str | None = None,
    min_time: float | str | None = None,
    precision: float | str | None = None,
    watts_per_core: float | str | None = None,
    powercap: str | Path | None = None,
) -> Comparison:
    """Measure two or more functions in turns, and say how each one's energy differs from the first's.

    The first arguments are those of `energybench.compare`, and the keyword-only ones those of `measure_energy`.
    """
    with (
        _bench(meter, gpus, max_time, min_time, precision, watts_per_core, powercap) as bench,
        ticker.in_lines(sys.stderr, "compare_energy"),
    ):
        return compare(bench, candidate_tasks(candidates, args, kwargs, sync, units, cycle), threshold)


@contextlib.contextmanager
def _bench(
    meter: str,
    gpus: int | str | Sequence[int | str],
    max_time: float | str | None,
    min_time: float | str | None,
    precision: float | str | None,
    watts_per_core: float | str | None,
    powercap: str | Path | None,
) -> Iterator[Bench]:
    if in_library_call.get():
        raise EnergybenchError("measure_energy was called by the work that it measures. Keep one of the two calls.")
    named_gpus = gpus if isinstance(gpus, int | str) else ",".join(map(str, gpus))
    given = {"meter": meter, "gpus": named_gpus, "watts_per_core": watts_per_core, "powercap": powercap}
    given |= {"max_time": max_time, "min_time": min_time, "precision": precision}
    with _one_thread_at_a_time, contextlib.ExitStack() as cleanup:
        cleanup.callback(in_library_call.reset, in_library_call.set(True))
        options = Options.parse(given)
        meters = _meter_pool(options.meter_choice, os.getpid())
        locks = SensorLocks(on_wait=lambda text: print(f"energybench: {text}", file=sys.stderr, flush=True))
        cleanup.callback(locks.release)
        locks.hold(meters.likely_sensors(cuda_index=0))  # the first call must not disturb another measurement
        yield Bench(meters, locks, options.limits)


@functools.cache
def _meter_pool(choice: MeterChoice, pid: int) -> MeterPool:
    """The pool for this choice, kept for the process's life with what it has learned of the sensors.

    A forked child gets its own.
    """
    meters = MeterPool(choice)
    atexit.register(lambda: meters.close() if os.getpid() == pid else None)
    return meters
