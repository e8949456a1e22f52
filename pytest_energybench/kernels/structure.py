"""The values inside nested arguments and results, each named by the Python that would reach it."""

from __future__ import annotations

import copy
import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}


def leaves(value: Any, name: str, into_objects: bool = False) -> Iterator[tuple[str, Any]]:
    """The values inside nested containers, by name. A jagged, sparse or wrapping tensor is a container of dense ones.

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


def found_in(value: Any, name: str, is_wanted: Callable[[Any], bool]) -> dict[str, Any]:
    """The outermost values in nested containers that are wanted, by name."""
    if is_wanted(value):
        return {name: value}
    parts = (found_in(part, f"{name}[{key!r}]", is_wanted) for key, part in (_parts(value) or {}).items())
    return {place: one for found in parts for place, one in found.items()}


def tensors_of(value: Any) -> list[torch.Tensor]:
    return [memory_of(leaf) for _, leaf in leaves(value, "", into_objects=True) if is_dense(leaf)]


def is_dense(value: Any) -> bool:
    """Whether it is one strided block of memory. A subclass is too, unless it takes over torch's dispatch."""
    if not isinstance(value, torch.Tensor) or type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    with torch._C.DisableTorchFunctionSubclass():
        return value.layout == torch.strided and not (value.is_nested or value.is_meta)


def is_plain(value: Any) -> bool:
    """Whether it is a dense tensor, and no code of a subclass runs when it is read."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) and is_dense(value)


def memory_of(dense: torch.Tensor) -> torch.Tensor:
    """A plain tensor on the same memory, and in the same autograd graph. A subclass gets no say in it."""
    if is_plain(dense):
        return dense
    with torch._C.DisableTorchFunctionSubclass():
        return dense.as_subclass(torch.Tensor)


def rebuilt(value: Any, name: str, new: Mapping[str, Any]) -> Any:
    """The value with these in place of what has their names. What holds none of them stays the same object."""
    if name in new:
        return new[name]
    if (parts := _parts(value)) is None:
        return value
    now = {key: rebuilt(part, f"{name}[{key!r}]", new) for key, part in parts.items()}
    if all(now[key] is part for key, part in parts.items()):
        return value
    if isinstance(value, torch.Tensor):
        return with_attributes_of(value, _assembled(value, now))
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(list(now.values()))
    if isinstance(value, types.MappingProxyType):
        return types.MappingProxyType(now)
    changed = copy.copy(value)
    for key, part in now.items():
        if isinstance(value, Mapping):
            changed[key] = part
        else:
            object.__setattr__(changed, key, part)  # a dataclass may be frozen
    return changed


def with_attributes_of(original: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Give the new tensor the attributes that it lacks, such as the marks by which a library knows a packed weight."""
    vars(new).update(vars(original) | vars(new))
    return new


def is_within(name: str, outer: str) -> bool:
    """Whether `name` is that value, or something inside it."""
    return name == outer or name.startswith((f"{outer}[", f"{outer}."))


def is_within_any(name: str, outers: Iterable[str]) -> bool:
    return any(is_within(name, outer) for outer in outers)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, torch.Tensor):
        return None if is_dense(value) else _inner_tensors(value)
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _inner_tensors(tensor: Any) -> Mapping[str, Any] | None:
    if tensor.layout == torch.jagged:
        values = tensor.values() if tensor.requires_grad else tensor._values  # which is the same object each time
        return {"values": values, "offsets": tensor.offsets(), "lengths": tensor.lengths()}
    if tensor.requires_grad:  # the gradient of the whole would not reach one that is made of its parts
        return None
    if hasattr(tensor, "__tensor_flatten__"):
        return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {name: getattr(tensor, name)() for name in _SPARSE_PARTS.get(tensor.layout, ())} or None


def _assembled(like: Any, parts: dict[str, Any]) -> Any:
    """The reverse of `_inner_tensors`. The new tensor is on the parts' own memory."""
    if like.layout == torch.jagged:
        known = {"min_seqlen": like._maybe_min_seqlen, "max_seqlen": like._maybe_max_seqlen}
        return torch.nested.nested_tensor_from_jagged(**parts, jagged_dim=like._ragged_idx, **known)
    if hasattr(like, "__tensor_flatten__"):
        return type(like).__tensor_unflatten__(parts, like.__tensor_flatten__()[1], like.shape, like.stride())
    form = {"size": like.shape, "check_invariants": False}
    if like.layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts.values(), is_coalesced=like.is_coalesced(), **form)
    return torch.sparse_compressed_tensor(*parts.values(), layout=like.layout, **form)
