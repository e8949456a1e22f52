"""What the calls that were seen say of a measurement: how wide its interval must be, and what was left out of it."""

from __future__ import annotations

import tracemalloc

from pytest_energybench.errors import option
from pytest_energybench.estimation.intervals import Figure
from pytest_energybench.estimation.observations import Fault, Measurement
from pytest_energybench.measure.loop import Loop
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.results.units import readable

_NOTABLE_ONE_OFF_S = 0.25  # a busy host stalls for less
_KEPT_COMPILING = Fault(
    "torch.compile kept compiling, and that is in the figures. TORCH_LOGS=recompiles shows why. "
    "If the shapes come round again, give `cycle=`."
)


def widen(measurement: Measurement, loop: Loop) -> None:
    uncertainty_share = loop.first_calls.uncertainty_share(measurement.chunks)

    def widened(figure: Figure) -> Figure:
        return figure.holding(Figure.around(figure.value, uncertainty_share))

    measurement.time_s = widened(measurement.time_s)
    for device in measurement.devices:
        device.energy_j = widened(device.energy_j)


def of_tracers() -> list[Fault]:
    """Unlike a profiler, tracemalloc cannot be paused without losing what it holds."""
    fault = Fault("tracemalloc is on, and its cost is in the figures. Measure without it.")
    return [fault] if tracemalloc.is_tracing() else []


def add_remarks(measurement: Measurement, loop: Loop, limits: Limits) -> None:
    work, longer = loop.work, f"Raise {option('max_time')}"
    measurement.one_off_s = loop.first_calls.one_off_s(measurement.chunks)
    if measurement.one_off_s > _NOTABLE_ONE_OFF_S:
        measurement.notes.append(
            f"a one-off cost of {readable(measurement.one_off_s, 's')} in the first calls, as of compiling or "
            "autotuning, was left out as warm-up."
        )
    if loop.compiled_since(measurement.chunks[0]):
        measurement.faults.append(_KEPT_COMPILING)
    measurement.faults += of_tracers()
    if work.repeats and loop.first_call:
        call_s = measurement.time_s.value / work.calls_in_one
        measurement.faults += map(Fault, work.repeats.why_not(loop.first_call, call_s, loop.result))
    if work.batch * sum(chunk.calls for chunk in measurement.chunks) == 1:
        measurement.notes.append(
            f"the figures rest on one {'cycle' if work.cycle > 1 else 'call'}, which cannot show how the next would "
            f"differ. {longer} to measure more."
        )
    reached_share = measurement.energy_j.half_width_share
    if limits.precision_share and measurement.stopped_by == "max-time" and reached_share > limits.precision_share:
        measurement.notes.append(
            f"the precision of {limits.precision_share * 100:g}% was not reached: the interval is "
            f"±{reached_share * 100:.2g}%. {longer}."
        )
