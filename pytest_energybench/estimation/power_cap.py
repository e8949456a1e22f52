"""Whether the clock of a GPU at its power cap has settled. Pure functions of the calls' times.

The cap holds the mean power of the last second. So the clock can hunt in a cycle of a second, with plateaus that look
like the answer. On a real H100, a call's time swings by 17% at first and by 7% after 5 s, and its power twice as much.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytest_energybench.estimation.observations import Chunk, without_stalls
from pytest_energybench.estimation.sampling_error import Array
from pytest_energybench.meters.readings import Status

AT_LIMIT_SHARE = 0.97
_SOME_OF_THE_TIME = 0.1
_ROUND_S = 0.2
_WATCH_S = 1.2  # any hunting shows within this long
_HUNTING_S = 3.0  # NVIDIA's figure for products that run back to back
_CALM_S, _CALM_SHARE = 1.5, 0.02
_GIVE_UP_S = 8.0  # calls that still vary then do so by themselves, and their scatter is in the interval
_UNSEEN_SWING_SHARE = 0.07
_CYCLES_S = np.geomspace(0.4, 2.5, 370)  # those that are looked for, 0.5% apart
_FEWEST_CYCLES, _FEWEST_CHUNKS_IN_A_CYCLE = 2.5, 6
_EXPLAINED_SHARE = 0.5  # of the variance in pace, by a sine. It explains 0.8 of a square wave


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
    if capped < _SOME_OF_THE_TIME:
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


def cycle_s(sides: Sequence[Sequence[Chunk]]) -> float | None:
    """The cycle in which the pace of work that takes turns swings. None unless it has been seen a few times over."""
    start_s, end_s, calls = np.array([chunk[:3] for side in sides for chunk in side]).T
    which = np.repeat(np.eye(len(sides)), [len(side) for side in sides], axis=0)
    root_s = np.sqrt(end_s - start_s)  # a long chunk counts for more
    paces = np.log((end_s - start_s) / calls) * root_s

    def misfit(*shapes: Array) -> float:
        design = np.column_stack([which, *shapes]) * root_s[:, None]
        return float(np.sum((paces - design @ np.linalg.lstsq(design, paces, rcond=None)[0]) ** 2))

    angles = np.pi * (start_s + end_s) / _CYCLES_S[:, None]
    least, found_s = min(zip((misfit(np.sin(one), np.cos(one)) for one in angles), _CYCLES_S.tolist(), strict=True))
    cycles = (end_s.max() - start_s.min()) / found_s
    is_seen = _FEWEST_CYCLES <= cycles <= len(calls) / _FEWEST_CHUNKS_IN_A_CYCLE
    return found_s if is_seen and least < (1 - _EXPLAINED_SHARE) * misfit() else None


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
