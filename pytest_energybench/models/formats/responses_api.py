"""The body of a request to OpenAI's /v1/responses, as the chat request that asks for the same work."""

from __future__ import annotations

from typing import Any

_NO_PART_OF_THE_WORK = ("include", "truncation", "background", "service_tier", "prompt_cache_key", "safety_identifier")
_KEPT_BY_OPENAI = ("previous_response_id", "conversation", "prompt")
_TEXT_PARTS = ("input_text", "output_text", "text")


def as_chat_request(body: dict[str, Any]) -> dict[str, Any]:
    """Raises ValueError, with the cause and the way out, for what no chat request can hold."""
    if key := next((key for key in _KEPT_BY_OPENAI if key in body), None):
        raise ValueError(f"{key} names text that only OpenAI has. Put that text in `input` instead.")
    chat = {key: value for key, value in body.items() if key not in _NO_PART_OF_THE_WORK}
    try:
        given = chat.pop("input", [])
        system = [{"role": "system", "content": chat.pop("instructions")}] if "instructions" in chat else []
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        messages = system + _messages(items)
        text, reasoning = chat.pop("text", {}), chat.pop("reasoning", {})
        moved = {
            "max_tokens": chat.pop("max_output_tokens", None),
            "verbosity": text.get("verbosity"),
            "reasoning_effort": reasoning.get("effort"),
            "response_format": _response_format(text.get("format") or {"type": "text"}),
            "tools": [_function(tool) for tool in chat.get("tools", ())],
            "tool_choice": _function(choice) if isinstance(choice := chat.get("tool_choice"), dict) else choice,
        }
    except (AttributeError, KeyError, TypeError):
        raise ValueError(
            "this is no request that /v1/responses takes. Check its `input`, `text`, `reasoning` and `tools`."
        ) from None
    return chat | {key: value for key, value in moved.items() if value not in (None, [])} | {"messages": messages}


def _messages(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for item in items:
        kind = item.get("type", "message")
        if kind == "message":
            content = item["content"]
            messages.append({"role": item["role"], "content": content if isinstance(content, str) else _parts(content)})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        elif kind != "reasoning":  # which is never sent back
            raise ValueError(f"`input` has an item of type {kind!r:.40}, which only OpenAI takes. Remove it.")
    return messages


def _parts(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    def as_chat(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] in _TEXT_PARTS:
            return {"type": "text", "text": part["text"]}
        if part["type"] == "input_image" and part.get("image_url"):
            detail = {"detail": part["detail"]} if "detail" in part else {}
            return {"type": "image_url", "image_url": {"url": part["image_url"], **detail}}
        if part["type"] == "input_audio":
            return part
        raise ValueError(f"`input` has a part of type {part['type']!r:.40} that only OpenAI can open. Remove it.")

    return list(map(as_chat, parts))


def _response_format(form: dict[str, Any]) -> dict[str, Any] | None:
    return None if form["type"] == "text" else _nested(form) if form["type"] == "json_schema" else form


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    if tool["type"] != "function":
        raise ValueError(f"the tool {tool['type']!r:.40} runs only at OpenAI. Remove it.")
    return _nested(tool)


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    """The chat API puts an object's fields under the name of its type."""
    return {"type": flat["type"], flat["type"]: {key: value for key, value in flat.items() if key != "type"}}
