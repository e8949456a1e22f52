"""Finds out that a function's later calls do not do the work of its first, as when that used up an iterator.

A slow first call alone shows nothing, since compiling looks the same. It imports nothing heavy.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_CONTAINERS = (list, dict, set, bytearray, collections.deque)
_PLAIN_RESULTS = (*_CONTAINERS, tuple, str, bytes, int, float, type(None))
_SLOWER, _FAR_SLOWER = 3, 10
_SHORTEST_JUDGED_S, _SHORTEST_TIMED_S = 0.001, 0.02  # a cold cache or a busy host can add less to one call
_WAY_OUT = "Make its input anew in a `setup`, or measure one call in a window of `energy_meter`."


class FirstCall(NamedTuple):
    seconds: float
    returned_nothing: bool

    @classmethod
    def of(cls, seconds: float, result: object) -> FirstCall:
        return cls(seconds, _is_nothing(result))


class Repeats:
    """Watches the arguments of a function that has no setup."""

    def __init__(self, arguments: Iterable[object], timed: FirstCall | None = None) -> None:
        """`timed` is the quickest call that pytest-benchmark made before ours."""
        arguments, self._timed = list(arguments), timed
        self._iterators = [one for one in arguments if isinstance(one, Iterator)]
        self._filled = [one for one in arguments if isinstance(one, _CONTAINERS) and one]

    def why_not(self, first: FirstCall, call_s: float, result: object) -> Iterator[str]:
        """Why the measured calls, of which the last gave `result`, did not repeat the work, if so."""
        first = self._timed or first
        was_slower, was_far_slower = (first.seconds > times * call_s for times in (_SLOWER, _FAR_SLOWER))
        # A file, or an iterator of the user's own, may be rewound by each call.
        iterators = [one for one in self._iterators if was_slower or type(one).__module__ in ("builtins", "itertools")]
        if any(map(_is_exhausted, iterators)) or (was_slower and not all(self._filled)):
            yield f"an earlier call used up an argument, so later calls do not do its work. {_WAY_OUT}"
        elif was_far_slower and first.seconds > _SHORTEST_JUDGED_S and _is_nothing(result) > first.returned_nothing:
            yield f"later calls return nothing, and do not do the work of the first. {_WAY_OUT}"
        elif was_far_slower and self._timed and first.seconds > _SHORTEST_TIMED_S:
            yield (
                f"later calls do not do the work that was timed: they are {first.seconds / call_s:,.0f} times as "
                f"quick. {_WAY_OUT} If the first call only warms up, give it `warmup_rounds=1`."
            )


def _is_nothing(result: object) -> bool:
    return isinstance(result, _PLAIN_RESULTS) and not result


def _is_exhausted(iterator: Iterator[object]) -> bool:
    """Takes an item if there is one, as a further call might have."""
    with contextlib.suppress(OSError, ValueError):  # a file that is closed, or not for reading
        return next(iterator, iterator) is iterator
    return False
