"""Shows that a long item is still going: in place on a terminal, and elsewhere in a line now and then."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import TextIO

from pytest_energybench.reports.text import printable
from pytest_energybench.system import progress
from pytest_energybench.system.clock import now_s

_QUIET_S = 2.0
_FIRST_LINE_S, _LINE_EVERY_S = 15.0, 30.0
_SAVE_CURSOR, _RESTORE_CURSOR, _CLEAR_TO_END = "\x1b7", "\x1b8", "\x1b[K"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"  # a wrapped line could scroll, and the cursor would be restored wrongly


def in_place(terminal: TextIO) -> contextlib.AbstractContextManager[None]:
    """Enter it between tests, while the stream is not captured."""

    def shown(state: str) -> str:
        return f"{_SAVE_CURSOR}{_NO_WRAP} {state}{_CLEAR_TO_END}{_WRAP}{_RESTORE_CURSOR}"

    return _ticking(terminal, shown, _QUIET_S, every_s=1, last=_CLEAR_TO_END)


def in_lines(log: TextIO, name: str) -> contextlib.AbstractContextManager[None]:
    """Enter it between tests, while the stream is not captured."""
    return _ticking(
        log, lambda state: f"\nenergybench: {printable(name)}: {state} ", _FIRST_LINE_S, _LINE_EVERY_S, "\n"
    )


@contextlib.contextmanager
def _ticking(stream: TextIO, shown: Callable[[str], str], first_s: float, every_s: float, last: str) -> Iterator[None]:
    done, began_s = threading.Event(), now_s()

    def tick(descriptor: int) -> None:
        if done.wait(first_s):
            return
        with contextlib.suppress(OSError):  # nobody is reading any more
            while not done.is_set():
                os.write(
                    descriptor, shown(", ".join([f"measuring, {now_s() - began_s:.0f} s", *progress.stages()])).encode()
                )
                done.wait(every_s)
            os.write(descriptor, last.encode())

    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):  # a stream in memory is read only at the end
            cleanup.callback(os.close, descriptor := os.dup(stream.fileno()))
            thread = threading.Thread(target=tick, args=[descriptor], daemon=True)
            thread.start()
            cleanup.callback(thread.join)
            cleanup.callback(done.set)
        yield
