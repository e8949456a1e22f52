"""How much of the change between two records the GPU's temperature explains.

A warmer chip leaks more: the same work on a real A100 costs 13% more at 77 °C than at 45 °C. We start from the range
that real cards show, and narrow it by what this card and this test have shown.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeGuard

from pydantic import BaseModel

from pytest_energybench.estimation.idle_power import LEAK_SPAN_K
from pytest_energybench.estimation.power_cap import AT_LIMIT_SHARE
from pytest_energybench.results.intervals import Interval
from pytest_energybench.results.metrics import HIGHER_IS_BETTER, is_metered
from pytest_energybench.results.record import Device, Record


class Trend(BaseModel):
    """One metric of one test, over saved runs."""

    share_per_k: Interval | None
    """How it rises with the card's temperature. None if the runs were all equally warm."""
    spread_share: float
    """The 95% half-width between two processes, beyond their own intervals and heat."""


class Trends(BaseModel):
    """What saved runs say of one test and its cards."""

    trends: dict[str, Trend] = {}
    leaks_w_per_k: dict[str, Interval] = {}
    """By a card's UUID, how its power under load rises with heat."""


ANY_CARD_W_PER_K = Interval.plus_minus(0.95, 1.1)  # under load, from an RTX 4090's nothing to a B200's 2.0
_LOAD_OVER_IDLE_LEAK = Interval.plus_minus(1.5, 0.55)
_IDLE_UNCERTAINTY_W, _IDLE_UNCERTAINTY_SHARE = 0.3, 0.01  # of one reading of idle power
_LEAST_UNCERTAINTY_W_PER_K, _MOST_IDLE_W_PER_K = 0.12, 2.0
_MOST_OF_POWER = 0.5
_COLDEST_C, _HOTTEST_C, _MOST_W = -60, 200, 1e5  # a reading beyond these is a fault of the sensor or the file

# How a metric moves for each share of power that is leaked: below the power cap, and at it. There the clock drops,
# which lowers the voltage too, so energy rises by anything from a quarter of the leak to more than all of it.
_ENERGY = Interval.plus_minus(1, 0), Interval.plus_minus(0.9, 0.7)
_TIME = Interval.plus_minus(0, 0), Interval.plus_minus(0.9, 0.7)
_POWER = Interval.plus_minus(1, 0), Interval.plus_minus(0.3, 0.5)
_ABOVE_IDLE = Interval.plus_minus(0.3, 0.35), Interval.plus_minus(0.5, 0.7)


class Line(NamedTuple):
    """A least-squares line."""

    slope: float
    leverage: float
    """The root of the summed squares of x about its mean. The slope's error is the points' error over this."""
    misfit: float
    """The summed squares of the residuals."""

    @classmethod
    def through(cls, points: Collection[tuple[float, float]]) -> Line:
        mean_x, mean_y = map(statistics.fmean, zip(*points, strict=True))
        squares = sum((x - mean_x) ** 2 for x, _ in points)
        slope = sum((x - mean_x) * (y - mean_y) for x, y in points) / squares if squares > 1e-6 else 0.0
        return cls(slope, math.sqrt(squares), sum((y - mean_y - slope * (x - mean_x)) ** 2 for x, y in points))


def temperature_c(record: Record) -> float | None:
    """The mean temperature of a record's cards."""
    known = [device.temperature_c for device in record.meter.devices if _is_sound(device.temperature_c)]
    return statistics.fmean(known) if known else None


def _is_sound(celsius: float | None) -> TypeGuard[float]:
    return celsius is not None and _COLDEST_C < celsius < _HOTTEST_C


def capped_share(record: Record) -> float:
    """The share of the time at the power cap. A record that does not say is judged by its power."""
    devices, power = record.meter.devices, record.metrics.get("power")
    limit_w = sum(device.power_limit_w or math.inf for device in devices)
    if devices and power and power.value >= AT_LIMIT_SHARE * limit_w:
        return 1.0
    return min(1.0, max([0.0, *(device.capped_share or 0.0 for device in devices)]))


def leak_from_idle(points: Collection[tuple[float, float]]) -> Interval | None:
    """A card's watts per kelvin under load, from its idle power as (°C, W). None if these say nothing."""
    points = [(celsius, watts) for celsius, watts in points if _is_sound(celsius) and 0 < watts < _MOST_W]
    if not points or max(points)[0] - min(points)[0] < LEAK_SPAN_K:
        return None
    line = Line.through(points)
    scatter_w = 2 * math.sqrt(line.misfit / max(1, len(points) - 2))
    reading_w = max(
        scatter_w, _IDLE_UNCERTAINTY_W + _IDLE_UNCERTAINTY_SHARE * statistics.fmean(watts for _, watts in points)
    )
    idle = Interval.plus_minus(line.slope, math.hypot(reading_w / line.leverage, _LEAST_UNCERTAINTY_W_PER_K))
    if not -idle.half_width < idle.value < _MOST_IDLE_W_PER_K:  # they were taken with the clocks in different states
        return None
    return idle.times(_LOAD_OVER_IDLE_LEAK)


def surest(beliefs: Sequence[Interval | None]) -> Interval | None:
    """The most precise of estimates that rest on the same readings, and so cannot be combined."""
    return min(filter(None, beliefs), key=lambda belief: belief.half_width, default=None)


def shift(metric: str, baseline: Record, current: Record, history: Trends) -> Interval:
    """The logarithm of the factor by which temperature alone moves `metric` from the baseline to the current record."""
    power, celsius = current.metrics.get("power"), [temperature_c(baseline), temperature_c(current)]
    if power is None or not 1 / _MOST_W < power.value < _MOST_W or celsius[0] is None or celsius[1] is None:
        return Interval.plus_minus(0, 0)
    pairs = zip(
        *(sorted(one.meter.devices, key=lambda device: device.uuid) for one in (baseline, current)), strict=False
    )
    leaks_w = [_leaked_w(before, after, history) for before, after in pairs]
    leaked_w = min(sum(one.value for one in leaks_w), _MOST_OF_POWER * power.value)
    without_w = power.value - leaked_w
    leaked = Interval.plus_minus(math.log(power.value / without_w), sum(one.half_width for one in leaks_w) / without_w)
    capped = max(capped_share(baseline), capped_share(current))
    expected = leaked.times(_response(metric, current, capped))

    trend = history.trends.get(metric)
    seen = trend.share_per_k.scaled(celsius[1] - celsius[0]) if trend and trend.share_per_k else None
    if seen is None or not expected.half_width:
        return expected
    # The card's leak was learned from the same runs, so the two together are no surer than the surer one.
    return Interval.plus_minus(expected.combined_with(seen).value, min(expected.half_width, seen.half_width))


def _leaked_w(before: Device, after: Device, history: Trends) -> Interval:
    if not _is_sound(before.temperature_c) or not _is_sound(after.temperature_c):
        return Interval.plus_minus(0, 0)
    points = {*after.idle_by_temperature, *(before.idle_by_temperature if before.uuid == after.uuid else ())}
    seen = surest([leak_from_idle(points), history.leaks_w_per_k.get(after.uuid)])
    return ANY_CARD_W_PER_K.combined_with(seen).scaled(after.temperature_c - before.temperature_c)


def _response(metric: str, record: Record, capped: float) -> Interval:
    is_time = not is_metered(record.metrics[metric].unit)
    below, at = _TIME if is_time else {"power": _POWER, "energy_above_idle": _ABOVE_IDLE}.get(metric, _ENERGY)
    response = Interval.total([below.scaled(1 - capped), at.scaled(capped)])
    if metric == "energy_above_idle" and "energy" in record.metrics:  # the same joules are a larger share of it
        return response.scaled(record.metrics["energy"].value / record.metrics[metric].value)
    return response.scaled(-1 if metric in HIGHER_IS_BETTER else 1)
