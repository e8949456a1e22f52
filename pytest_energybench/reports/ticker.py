"""Shows on a terminal that a long item is still going."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from pytest_energybench.system.clock import now_s

_QUIET_S = 2.0
_SAVE_CURSOR, _RESTORE_CURSOR, _CLEAR_TO_END = "\x1b7", "\x1b8", "\x1b[K"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"  # a wrapped line could scroll, and the cursor would be restored wrongly


@contextlib.contextmanager
def ticking() -> Iterator[None]:
    """Show progress inside the context. Enter it between tests, while stdout is not captured."""
    if not sys.stdout.isatty():
        yield
        return
    done, began_s, terminal = threading.Event(), now_s(), os.dup(sys.stdout.fileno())

    def tick() -> None:
        if done.wait(_QUIET_S):
            return
        while not done.is_set():
            text = f" measuring, {now_s() - began_s:.0f} s"
            os.write(terminal, f"{_SAVE_CURSOR}{_NO_WRAP}{text}{_CLEAR_TO_END}{_WRAP}{_RESTORE_CURSOR}".encode())
            done.wait(1)
        os.write(terminal, _CLEAR_TO_END.encode())

    thread = threading.Thread(target=tick, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        os.close(terminal)
