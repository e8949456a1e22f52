"""One HTTP request whose response is handed on as it arrives.

httpx spends about 180 µs on each streamed token, which would starve a fast GPU. This does little but undo the chunking.
"""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import Callable
from urllib.parse import quote, urlencode, urlsplit

from pytest_energybench.clock import now_s
from pytest_energybench.models.engines.server_address import Address

_BUFFER_BYTES = 2**16
_OK = range(200, 300)


class BrokenResponseError(Exception):
    """The server closed the connection early, or does not speak HTTP."""


class Poster:
    def __init__(self, address: Address, tls: ssl.SSLContext | None) -> None:
        self._address, self._tls, parts = address, tls, urlsplit(address.url)
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))  # shared, as each read is used up at once
        # llama.cpp closes connections unannounced, which would fail the next request. A new one is cheap here.
        headers = {"Host": parts.netloc, "Content-Type": "application/json", "Connection": "close", **address.headers}
        self._path = quote(parts.path, safe="/%:@")
        self._after_path = f"?{urlencode(address.query)}" * bool(address.query) + " HTTP/1.1\r\n"
        self._after_path += "".join(f"{name}: {value}\r\n" for name, value in headers.items())

    async def post(self, endpoint: str, body: bytes, feed: Callable[[bytes, float], None]) -> tuple[int, bytes]:
        """The status, and the body of a refusal. Any other body goes to `feed`, with the time of each part."""
        loop = asyncio.get_running_loop()
        head = f"POST {self._path}/{endpoint}{self._after_path}Content-Length: {len(body)}\r\n\r\n"
        response = ResponseReader(self._buffer, feed, loop.create_future())
        transport, _ = await loop.create_connection(
            lambda: response, self._address.host, self._address.port, ssl=self._tls
        )
        try:
            transport.write(head.encode() + body)
            await response.ended
        finally:
            transport.abort()
        return response.status, response.refusal


class ResponseReader(asyncio.BufferedProtocol):
    def __init__(self, buffer: memoryview, feed: Callable[[bytes, float], None], ended: asyncio.Future[None]) -> None:
        self.ended, self.status, self.refusal = ended, 0, b""
        self._buffer, self._feed = buffer, feed
        self._unread = b""
        self._is_chunked = False
        self._bytes_left: int | None = None
        """Of the chunk, or else of the body. None for a body that ends with the connection."""

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        at_s = now_s()
        self._unread += self._buffer[:nbytes]
        try:
            if not self.ended.done() and (self.status or self._read_head()):
                body, is_last = self._dechunked() if self._is_chunked else self._plain()
                if self.status in _OK:
                    self._feed(body, at_s)
                else:
                    self.refusal += body
                if is_last:
                    self.ended.set_result(None)
        except (ValueError, IndexError):
            self.ended.set_exception(BrokenResponseError("what it sent is not HTTP"))
        except Exception as error:  # the reader's, which asyncio would only log
            self.ended.set_exception(error)

    def connection_lost(self, error: Exception | None) -> None:
        if self.ended.done():
            return
        if self.status and self._bytes_left is None:
            self.ended.set_result(None)
        else:
            self.ended.set_exception(BrokenResponseError(str(error or "it closed the connection")))

    def _read_head(self) -> bool:
        head, blank_line, rest = self._unread.partition(b"\r\n\r\n")
        if not blank_line:
            return False
        first, *lines = head.lower().split(b"\r\n")
        self._unread = rest
        if (status := int(first.split()[1])) < _OK.start:  # an interim response
            return self._read_head()
        headers = {name: value.strip() for name, _, value in (line.partition(b":") for line in lines)}
        self.status, self._is_chunked = status, b"chunked" in headers.get(b"transfer-encoding", b"")
        if self._is_chunked or b"content-length" in headers:
            self._bytes_left = 0 if self._is_chunked else int(headers[b"content-length"])
        return True

    def _plain(self) -> tuple[bytes, bool]:
        body, self._unread = self._unread, b""
        if self._bytes_left is None:
            return body, False
        self._bytes_left -= len(body)
        return body, self._bytes_left <= 0

    def _dechunked(self) -> tuple[bytes, bool]:
        data, at, left, parts = self._unread, 0, self._bytes_left or 0, []
        while True:
            if left:
                parts.append(part := data[at : at + left])
                at, left = at + len(part), left - len(part)
            if left or (end := data.find(b"\n", at)) < 0:
                self._unread, self._bytes_left = data[at:], left
                return b"".join(parts), False
            size, at = data[at:end].partition(b";")[0].strip(), end + 1
            if size and (left := int(size, 16)) <= 0:  # a blank line ends each chunk
                return b"".join(parts), True
