"""Starts the monitor process, and calls its server's methods."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar, cast

from pytest_energybench.errors import MeterError, in_library_call
from pytest_energybench.measure.monitor.convergence import Advice
from pytest_energybench.measure.monitor.server import MonitorServer, Request, Response
from pytest_energybench.system.processes import ChildProcess, last_lines

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_ANSWER_S, _ORDERLY_END_S = 60.0, 0.2


Parameters = ParamSpec("Parameters")
Answer = TypeVar("Answer")


class Monitor:
    def __init__(self, backend_name: str) -> None:
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))} | _ONE_THREAD
        command = [sys.executable, "-P", "-m", f"{__package__}", backend_name]
        try:
            self._process = ChildProcess(command, variables, has_pipes=True)
        except OSError as error:
            raise MeterError(f"the process that reads the sensors cannot be started: {error}. Check TMPDIR.") from None
        self.helper_pids = self._process.helper_pids
        self.is_closed = False
        self._asked = 0

    @property
    def is_running(self) -> bool:
        return not self.is_closed and self._process.status() is None

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._process.close(_ORDERLY_END_S)

    def tell(
        self,
        method: Callable[Concatenate[MonitorServer, Parameters], None],
        /,
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> None:
        """Call a method of the server, without waiting."""
        self._process.send(Request(None, method, args, kwargs, in_library_call.get()))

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
        self._process.send(Request(self._asked, method, args, kwargs, in_library_call.get()))
        return cast("Callable[[], Answer]", self._answer)

    def _answer(self) -> object:
        while self.is_closed or self._process.has_message(_ANSWER_S):
            number, answer = self._receive()
            if number == self._asked:
                if isinstance(answer, MeterError):
                    raise answer
                return answer
        self.close()
        raise MeterError(f"the driver has not answered for {_ANSWER_S:.0f} s. Check nvidia-smi and dmesg.")

    def advice(self) -> Advice:
        """What the monitor has said unasked, if anything. Takes microseconds."""
        if not self._process.has_message():
            return Advice()
        _, advice = self._receive()
        if isinstance(advice, MeterError):
            raise advice
        return advice if isinstance(advice, Advice) else Advice()

    def _receive(self) -> Response:
        try:
            return cast("Response", self._process.receive())
        except EOFError:
            said = "" if self.is_closed else last_lines(self._process.output())
            problem = f"the process that reads the sensors {self._process.how_it_ended()}. Run again.{said}"
        self.close()
        raise MeterError(problem)
