"""Which kernel format a file is in, from the keys near its start. A broken file is recognised too."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import Literal

from pytest_energybench.formats.json_keys import key_paths
from pytest_energybench.formats.text import HEAD_BYTES, head

Kind = Literal["dataset", "definition", "solution", "lines"]

# A file is of a kind if it has one of the first keys, and that many of the first and second together.
_Sign = tuple[Kind, set[str], set[str], int]
_SIGNS: dict[str, list[_Sign]] = {
    ".json": [
        ("solution", {"sources.content", "spec.entry_point"}, {"spec.language", "author", "definition", "workload"}, 2),
        ("dataset", {"entries.axes"}, {"workload", "entries.inputs", "environment"}, 2),
        ("dataset", {"workload"}, {"name", "entries", "entries.inputs", "environment.device", "environment.libs"}, 3),
        ("definition", {"inputs.*.shape", "axes.*.type"}, {"axes", "outputs", "reference"}, 3),
    ],
    ".jsonl": [
        ("lines", {"workload.axes", "workload.inputs"}, {"definition", "workload.uuid"}, 2),
        ("lines", {"axes", "inputs.*.type"}, {"inputs", "uuid"}, 3),
        ("lines", {"inputs.*.format"}, {"axes"}, 2),
    ],
}
_ANY_SIGN = re.compile("axes|workload|sources|entry_point|shape|uuid", re.IGNORECASE)
_LONG_HEAD_BYTES = 16 * 2**20
# Code, a log or a description can be long enough to push the other keys out of the head.
_LONG_VALUE_KEY = re.compile(r'"(sources|reference|evaluation|description)"\s*:', re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Glimpse:
    kind: Kind
    texts: dict[str, str]
    """The top-level keys that hold text, such as `name`."""
    evaluated: bool
    """Whether the lines carry another tool's results."""


def glimpse(path: Path) -> Glimpse | None:
    signs = _SIGNS.get(path.suffix.lower(), [])
    if not signs:
        return None
    text = head(path)
    if text.lstrip("\ufeff \t\r\n").startswith("[") and (listed := _recognised(text, _SIGNS[".jsonl"])):
        return listed  # lines, saved as one array
    seen = _recognised(text, signs)
    if seen is None and _LONG_VALUE_KEY.search(text):
        return _recognised(head(path, _LONG_HEAD_BYTES), signs)
    return seen


def _recognised(text: str, signs: list[_Sign]) -> Glimpse | None:
    if len(text) <= HEAD_BYTES and not _ANY_SIGN.search(text):  # the quick way out, for a short text
        return None
    keys, texts = key_paths(text)
    for kind, telling, supporting, needed in signs:
        if keys & telling and len(keys & (telling | supporting)) >= needed:
            return Glimpse(kind, texts, evaluated="evaluation.status" in keys)
    return None
