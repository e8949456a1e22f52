"""Percentiles and shares of a series of samples, with intervals that assume no distribution."""

from __future__ import annotations

import math

import numpy as np

from pytest_energybench.estimation.intervals import Z95, Figure, ratio
from pytest_energybench.estimation.steps import Array

_FEWEST_IN_A_TAIL, _ASSUMED_SCALE_SHARE = 4, 0.15


def fewest_samples(percent: float) -> int:
    """With fewer, not even one is expected beyond the percentile."""
    return math.ceil(100 / (100 - percent))


def share_of(count: float, total: float) -> Figure:
    """The share of independent trials, with Wilson's interval."""
    middle = (count + Z95**2 / 2) / (total + Z95**2)
    reach = Z95 * math.sqrt(count * (total - count) / total + Z95**2 / 4) / (total + Z95**2)
    share = count / total
    return Figure(share, middle - reach if count else 0.0, middle + reach if count < total else 1.0)


def share_in_series(flags: Array) -> Figure:
    """The share of ones. Requests that meet the same queue are alike, so ones that bunch widen the interval."""
    alone, reach = share_of(float(flags.sum()), len(flags)), _bunching(flags)
    return Figure(
        alone.value, max(0, min(alone.low, alone.value - reach)), min(1, max(alone.high, alone.value + reach))
    )


def percentile(samples: Array, percent: float) -> Figure:
    """A percentile of samples that are in order of time, interpolated as numpy does.

    The interval is Woodruff's: that of the share of samples beyond the percentile, read back as values. Where that
    reaches past the samples, the tail is taken to fall exponentially.
    """
    count, beyond = len(samples), 1 - percent / 100
    value = float(np.percentile(samples, percent))
    alone, reach = share_of(beyond * count, count), _bunching((samples > value).astype(float))
    most, least = max(alone.high, beyond + reach), min(alone.low, beyond * math.exp(-reach / beyond))
    low, high = np.quantile(samples, [max(0.0, 1 - most), 1 - least], method="weibull")
    ordered = np.sort(samples)
    high += _past_the_end(ordered, least)
    low -= _past_the_end(ordered[::-1], max(1 - most, 1 - alone.high))
    return Figure(value, max(0.0, min(float(low), value)), max(float(high), value))


def _past_the_end(ordered: Array, share_beyond: float) -> float:
    """How far past the last sample that share of the distribution lies. 0 if the samples reach so far."""
    tail = ordered[-max(_FEWEST_IN_A_TAIL, math.isqrt(len(ordered))) :]
    scale = abs(tail[1:].mean() - tail[0]) if len(tail) >= _FEWEST_IN_A_TAIL else _ASSUMED_SCALE_SHARE * tail[-1]
    return float(scale) * max(0.0, -math.log(share_beyond * (len(ordered) + 1)))


def _bunching(flags: Array) -> float:
    """The half-width of the share of ones, from how it differs between a few long stretches."""
    by_stretch = ratio(flags.tolist(), [1] * len(flags), assumed_scatter=0)
    return by_stretch.high - by_stretch.value
