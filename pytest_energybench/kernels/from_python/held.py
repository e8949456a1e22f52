"""The tensors that a callable holds beside its arguments, such as a module's weights.

They are rotated and put back as inputs are. Each stays the same object and is pointed at other memory, which works
whatever wraps it: a closure, a hook or torch.compile.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from pytest_energybench.kernels import structure


class Held:
    def __init__(self, function: object, arguments: Mapping[str, Any], inputs: Sequence[torch.Tensor]) -> None:
        """`inputs` are the tensors among the `arguments`, which are passed and so not held."""
        found = [*_reached(function, "self", set(), into_objects=True)]
        found += (pair for name, one in arguments.items() for pair in _reached(one, name, set(), into_objects=True))
        seen = set(map(id, inputs))
        self.everything: dict[str, torch.Tensor] = {}
        for name, tensor in found:
            if id(tensor) not in seen and tensor.numel():
                seen.add(id(tensor))
                self.everything[name + "'" * (name in arguments or name in self.everything)] = tensor
        users = collections.Counter(one.untyped_storage().data_ptr() for one in (*self.everything.values(), *inputs))
        # A copy of one view would no longer show what is written through another.
        self._movable = {
            name: one for name, one in self.everything.items() if users[one.untyped_storage().data_ptr()] == 1
        }
        self.originals = {name: tensor.data for name, tensor in self._movable.items()}
        """The memory that each had, for those that can be pointed elsewhere."""

    def pointed(self, values: Mapping[str, Any], call: Callable[[], Any]) -> Callable[[], Any]:
        """The call, made with each tensor pointed at the memory of its name in `values`."""
        pairs = [(tensor, values[name]) for name, tensor in self._movable.items() if name in values]

        def point_and_call() -> Any:
            for tensor, memory in pairs:
                tensor.data = memory
            return call()

        return point_and_call if pairs else call

    def put_back(self) -> None:
        self.pointed(self.originals, lambda: None)()


def _reached(value: Any, name: str, seen: set[int], into_objects: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    for place, leaf in structure.leaves(value, name):
        if structure.is_dense(leaf):
            yield place, leaf
        elif id(leaf) not in seen:
            seen.add(id(leaf))
            for inner, part in _parts(leaf, place, into_objects).items():
                yield from _reached(part, inner, seen, into_objects and isinstance(leaf, types.MethodType))


def _parts(value: Any, name: str, into_objects: bool) -> Mapping[str, Any]:
    if isinstance(value, torch.nn.Module):
        attributes = {key: one for key, one in vars(value).items() if isinstance(one, torch.Tensor)}
        own = {**value._parameters, **value._buffers, **attributes, **value._modules}
        return {f"{name}.{key}": part for key, part in own.items()}
    if isinstance(value, functools.partial):
        return {name: value.func, f"{name}.args": value.args, **value.keywords}
    if isinstance(value, types.MethodType):
        return {name: value.__self__}
    if isinstance(value, types.FunctionType):
        with contextlib.suppress(ValueError):  # a cell is still empty
            function = inspect.unwrap(value)
            if not isinstance(function, types.FunctionType):
                return {name: function}
            used = inspect.getclosurevars(function)
            shared = {key: one for key, one in used.globals.items() if isinstance(one, torch.Tensor | torch.nn.Module)}
            return {**shared, **used.nonlocals, f"{name}.defaults": function.__defaults__}
    elif into_objects and not isinstance(value, type | types.ModuleType | torch.Tensor):
        return {f"{name}.{key}": part for key, part in getattr(value, "__dict__", {}).items()}
    return {}
