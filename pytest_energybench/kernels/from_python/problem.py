"""The problem that a Python call poses: its tensors are the inputs, and the reference's result gives the outputs."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from pytest_energybench.errors import first_names
from pytest_energybench.kernels import renewing, structure, tensors
from pytest_energybench.kernels.checking.outputs import WrongAnswerError, as_torch
from pytest_energybench.kernels.checking.problem import Problem
from pytest_energybench.kernels.from_python.call import Arguments
from pytest_energybench.kernels.from_python.held import Held
from pytest_energybench.kernels.gradients import pairing
from pytest_energybench.kernels.tensors import Values

_NAMES_SHOWN = 4


class CallProblem(Problem):
    def __init__(
        self, arguments: Arguments, held: Held, fingerprint: str | None, require_room: Callable[[int], None]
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

    def renewed(self, values: Values, names: Collection[str], salt: str) -> Values:
        return values | renewing.renewed({name: values[name] for name in self._passed if name in names}, salt)

    def fingerprint(self, values: Values) -> str:
        """Not of the values, which may be random on each run."""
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
        if held and (lone := sorted(weights.keys() - pairing.counterparts(weights, held).keys())):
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
