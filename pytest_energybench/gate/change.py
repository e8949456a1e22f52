"""How much a metric changed between two records, with all that could explain it but the code."""

from __future__ import annotations

import math

from pytest_energybench.estimation.activity import WAITING_SHARE
from pytest_energybench.gate import heat
from pytest_energybench.gate.heat import Trends
from pytest_energybench.measure.cpu_speed import SEVERAL_CORES
from pytest_energybench.results.intervals import Metric
from pytest_energybench.results.metrics import HIGHER_IS_BETTER, MAX_LOAD, PERCENTILES, is_metered, status_of
from pytest_energybench.results.record import Change, Heat, Record

# One process's samples do not show how much another process's differ. These are 95% half-widths. A GPU's is from real
# A100s and H100s, whose power steps by 1.5% in some processes for no known reason.
GPU_RUN_TO_RUN_SHARE, CPU_RUN_TO_RUN_SHARE = 0.017, 0.05
# A virtual CPU's neighbours slow each kind of work by another amount, which the reference loop shows only in part.
VM_RUN_TO_RUN_SHARE, UNWATCHED_THREADS_SHARE = 0.15, 0.6
OTHER_CARD_SHARE = 0.10  # two cards of one model read this far apart
OTHER_CARD_TIME_SHARE = 0.03
_MOST_HEAT = 5.0  # as a logarithm; only so that absurd records do not overflow
_LEAST_SHARE = 1e-3  # of a figure whose interval reaches zero
NO_TRENDS = Trends()


def change(
    metric: str,
    baseline: Record,
    current: Record,
    threshold: float | None,
    history: Trends = NO_TRENDS,
    in_turns: bool = False,
) -> Change | None:
    """The change of one metric against the baseline, with its interval and status.

    None where a share has no meaning, as for energy above idle that is about zero, or for two different loads.
    Two sides that ran `in_turns` had the same machine.
    """
    current = current.at_load_of(baseline)
    if metric not in current.metrics or (metric != MAX_LOAD and not current.has_load_of(baseline)):
        return None
    before, after = baseline.possible(metric), current.possible(metric)
    if before.value <= 0 or after.value <= 0:
        return None
    is_same_card = baseline.meter.uuids == current.meter.uuids
    history = history if is_same_card else NO_TRENDS
    ratio = after.value / before.value
    spread = CPU_RUN_TO_RUN_SHARE if in_turns else run_to_run_share(metric, baseline, current)
    if (trend := history.trends.get(metric)) and spread == run_to_run_share(metric, baseline, baseline):
        spread = trend.spread_share
    below = math.hypot(_room_below(after), before.high / before.value - 1, spread)
    above = math.hypot(after.high / after.value - 1, _room_below(before), spread)

    shift = heat.shift(metric, baseline, current, history)
    by_heat, heat_uncertainty = (
        math.exp(max(-_MOST_HEAT, min(shift.value, _MOST_HEAT))),
        math.expm1(min(shift.half_width, _MOST_HEAT)),
    )
    low = ratio / by_heat / (1 + math.hypot(below, heat_uncertainty))
    high = ratio / by_heat * (1 + math.hypot(above, heat_uncertainty))
    if metric != "power" and not in_turns:
        # Work slows by anything up to what the reference did. The allowance for a virtual CPU covers half its size.
        slowdown = machine_slowdown(baseline, current) ** (-1 if metric in HIGHER_IS_BETTER else 1)
        covered = 1 + spread / 2 if is_on_a_vm(current) else 1
        low, high = low / max(1, slowdown / covered), high / min(1, slowdown * covered)
    if not is_same_card:
        apart = 1 + (OTHER_CARD_SHARE if is_metered(after.unit) else OTHER_CARD_TIME_SHARE)
        low, high = low / apart, high * apart
    if not math.isfinite(high):
        return None
    warmth = Heat(
        warmer_k=(heat.temperature_c(current) or 0) - (heat.temperature_c(baseline) or 0),
        share=by_heat - 1,
        low=by_heat / (1 + heat_uncertainty) - 1,
        high=by_heat * (1 + heat_uncertainty) - 1,
        matters=max(heat_uncertainty, abs(by_heat - 1)) > min(below, above) / 2,
    )
    return Change(
        baseline=before.value,
        share=ratio - 1,
        low=low - 1,
        high=high - 1,
        threshold=threshold,
        status=status_of(metric, low - 1, high - 1, threshold),
        heat=warmth if heat_uncertainty else None,
    )


def _room_below(metric: Metric) -> float:
    """By what share the value may exceed the truth."""
    return metric.value / max(metric.low, _LEAST_SHARE * metric.value) - 1


def run_to_run_share(metric: str, baseline: Record, current: Record) -> float:
    """How far apart two processes may be on unchanged code, until saved runs show better."""
    if has_unwatched_threads(baseline, current):
        return UNWATCHED_THREADS_SHARE
    if is_on_a_vm(current):
        return VM_RUN_TO_RUN_SHARE
    busy = [one.busy_share for one in current.meter.devices if one.busy_share is not None]
    # A GPU that waits for the host takes as long as the CPU does, and a request's latency holds the host's time too.
    follows_the_host = metric in (*PERCENTILES, MAX_LOAD) or (
        metric != "power" and bool(busy) and max(busy) < WAITING_SHARE
    )
    return GPU_RUN_TO_RUN_SHARE if current.meter.is_gpu and not follows_the_host else CPU_RUN_TO_RUN_SHARE


def is_on_a_vm(record: Record) -> bool:
    """Whether the work ran on a virtual CPU."""
    return any(device.virtual for device in record.meter.devices)


def has_unwatched_threads(baseline: Record, current: Record) -> bool:
    """Whether both ran on several virtual cores, and one has no reference across them, as a window has none."""

    def is_threaded(record: Record) -> bool:
        watts_per_core, power = record.meter.watts_per_core, record.metrics.get("power")
        return bool(watts_per_core and power and power.value > SEVERAL_CORES * watts_per_core) and is_on_a_vm(record)

    is_watched = all(one.threads_reference_s for record in (baseline, current) for one in record.meter.devices)
    return is_threaded(baseline) and is_threaded(current) and not is_watched


def machine_slowdown(baseline: Record, current: Record) -> float:
    """How many times slower the CPU was than for the baseline. 1 for a GPU."""
    for was, now in zip(baseline.meter.devices, current.meter.devices, strict=False):
        for before, after in ((was.threads_reference_s, now.threads_reference_s), (was.reference_s, now.reference_s)):
            if before and after and min(before, after) > 0:
                return after / before
    return 1.0
