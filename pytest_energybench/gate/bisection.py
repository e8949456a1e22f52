"""Finds the commit at which a test regressed, from paired comparisons. It decides which to make, and makes none."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pytest_energybench.results.metrics import HIGHER_IS_BETTER, status_of
from pytest_energybench.results.record import Change

_MOST_OF_THE_RISE = 0.6  # clear of a half, which is two equal steps

Compare = Callable[[str, str, float], Change | None]
"""Compares the second commit with the first, until it is sure at that threshold. None if either does not run."""


class Finding(NamedTuple):
    suspects: list[str]
    """The commit at which half of the rise is passed, after any that may be it too but do not run."""
    parent: str
    step: Change | None
    """From that parent to the last suspect. None if that comparison failed."""
    explains_the_rise: bool
    """Whether the step is sure, is most of the rise, and follows no other regression."""


def bisect(parents: Mapping[str, Sequence[str]], good: str, metric: str, rise: Change, compare: Compare) -> Finding:
    """`parents` has the commits after `good`, each after its own parents. The last one is worse by `rise`.

    Each commit is compared with `good`, and held against half of the rise, where the two answers are furthest apart.
    """
    sign = -1 if metric in HIGHER_IS_BETTER else 1
    whole = math.log1p(rise.share)
    half_share, commits = abs(math.expm1(whole / 2)), list(parents)
    bits = {commit: 1 << at for at, commit in enumerate(commits)}
    ancestry: dict[str, int] = {}
    for commit, own in parents.items():
        ancestry[commit] = bits[commit]
        for parent in own:
            ancestry[commit] |= ancestry.get(parent, 0)

    bad, suspected, from_good = commits[-1], ancestry[commits[-1]], dict[str, Change | None]({commits[-1]: rise})
    while untried := [one for one in commits if bits[one] & suspected and one not in from_good]:
        middle = min(untried, key=lambda one: abs(2 * (ancestry[one] & suspected).bit_count() - suspected.bit_count()))
        change = from_good[middle] = compare(good, middle, half_share)
        if change and sign * change.share > half_share:
            bad, suspected = middle, suspected & ancestry[middle]
        elif change:
            suspected &= ~ancestry[middle]

    suspects = [one for one in commits if bits[one] & suspected]
    parent = next(one for one in parents[suspects[0]] if one == good or one in parents)
    step = from_good[bad] if parent == good else compare(parent, bad, min(half_share, rise.threshold or half_share))
    before = from_good.get(parent)
    has_an_earlier_one = before and status_of(metric, before.low, before.high, rise.threshold) == "regressed"
    is_sure = step and status_of(metric, step.low, step.high, None) == "regressed"
    is_most = step and math.log1p(step.share) / whole >= _MOST_OF_THE_RISE
    return Finding(suspects, parent, step, bool(is_sure and is_most and not has_an_earlier_one))
