"""Writes recorded operators as Workload Datasets, each with a Definition whose reference is the operator."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from pytest_energybench.errors import InputError
from pytest_energybench.kernels import tensors
from pytest_energybench.kernels.capture import environment_of, saved_tensor
from pytest_energybench.operators.recording import Call
from pytest_energybench.system import device as devices
from pytest_energybench.system.writing import write_whole

_MOST_WRITTEN = 5
_REFERENCE = "import torch\n\n\ndef run({}):\n    result = {}\n    return {}\n"


def write_costliest(calls: Iterable[Call], folder: Path) -> list[str]:
    """Returns the names of the datasets. A name follows from the call, so writing again replaces only its own files."""
    names: list[str] = []
    for call in {call.signature: call for call in calls}.values():
        try:
            names += filter(None, [_write(call, folder)] if len(names) < _MOST_WRITTEN else ())
        except OSError as error:
            raise InputError(
                folder, None, f"operators cannot be written here: {error.strerror}. Name another."
            ) from None
    return names


def _write(call: Call, folder: Path) -> str | None:
    """Write one call as a dataset, and return its name.

    None for a call that could not run from files: one that is random, has no tensor, or is not torch's own.
    """
    assert call.arguments is not None
    inputs = {f"x{place}": tensor.detach() for place, tensor in enumerate(call.arguments.tensors)}
    if not inputs or call.operator.namespace != "aten" or not (expression := _expression(call, list(inputs))):
        return None
    outputs, again = _outputs(call), _outputs(call)
    if not outputs or not tensors.agree((again[at] for at in outputs), outputs.values()):
        return None
    specs = {name: _spec(tensor) for name, tensor in inputs.items()}
    tag = hashlib.sha256(
        json.dumps([expression, specs, [one.stride() for one in inputs.values()]]).encode()
    ).hexdigest()
    name = f"{call.operator.overloadpacket.__name__.strip('_')}_{tag[:6]}"
    returned = ", ".join(f"result[{at}]" for at in outputs) if None not in outputs else "result"
    definition = {
        "name": name,
        "op_type": call.operator.overloadpacket.__name__,
        "axes": {},
        "inputs": specs,
        "outputs": {f"y{place}": _spec(tensor) for place, tensor in enumerate(outputs.values())},
        "reference": _REFERENCE.format(", ".join(inputs), expression, returned),
    }
    path = folder / f"{name}.json"
    entry = {"axes": {}, "inputs": {name: saved_tensor(tensor, path) for name, tensor in inputs.items()}}
    device = next((one.device for one in inputs.values() if one.is_cuda), devices.resolve("cpu"))
    dataset = {"name": name, "workload": name, "environment": environment_of(device), "entries": [entry]}
    write_whole(folder / f"{name}.definition.json", json.dumps(definition, indent=2) + "\n")
    write_whole(path, json.dumps(dataset, indent=2) + "\n")
    return name


def _outputs(call: Call) -> dict[int | None, torch.Tensor]:
    """The tensors that a call returns.

    By place in the result, without the empty tensors and seeds that attention returns. None for a lone tensor.
    """
    assert call.arguments is not None
    given = call.arguments.safe_for(call.operator)
    result = call.operator(*given.args, **given.kwargs)
    if isinstance(result, torch.Tensor):
        return {None: result}
    return {at: one for at, one in enumerate(result or ()) if tensors.is_real(one) and one.numel()}


def _spec(tensor: torch.Tensor) -> dict[str, Any]:
    return {"shape": list(tensor.shape), "dtype": tensors.dtype_name(tensor.dtype)}


class _Source(str):
    __repr__ = str.__str__


def _expression(call: Call, names: list[str]) -> str | None:
    """The call as Python. None if an argument has no spelling, as a random generator has not."""
    assert call.arguments is not None
    unused = iter(names)

    def spelt(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor | torch.device):
            return _Source(next(unused) if isinstance(leaf, torch.Tensor) else f"{names[0]}.device")
        if isinstance(leaf, float) and not math.isfinite(leaf):
            return _Source(f'float("{leaf}")')
        if not isinstance(leaf, int | float | complex | str | torch.dtype | torch.layout | torch.memory_format | None):
            raise TypeError(leaf)
        return leaf

    try:
        args, kwargs = pytree.tree_map(spelt, (call.arguments.args, call.arguments.kwargs))
    except TypeError:
        return None
    listed = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"torch.ops.{call.operator}({', '.join(listed)})"
