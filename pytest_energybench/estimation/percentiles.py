"""Percentiles and shares of a series of samples, with intervals that assume no distribution."""

from __future__ import annotations

import math

import numpy as np

from pytest_energybench.estimation.intervals import Z95, Figure
from pytest_energybench.estimation.steps import Array

_FEWEST_IN_A_TAIL, _ASSUMED_SCALE_SHARE = 4, 0.15


def fewest_samples(percent: float) -> int:
    """With fewer, not even one is expected beyond the percentile."""
    return math.ceil(100 / (100 - percent))


def share_of(count: float, total: float, z: float = Z95) -> Figure:
    """The share of independent trials, with Wilson's interval of `z` standard deviations."""
    middle = (count + z**2 / 2) / (total + z**2)
    reach = z * math.sqrt(count * (total - count) / total + z**2 / 4) / (total + z**2)
    share = count / total
    return Figure(share, middle - reach if count else 0.0, middle + reach if count < total else 1.0)


def share_in_series(flags: Array) -> Figure:
    """The share of ones in a series, where neighbours may be alike."""
    count = _independent_samples(flags)
    return share_of(float(flags.mean()) * count, count)


def percentile(samples: Array, percent: float) -> Figure:
    """A percentile of samples that are in order of time, interpolated as numpy does.

    The interval is Woodruff's: that of the share of samples beyond the percentile, read back as values. Where that
    reaches past the samples, the tail is taken to fall exponentially.
    """
    value, ordered = float(np.percentile(samples, percent)), np.sort(samples)
    count = _independent_samples(np.searchsorted(ordered, samples).astype(float))
    _, least, most = share_of((1 - percent / 100) * count, count)
    low, high = np.quantile(ordered, [1 - most, 1 - least], method="weibull")
    low -= _past_the_end(ordered[::-1], count, 1 - most)
    high += _past_the_end(ordered, count, least)
    return Figure(value, max(0.0, min(float(low), value)), max(float(high), value))


def _independent_samples(series: Array) -> float:
    """How many the series is worth. Requests that meet the same queue are alike, and so count for fewer."""
    spectrum = np.fft.rfft(series - series.mean(), 2 * len(series))
    covariances = np.fft.irfft(spectrum * spectrum.conj())[: len(series)]
    if series.min() == series.max():
        return len(series)
    alike = covariances[1 : np.argmax(covariances <= 0)]
    return len(series) / float(1 + 2 * alike.sum() / covariances[0])


def _past_the_end(ordered: Array, count: float, share_beyond: float) -> float:
    """How far past the last sample that share lies, if the samples are worth `count`. 0 if they reach so far."""
    tail = ordered[-max(_FEWEST_IN_A_TAIL, round(len(ordered) / math.sqrt(count))) :]
    scale = abs(tail[1:].mean() - tail[0]) if len(tail) >= _FEWEST_IN_A_TAIL else _ASSUMED_SCALE_SHARE * tail[-1]
    return float(scale) * max(0.0, -math.log(share_beyond * (count + 1)))
