"""The problem that a Python call poses.

Its inputs are its tensor arguments and those that the callable has captured, such as a module's weights. The
reference's result gives the outputs.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import inspect
import itertools
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from pytest_energybench.errors import first_names
from pytest_energybench.kernels import calling, perturbing, structure, tensors
from pytest_energybench.kernels.checking.verify import Problem, WrongAnswerError, as_torch
from pytest_energybench.kernels.tensors import Values

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)

Named = Mapping[str, torch.Tensor]

_NAMES_SHOWN = 4


class CapturedTensors:
    """The tensors that a callable holds beside its arguments, such as a module's weights.

    They are rotated and put back as inputs are. Each stays the same object and is pointed at other memory, which works
    whatever wraps it: a closure, a hook or torch.compile.
    """

    def __init__(self, function: object, arguments: Mapping[str, Any], inputs: Sequence[torch.Tensor]) -> None:
        """`inputs` are the tensors among the `arguments`, which are passed and so not held."""
        found = [*_reached(function, "self", set(), into_objects=True)]
        found += (pair for name, one in arguments.items() for pair in _reached(one, name, set(), into_objects=True))
        seen = set(map(id, inputs))
        self.everything: dict[str, torch.Tensor] = {}
        for name, tensor in found:
            if id(tensor) not in seen and tensor.numel():
                seen.add(id(tensor))
                self.everything[name + ("'" if name in arguments or name in self.everything else "")] = tensor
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
        self.held = CapturedTensors(function, arguments.by_name, list(arguments.tensors.values()))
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


def named(parameters: Sequence[torch.Tensor], held: Named) -> dict[str, torch.Tensor]:
    """The parameters by name: first those that the function was seen to hold, in its order."""
    unnamed = {id(one): one for one in parameters}
    found = {name: unnamed.pop(id(one)) for name, one in held.items() if id(one) in unnamed}
    return found | {f"parameter {at}": one for at, one in enumerate(unnamed.values())}


def counterparts(references: Named, kernels: Named) -> dict[str, str]:
    """Map the names of the reference's parameters to the kernel's, which must have the same values."""

    def is_equal(reference: str, kernel: str) -> bool:
        ours, theirs = kernels[kernel], references[reference]
        return all(map(structure.is_dense, (ours, theirs))) and tensors.identical(ours.to(theirs), theirs)

    rules: list[Callable[[str, str], bool]] = [
        lambda reference, kernel: references[reference] is kernels[kernel],
        lambda reference, kernel: _path(reference) == _path(kernel) and is_equal(reference, kernel),
        is_equal,
    ]
    found: dict[str, str] = {}
    for is_pair in rules:
        for reference in (name for name in references if name not in found):
            free = (kernel for kernel in kernels if kernel not in found.values())
            if kernel := next((kernel for kernel in free if is_pair(reference, kernel)), None):
                found[reference] = kernel
    return found


def _path(name: str) -> str:
    """A parameter's name within its module, compiled or not."""
    return name.replace("._orig_mod", "").partition(".")[2]


class CallProblem(Problem):
    def __init__(
        self, arguments: Arguments, held: CapturedTensors, fingerprint: str | None, require_room: Callable[[int], None]
    ) -> None:
        """`require_room` is told the bytes of the outputs, which only a call shows."""
        super().__init__()
        self._require_room = require_room
        self.has_seen_outputs = False
        self._passed = {name: one.detach().requires_grad_(one.requires_grad) for name, one in arguments.tensors.items()}
        self._held, self._fingerprint = held, fingerprint
        self.reference_holds: Mapping[str, torch.Tensor] = {}
        self._expected: list[str] | None = None
        """The names of the reference's outputs."""
        self.input_names = [*self._passed, *held.originals]
        self.may_change = self.constant_names = list(held.originals)
        if fixed := [name for name in held.everything if name not in held.originals]:
            self.cache_caveats = [f"{_some(fixed)} cannot be rotated, as they share memory"]

    def load(self) -> Values:
        return self._passed | self._held.originals

    def perturbed(self, values: Values, names: Collection[str], salt: str) -> Values:
        return values | perturbing.perturbed({name: values[name] for name in self._passed if name in names}, salt)

    def fingerprint(self, values: Values) -> str:
        """Hash the shapes and dtypes, and not the values, which may be random on each run."""
        forms = [(tuple(one.shape), str(one.dtype), one.stride(), one.requires_grad) for one in self._passed.values()]
        return hashlib.sha256(ascii(forms).encode()).hexdigest() if self._fingerprint is None else self._fingerprint

    def differentiable(self, inputs: Mapping[str, torch.Tensor]) -> list[str]:
        """Those that require a gradient. Where nothing does, not even a weight, all that can have one."""
        if any(tensor.requires_grad for tensor in (*self._passed.values(), *self._held.everything.values())):
            return [name for name, tensor in self._passed.items() if tensor.requires_grad]
        return super().differentiable(self._passed)

    def hint(self, wrong: torch.Tensor) -> str:
        weights = {name: one for name, one in self.reference_holds.items() if isinstance(one, torch.nn.Parameter)}
        held = self._held.everything
        if held and (lone := sorted(weights.keys() - counterparts(weights, held).keys())):
            return f"The kernel holds nothing equal to the reference's {_some(lone)}. Give both the same weights"
        return ""

    def reference_outputs(self, result: Any, inputs: Values) -> Values:
        found = _flattened(result)
        if not found and all(tensors.identical(one, inputs.get(name, one)) for name, one in self._passed.items()):
            raise WrongAnswerError("it returns no tensor or number and changes no input, so there is nothing to check")
        self._expected = list(found)
        self._note_size(found)
        return found

    def outputs(self, result: Any, destinations: Values, changed_inputs: Values) -> Values:
        found, expected = _flattened(result), self._expected
        if expected is None:
            self._note_size(found)
        if not expected or found.keys() == set(expected):
            return found
        if result is None:  # in place: the outputs are the inputs that it changed
            found = {name: tensor for name, tensor in changed_inputs.items() if name in self._passed}
        if len(found) == len(expected) and (result is None or len(found) == 1):
            return dict(zip(expected, found.values(), strict=True))
        raise WrongAnswerError(f"it returns {_some(list(found)) or 'nothing'}, and the reference {_some(expected)}")

    def _note_size(self, outputs: Values) -> None:
        self.output_bytes = sum(tensor.nbytes for tensor in tensors.tensors_in(outputs).values())
        self.has_seen_outputs = True
        self._require_room(self.output_bytes)


def _flattened(result: Any) -> Values:
    found = {name: as_torch(leaf) for name, leaf in structure.leaves(result, "output", into_objects=True)}
    found |= {name: tensor.to_dense() for name, tensor in tensors.tensors_in(found).items()}
    return {name: leaf for name, leaf in found.items() if isinstance(leaf, torch.Tensor | int | float | complex)}


def _some(names: list[str]) -> str:
    return first_names(names, _NAMES_SHOWN)
