"""A config's settings as they may be shown and stored, which is without their secrets."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"secret|passw|credential|headers?\b|(^|[\W_])(token|keys?|apikey|key_env|pwd|auth|authorization|cookie|salt)(?![\w-])",
    re.IGNORECASE,
)
_LONGEST = 300


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)))


def without_credentials(url: str) -> str:
    return re.sub(r"[?#].*", "", re.sub(r"^(\w+://)?.*@", r"\1", url, flags=re.DOTALL), flags=re.DOTALL)


def flattened(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """The value as texts by dotted key."""
    if is_secret(key) and not isinstance(value, bool):
        yield key, HIDDEN
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from flattened(f"{key}.{name}" if key else str(name), inner)
    elif isinstance(value, list) and all(isinstance(one, str) for one in value):
        yield key, " ".join(shown_arguments(value))[:_LONGEST]
    elif isinstance(value, list):
        yield from flattened(key, dict(enumerate(value)))
    else:
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        yield key, (without_credentials(text) if key == "base_url" else _without_urls_secrets(text))[:_LONGEST]


def shown_arguments(arguments: Sequence[str]) -> list[str]:
    secrets = secret_arguments(arguments)
    return [
        _without_urls_secrets(one.replace(secrets[at], HIDDEN) if at in secrets else one)
        for at, one in enumerate(arguments)
    ]


def secret_arguments(arguments: Sequence[str]) -> dict[int, str]:
    """By position, the values of a command's secret flags, as in `--api-key X` or `HF_TOKEN=X`."""
    found, follows_secret = {}, False
    for at, argument in enumerate(arguments):
        name, equals, value = argument.partition("=")
        if follows_secret and argument[:1] not in ("-", ""):
            found[at] = argument
            continue
        if value and is_secret(name):
            found[at] = value
        elif argument.lstrip().startswith('{"') and is_secret(argument):
            found[at] = argument
        follows_secret = argument.startswith("-") and not equals and is_secret(name)
    return found


def _without_urls_secrets(text: str) -> str:
    return re.sub(r"\w+://\S+", lambda url: without_credentials(url[0]), text)
