"""What the reference says that the answer is."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from pytest_energybench import device
from pytest_energybench.errors import EnergybenchError
from pytest_energybench.kernels import calling, tensors
from pytest_energybench.kernels.checking.outputs import WrongAnswerError
from pytest_energybench.kernels.checking.problem import Problem
from pytest_energybench.kernels.tensors import Values
from pytest_energybench.results.record import REFERENCE
from pytest_energybench.torch_state import TorchState

__tracebackhide__ = True


class FaultyReferenceError(EnergybenchError):
    """The reference's own answer cannot be right, so it says nothing of the kernel."""

    def __init__(self, problem: Problem, fault: str) -> None:
        entry = f"\nEntry: {problem.entry}" if problem.entry else ""
        super().__init__(f"{problem.reference_origin} is at fault: {fault}.{entry}")


@dataclasses.dataclass(frozen=True)
class Answer:
    outputs: Values
    changed_inputs: Values
    returned: Any = None
    """The outputs as the user's own `check` takes them."""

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
    def __init__(self, caller: calling.Binder, problem: Problem, state: TorchState) -> None:
        """It always runs with torch set as in `state`, whatever a kernel has changed."""
        self.caller, self._problem, self.state = caller, problem, state
        self.mutates: set[str] | None = None
        """Known after the first answer."""

    def answer(self, values: Values, scalars: Values, exact: bool = True) -> Answer:
        """Run the reference.

        `values` stay as they are. `scalars` stand in for those that the entry leaves out.

        `exact` switches TF32 off. Without it, the reference runs as torch was set before the item.
        """
        private = self.private(values)
        with self.state.applied(), device.exact_float32() if exact else contextlib.nullcontext():
            result = self.caller.bound({**scalars, **private})()
        if self.mutates is None:
            given = tensors.tensors_in(values)
            self.mutates = {name for name, tensor in given.items() if not tensors.identical(tensor, private[name])}
        named = self.vetted(result, private)
        returned = self._problem.as_returned(named, result)
        return Answer(named, {name: private[name] for name in sorted(self.mutates)}, returned)

    def private(self, values: Values) -> Values:
        """The values, with copies of those that the reference may change."""
        at_risk = self.caller.takes if self.mutates is None else self.mutates
        return {**values, **tensors.copied({name: values[name] for name in at_risk if name in values})}

    def vetted(self, result: Any, inputs: Values) -> Values:
        try:
            named = self._problem.reference_outputs(result, inputs)
            self._problem.hold_to_form(named)
            for name, value in named.items():
                if tensors.has_nan(value):
                    raise WrongAnswerError(f"{name!r} has NaN in it. Correct the code, or its inputs")
        except WrongAnswerError as error:
            raise FaultyReferenceError(self._problem, str(error)) from None
        return named | {name: tensor.detach() for name, tensor in tensors.tensors_in(named).items()}
