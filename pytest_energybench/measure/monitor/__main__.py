"""The monitor process: answers requests until its parent ends. Its arguments are two pipes and the parent's pid."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

from pytest_energybench.errors import MeterError, in_library_call
from pytest_energybench.measure.monitor.convergence import Advice
from pytest_energybench.measure.monitor.messages import Request, Response
from pytest_energybench.measure.monitor.server import MonitorServer

_NAP_S = 0.008
_PARENT_POLL_S = 0.25
_SWITCH_INTERVAL_S = 0.0005  # so that fitting delays no reading's time stamp by more


def _serve(requests: Connection, responses: Connection) -> None:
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
            server = server or MonitorServer()
            answer = request.method(server, *request.args, **request.kwargs)
        except MeterError as error:
            answer = error
        advising = (
            server is not None and server.active and (advising or request.method is MonitorServer.start_repeating)
        )
        if request.number is not None:
            responses.send(Response(request.number, answer))


def _exit_with(parent_pid: int) -> None:
    """Exit once the parent has gone. A forked child of it can hold the pipes open after that."""
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_S)
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then closes the pipes
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    threading.Thread(target=_exit_with, args=(int(sys.argv[3]),), daemon=True).start()
    try:
        _serve(Connection(int(sys.argv[1]), writable=False), Connection(int(sys.argv[2]), readable=False))
    except (EOFError, ConnectionError):
        os._exit(0)
