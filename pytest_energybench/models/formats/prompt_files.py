"""Prompt files and traces: in our shape, in other benchmarks', as OpenAI batches, and as chat logs."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from pytest_energybench.errors import InputError, suggestion
from pytest_energybench.formats.text import head, read_csv, read_json, read_json_lines
from pytest_energybench.formats.validation import NUMERIC
from pytest_energybench.models.formats.model_config import MAX_TOKENS, TokenCount
from pytest_energybench.models.formats.prompt import Outline, Prompt, SoFar, Timing, text_of
from pytest_energybench.models.formats.responses_api import as_chat_request

NO_LENGTH = 0
"""The `max_new_tokens` of a line that gives none."""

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
    "max_output_tokens",
    "generated_tokens",  # Azure
    "response_tokens",  # BurstGPT
)
_INPUT_LENGTH_KEYS = ("input_length", "context_tokens", "request_tokens")  # Mooncake, Azure and BurstGPT
_RUN_TOGETHER = {key.replace("_", ""): key for key in (*_LENGTH_KEYS, *_INPUT_LENGTH_KEYS)}
"""What is left of CamelCase once a database or a spreadsheet has changed its case."""
_COUNTED_IN_SECONDS = {"request_tokens", "parent_chat_id"}
"""Keys of the traces whose timestamps are in seconds: BurstGPT's, and Alibaba's Bailian."""
_OF_THE_RESPONSES_API = {"instructions", "max_output_tokens", "input"}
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
_MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")
_MEDIA_EXAMPLE = (
    '{"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:..."}}]}]}'
)
_QUESTION_KEYS = {*_CHAT_KEYS, *_WHOLE_TEXT_KEYS, *_PART_KEYS}
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_ROLE_SPELLINGS = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_TOKEN_COUNT: TypeAdapter[int] = TypeAdapter(TokenCount)
_MILLISECONDS: TypeAdapter[float] = TypeAdapter(Annotated[float, Field(ge=0, le=1e9), NUMERIC])
_LIKE_PROMPT, _LIKE_MAX_NEW_TOKENS = 0.7, 0.85  # how alike a key must be to be taken for a misspelling


class _RowError(Exception):
    pass


def read_prompts(path: Path) -> Iterator[Prompt | None]:
    """Read the prompts lazily, in file order. None stands for a request that had failed when a trace was recorded."""
    for index, (place, row) in enumerate(_rows(path)):
        is_header = index == 0 and isinstance(row, dict) and row and all(key.startswith("_") for key in row)
        if not is_header:
            try:
                yield from _prompts(_fields(row, "each line"), place)
            except _RowError as error:
                raise InputError(path, place, str(error)) from None


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    opening = r"\s*\[" if path.suffix.lower() == ".json" else r"\s*\[\s*\n"
    if path.suffix.lower() in (".csv", ".tsv"):
        for number, cells in read_csv(path):
            _require_known_columns(cells, path)
            yield f"line {number}", cells
    elif re.match(opening, head(path)):  # one JSON array
        for number, row in enumerate(read_json(path), start=1):
            yield f"item {number}", {"prompt": row} if isinstance(row, str) else row
    else:
        for number, row in read_json_lines(path):
            yield f"line {number}", row


def _require_known_columns(cells: dict[str, str], path: Path) -> None:
    if {*_QUESTION_KEYS, *_INPUT_LENGTH_KEYS}.isdisjoint(map(_folded, cells)):
        raise InputError(
            path,
            "its first line",
            "no column holds a prompt or its length. That line must name the columns: `prompt`, Azure's "
            "`ContextTokens` or BurstGPT's `Request tokens`. Remove any title above it.",
        )


@functools.lru_cache(maxsize=1024)
def _folded(key: str) -> str:
    folded = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", key.strip()).lower()
    return _RUN_TOGETHER.get(folded, folded)


def _fields(row: Any, what: str) -> dict[str, Any]:
    """Keys in snake case, without those that a table's export left empty."""
    if not isinstance(row, dict):
        raise _RowError(f'{what} should be an object such as {{"prompt": "..."}}, but is {row!r:.60}. Correct it.')
    fields = {}
    for key, value in row.items():
        if (folded := _folded(key)) in fields:
            raise _RowError(f"duplicate key {key!r}, in two spellings. Remove one of the two.")
        is_nan = isinstance(value, float) and math.isnan(value)
        is_empty = is_nan or value in (None, "", [])
        if not is_empty or (folded, value) == ("prompt", ""):  # no other key may stand in for an empty prompt
            fields[folded] = value
    return fields


def _prompts(fields: dict[str, Any], place: str) -> Iterator[Prompt | None]:
    """The requests of one line. Beside a prompt, keys such as `turns` and `input_length` are the user's own notes."""
    timing = Timing(place, fields.get("timestamp"), "s" if _COUNTED_IN_SECONDS & fields.keys() else None)
    has_question = any(not str(fields[key]).isdecimal() or key != "turn" for key in _QUESTION_KEYS & fields.keys())
    if not has_question and "turns" in fields:
        yield from _turns(fields, timing._replace(session=place, has_history=True))
    elif not has_question and (key := next((key for key in _INPUT_LENGTH_KEYS if key in fields), None)):
        yield _traced(fields, key, timing)
    elif not has_question and {"generated_tokens", "response_tokens"} & fields.keys():
        raise _RowError("it has no length of its prompt, as ContextTokens or Request tokens. Add that.")
    else:
        key = "body" if has_question or "body" in fields else "payload"
        if is_request := isinstance(fields.get(key), dict):
            fields = _request(_fields(fields[key], key), str(fields.get("url", "")))
        yield dataclasses.replace(_question(fields), fields=_request_fields(fields, is_request), timing=timing)


def _traced(fields: dict[str, Any], key: str, timing: Timing) -> Prompt | None:
    """A request of which only the lengths were recorded."""
    if not _is_zero(fields.get("num_images", 0)):
        raise _RowError("it had images, which the trace does not hold. Remove the column to replay it as text alone.")
    if any(_is_zero(fields.get(name)) for name in ("generated_tokens", "response_tokens", *_INPUT_LENGTH_KEYS[1:])):
        return None
    if key != "input_length" and not _length(fields):
        raise _RowError("it has no length of its reply, as GeneratedTokens or Response tokens. Add that.")
    session = f"session {fields['session_id']}" if "session_id" in fields else None
    timing = timing._replace(session=session, delay_s=_delay_s(fields))
    return Prompt("", _length(fields), outline=_outline(fields, key), timing=timing)


def _is_zero(value: Any) -> bool:
    return re.fullmatch(r"\s*0(\.0*)?\s*", str(value)) is not None


def _request(body: dict[str, Any], url: str) -> dict[str, Any]:
    """A batch's request, as one for a completion or a chat."""
    endpoint = url.rstrip("/").rpartition("/v1/")[2]
    if url.startswith("/v1/") and endpoint not in ("completions", "chat/completions", "responses"):
        raise _RowError(f"a request to {url!r:.60} generates no text. Measure it with the energybench fixture.")
    if endpoint == "responses" or (_OF_THE_RESPONSES_API & body.keys() and not {"messages", "prompt"} & body.keys()):
        try:
            return as_chat_request(body)
        except ValueError as error:
            raise _RowError(str(error)) from None
    return body


def _turns(fields: dict[str, Any], timing: Timing) -> Iterator[Prompt]:
    if not isinstance(turns := fields["turns"], list):
        raise _RowError(f'turns should be a list such as [{{"text": "..."}}], but is {turns!r:.60}. Correct it.')
    history = [{"role": "system", "content": _text(fields[key], key)} for key in _SYSTEM_KEYS if key in fields][:1]
    has_question = False
    for index, written in enumerate(turns):
        turn = {"text": written} if isinstance(written, str) else _fields(written, f"turns[{index}]")
        try:
            asked = _question(turn)
            content = asked.messages[-1]["content"] if asked.has_media else asked.text
            history.append(_message({"role": turn.get("role", "user"), "content": content}, "it"))
            timing = timing._replace(timestamp=turn.get("timestamp", timing.timestamp), delay_s=_delay_s(turn))
        except _RowError as error:
            raise _RowError(f"turns[{index}]: {error}") from None
        if history[-1]["role"] not in ("system", "assistant"):
            yield Prompt("", asked.max_new_tokens or _length(fields), SoFar(history), timing=timing)
            history.append({"role": "assistant", "content": ""})
            has_question = True
        elif [one["content"] for one in history[-2:-1]] == [""]:  # the log has the reply itself
            del history[-2]
    if not has_question:
        raise _RowError("turns holds nothing to reply to. Add a turn of the user's.")


def _outline(fields: dict[str, Any], key: str) -> Outline:
    blocks = fields.get("hash_ids", [])
    if not isinstance(blocks, list) or not all(isinstance(one, int | str | float) for one in blocks):
        raise _RowError(f"hash_ids should be a list of numbers, but is {blocks!r:.60}. Correct it.")
    return Outline(_token_count(fields, key), tuple(str(one).removesuffix(".0") for one in blocks))


def _delay_s(fields: dict[str, Any]) -> float:
    try:
        return _MILLISECONDS.validate_python(fields.get("delay", 0)) / 1000
    except ValidationError:
        raise _RowError(
            f"delay should be milliseconds, 0 or more, but is {fields['delay']!r:.60}. Correct it."
        ) from None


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


def _question(fields: dict[str, Any]) -> Prompt:
    if media := next((key for key in _MEDIA_KEYS if key in fields), None):
        raise _RowError(
            f"{media!r} cannot be sent as it is. Put it among the parts of a message, as in {_MEDIA_EXAMPLE}."
        )
    length = _length(fields)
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
    text = "\n\n".join([_text(fields[key], key) for key in keys] or _texts(fields.get("texts", [])))
    if not text.strip():
        near = difflib.get_close_matches("prompt", fields, n=1, cutoff=_LIKE_PROMPT) if not keys else []
        way_out = f"Did you mean 'prompt' for {near[0]!r}?" if near else 'Write {"prompt": "..."}, or give "messages".'
        raise _RowError(f"the required key 'prompt' is missing or empty. {way_out}")
    return text


def _texts(value: Any) -> Iterator[str]:
    """AIPerf's `texts`: a list of texts, or of named lists of them. They are the parts of one message."""
    for part in value if isinstance(value, list) else [value]:
        is_named = isinstance(part, dict) and "contents" in part
        yield from _texts(part["contents"]) if is_named else [_text(part, "each of texts")]


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise _RowError(f"{key} should be one text in double quotes, but is {value!r:.60}. Correct it.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise _RowError(f"{key} holds half a character, {value[error.start]!a}. Remove it.") from None
    return value


def _length(fields: dict[str, Any]) -> int:
    key = next((key for key in _LENGTH_KEYS if key in fields), None)
    if key is None:
        # Other keys are the user's own business, but a misspelt length would change the work in silence.
        if near := difflib.get_close_matches("max_new_tokens", fields, n=1, cutoff=_LIKE_MAX_NEW_TOKENS):
            raise _RowError(f"unknown key {near[0]!r}. Did you mean 'max_new_tokens'?")
        return NO_LENGTH
    return _token_count(fields, key)


def _token_count(fields: dict[str, Any], key: str) -> int:
    try:
        return _TOKEN_COUNT.validate_python(fields[key])
    except ValidationError:
        problem = f"{key} should be a whole number from 1 to {MAX_TOKENS:,}, but is {fields[key]!r:.60}. Correct it."
        raise _RowError(problem) from None


def _messages(turns: list[Any], key: str) -> list[dict[str, Any]]:
    messages = [_message(turn, f"{key}[{index}]") for index, turn in enumerate(turns)]
    while messages and messages[-1]["role"] == "assistant":  # a log ends with the reply that we are to generate
        messages.pop()
    if not any(isinstance(message["content"], list) or text_of(message).strip() for message in messages):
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
        if not all(
            isinstance(part, dict) and ("text" in part or part.get("type", "text") != "text") for part in content
        ):
            raise _RowError(f'each part of {place} should be like {{"type": "text", "text": "..."}}. Correct it.')
        texts = [_text(part["text"], place) for part in content if "text" in part]
        content = "\n".join(texts) if len(texts) == len(content) else content
    else:
        content = _text("" if content is None else content, place)
    role = _text(role, f"{place}.role").strip().lower()
    if (role := _ROLE_SPELLINGS.get(role, role)) not in _ROLES:
        raise _RowError(f"{place} has the unknown role {role!r:.60}. {suggestion(role, _ROLES)}")
    return {"role": role, "content": content, **tool_use}
