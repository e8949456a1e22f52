"""Intervals from samples: of a ratio, of a share and of a percentile."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt

from pytest_energybench.results.intervals import Z95, Interval

Array = npt.NDArray[np.float64]

ALPHA = 0.05
_MAX_GROUPS = 8
_FEWEST_TO_SHOW_SCATTER = 4
_QUANTILE_POINTS = 20_000

_FEWEST_IN_A_TAIL, _ASSUMED_SCALE_SHARE = 4, 0.15


def ratio(amounts: Sequence[float], counts: Sequence[float], assumed_scatter: float) -> Interval:
    """Amount per count. Neighbours are alike, so the interval comes from a few long groups.

    Too few groups say little of their scatter, which is then taken to be at least `assumed_scatter`.
    """
    value = sum(amounts) / sum(counts)
    groups = min(len(amounts), _MAX_GROUPS)
    if value <= 0:
        return Interval(0.0, 0.0, 0.0)
    edges = [round(len(amounts) * group / groups) for group in range(groups + 1)]
    parts = [slice(edges[group], edges[group + 1]) for group in range(groups)]
    misses = [(sum(amounts[part]) / value - sum(counts[part])) / (sum(counts) / groups) for part in parts]
    scatter = math.sqrt(sum(miss**2 for miss in misses) / max(1, groups - 1))
    spread = student_t(ALPHA, max(groups, _FEWEST_TO_SHOW_SCATTER) - 1) * scatter
    if groups < _FEWEST_TO_SHOW_SCATTER:
        spread = max(spread, Z95 * assumed_scatter)
    return Interval.around(value, spread / math.sqrt(groups))


@functools.lru_cache(maxsize=256)
def student_t(alpha: float, degrees_of_freedom: int) -> float:
    """The value that Student's t exceeds in size with that chance.

    With t = sqrt(n) / tan(angle), the angle's density is sin(angle) ** (n - 1) on a finite range, which is summed.
    """
    edges = np.linspace(0, math.pi / 2, _QUANTILE_POINTS + 1)
    tails = np.cumsum(np.sin((edges[:-1] + edges[1:]) / 2) ** (degrees_of_freedom - 1))
    return math.sqrt(degrees_of_freedom) / math.tan(np.interp(alpha * tails[-1], tails, edges[1:]))


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def fewest_samples(percent: float) -> int:
    """How many samples a percentile needs. With fewer, not even one is expected beyond it."""
    return math.ceil(100 / (100 - percent))


def share_of(count: float, total: float, z: float = Z95) -> Interval:
    """The share of independent trials, with Wilson's interval of `z` standard deviations."""
    middle = (count + z**2 / 2) / (total + z**2)
    reach = z * math.sqrt(count * (total - count) / total + z**2 / 4) / (total + z**2)
    share = count / total
    return Interval(share, middle - reach if count else 0.0, middle + reach if count < total else 1.0)


def share_in_series(flags: Array) -> Interval:
    """The share of ones in a series, where neighbours may be alike."""
    count = _independent_samples(flags)
    return share_of(float(flags.mean()) * count, count)


def percentile(samples: Array, percent: float) -> Interval:
    """A percentile of samples that are in order of time, interpolated as numpy does.

    The interval is Woodruff's: that of the share of samples beyond the percentile, read back as values. Where that
    reaches past the samples, the tail is taken to fall exponentially.
    """
    value, ordered = float(np.percentile(samples, percent)), np.sort(samples)
    count = _independent_samples(np.searchsorted(ordered, samples).astype(float))
    _, least, most = share_of((1 - percent / 100) * count, count).numbers
    low, high = np.quantile(ordered, [1 - most, 1 - least], method="weibull")
    low -= _past_the_end(ordered[::-1], count, 1 - most)
    high += _past_the_end(ordered, count, least)
    return Interval(value, max(0.0, min(float(low), value)), max(float(high), value))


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
