"""When Python frees things, where that matters."""

from __future__ import annotations

import contextlib
import gc
import traceback
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def old_objects_set_aside() -> Iterator[None]:
    """Have the collector pass over only what is made from now on.

    A full pass over a process that has imported torch takes 0.1 s or more, which is rare, uneven, and longer in a
    process that has done more before.
    """
    gc.freeze()
    gc.collect()  # so that Python spaces its full passes by what is left
    try:
        yield
    finally:
        gc.unfreeze()


def release_frames(error: BaseException | None) -> None:
    """Drop the locals that an exception and its causes keep alive."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            _ = frame.f_locals  # before Python 3.13 this is a snapshot, which only reading it again empties
        error = error.__cause__ or error.__context__
