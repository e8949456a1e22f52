"""Fills in the placeholders of `server.command` and `server.env`."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from pytest_energybench.errors import EnergybenchError, suggestion
from pytest_energybench.models.formats.model_config import ModelConfig

PORT = "\0"
"""Stands for the port until one is chosen. No argument can hold this character."""
_NAME = r"[A-Za-z_][\w.-]*"
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|(?<!\$)\{{({_NAME})\}}")
_SETTINGS = ("model", "tokenizer", "context_length", "concurrency", "random_seed", "prefix_cache")


@dataclasses.dataclass(frozen=True)
class Command:
    arguments: list[str] = dataclasses.field(repr=False)
    environment: dict[str, str] = dataclasses.field(repr=False)

    @property
    def key(self) -> str:
        """Equal for the items that can share a server."""
        return hashlib.sha256(ascii((self.arguments, self.environment)).encode()).hexdigest()


def placeholders(config: ModelConfig) -> set[str]:
    texts = [*config.server.command, *config.server.env.values()] if config.server else []
    return {found[2] for text in texts for found in _PLACEHOLDER.finditer(text) if found[2]}


def filled_in(config: ModelConfig) -> Command:
    """An argument that is one placeholder may become several, or none."""
    assert config.server is not None
    values = {"port": PORT, "python": sys.executable, **{name: config[name] for name in _SETTINGS}}
    values |= dict(_dotted("options", config.options))

    def value_of(name: str) -> Any:
        if name not in values:
            hint = f"Set or sweep it, or write {{{{{name}}}}} for the text itself. {suggestion(name, values)}"
            raise EnergybenchError(f"the placeholder {{{name}}} has no value. {hint}")
        if values[name] is None and name in _SETTINGS:
            raise EnergybenchError(f"the placeholder {{{name}}} has no value. Set `{name}` in the config.")
        return values[name]

    def filled(text: str) -> str:
        return _PLACEHOLDER.sub(lambda found: found[1] or _text(value_of(found[2])), text)

    arguments: list[str] = []
    for argument in config.server.command:
        if (whole := _PLACEHOLDER.fullmatch(argument)) and whole[2]:
            value = value_of(whole[2])
            arguments += filter(None, map(_text, value if isinstance(value, list) else [value]))
        else:
            arguments.append(filled(argument))
    return Command(arguments, {name: filled(text) for name, text in config.server.env.items()})


def _dotted(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    yield key, value
    for name, inner in value.items() if isinstance(value, dict) else ():
        yield from _dotted(f"{key}.{name}", inner)


def _text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, default=str)
