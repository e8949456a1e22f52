"""Where a server is: its URL, the secrets that go with it, and the process behind it."""

from __future__ import annotations

import base64
import dataclasses
import ipaddress
import os
import re
import socket
import sys
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import psutil

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.formats import privacy
from pytest_energybench.models.formats.model_config import ModelConfig

URL_VARIABLE = "OPENAI_BASE_URL"
_LISTENING = "0A"  # a socket's state in /proc/net/tcp
# These only pass bytes on, so their CPU time says nothing of the server's.
_RELAYS = ("docker-proxy", "rootlessport", "rootlesskit", "slirp4netns", "pasta", "socat", "ssh", "nginx")
_SHORT_SECRET = 6  # characters; a shorter one is hidden only as a whole word, as it may be part of others


@dataclasses.dataclass(frozen=True)
class Address:
    url: str = dataclasses.field(repr=False)
    """With no credentials."""
    host: str
    port: int
    headers: dict[str, str] = dataclasses.field(repr=False)
    query: dict[str, str] = dataclasses.field(repr=False)
    secrets: tuple[str, ...] = dataclasses.field(repr=False)

    @property
    def root(self) -> str:
        """Where the pages are that OpenAI's API lacks, such as /health."""
        return self.url.removesuffix("/v1")

    @property
    def shown_url(self) -> str:
        """A proxy may take its key in the path."""
        origin, path = self.url.removesuffix(urlsplit(self.url).path), urlsplit(self.url).path
        return origin + "/".join(map(privacy.shown_words, path.split("/")))

    def scrubbed(self, text: str) -> str:
        """The text without the secrets. Servers echo a wrong key in their errors."""
        for secret in sorted(self.secrets, key=len, reverse=True):
            pattern = rf"\b{re.escape(secret)}\b" if len(secret) < _SHORT_SECRET else re.escape(secret)
            text = re.sub(pattern, privacy.HIDDEN, text)
        return text


def address_of(config: ModelConfig, from_fixture: str | None = None) -> Address:
    """The address of a config's server. Connects to nothing, and looks up no name."""
    written = _expanded(config.base_url) if config.base_url else from_fixture or os.environ.get(URL_VARIABLE, "")
    if not (written := written.strip()):
        raise EnergybenchError(
            f"The openai backend needs the server's address. Set base_url in the config or {URL_VARIABLE} in the "
            "environment, or define a base_url fixture that starts the server."
        )
    try:
        parts = urlsplit(written if "://" in written else f"http://{written}")
        host, port = parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme)
        is_valid = parts.scheme in ("http", "https") and "@" not in parts.path + parts.fragment
    except ValueError:
        is_valid = False
    if not (is_valid and host and port):
        raise EnergybenchError(
            f"base_url {privacy.shown_url(written)!r} is not a URL. Write it like http://127.0.0.1:8000/v1, "
            "with any special characters of a password percent-encoded."
        )
    path = re.sub(r"(/chat)?/completions$", "", parts.path.rstrip("/")) or "/v1"
    url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
    if not is_this_machine(host):
        raise EnergybenchError(
            f"base_url {url.removesuffix(path)} is not this machine, and only this machine's energy can be measured. "
            "Run pytest where the server runs, with localhost or one of that machine's IP addresses in base_url."
        )
    key, query = _key(config), dict(parse_qsl(parts.query))
    headers, secrets = ({"Authorization": f"Bearer {key}"} if key else {}), [key, *query.values()]
    secrets += privacy.hidden_pieces(path.replace("/", " "))
    if parts.username is not None:
        user, password = unquote(parts.username), unquote(parts.password or "")
        encoded = base64.b64encode(f"{user}:{password}".encode()).decode()
        headers, secrets = {"Authorization": f"Basic {encoded}"}, [*secrets, user, password, encoded]
    return Address(url, host, port, headers, query, tuple(filter(None, secrets)))


def _expanded(text: str) -> str:
    def value(match: re.Match[str]) -> str:
        name = match["braced"] or match["bare"]
        if found := os.environ.get(name) or match["default"]:
            return found
        raise EnergybenchError(f"base_url uses the environment variable {name}, which is not set. Set it.")

    # A bare $NAME counts only where it cannot be part of a password.
    return re.sub(r"\$\{(?P<braced>\w+)(?::-(?P<default>[^}]*))?\}|\$(?P<bare>\w+)(?!.*@)", value, text)


def _key(config: ModelConfig) -> str:
    # The name is not shown, in case someone wrote the key itself there.
    key = os.environ.get(config.api_key_env, "").strip()
    if not key and "api_key_env" in config.model_fields_set:
        raise EnergybenchError("The environment variable that api_key_env names is not set. Put the key in it.")
    if not (key.isascii() and key.isprintable()):
        raise EnergybenchError("The key in the environment holds characters that HTTP cannot send. Copy it again.")
    return key


def is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.partition("%")[0])
    except ValueError:
        own_name = socket.gethostname().lower()
        return host.rstrip(".") in ("localhost", "localhost.localdomain", own_name, own_name.partition(".")[0])
    own = {entry.address.partition("%")[0] for entries in psutil.net_if_addrs().values() for entry in entries}
    return address.is_loopback or address.is_unspecified or str(address) in own


def listening_pid(port: int) -> int | None:
    """The process that listens on the port.

    Of several workers that share the port, their parent. None if it is hidden, as another user's is.
    """
    try:
        sockets = [entry for entry in psutil.net_connections("tcp") if entry.status == psutil.CONN_LISTEN]
        pid = next((entry.pid for entry in sockets if entry.pid and entry.laddr and entry.laddr.port == port), None)
        if pid is None:
            return None
        process = psutil.Process(pid)
        while (parent := process.parent()) and parent.pid != os.getpid() and _listens(parent, port):
            process = parent
        return None if process.name() in _RELAYS else process.pid
    except psutil.Error:
        return None


def listening_sockets(port: int) -> dict[str, ipaddress.IPv4Address | ipaddress.IPv6Address]:
    """By inode, where the port's sockets listen. Unlike their process, they show in a sealed base too."""
    tables = (path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*"))
    rows = (line.split() for table in tables for line in table)
    own = sorted((row[9], row[1][:-5]) for row in rows if row[3] == _LISTENING and row[1].endswith(f":{port:04X}"))
    return {inode: _address_in(digits) for inode, digits in own}


def _address_in(digits: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """The kernel writes each four bytes as a number in this machine's byte order."""
    words = (int(digits[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(digits), 8))
    address = ipaddress.ip_address(b"".join(words))
    return getattr(address, "ipv4_mapped", None) or address


def _listens(process: psutil.Process, port: int) -> bool:
    try:
        return any(
            entry.status == psutil.CONN_LISTEN and entry.laddr.port == port for entry in process.net_connections("tcp")
        )
    except psutil.Error:
        return False


def check_sockets() -> None:
    """Raise where a plugin has taken sockets away, which would otherwise fail deep inside the client."""
    try:
        socket.socket().close()
    except (OSError, RuntimeError) as error:
        raise EnergybenchError(
            f"a server cannot be reached, as sockets are blocked here: {str(error).rstrip('.')}. "
            "With pytest-socket, use --allow-hosts=127.0.0.1 in place of --disable-socket."
        ) from None
