"""Whether a GPU worked, and for how much of the time. Pure functions of readings.

Power answers within a tenth of a second. Utilisation may still be that of the test before, so it is asked only where
power cannot tell, and believed only as far as it must hold this work.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from pytest_energybench.estimation.observations import Chunk, DeviceFigures
from pytest_energybench.meters.readings import Datasheet, Status

WAITING_SHARE = 0.5  # a GPU that is busy for less of the time mostly waits
IN_USE_SHARE = 0.1  # a GPU that is this busy without our work is running someone else's
_IDLE_SHARE = 0.01
_SATURATED_SHARE = 0.9
_ROUNDING_SHARE = 0.01  # of a utilisation reading
_ABOVE_IDLE, _PEAK_ABOVE_IDLE = 1.05, 1.15
_LIGHT_SHARE, _MODERATE_SHARE = 0.1, 0.33  # of the range from idle to the power limit
_USUAL_LIMIT_OVER_IDLE = 5  # for a card that states no limit


class Activity(NamedTuple):
    is_idle: bool
    busy_share: float | None
    """None where the card has no utilisation, or its reading may be that of other work."""
    is_unclear: bool
    """Only a fresh utilisation can tell whether it works, or waits for the host."""


class Power(NamedTuple):
    mean_w: float
    peak_w: float
    idle_w: float
    """The most that the card draws with nothing to do."""
    limit_w: float | None


def classify(
    power: Power, status: Sequence[Status], chunks: Sequence[Chunk], had_rested: bool, datasheet: Datasheet
) -> Activity:
    """Whether the GPU worked during the chunks, and for how much of the time.

    `status` covers the chunks. `had_rested` says that utilisation held no earlier work when they began.
    """
    start_s, end_s = chunks[0].start_s, chunks[-1].end_s
    shares = [one.busy_share for one in status if one.busy_share is not None]
    # A later reading also holds the idle time after the work, so it shows that the GPU was used, and not how much.
    during = [(one.at_s, one.busy_share) for one in status if one.busy_share is not None and one.at_s <= end_s]
    fresh = [share for at_s, share in during if at_s > start_s + datasheet.utilisation_lag_s]
    limit_w = power.limit_w or _USUAL_LIMIT_OVER_IDLE * power.idle_w
    load_share = (power.mean_w - power.idle_w) / max(limit_w - power.idle_w, 1)
    is_light = load_share < _LIGHT_SHARE

    busy_share = statistics.fmean(fresh) if fresh else None
    if not fresh and during and during[-1][1] >= _SATURATED_SHARE and not is_light:
        busy_share = during[-1][1]  # power bears it out
    drew_more = power.mean_w > _ABOVE_IDLE * power.idle_w or power.peak_w > _PEAK_ABOVE_IDLE * power.idle_w
    was_used = (busy_share or (statistics.fmean(shares) if shares and had_rested and not fresh else 0)) >= _IDLE_SHARE
    reads_low = bool(during) and during[-1][1] < WAITING_SHARE
    may_wait = bool(shares) and (is_light or (load_share < _MODERATE_SHARE and reads_low))
    is_unclear = may_wait and not fresh and not (drew_more and has_run_ahead(chunks))
    if is_unclear and drew_more and during:
        busy_share = _low_busy_share(*during[-1], start_s, datasheet)
    return Activity(not drew_more and not was_used, busy_share, is_unclear)


def has_run_ahead(chunks: Sequence[Chunk]) -> bool:
    """Whether the host spent most of the time waiting for work that it had queued, so that the GPU set the pace."""
    return sum(chunk.queued_s for chunk in chunks) > WAITING_SHARE * (chunks[-1].end_s - chunks[0].start_s)


def was_only_used_by_others(side_w: float, busiest_w: float, idle_w: float) -> bool:
    """Whether one side of a comparison left idle a GPU that the busiest side used.

    Two light sides may lie just either side of the bar for work, so this one must also be nearer to idle than to that.
    """
    return side_w <= _ABOVE_IDLE * idle_w < busiest_w and side_w - idle_w < busiest_w - side_w


def may_have_worked(device: DeviceFigures) -> bool:
    """Whether a GPU that showed no work may have worked between its sensor's readings."""
    is_uncertain = bool(device.idle_w and device.power_w.high > _PEAK_ABOVE_IDLE * device.idle_w.high)
    return is_uncertain and not device.utilisation_is_fresh


def _low_busy_share(at_s: float, share: float, start_s: float, datasheet: Datasheet) -> float | None:
    """The most that the GPU can have been busy, if a reading that holds only part of the work shows that it waits."""
    until_fresh_s = start_s + datasheet.utilisation_lag_s - at_s
    ours_share = 1 - until_fresh_s / datasheet.utilisation_period_s  # the least of it that holds this work
    return share / ours_share if share + _ROUNDING_SHARE < WAITING_SHARE * ours_share else None
