"""What the Definition's own code says that the answer is."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from pytest_energybench import device
from pytest_energybench.errors import EnergybenchError
from pytest_energybench.kernels import calling, tensors
from pytest_energybench.kernels.checking import outputs
from pytest_energybench.kernels.formats.cases import Case
from pytest_energybench.kernels.formats.definition import Definition
from pytest_energybench.kernels.tensors import Values
from pytest_energybench.results.record import REFERENCE
from pytest_energybench.torch_state import TorchState

__tracebackhide__ = True


class FaultyReferenceError(EnergybenchError):
    """The reference's own answer cannot be right, so it says nothing of the kernel."""


@dataclasses.dataclass(frozen=True)
class Answer:
    outputs: Values
    changed_inputs: Values

    def zeroed(self) -> Answer:
        def zero(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return type(value)()
            return tensors.zeros(value.shape, value.dtype, value.device, [0] * value.dim())

        return Answer(
            *({name: zero(one) for name, one in each.items()} for each in (self.outputs, self.changed_inputs))
        )


def as_implementation(function: Callable[..., Any]) -> calling.Implementation:
    return calling.Implementation(REFERENCE, function, called_by="either", takes_destinations=False)


class Reference:
    def __init__(self, function: Callable[..., Any], case: Case, definition: Definition, state: TorchState) -> None:
        """It always runs with torch set as in `state`, whatever a kernel has changed."""
        self._case, self._definition, self._state = case, definition, state
        self.caller = calling.caller_for(as_implementation(function), list(definition.inputs), [], [])
        self.mutates: set[str] | None = None
        """Known after the first answer."""

    def answer(self, values: Values, scalars: Values, exact: bool = True) -> Answer:
        """Run the reference.

        `values` stay as they are. `scalars` stand in for those that the entry leaves out.

        `exact` switches TF32 off. Without it, the reference runs as torch was set before the item.
        """
        at_risk = values if self.mutates is None else {name: values[name] for name in self.mutates}
        private = {**values, **tensors.copied(at_risk)}
        with self._state.applied(), device.exact_float32() if exact else contextlib.nullcontext():
            result = self.caller.bound({**scalars, **private})()
        if self.mutates is None:
            given = tensors.tensors_in(values)
            self.mutates = {name for name, tensor in given.items() if not tensors.identical(tensor, private[name])}
        if result is None and self._definition.outputs.keys() <= private.keys():
            result = private
        return Answer(self.vetted(result), {name: private[name] for name in sorted(self.mutates)})

    def vetted(self, result: Any) -> Values:
        try:
            named = outputs.named(result, list(self._definition.outputs))
            outputs.hold_to_definition(named, self._definition, self._case.axes)
            for name, value in named.items():
                if tensors.has_nan(value):
                    raise outputs.WrongAnswerError(f"{name!r} has NaN in it. Correct the code, or the entry's inputs")
        except outputs.WrongAnswerError as error:
            where = f"The reference in {self._case.workload.definition_path} is at fault"
            raise FaultyReferenceError(f"{where}: {error}.\nEntry: {self._case}") from None
        return named
