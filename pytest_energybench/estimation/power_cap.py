"""Whether the clock of a GPU at its power cap has settled. Pure functions of the calls' times.

The cap holds the mean power of the last second. So the clock can hunt in a cycle of a second, with plateaus that look
like the answer. On a real H100, a call's time swings by 17% at first and by 7% after 5 s, and its power twice as much.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from pytest_energybench.estimation.observations import Chunk, without_stalls
from pytest_energybench.meters.readings import Status

AT_LIMIT_SHARE = 0.97
SOME_OF_THE_TIME = 0.1
_ROUND_S = 0.2
CYCLE_S = 1.0
_WATCH_S = 1.2 * CYCLE_S  # any hunting shows within this long
_HUNTING_S = 3.0  # NVIDIA's figure for products that run back to back
_CALM_S, _CALM_SHARE = 1.5, 0.02
_GIVE_UP_S = 8.0  # calls that still vary then do so by themselves, and their scatter is in the interval
_UNSEEN_SWING_SHARE = 0.07


class Clock(NamedTuple):
    is_settled: bool = True
    since_s: float = -math.inf
    """The calls before this are warm-up."""
    uncertainty_share: float = 0.0
    """How far off the mean may be, where too little was seen for the calls' scatter to show it."""
    has_hunted: bool = False


def capped_share(status: Sequence[Status], power_w: float, limit_w: float | None) -> float:
    """The share of the time at the power cap."""
    if limit_w and power_w >= AT_LIMIT_SHARE * limit_w:
        return 1.0
    return statistics.fmean(one.says_capped for one in status) if status else 0.0


def clock(chunks: Sequence[Chunk], capped: float) -> Clock:
    start_s, end_s = chunks[0].start_s, chunks[-1].end_s
    if capped < SOME_OF_THE_TIME:
        return Clock()
    if end_s - start_s < _WATCH_S:
        return Clock(False, uncertainty_share=capped * _UNSEEN_SWING_SHARE)
    calm_s = _calm_since_s(without_stalls(chunks))
    if calm_s is None:
        return Clock()
    if end_s - (since_s := max(calm_s, start_s + _HUNTING_S)) >= _CALM_S:
        return Clock(since_s=since_s, has_hunted=True)
    if end_s - start_s < _HUNTING_S + _CALM_S:
        return Clock(False, has_hunted=True)
    return Clock(end_s - start_s >= _GIVE_UP_S, since_s=start_s + _HUNTING_S, has_hunted=True)


def _calm_since_s(chunks: Sequence[Chunk]) -> float | None:
    """When the last round ended that was out of step with those after it. None if there was none."""
    quickest_s, slowest_s = math.inf, 0.0
    seconds, calls, round_end_s = 0.0, 0, chunks[-1].end_s
    for chunk in reversed(chunks):
        seconds, calls = seconds + chunk.end_s - chunk.start_s, calls + chunk.calls
        if seconds >= _ROUND_S:
            quickest_s, slowest_s = min(quickest_s, seconds / calls), max(slowest_s, seconds / calls)
            if slowest_s > quickest_s * (1 + _CALM_SHARE):
                return round_end_s
            seconds, calls, round_end_s = 0.0, 0, chunk.start_s
    return None
