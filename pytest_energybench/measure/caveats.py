"""What the calls and the host say of a measurement: how wide its interval must be, and what was left out of it."""

from __future__ import annotations

import tracemalloc
from typing import NamedTuple

import psutil

from pytest_energybench.errors import option
from pytest_energybench.estimation import activity, diagnosis
from pytest_energybench.estimation.observations import Fault, Measurement, Widening, mean_call_s
from pytest_energybench.measure.loop import Loop
from pytest_energybench.measure.stopping import Limits
from pytest_energybench.measure.task import Task
from pytest_energybench.results.intervals import Interval
from pytest_energybench.results.units import readable

_NOTABLE_ONE_OFF_S = 0.25  # a busy host stalls for less
_USUAL_WAITING_SHARE, _WAITING_SHARES = 0.25, {"loop": activity.WAITING_SHARE, "model": 0.1, "window": 0.0}
"""A GPU that is busy for less of the time gets a warning. A looped kernel should fill it, and a window need not."""
_KEPT_COMPILING = Fault(
    "torch.compile kept compiling, and that is in the figures. TORCH_LOGS=recompiles shows why. "
    "If the shapes come round again, give `cycle=`."
)

_NEGLIGIBLE_SHARE = 0.05  # Linux counts stolen time in ticks of 10 ms, and a quiet host loses a few


def allow_for_few_calls(measurement: Measurement, loop: Loop) -> None:
    uncertainty_share, time_s = loop.one_offs.uncertainty_share(measurement.chunks), measurement.time_s
    measurement.time_s = time_s.holding(Interval.around(time_s.value, uncertainty_share))
    for device in measurement.devices:
        device.widen(Widening.FEW_CALLS, Interval.around(device.energy_j.value, uncertainty_share))


def of_tracers() -> list[Fault]:
    """Unlike a profiler, tracemalloc cannot be paused without losing what it holds."""
    fault = Fault("tracemalloc is on, and its cost is in the figures. Measure without it.")
    return [fault] if tracemalloc.is_tracing() else []


def say_if_waiting(measurement: Measurement, task: Task, is_surely_there: bool, are_gpus_named: bool) -> None:
    """Tell a GPU that waits for the host from one on which the work may not run at all."""
    if task.work.site and task.work.site.external:
        return
    busy_share = max((one.busy_share for one in measurement.devices if one.busy_share is not None), default=None)
    if measurement.is_idle and any(map(activity.may_have_worked, measurement.devices)):
        return  # its interval holds both
    if measurement.is_idle and not is_surely_there:
        measurement.faults.append(Fault(diagnosis.stayed_idle(measurement.devices, are_gpus_named)))
    elif measurement.is_idle:
        measurement.warnings.append(diagnosis.waiting_for_host(busy_share))
    elif busy_share is not None and busy_share < activity.WAITING_SHARE:
        how_it_runs = task.method.get("launch") or (task.subject.kind if task.subject else "")
        is_grave = busy_share < _WAITING_SHARES.get(how_it_runs, _USUAL_WAITING_SHARE)
        (measurement.warnings if is_grave else measurement.notes).append(diagnosis.waiting_for_host(busy_share))


def add_remarks(measurement: Measurement, loop: Loop, limits: Limits) -> None:
    work, longer = loop.work, f"Raise {option('max_time')}"
    measurement.one_off_s = loop.one_offs.one_off_s(measurement.chunks)
    if measurement.one_off_s > _NOTABLE_ONE_OFF_S:
        measurement.notes.append(
            f"a one-off cost of {readable(measurement.one_off_s, 's')} in the first calls, as of compiling or "
            "autotuning, was left out as warm-up."
        )
    if loop.one_offs.compiled_since(measurement.chunks[0]):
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


class CoreTime(NamedTuple):
    """Busy and stolen time since boot, over all cores.

    Reading it takes milliseconds on a large host, so it is not read between chunks.
    """

    running_s: float
    stolen_s: float

    @classmethod
    def now(cls) -> CoreTime:
        times = psutil.cpu_times()
        return cls(times.user + times.nice + times.system, getattr(times, "steal", 0.0))

    def stolen_share_since(self, before: CoreTime) -> float:
        """Of the time that the cores had work, the share in which the hypervisor ran something else."""
        stolen_s = self.stolen_s - before.stolen_s
        return stolen_s / (stolen_s + self.running_s - before.running_s) if stolen_s > 0 else 0.0


def allow_for_stolen_time(measurement: Measurement, stolen_share: float) -> None:
    """Extend the intervals down by what stolen time can have added, as far as the calls did run unevenly.

    A hypervisor that takes the host's cores away leaves the GPU waiting for its next launch.
    """
    if stolen_share < _NEGLIGIBLE_SHARE:
        return
    chunks = measurement.chunks
    quickest_s = min(chunk.call_s for chunk in chunks)
    lost_share = min(stolen_share, 1 - quickest_s / mean_call_s(chunks))

    def widened(figure: Interval) -> Interval:
        return figure.replaced(low=figure.low * (1 - lost_share))

    measurement.time_s = widened(measurement.time_s)
    for device in measurement.devices:
        device.widen(Widening.STOLEN_TIME, widened(device.energy_j))
    if lost_share >= _NEGLIGIBLE_SHARE:
        measurement.warnings.append(
            f"the hypervisor took this machine's cores away for {stolen_share:.0%} of the time, so the GPU may have "
            f"stood idle for up to {lost_share:.0%} of it. The interval allows for that. Rerun, or use dedicated cores."
        )
