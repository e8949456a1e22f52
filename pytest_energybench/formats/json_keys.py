"""The keys near the start of a JSON text, which may be broken or cut short."""

from __future__ import annotations

import json
import re

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_TOKEN = re.compile(
    rf"""(?P<key>{_STRING}|'\w*'|“\w*”|\b\w++)\s*+:\s*+(?P<value>{_STRING}|'[^'\n]*')?|{_STRING}|"[^\n]*|//.*|[{{}}]"""
)
_MAX_TOKENS = 2000


def starts_an_array(text: str) -> bool:
    return text.lstrip("\ufeff \t\r\n").startswith("[")


def top_level_keys(text: str) -> set[str]:
    return {key for key in key_paths(text)[0] if "." not in key}


def key_paths(text: str) -> tuple[set[str], dict[str, str]]:
    """Dotted key paths, blind to arrays, with * for the name of an axis or a tensor; and the top-level texts."""
    keys: set[str] = set()
    texts: dict[str, str] = {}
    trail: list[str] = []
    for _, token in zip(range(_MAX_TOKENS), _TOKEN.finditer(text), strict=False):
        if token[0] == "{":
            trail.append("")
        elif token[0] == "}":
            del trail[-1:]
        elif token["key"] and trail:
            is_named = len(trail) == 2 and trail[0] in ("axes", "inputs")
            trail[-1] = "*" if is_named else token["key"].strip("\"'“” ").lower()
            keys.add(".".join(trail[:4]))
            if len(trail) == 1 and token["value"]:
                texts.setdefault(trail[0], _unquoted(token["value"]))
    return keys, texts


def _unquoted(literal: str) -> str:
    try:
        return str(json.loads(literal)).strip()
    except ValueError:
        return literal[1:-1].strip()
