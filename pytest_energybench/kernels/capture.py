"""Records the real calls of a function as a Workload Dataset, with its tensors."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import os
import pkgutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.kernels import tensors
from pytest_energybench.kernels.formats.definition import Definition, read_definition
from pytest_energybench.kernels.tensors import Values
from pytest_energybench.system import device as devices

Shapes = dict[str, tuple[int, ...]]


@contextlib.contextmanager
def capture(
    target: Callable[..., Any] | str,
    path: str | os.PathLike[str],
    *,
    definition: str | os.PathLike[str] | None = None,
    workload: str | None = None,
    max_entries: int = 32,
) -> Iterator[Callable[..., Any]]:
    """Write the dataset `path`, with an entry for each distinct call: by shapes, strides and other arguments.

    target: a dotted name such as "torch.nn.functional.rms_norm", which is patched while the context lasts;
        a torch module, whose calls are watched; or a function, whose recording stand-in the context gives.
    definition: the Definition's file. It names the axes, and each call is held to it.
        Without one, each dimension that varies between the calls becomes an axis.
    workload: the workload's name, if there is no Definition. Default: the function's.
    """
    function = pkgutil.resolve_name(target) if isinstance(target, str) else target
    read = read_definition(Path(definition)) if definition else None
    name = read.name if read else workload or getattr(function, "__name__", type(function).__name__)
    recorder = _Recorder(function, Path(path), read, name, max_entries)

    @functools.wraps(function, updated=())
    def recording(*args: Any, **kwargs: Any) -> Any:
        recorder.record(args, kwargs)
        return function(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.callback(recorder.write)  # what was recorded is kept even if the model then fails
        if isinstance(function, torch.nn.Module):
            stack.enter_context(
                function.register_forward_pre_hook(lambda _, *call: recorder.record(*call), with_kwargs=True)
            )
        elif isinstance(target, str):
            stack.enter_context(mock.patch(target, recording))
        yield recording
    if not recorder.calls:
        raise EnergybenchError(
            f"{name} was never called, so {path} was not written. Call the function that the context gives, "
            "or name it as the code that calls it does."
        )


class _Recorder:
    def __init__(
        self, function: Callable[..., Any], path: Path, definition: Definition | None, workload: str, max_entries: int
    ) -> None:
        if path.suffix.lower() != ".json":
            raise EnergybenchError(f"{path}: a Workload Dataset is a JSON file. End its name in .json.")
        if path.exists():
            raise EnergybenchError(f"{path} exists, and is never overwritten. Delete it, or choose another name.")
        self._path, self._definition, self._workload, self._max_entries = path, definition, workload, max_entries
        try:
            self._signature: inspect.Signature | None = inspect.signature(getattr(function, "forward", function))
        except (TypeError, ValueError):
            self._signature = None
        self._module = function if isinstance(function, torch.nn.Module) else None
        self._device = torch.device("cpu")
        self._seen: set[str] = set()
        self._dropped: dict[str, str] = {}
        """The arguments that the dataset lacks, each with the reason."""
        self.calls: list[tuple[Shapes, dict[str, Any]]] = []

    def record(self, args: tuple[Any, ...], kwargs: Values) -> None:
        """Record the arguments. This comes before the call, which may change them."""
        values = self._named(args, kwargs)
        found = tensors.tensors_in(values)
        kinds = {name: (tensor.shape, _strides(tensor), tensor.dtype) for name, tensor in found.items()}
        if (key := ascii(sorted({**values, **kinds}.items()))) in self._seen:
            return
        self._seen.add(key)
        if len(self.calls) >= self._max_entries:
            return
        shapes = {name: tuple(tensor.shape) for name, tensor in found.items()}
        if self._definition:
            self._check(self._definition, values, shapes)
        inputs = {name: _descriptor(value) for name, value in values.items() if name not in found}
        self.calls.append((shapes, {name: inputs.get(name) or self._saved(found[name]) for name in values}))

    def write(self) -> None:
        if not self.calls:
            return
        if left_out := len(self._seen) - len(self.calls):
            warnings.warn(f"{self._path} leaves out {left_out} further kinds of call. Raise max_entries.", stacklevel=1)
        for name, reason in self._dropped.items():
            warnings.warn(f"{self._path} lacks the argument {name!r}, {reason}. Pass it in your kernel.", stacklevel=1)
        every = [shapes for shapes, _ in self.calls]
        axes = [_axes_of(self._definition, shapes) for shapes in every] if self._definition else _varying(every)
        dataset = {
            "name": self._path.stem,
            "workload": self._workload,
            "environment": environment_of(self._device),
            "entries": [{"axes": sizes, "inputs": inputs} for sizes, (_, inputs) in zip(axes, self.calls, strict=True)],
        }
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("x", encoding="utf-8") as file:
            file.write(json.dumps(dataset, indent=2) + "\n")

    def _named(self, args: tuple[Any, ...], kwargs: Values) -> Values:
        """Name the arguments by the Definition's names; where the function uses others, in the Definition's order."""
        values = {f"arg{at}": value for at, value in enumerate(args)} | kwargs
        defaults: Values = {}
        if self._signature and not any(p.kind is p.VAR_POSITIONAL for p in self._signature.parameters.values()):
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            values = {name: value for name, value in bound.arguments.items() if name not in _catch_all(bound)} | kwargs
            defaults = {name: parameter.default for name, parameter in self._signature.parameters.items()}
        others = {name: value for name, value in values.items() if not isinstance(value, torch.Tensor | int | float)}
        kept = {name for name, value in others.items() if _is_literal(value)}
        if self._definition:
            kept &= self._definition.inputs.keys()
        for name in others.keys() - kept:
            if others[name] is not defaults.get(name):
                is_plain = _is_literal(others[name])
                self._dropped[name] = "which the Definition lacks" if is_plain else f"a {type(others[name]).__name__}"
        values = {name: value for name, value in values.items() if name in kept or name not in others}
        if not self._definition:
            return values
        own = {name: getattr(self._module, name, None) for name in self._definition.inputs}  # such as its weight
        values = {name: value for name, value in own.items() if isinstance(value, torch.Tensor | int | float)} | values
        spare = (value for name, value in values.items() if name not in self._definition.inputs)
        named = {name: values[name] if name in values else next(spare, None) for name in self._definition.inputs}
        return {name: value for name, value in named.items() if value is not None}

    def _check(self, definition: Definition, values: Values, shapes: Shapes) -> None:
        axes = definition.all_axes(_axes_of(definition, shapes))
        for name, spec in definition.inputs.items():
            if isinstance(value := values.get(name), torch.Tensor):
                problem = tensors.as_header(value).mismatch(spec, axes)
            else:
                problem = "is no tensor" if spec.shape and not (spec.optional and value is None) else None
            if problem:
                raise EnergybenchError(f"In a call of {self._workload}, {name!r} {problem}. Correct the Definition.")

    def _saved(self, tensor: torch.Tensor) -> dict[str, Any]:
        self._device = tensor.device if tensor.device.type == "cuda" else self._device
        return saved_tensor(tensor, self._path)


def saved_tensor(tensor: torch.Tensor, dataset: Path) -> dict[str, Any]:
    """Save a tensor beside the dataset, and give its descriptor. Its content names it, so a weight is stored once."""
    copy = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    relative = f"{dataset.stem}.tensors/{tensors.digest(copy)[:16]}.safetensors"
    if not (file := dataset.parent / relative).exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        save_file({"tensor": copy}, partial := file.with_suffix(".part"))
        partial.replace(file)
    return {"format": "safetensors", "path": relative, "tensor_key": "tensor", **_strides(tensor)}


def environment_of(device: torch.device) -> dict[str, Any]:
    libs = {"torch": str(torch.__version__), **({"cuda": torch.version.cuda} if torch.version.cuda else {})}
    return {"device": devices.name_of(device).replace(" ", "_"), "libs": libs}


def _strides(tensor: torch.Tensor) -> dict[str, list[int]]:
    return {} if tensor.is_contiguous() else {"strides": list(tensor.stride())}


def _catch_all(bound: inspect.BoundArguments) -> list[str]:
    return [name for name, one in bound.signature.parameters.items() if one.kind is one.VAR_KEYWORD]


def _is_literal(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    return value is None or isinstance(value, str | int | float | torch.dtype)


def _descriptor(value: object) -> dict[str, Any]:
    plain = json.loads(json.dumps(value, default=lambda dtype: {"dtype": tensors.dtype_name(dtype)}))
    return {"format": "scalar" if isinstance(value, int | float) else "literal", "value": plain}


def _axes_of(definition: Definition, shapes: Shapes) -> dict[str, int]:
    sizes = {
        axis: size
        for name, shape in shapes.items()
        for axis, size in zip(definition.inputs[name].shape or (), shape, strict=False)
    }
    for name in definition.var_axes:
        if name not in sizes:
            raise EnergybenchError(
                f"No tensor in a call of {definition.name} gives its axis {name!r}. Correct the Definition."
            )
    return {name: sizes[name] for name in definition.var_axes}


def _varying(calls: list[Shapes]) -> list[dict[str, int]]:
    """Find the dimensions that vary between calls.

    Dimensions that move together are one axis, named after the first, as `x_dim0`.
    """
    axes: dict[tuple[int, ...], str] = {}
    for name, shape in calls[0].items():
        if all(len(shapes.get(name, ())) == len(shape) for shapes in calls):
            for dimension in range(len(shape)):
                if len(set(sizes := tuple(shapes[name][dimension] for shapes in calls))) > 1:
                    axes.setdefault(sizes, f"{name}_dim{dimension}")
    return [{axis: sizes[at] for sizes, axis in axes.items()} for at in range(len(calls))]
