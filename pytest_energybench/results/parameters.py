"""Identifies the parameters behind a positional test id, such as `cfg0`, which says only where they stand in a list."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence, Set
from pathlib import PurePath
from typing import Any

_DEEPEST = 8
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")


def parameters_hash(nodeid: str, parameters: Mapping[str, object]) -> str | None:
    """A hash of the id, with each position replaced by the value that stands there. None if it has no position.

    It is the same in every process, and for parameters as a saved row holds them.
    """
    function, _, ids = nodeid.partition("[")
    behind = {}
    for name, value in parameters.items():
        if not isinstance(value, str | int | float | None):
            ids, positions = re.subn(rf"(?<![^-]){re.escape(name)}\d+(?=[-\]])", name, ids)
            if positions:
                behind[name] = _described(value, _DEEPEST)
    text = json.dumps([function, ids, behind], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16] if behind else None


def _described(value: Any, depth: int) -> object:
    """The value as JSON, without what differs between runs: addresses, folders, and an array's elements."""
    inner = functools.partial(_described, depth=depth - 1)
    if isinstance(value, str | int | float | None):
        return json.loads(json.dumps(value), parse_constant=str)
    if not depth:
        return type(value).__name__
    if isinstance(value, Mapping):
        return {_as_key(inner(key)): inner(one) for key, one in value.items()}
    if isinstance(value, Set):
        return sorted(_as_key(inner(one)) for one in value)
    if isinstance(value, Sequence) and not isinstance(value, range | bytes):
        return list(map(inner, value))
    if isinstance(getattr(value, "shape", None), tuple) and hasattr(value, "dtype"):
        return [str(value.dtype), list(map(str, value.shape)), None if value.shape else str(value)]
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, PurePath) or hasattr(value, "__qualname__"):
        return value.name if isinstance(value, PurePath) else str(value.__qualname__)
    if dataclasses.is_dataclass(value):
        return inner({field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)})
    if any("__repr__" in vars(kind) for kind in type(value).__mro__[:-1]):
        return _ADDRESS.sub("", repr(value))
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    return [type(value).__name__, inner({name: getattr(value, name, None) for name in names if name[:1] != "_"})]


def _as_key(described: object) -> str:
    return described if isinstance(described, str) else json.dumps(described, sort_keys=True)
