"""Pauses coverage tools, profilers and debuggers, which can make Python's work several times costlier."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_MONITORING_TOOLS = 6


@contextlib.contextmanager
def paused() -> Iterator[None]:
    with contextlib.ExitStack() as resume:

        def pause(get: Callable[[], Any], put: Callable[[Any], object]) -> None:
            if hasattr(tracer := get(), "disable"):  # cProfile, whose object is no hook that could be set again
                tracer.disable()
                resume.callback(tracer.enable)
            elif tracer:
                put(None)
                resume.callback(put, tracer)

        pause(threading.gettrace, threading.settrace)
        pause(threading.getprofile, threading.setprofile)
        pause(sys.getprofile, sys.setprofile)
        monitoring = getattr(sys, "monitoring", None)  # from Python 3.12 on
        for tool in range(_MONITORING_TOOLS):
            if monitoring and monitoring.get_tool(tool) and (events := monitoring.get_events(tool)):
                monitoring.set_events(tool, 0)
                resume.callback(monitoring.set_events, tool, events)
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            yield
        finally:
            sys.settrace(tracer)  # from this frame, so that a tracer finds the stack as deep as it left it
