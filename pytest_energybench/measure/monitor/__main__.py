"""The monitor process: answers requests until its parent ends. Its argument is the back end's name."""

from __future__ import annotations

import os
import sys
import time
from multiprocessing.connection import Connection

from pytest_energybench.errors import MeterError, in_library_call
from pytest_energybench.measure.monitor.convergence import Advice
from pytest_energybench.measure.monitor.server import MonitorServer, Request, Response
from pytest_energybench.system.processes import pipes_to_parent

_NAP_S = 0.008
_SWITCH_INTERVAL_S = 0.0005  # so that fitting delays no reading's time stamp by more


def _serve(backend_name: str, requests: Connection, responses: Connection) -> None:
    server: MonitorServer | None = None
    advising = False
    while True:
        # While work runs we nap, and do not wait on the pipe: waking us could take the loop's core from it.
        if server and advising and not requests.poll():
            try:
                advice: Advice | MeterError = server.advise()
            except MeterError as error:
                advice = error
            advising = isinstance(advice, Advice) and not advice.stop
            if advice != Advice():
                responses.send(Response(None, advice))
            time.sleep(_NAP_S)
            continue
        request: Request = requests.recv()
        in_library_call.set(request.in_library_call)
        try:
            server = server or MonitorServer(backend_name)
            answer = request.method(server, *request.args, **request.kwargs)
        except MeterError as error:
            answer = error
        advising = (
            server is not None and server.active and (advising or request.method is MonitorServer.start_repeating)
        )
        if request.number is not None:
            responses.send(Response(request.number, answer))


if __name__ == "__main__":
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    try:
        _serve(sys.argv[1], *pipes_to_parent())
    except (EOFError, ConnectionError):
        os._exit(0)  # a poller may be stalled in the driver
