"""The values inside nested arguments and results, each named by the Python that would reach it."""

from __future__ import annotations

import copy
import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch


def leaves(value: Any, name: str, into_objects: bool = False) -> Iterator[tuple[str, Any]]:
    """The values inside nested containers, by name.

    `into_objects` also looks at the attributes of objects of other classes, one level down.
    """
    if (parts := _parts(value)) is not None:
        for key, part in parts.items():
            yield from leaves(part, f"{name}[{key!r}]", into_objects)
    elif into_objects and not isinstance(value, torch.Tensor) and hasattr(value, "__dict__") and not callable(value):
        for key, part in vars(value).items():
            yield from leaves(part, f"{name}[{key!r}]")
    else:
        yield name, value


def tensors_of(value: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(value, "", into_objects=True) if is_dense(leaf)]


def is_dense(value: Any) -> bool:
    """Whether it is a tensor that is one strided block of memory, which sparse ones and most subclasses are not."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and value.layout == torch.strided and not (value.is_nested or value.is_meta)


def rebuilt(value: Any, replace: Callable[[Any], Any]) -> Any:
    """The value with each leaf replaced. A container in which nothing is replaced stays the same object."""
    if (parts := _parts(value)) is None:
        return replace(value)
    new = {key: rebuilt(part, replace) for key, part in parts.items()}
    if all(new[key] is part for key, part in parts.items()):
        return value
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(list(new.values()))
    if isinstance(value, types.MappingProxyType):
        return types.MappingProxyType(new)
    changed = copy.copy(value)
    for key, part in new.items():
        if isinstance(value, Mapping):
            changed[key] = part
        else:
            object.__setattr__(changed, key, part)  # a dataclass may be frozen
    return changed


def is_within(name: str, outer: str) -> bool:
    """Whether `name` is that value, or something inside it."""
    return name == outer or name.startswith((f"{outer}[", f"{outer}."))


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None
