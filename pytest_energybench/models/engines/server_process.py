"""A server that a config's `server.command` starts. It is stopped with its children, even if pytest is killed."""

from __future__ import annotations

import copy
import dataclasses
import os
import re
import shlex
import socket
import time
from collections.abc import Callable
from pathlib import Path

from pytest_energybench.errors import EnergybenchError, LoggedError
from pytest_energybench.formats import privacy
from pytest_energybench.models.engines.server_address import Address, address_of, listening_pid, listening_sockets
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.server_command import PORT, Command
from pytest_energybench.system.clock import now_s
from pytest_energybench.system.janitor import Scratch
from pytest_energybench.system.processes import ChildProcess, first_error, kept_log, last_lines

_HOST = "127.0.0.1"
_GRACE_S, _POLL_S, _LAST_WORDS_S = 10.0, 0.05, 1.0
_HIGHEST_PORT, _PORTS_TRIED = 55_535, 50  # some releases of SGLang add 10,000 to it


class ServerProcess:
    def __init__(self, command: Command, config: ModelConfig, cwd: Path) -> None:
        """Returns once the server is ready."""
        from pytest_energybench.models.engines.server_client import is_ready  # it needs the `server` extra

        self._command, port = command, str(_free_port())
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
        self._unseen_from_byte = 0
        """Where the running test's part of the log begins."""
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

    def begin_test(self) -> None:
        self._unseen_from_byte = self._process.log_bytes

    def failure(self, problem: str, without_prompts: Callable[[str], str] = str) -> LoggedError:
        """The error for a problem with the server, with the first error in its log. The log is kept."""
        process, scrubbed = self._process, self.address.scrubbed
        process.status(_LAST_WORDS_S)  # one that is dying may not have said why yet
        log = kept_log(map(scrubbed, process.output_lines()))
        cause = " ".join(problem.split("\n"))
        if error := first_error(map(scrubbed, process.output_lines(self._unseen_from_byte))):
            cause += f" The first error in its log is: {error.rstrip('.')}."
        said = last_lines(scrubbed(process.output()))
        details = f"Its command: {self._shown}\n" + (f"The end of its log:{said}" if said else "Its log is empty.")
        return LoggedError(f"{without_prompts(cause)} Its whole log is in {log}", str(log), without_prompts(details))

    def _wait_until_ready(self, is_ready: Callable[[Address], bool], limit_s: float) -> None:
        until_s = now_s() + limit_s
        while self.is_running and now_s() < until_s:
            self._require_loopback()
            if is_ready(self.address):
                self._require_loopback()
                return
            time.sleep(_POLL_S)
        if self.is_running:
            problem = f"was not ready at {self.url} after {limit_s:g} s. Check its port, or raise server.ready_timeout."
        else:
            problem = f"{self._process.how_it_ended()} before it was ready. Correct server.command."
        raise self.failure(f"The server {problem}")

    def _require_loopback(self) -> None:
        """Raise if other machines can reach the port, unless the command asks for that. A server seldom has a key."""
        given = [*self._command.arguments, *self._command.environment.values()]
        # Docker opens a port that is published with no address to all, whatever the server inside listens on.
        is_published = any(re.search(rf"(^|[\s=]|-p){PORT}:\d", text) for text in given)
        for address in listening_sockets(self.address.port).values():
            names = ["0.0.0.0", "::"] if address.is_unspecified else [str(address), socket.gethostname()]
            asks = re.compile(rf"(?<![\w.])({'|'.join(map(re.escape, names))})(?![\w.])")
            if not address.is_loopback and (is_published or not any(map(asks.search, given))):
                way_out = 'Publish it as "127.0.0.1:{port}:..."' if is_published else _how_to_keep_to_loopback(given)
                raise EnergybenchError(
                    f"The server listens on {address}, where other machines can reach it, so it was stopped. "
                    f"{way_out}. If it is meant to, write {names[0]} there."
                )


def _how_to_keep_to_loopback(given: list[str]) -> str:
    programs = {Path(text).name for text in given}
    if "ollama" in programs:
        return 'Set OLLAMA_HOST to "127.0.0.1:{port}" in server.env'
    flag = "--hostname" if "text-generation-launcher" in programs else "--host"
    return f"Add `{flag} 127.0.0.1` to server.command, or its own flag for that"


def _free_port() -> int:
    for _ in range(_PORTS_TRIED):
        with socket.create_server((_HOST, 0)) as free:
            if (port := int(free.getsockname()[1])) <= _HIGHEST_PORT:
                break
    return port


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
                self._server = copy.copy(error)  # without its traceback
        if isinstance(self._server, EnergybenchError):
            raise copy.copy(self._server)
        self._server.begin_test()
        return self._server

    def keep_only(self, key: object) -> None:
        if key != self._key:
            server, self._server = self._server, None
            if isinstance(server, ServerProcess):
                server.stop()
