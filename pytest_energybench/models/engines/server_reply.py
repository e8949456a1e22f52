"""One answer of an OpenAI-compatible server, read as it streams in. Chunks are not tokens, so `usage` counts."""

from __future__ import annotations

import json
import re
from typing import Any

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.models.engines.base import Reply

_TOO_LONG = re.compile(
    r"(exceed|longer than|greater than|larger than|more than|beyond|maximum)[^.\n]{0,60}context[ _](length|size|window)"
    r"|context[ _](length|size|window)[^.\n]{0,30}(exceeded|is only|too small)"
    r"|(prompt|input|request|sequence|messages?)[^.\n]{0,60}(too long|exceed[^.\n]{0,40}(max|limit))"
    r"|at most \d+ tokens|max_model_len|max_seq_len|maximum (model|sequence|input) length",
    re.IGNORECASE,
)
_ORDINARY_ENDS = {
    *("stop", "length", "tool_calls", "function_call"),  # OpenAI's
    *("eos", "eos_token", "stop_sequence", "end_turn", "max_tokens", "model_length", "tool_use"),
}
_TEXT_KEYS = ("text", "reasoning_content", "reasoning", "content")
_LABEL_KEYS = {"role", "index", "id", "type", "format", "finish_reason", "stop_reason", "matched_stop", "logprobs"}
"""The keys of a delta that are no output of the model's. Ids are random, and would change the replies' hash."""
_TEXT_OR_LABEL_KEYS = {*_TEXT_KEYS, *_LABEL_KEYS}
_THINKING = re.compile(r"\A(?:.*</think>\s*|\s*<think>.*)", re.DOTALL)
"""Reasoning that a server has no parser for. The template may have opened it, and the length may have cut it off."""


class ServerError(EnergybenchError):
    """A request failed. `status` is that of HTTP, where the server refused the request."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_too_long(self) -> bool:
        return self.status in (400, 413, 422, 500) and bool(_TOO_LONG.search(str(self)))


class ReplyReader:
    def __init__(self, sent_s: float, token_s: list[float] | None = None) -> None:
        """`token_s` is given the time of each piece as it comes."""
        self._cached_tokens: int | None = None
        self._sent_s = sent_s
        self._token_s = [] if token_s is None else token_s
        self._textless: list[int] = []
        """The places in that of the pieces with no text."""
        self._unread = b""
        self._is_stream: bool | None = None
        self._has_ended = False
        self._texts: list[str] = []
        self._answers: list[str] = []
        self._usage: dict[str, Any] = {}

    def feed(self, data: bytes, now_s: float) -> None:
        self._unread += data
        if self._is_stream is None and self._unread.strip():
            self._is_stream = not self._unread.lstrip().startswith((b"{", b"[", b"<"))
        if self._is_stream:
            # Split bytes, not text: U+2028 inside a reply does not end a line.
            *lines, self._unread = self._unread.replace(b"\r", b"\n").split(b"\n")
            for line in filter(None, lines):
                self._line(line, now_s)

    def finish(self, now_s: float) -> Reply:
        if self._is_stream:
            self._line(self._unread, now_s)
        elif self._unread.strip():
            self._chunk(self._unread, None)
            self._has_ended = True
        if not self._has_ended:
            raise ServerError("cut the stream off before the reply's end. See the server's log.")
        output_tokens = _count(self._usage.get("completion_tokens"))
        if output_tokens is None:
            raise ServerError(
                "sent no `usage` with completion_tokens, so the tokens cannot be counted. If it leaves usage out "
                "only when streaming, set `extra_body: {stream: false}`."
            )
        input_tokens = _count(self._usage.get("prompt_tokens"))
        text, token_s = "".join(self._texts), self._pieces_with_tokens(output_tokens)
        answer = _THINKING.sub("", "".join(self._answers), count=1)
        return Reply(
            output_tokens, input_tokens, text, self._sent_s, now_s, token_s, self._cached_tokens, answer=answer
        )

    def _pieces_with_tokens(self, output_tokens: int) -> list[float]:
        """A piece with no text holds a special token, unless there are then more pieces than tokens.

        The first to be taken for none is one that only closes the reply, and then those that came earliest.
        """
        closes = self._textless[-1:] == [len(self._token_s) - 1]
        suspects = self._textless[-1:] + self._textless[:-1] if closes else self._textless
        if not (empty := set(suspects[: max(0, len(self._token_s) - output_tokens)])):
            return self._token_s
        return [at_s for place, at_s in enumerate(self._token_s) if place not in empty]

    def _line(self, line: bytes, now_s: float) -> None:
        field, _, data = line.partition(b":")
        field, data = field.strip(), data.strip()
        if field == b"error":
            raise ServerError(f"failed in the middle of a reply: {data.decode(errors='replace')}")
        if field == b"data" and data == b"[DONE]":
            self._has_ended = True
        elif field == b"data" and data:
            self._chunk(data, now_s)

    def _chunk(self, data: bytes, now_s: float | None) -> None:
        try:
            chunk = json.loads(data.decode())
            if chunk.get("error") or chunk.get("object") == "error":
                raise ServerError(f"failed in the middle of a reply: {chunk.get('error') or chunk.get('message')}")
            for choice in chunk.get("choices") or []:
                self._choice(choice, now_s)
            if chunk.get("usage") or "timings" in chunk:
                self._counts(chunk)
        except (ValueError, TypeError, AttributeError, RecursionError):
            # JSON may hold the model's words. Anything else is a page of the server's, or of a proxy's.
            shown = f"{len(data):,} bytes" if data.lstrip()[:1] in b"{[" else data.decode(errors="replace")
            raise ServerError(f"sent a reply that was cut off, or is not OpenAI's JSON: {shown}") from None

    def _counts(self, chunk: dict[str, Any]) -> None:
        self._usage |= chunk.get("usage") or {}
        hits = (
            self._cached_tokens,
            (self._usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
            self._usage.get("prompt_cache_hit_tokens"),
            (chunk.get("timings") or {}).get("cache_n"),  # llama.cpp
        )
        self._cached_tokens = max((count for count in map(_count, hits) if count is not None), default=None)

    def _choice(self, choice: dict[str, Any], now_s: float | None) -> None:
        reason = choice.get("finish_reason")
        if reason and str(reason).lower() not in _ORDINARY_ENDS:
            raise ServerError(f"gave up on a reply, with finish_reason {reason!r}. See the server's log.")
        self._has_ended |= bool(reason)
        body = choice.get("delta") or choice.get("message") or choice
        if body.get("refusal"):
            raise ServerError("refused a request, so it was not served. Measure prompts that it answers.")
        text = "".join([_output_in(body[key]) for key in _TEXT_KEYS if key in body])
        if body is not choice and not body.keys() <= _TEXT_OR_LABEL_KEYS:
            text += "".join(_output_in(part) for key, part in body.items() if key not in _TEXT_OR_LABEL_KEYS)
        only_opens = not (text or reason or self._texts) and body.get("role")
        self._texts.append(text)
        self._answers.append(_output_in(body.get("content") or body.get("text")))
        if now_s is not None and not only_opens:
            if not text:
                self._textless.append(len(self._token_s))
            self._token_s.append(now_s)


def _output_in(value: Any) -> str:
    """All the text in a part of a delta, such as a tool call's name and arguments."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        value = [part for key, part in value.items() if key not in _LABEL_KEYS]
    return "".join(map(_output_in, value)) if isinstance(value, list) else ""


def _count(value: Any) -> int | None:
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    return int(value) if is_whole and value >= 0 else None
