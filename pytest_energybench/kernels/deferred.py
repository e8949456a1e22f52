"""Results that may be computed only when they are read, such as a generator, a future or a lazy tensor."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch
from torch.utils.dlpack import from_dlpack

from pytest_energybench.kernels import structure
from pytest_energybench.measure import lazy

__tracebackhide__ = True


def is_deferred(result: Any) -> bool:
    """Whether anything in it runs code of its own when it is read."""
    return bool(structure.found_in(result, "", _holds_code))


def reading(call: Callable[[], Any]) -> Callable[[], Any]:
    """The call, followed by a read of all that it returns."""
    finish = lazy.Finisher()
    return lambda: _read(call(), finish)


def _read(result: Any, finish: lazy.Finisher) -> Any:
    unread = structure.found_in(result, "", _holds_code)
    return structure.rebuilt(result, "", {name: _computed(one, finish) for name, one in unread.items()})


def _holds_code(value: Any) -> bool:
    """Whether it runs code when it is read, or is an object with an attribute that does."""
    if _runs_code(value):
        return True
    is_object = not (isinstance(value, torch.Tensor | Mapping) or callable(value))
    return is_object and bool(structure.found_in(getattr(value, "__dict__", None), "", _runs_code))


def _runs_code(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return type(value) not in (torch.Tensor, torch.nn.Parameter) and not _is_jagged(value)
    is_foreign_array = hasattr(value, "__dlpack__") and not isinstance(value, numpy.ndarray)
    return is_foreign_array or lazy.is_lazy(value) or (isinstance(value, Mapping) and not isinstance(value, dict))


def _is_jagged(tensor: torch.Tensor) -> bool:
    return not structure.is_dense(tensor) and tensor.layout == torch.jagged


def _computed(value: Any, finish: lazy.Finisher) -> Any:
    if lazy.is_lazy(value):
        finished = finish(value)
        return _read(value.result() if finished is value else finished, finish)
    if isinstance(value, Mapping):
        return _read(dict(value), finish)
    if not _runs_code(value):
        vars(value := copy.copy(value)).update(_read(vars(value), finish))
        return value
    if not isinstance(value, torch.Tensor):
        return from_dlpack(value)
    value = torch.ops.aten.alias(value.to_local() if hasattr(value, "to_local") else value)  # of a DTensor, our shard
    if structure.is_dense(value):
        return value
    return torch.empty(value.shape, dtype=value.dtype, device=value.device).copy_(value)
