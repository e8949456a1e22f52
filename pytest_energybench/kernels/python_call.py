"""A Python call, made again on other tensors: its arguments, and those that the callable has captured."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from pytest_energybench.kernels import calling, copies, structure, tensors
from pytest_energybench.kernels.snapshot import ArgumentState

__tracebackhide__ = True

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))

Named = Mapping[str, torch.Tensor]


class Arguments:
    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], constants: Sequence[str]
    ) -> None:
        """They go by the names of the function's parameters, or as `args[0]` where it has none."""
        listed = calling.parameters(getattr(function, "_orig_mod", function))
        names = [one.name for one in itertools.takewhile(lambda one: one.kind in _POSITIONAL, listed)]
        self._positional = [*names, *(f"args[{at}]" for at in range(len(names), len(args)))][: len(args)]
        self._keywords = list(kwargs)
        self.by_name = dict(zip(self._positional, args, strict=True)) | dict(sorted(kwargs.items()))
        self.leaves = dict(pair for name, one in self.by_name.items() for pair in structure.leaves(one, name))
        first_names: dict[int, str] = {}
        self._tensor_at = {
            place: first_names.setdefault(id(one), place)
            for place, one in self.leaves.items()
            if structure.is_dense(one)
        }
        self.tensors: dict[str, torch.Tensor] = {name: self.leaves[name] for name in first_names.values()}
        """One that is passed twice stays one."""
        small = {name for name, one in self.tensors.items() if copies.is_small_index(structure.memory_of(one))}
        constant = {name for place, name in self._tensor_at.items() if structure.is_within_any(place, constants)}
        self.lasting = small | constant
        """The tensors that stay the same objects in every call."""
        self._plain = {
            place
            for name, value in self.by_name.items()
            for place, one in structure.found_in(value, name, torch.is_tensor).items()
            if structure.is_plain(one)
        }
        self.state = ArgumentState(self.by_name)

    def is_plain(self, name: str) -> bool:
        """Whether that tensor is of no subclass, and no part of another."""
        return name in self._plain

    def given(self, values: Mapping[str, Any], own: Collection[str]) -> dict[str, torch.Tensor]:
        """What stands for each tensor: itself if it is among `own`, or else its value, with its class and marks."""
        return {name: tensor if name in own else _like(tensor, values[name]) for name, tensor in self.tensors.items()}

    def with_tensors(self, given: Named) -> dict[str, Any]:
        """The arguments by name, with these in place of their tensors."""
        new = {place: given[name] for place, name in self._tensor_at.items() if given[name] is not self.tensors[name]}
        return {name: structure.rebuilt(value, name, new) for name, value in self.by_name.items()}

    def call_of(self, function: Callable[..., Any], by_name: Mapping[str, Any]) -> Callable[[], Any]:
        keywords = {name: by_name[name] for name in self._keywords}
        return functools.partial(function, *(by_name[name] for name in self._positional), **keywords)


def _like(original: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    value = value if original.is_leaf else tensors.as_intermediate(value)
    if type(original) is torch.nn.Parameter and value.is_leaf:
        value.__class__ = torch.nn.Parameter
    elif not structure.is_plain(original):
        value = value.as_subclass(type(original))
    return structure.with_attributes_of(original, value)


def captured(function: object, arguments: Arguments) -> dict[str, torch.Tensor]:
    """The tensors that a call has beside those that it is passed: a module's weights, or those inside an object."""
    inside = [pair for name, one in arguments.by_name.items() for pair in _reached(one, name, set())]
    inside += arguments.state.snapshot.tensors.items()
    # By name too, since a sparse tensor's parts are new objects each time.
    found = [*_reached(function, "self", set(), True), *(pair for pair in inside if pair[0] not in arguments.leaves)]
    seen, held = set(map(id, arguments.tensors.values())), {}
    for name, tensor in found:
        if id(tensor) not in seen and structure.memory_of(tensor).numel():
            seen.add(id(tensor))
            held[name + ("'" if name in arguments.by_name or name in held else "")] = tensor
    return held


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
        attributes = {key: one for key, one in vars(value).items() if key not in _OF_EVERY_MODULE and not callable(one)}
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


class PythonCaller:
    """Binds a function to values.

    A tensor that it holds, or that is kept, stays the same object and is pointed at other memory. That works whatever
    wraps it: a closure, a hook or torch.compile.
    """

    def __init__(
        self, function: Callable[..., Any], arguments: Arguments, keeps_all: bool, is_reference: bool = False
    ) -> None:
        """What a kernel holds is among its inputs. A reference starts each call from what it held at first."""
        self.function, self.arguments, self.is_reference = function, arguments, is_reference
        self.held = captured(function, arguments)
        self._kept = {name: one for name, one in arguments.tensors.items() if keeps_all or name in arguments.lasting}
        self.memory = {name: structure.memory_of(one).data for name, one in (arguments.tensors | self.held).items()}
        """What each tensor was pointed at, at first."""
        self.follows: Mapping[str, str] = {}
        """For a reference: by the name of a tensor that it holds, the input whose values that takes."""
        self.takes = [*arguments.tensors, *(() if is_reference else self.held)]
        self.defaults: Mapping[str, Any] = {}

    def bound(self, values: Mapping[str, Any]) -> Callable[[], Any]:
        call, by_name = self._bound(values)
        return call if self.is_reference else self.arguments.state.put_back_before(call, by_name)

    def learn_what_changes(self, values: Mapping[str, Any]) -> None:
        self.arguments.state.learn(*self._bound(values))

    def passed_themselves(self, values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The user's own tensors that a call on these values is given.

        An operator's result with a gradient never is, since a call that changes it would lengthen its graph.
        """
        return {
            name: tensor
            for name, tensor in self._kept.items()
            if tensor.requires_grad == values[name].requires_grad and tensor.is_leaf and values[name].is_leaf
        }

    def pointed(self, values: Mapping[str, Any], call: Callable[[], Any]) -> Callable[[], Any]:
        """The call, with what the function holds, and the kept arguments, as they are for these values."""
        pairs = [(tensor, values[name].data) for name, tensor in self.passed_themselves(values).items()]
        if not self.is_reference:
            pairs += [(tensor, values[name]) for name, tensor in self.held.items() if name in values]
            return functools.partial(_point_and_call, pairs, call) if pairs else call
        pairs += [(tensor, self._for_the_reference(name, values)) for name, tensor in self.held.items()]

        def call_and_point_back() -> Any:
            before = [(tensor, structure.memory_of(tensor).data) for tensor, _ in pairs]
            try:
                return _detached_from(before, _point_and_call(pairs, call))
            finally:
                _point(before)

        return call_and_point_back

    def point_back(self) -> None:
        """Leave the user's tensors on their own memory."""
        _point([(tensor, self.memory[name]) for name, tensor in (self._kept | self.held).items()])

    def _bound(self, values: Mapping[str, Any]) -> tuple[Callable[[], Any], dict[str, Any]]:
        self.arguments.state.before_binding(self.is_reference)
        by_name = self.arguments.with_tensors(self.arguments.given(values, self.passed_themselves(values)))
        return self.pointed(values, self.arguments.call_of(self.function, by_name)), by_name

    def _for_the_reference(self, name: str, values: Mapping[str, Any]) -> torch.Tensor:
        own = self.memory[name]
        value = values[self.follows[name]].to(own) if self.follows.get(name) in values else own
        is_read_only = isinstance(self.held[name], torch.nn.Parameter) and value.stride() == own.stride()
        return value if is_read_only else tensors.copy_of(value, own.stride())


def _point(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for tensor, memory in pairs:
        tensor.data = memory


def _point_and_call(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], call: Callable[[], Any]) -> Any:
    _point(pairs)
    return call()


def _detached_from(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], result: Any) -> Any:
    """The result, with an alias in place of any of these tensors, which are about to be pointed elsewhere."""
    moving = {id(tensor) for tensor, _ in pairs}
    aliases = {name: one.view_as(one) for name, one in structure.leaves(result, "") if id(one) in moving}
    return structure.rebuilt(result, "", aliases)
