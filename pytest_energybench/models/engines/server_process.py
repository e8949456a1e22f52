"""A server that a config's `server.command` starts. It is stopped with its children, even if pytest is killed."""

from __future__ import annotations

import dataclasses
import os
import re
import shlex
import socket
import time
from collections.abc import Callable
from pathlib import Path

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.formats import privacy
from pytest_energybench.models.engines.server_address import Address, address_of, listening_pid
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.server_command import PORT, Command
from pytest_energybench.system.clock import now_s
from pytest_energybench.system.janitor import Scratch
from pytest_energybench.system.processes import ChildProcess, last_lines

_HOST = "127.0.0.1"
_GRACE_S, _POLL_S = 10.0, 0.05


class ServerProcess:
    def __init__(self, command: Command, config: ModelConfig, cwd: Path) -> None:
        """Returns once the server is ready."""
        from pytest_energybench.models.engines.server_client import is_ready  # it needs the `server` extra

        with socket.create_server((_HOST, 0)) as free:
            port = str(free.getsockname()[1])
        arguments = [argument.replace(PORT, port) for argument in command.arguments]
        own = {name: text.replace(PORT, port) for name, text in command.environment.items()}
        self.url = f"http://{_HOST}:{port}/v1"
        self.address = address_of(config, self.url)
        secrets = (*self.address.secrets, *_may_be_secrets(arguments, own, config, cwd))
        self.address = dataclasses.replace(self.address, secrets=secrets)
        self._shown = self.address.scrubbed(shlex.join(arguments))
        variables = {"PYTHONUNBUFFERED": "1", **os.environ, **own}
        try:
            self._process = ChildProcess(arguments, variables, cwd, scratch=Scratch(_GRACE_S))
        except OSError as error:
            raise EnergybenchError(
                f"server.command cannot run {arguments[0]!r}: {error.strerror}. Install it, or give its path. "
                "There is no shell, so set variables in server.env."
            ) from None
        try:
            self._wait_until_ready(is_ready, config.server.ready_timeout if config.server else 0)
        except BaseException:
            self.stop()
            raise

    @property
    def is_running(self) -> bool:
        return self._process.status() is None

    @property
    def pid(self) -> int | None:
        """The process whose CPU time, with its children's, is the server's. None where that is hidden, as by Docker."""
        listener = listening_pid(self.address.port)
        return self._process.pid if listener in [one.pid for one in self._process.family()] else listener

    def stop(self) -> None:
        self._process.close()

    def log_tail(self) -> str:
        said = last_lines(self.address.scrubbed(self._process.output()))
        return f"Its command: {self._shown}\n" + (f"The end of its log:{said}" if said else "Its log is empty.")

    def _wait_until_ready(self, is_ready: Callable[[Address], bool], limit_s: float) -> None:
        until_s = now_s() + limit_s
        while self.is_running and now_s() < until_s:
            if is_ready(self.address):
                return
            time.sleep(_POLL_S)
        if self.is_running:
            problem = f"was not ready at {self.url} after {limit_s:g} s. Check its port, or raise server.ready_timeout."
        else:
            problem = f"{self._process.how_it_ended()} before it was ready. Correct server.command."
        raise EnergybenchError(f"The server {problem}\n{self.log_tail()}")


def _may_be_secrets(arguments: list[str], environment: dict[str, str], config: ModelConfig, cwd: Path) -> set[str]:
    """All that a server is given and that is not known to be harmless. Its program, model and files are."""
    given = [" ".join(arguments), *(f"-{name} {text}" for name, text in environment.items())]
    pieces = {piece for text in given for piece in privacy.hidden_pieces(text)} - {f"-{name}" for name in environment}
    files = {part for one in pieces if os.path.exists(cwd / one) for part in (one, *Path(one).parts)}
    names = [name for name in (config.model, config.tokenizer, arguments[0]) if name == privacy.shown_name(name or "")]
    known = {part for name in names if name for part in (name, *re.split("[/: ]", name))}
    inherited = {
        text for name, text in os.environ.items() if privacy.may_be_secret(text) or privacy.names_a_secret(name)
    }
    return (pieces | inherited) - files - known - {""}


class ServerCache:
    """Holds one server at a time, for as long as the next item has the same command."""

    def __init__(self, cwd: Path) -> None:
        self._cwd, self._key = cwd, ""
        self._server: ServerProcess | EnergybenchError | None = None

    def get(self, command: Command, config: ModelConfig) -> ServerProcess:
        """The running server of this command.

        One that did not start is not waited for again. One that has died is started again.
        """
        has_died = isinstance(self._server, ServerProcess) and not self._server.is_running
        self.keep_only(None if has_died else command.key)
        if self._server is None:
            self._key = command.key
            try:
                self._server = ServerProcess(command, config, self._cwd)
            except EnergybenchError as error:
                self._server = EnergybenchError(str(error))
        if isinstance(self._server, EnergybenchError):
            raise EnergybenchError(str(self._server))
        return self._server

    def keep_only(self, key: object) -> None:
        if key != self._key:
            server, self._server = self._server, None
            if isinstance(server, ServerProcess):
                server.stop()
