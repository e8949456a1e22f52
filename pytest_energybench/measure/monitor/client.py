"""Starts the monitor process, and calls its server's methods."""

from __future__ import annotations

import os
import select
import subprocess
import sys
from collections.abc import Callable
from multiprocessing import Pipe
from typing import Concatenate, ParamSpec, TypeVar, cast

from pytest_energybench.errors import MeterError, in_library_call
from pytest_energybench.measure.monitor.convergence import Advice
from pytest_energybench.measure.monitor.messages import Request, Response
from pytest_energybench.measure.monitor.server import MonitorServer

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_ANSWER_S = 60.0


Parameters = ParamSpec("Parameters")
Answer = TypeVar("Answer")


class Monitor:
    def __init__(self) -> None:
        # One-way pipes, as a duplex one is a socket, which a test suite may forbid.
        (their_requests, self._requests), (self._responses, their_responses) = Pipe(False), Pipe(False)
        with their_requests, their_responses:
            theirs = [their_requests.fileno(), their_responses.fileno()]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, *map(str, theirs), str(os.getpid())],
                pass_fds=theirs,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))} | _ONE_THREAD,
            )
        self._readable = select.poll()
        self._readable.register(self._responses, select.POLLIN)
        self._asked = 0
        self.pid = self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._requests.close()
        self._responses.close()
        self._process.kill()
        self._process.wait()

    def tell(
        self,
        method: Callable[Concatenate[MonitorServer, Parameters], None],
        /,
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> None:
        """Call a method of the server, without waiting."""
        self._send(Request(None, method, args, kwargs, in_library_call.get()))

    def ask(
        self,
        method: Callable[Concatenate[MonitorServer, Parameters], Answer],
        /,
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Answer:
        """Call a method of the server, and return its answer."""
        return self.ask_ahead(method, *args, **kwargs)()

    def ask_ahead(
        self,
        method: Callable[Concatenate[MonitorServer, Parameters], Answer],
        /,
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Callable[[], Answer]:
        """Call a method of the server. The result waits for its answer, and must be used before the next request."""
        self._asked += 1
        self._send(Request(self._asked, method, args, kwargs, in_library_call.get()))
        return cast("Callable[[], Answer]", self._answer)

    def _answer(self) -> object:
        while self._readable.poll(_ANSWER_S * 1e3):
            number, answer = self._receive()
            if number == self._asked:
                if isinstance(answer, MeterError):
                    raise answer
                return answer
        self._process.kill()
        raise MeterError(f"the driver has not answered for {_ANSWER_S:.0f} s. Check nvidia-smi and dmesg.")

    def advice(self) -> Advice:
        """What the monitor has said unasked, if anything. Takes microseconds."""
        if not self._readable.poll(0):
            return Advice()
        _, advice = self._receive()
        if isinstance(advice, MeterError):
            raise advice
        return advice if isinstance(advice, Advice) else Advice()

    def _send(self, request: Request) -> None:
        try:
            self._requests.send(request)
        except OSError:
            raise self._ended() from None

    def _receive(self) -> Response:
        try:
            response: Response = self._responses.recv()
        except (EOFError, OSError):
            raise self._ended() from None
        return response

    def _ended(self) -> MeterError:
        self._process.kill()
        return MeterError(f"the process that reads the sensors ended with status {self._process.wait()}. Run again.")
