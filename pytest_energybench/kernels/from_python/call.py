"""A Python call's arguments as named inputs, and the same call on other tensors."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from pytest_energybench.kernels import calling, structure, tensors
from pytest_energybench.kernels.from_python.held import Held

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Arguments:
    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """They go by the names of the function's parameters, or as `args[0]` where it has none."""
        self._args, self._kwargs = tuple(args), dict(kwargs)
        listed = calling.parameters(getattr(function, "_orig_mod", function))
        names = [one.name for one in itertools.takewhile(lambda one: one.kind in _POSITIONAL, listed)]
        names += (f"args[{at}]" for at in range(len(names), len(args)))
        self.by_name = dict(zip(names, args, strict=False)) | dict(sorted(kwargs.items()))
        self._names: dict[int, str] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        """One that is passed twice stays one."""
        for argument, value in self.by_name.items():
            for name, leaf in structure.leaves(value, argument):
                if structure.is_dense(leaf) and self._names.setdefault(id(leaf), name) == name:
                    self.tensors[name] = leaf

    def bound(self, function: Callable[..., Any], values: Mapping[str, Any]) -> Callable[[], Any]:
        given = {
            name: values[name] if tensor.is_leaf else tensors.as_intermediate(values[name])
            for name, tensor in self.tensors.items()
        }

        def replaced(leaf: Any) -> Any:
            return given[self._names[id(leaf)]] if id(leaf) in self._names else leaf

        args, kwargs = structure.rebuilt((self._args, self._kwargs), replaced)
        return functools.partial(function, *args, **kwargs)


class PythonCaller:
    def __init__(self, function: Callable[..., Any], arguments: Arguments, is_reference: bool = False) -> None:
        """What a kernel holds is among its inputs. A reference starts each call from what it held at first."""
        self._function, self._arguments, self._is_reference = function, arguments, is_reference
        self.held = Held(function, arguments.by_name, list(arguments.tensors.values()))
        self.takes = [*arguments.tensors, *(() if is_reference else self.held.originals)]
        self.defaults: Mapping[str, Any] = {}

    def bound(self, values: Mapping[str, Any]) -> Callable[[], Any]:
        call = self._arguments.bound(self._function, values)
        return self.pointed(values, call)

    def pointed(self, values: Mapping[str, Any], call: Callable[[], Any]) -> Callable[[], Any]:
        """The call, with what the function holds as it is for these values."""
        if self._is_reference:
            values = {
                name: memory if isinstance(self.held.everything[name], torch.nn.Parameter) else tensors.copy_of(memory)
                for name, memory in self.held.originals.items()
            }
        return self.held.pointed(values, call)
