"""Calls work from a known place in Python's stack.

CPython keeps its frames in chunks of 16 KiB, and maps a new one each time that a call crosses the end of the last. Work
that happens to straddle an end then takes a page fault on every descent, and can cost four times as much.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TypeVar

__tracebackhide__ = True

Result = TypeVar("Result")
_LARGE_FRAME_WORDS = 2**15
"""No chunk has room for such a frame. Its own is rounded up to twice its size, which leaves 240 KiB for the work."""


def depth() -> int:
    """How many frames the caller is below."""
    frame, frames = inspect.currentframe(), 0
    while frame := frame and frame.f_back:
        frames += 1
    return frames


def call_in_a_new_chunk(call: Callable[[], Result], frames_deeper: int = 0) -> Result:
    """Going deeper first evens out the cost of work that walks the stack, as logging and warnings do."""
    return call_in_a_new_chunk(call, frames_deeper - 1) if frames_deeper > 0 else _from_a_large_frame(call)


def _from_a_large_frame(call: Callable[[], Result]) -> Result:
    return call()


_from_a_large_frame.__code__ = _from_a_large_frame.__code__.replace(co_stacksize=_LARGE_FRAME_WORDS)
