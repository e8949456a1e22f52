"""Prompt files, in our shape and in those of vLLM bench, guidellm, genai-perf, OpenAI batch and chat logs."""

from __future__ import annotations

import dataclasses
import difflib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from pytest_energybench.errors import InputError, suggestion
from pytest_energybench.formats.text import head, read_json, read_json_lines
from pytest_energybench.models.formats.model_config import MAX_TOKENS, TokenCount

_CHAT_KEYS = ("messages", "conversations", "conversation")
_WHOLE_TEXT_KEYS = ("prompt", "text", "text_input", "content", "conversation", "turn")
_PART_KEYS = ("instruction", "context", "question", "input")  # Alpaca and SQuAD spread one prompt over two of these
_SYSTEM_KEYS = ("system_prompt", "system", "prefix")
_LENGTH_KEYS = (
    "max_new_tokens",
    "max_completion_tokens",
    "max_tokens",
    "output_tokens",
    "output_tokens_count",
    "completion_tokens_count",
    "output_length",
    "output_len",
)
_REQUEST_KEYS = (
    *("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call", "response_format"),
    *("reasoning_effort", "chat_template_kwargs", "logprobs", "top_logprobs", "logit_bias", "stop", "suffix", "echo"),
)
_SET_BY_THE_CONFIG = (
    "model",
    "stream",
    "stream_options",
    "temperature",
    "top_p",
    "top_k",
    "seed",
    "user",
    "metadata",
    "store",
)
_MEDIA_KEYS = ("image", "images", "audio", "video")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_ROLE_SPELLINGS = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_TOKEN_COUNT: TypeAdapter[int] = TypeAdapter(TokenCount)


@dataclasses.dataclass(frozen=True)
class Prompt:
    text: str
    """With messages, their contents joined."""
    max_new_tokens: int
    messages: tuple[dict[str, Any], ...] = ()
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The rest of its request that changes the work, such as `tools`."""

    @classmethod
    def of_messages(cls, messages: list[dict[str, Any]], max_new_tokens: int) -> Prompt:
        return cls("\n\n".join(message["content"] for message in messages), max_new_tokens, tuple(messages))

    def as_chat(self) -> Prompt:
        return dataclasses.replace(self, messages=self.messages or ({"role": "user", "content": self.text},))


class _RowError(Exception):
    pass


def read_prompts(path: Path, max_new_tokens: int) -> Iterator[Prompt]:
    """Read the prompts lazily, in file order. `max_new_tokens` is for the lines that give no length."""
    for index, (place, row) in enumerate(_rows(path)):
        is_header = index == 0 and isinstance(row, dict) and row and all(key.startswith("_") for key in row)
        if not is_header:
            try:
                yield _prompt(row, max_new_tokens)
            except _RowError as error:
                raise InputError(path, place, str(error)) from None


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    opening = r"\s*\[" if path.suffix.lower() == ".json" else r"\s*\[\s*\n"
    if re.match(opening, head(path)):  # one JSON array
        for number, row in enumerate(read_json(path), start=1):
            yield f"item {number}", {"prompt": row} if isinstance(row, str) else row
    else:
        for number, row in read_json_lines(path):
            yield f"line {number}", row


def _fields(row: Any, what: str) -> dict[str, Any]:
    """Keys in snake case, without those that a table's export left empty."""
    if not isinstance(row, dict):
        raise _RowError(f'{what} should be an object such as {{"prompt": "..."}}, but is {row!r:.60}. Correct it.')
    fields = {}
    for key, value in row.items():
        folded = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", key.strip()).lower()
        if folded in fields:
            raise _RowError(f"duplicate key {key!r}, in two spellings. Remove one of the two.")
        is_nan = isinstance(value, float) and math.isnan(value)
        is_empty = is_nan or value in (None, "", [])
        if not is_empty or (folded, value) == ("prompt", ""):  # no other key may stand in for an empty prompt
            fields[folded] = value
    return fields


def _prompt(row: Any, default_length: int) -> Prompt:
    fields = _fields(row, "each line")
    if is_request := isinstance(fields.get("body"), dict):
        fields = _fields(fields["body"], "body")
    return dataclasses.replace(_question(fields, default_length), fields=_request_fields(fields, is_request))


def _request_fields(fields: dict[str, Any], is_request: bool) -> dict[str, Any]:
    """A request's body is all meant for the server. On any other line, most keys are the user's own notes."""
    is_request_like = is_request or "messages" in fields
    for key in ("n", "best_of") if is_request_like else ():
        if fields.get(key, 1) != 1:
            raise _RowError(
                f"{key!r} is {fields[key]!r:.20}, but one reply is measured for each prompt. Repeat the line instead."
            )
    if is_request:
        read = {*_CHAT_KEYS, "prompt", *_SYSTEM_KEYS, *_LENGTH_KEYS, *_SET_BY_THE_CONFIG, "n", "best_of"}
        return {key: value for key, value in fields.items() if key not in read}
    return {
        key: fields[key]
        for key in _REQUEST_KEYS
        if key in fields and (is_request_like or isinstance(fields[key], dict | list | bool))
    }


def _question(fields: dict[str, Any], default_length: int) -> Prompt:
    if media := next((key for key in _MEDIA_KEYS if key in fields), None):
        raise _RowError(f"only text can be sent, and this has {media!r}. Remove it.")
    length = _length(fields) or default_length
    system = [_text(fields[key], key) for key in _SYSTEM_KEYS if key in fields]
    opening = [{"role": "system", "content": text} for text in system[:1]]
    for key in (*_CHAT_KEYS, "prompt"):
        if isinstance(turns := fields.get(key), list) and (key != "prompt" or isinstance(turns[0], dict)):
            messages = _messages(turns, key)
            return Prompt.of_messages(messages if messages[0]["role"] == "system" else opening + messages, length)
    text = _plain_text(fields)
    if opening:
        return Prompt.of_messages([*opening, {"role": "user", "content": text}], length)
    return Prompt(text, length)


def _plain_text(fields: dict[str, Any]) -> str:
    if "messages" in fields:
        raise _RowError(f"messages should be a list of roles and contents, but is {fields['messages']!r:.60}.")
    if "text" in fields and "text_input" in fields:
        raise _RowError("both 'text' and 'text_input' are given. Remove one of the two.")
    keys = [key for key in _WHOLE_TEXT_KEYS if key in fields][:1] or [key for key in _PART_KEYS if key in fields]
    text = "\n\n".join(_text(fields[key], key) for key in keys)
    if not text.strip():
        near = difflib.get_close_matches("prompt", fields, n=1, cutoff=0.7) if not keys else []
        way_out = f"Did you mean 'prompt' for {near[0]!r}?" if near else 'Write {"prompt": "..."}, or give "messages".'
        raise _RowError(f"the required key 'prompt' is missing or empty. {way_out}")
    return text


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise _RowError(f"{key} should be one text in double quotes, but is {value!r:.60}. Correct it.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise _RowError(f"{key} holds half a character, {value[error.start]!a}. Remove it.") from None
    return value


def _length(fields: dict[str, Any]) -> int | None:
    key = next((key for key in _LENGTH_KEYS if key in fields), None)
    if key is None:
        # Other keys are the user's own business, but a misspelt length would change the work in silence.
        if near := difflib.get_close_matches("max_new_tokens", fields, n=1, cutoff=0.85):
            raise _RowError(f"unknown key {near[0]!r}. Did you mean 'max_new_tokens'?")
        return None
    try:
        return _TOKEN_COUNT.validate_python(fields[key])
    except ValidationError:
        problem = f"{key} should be a whole number from 1 to {MAX_TOKENS:,}, but is {fields[key]!r:.60}. Correct it."
        raise _RowError(problem) from None


def _messages(turns: list[Any], key: str) -> list[dict[str, Any]]:
    messages = [_message(turn, f"{key}[{index}]") for index, turn in enumerate(turns)]
    while messages and messages[-1]["role"] == "assistant":  # a log ends with the reply that we are to generate
        messages.pop()
    if not any(message["content"].strip() for message in messages):
        raise _RowError(f"{key} holds nothing to reply to. Add a message from the user.")
    return messages


def _message(turn: Any, place: str) -> dict[str, Any]:
    fields = _fields(turn, place) if isinstance(turn, dict) else {}
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    tool_use: dict[str, Any] = {key: fields[key] for key in ("name", "tool_calls", "tool_call_id") if key in fields}
    is_blank = isinstance(turn, dict) and "" in (turn.get("content"), turn.get("value"))
    if role is None or (content is None and not tool_use and not is_blank):
        raise _RowError(f'{place} should be like {{"role": "user", "content": "..."}}, but is {turn!r:.60}.')
    if isinstance(content, list):
        if not all(isinstance(part, dict) and "text" in part for part in content):
            raise _RowError(f"only text can be sent, and {place} has another kind of content. Remove it.")
        content = "\n".join(_text(part["text"], place) for part in content)
    role = _text(role, f"{place}.role").strip().lower()
    if (role := _ROLE_SPELLINGS.get(role, role)) not in _ROLES:
        raise _RowError(f"{place} has the unknown role {role!r:.60}. {suggestion(role, _ROLES)}")
    return {"role": role, "content": _text("" if content is None else content, place), **tool_use}
