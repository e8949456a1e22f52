"""Whether one call's outputs are right: the problem, the reference's answer, and the call's own."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch.utils.dlpack import from_dlpack

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.kernels import calling, copies, deferred, structure, tensors
from pytest_energybench.kernels.checking import compare
from pytest_energybench.kernels.formats.fields import Tolerance
from pytest_energybench.kernels.tensors import Values, dtype_name
from pytest_energybench.results.record import REFERENCE
from pytest_energybench.system import device
from pytest_energybench.system.torch_state import TorchState

__tracebackhide__ = True


class WrongAnswerError(EnergybenchError):
    """The implementation ran, and what it did is wrong."""

    def __init__(self, problem: str, entry: object = None) -> None:
        super().__init__(problem if entry is None else f"{problem}\nEntry: {entry}")
        self.problem = problem


def named(result: Any, names: Sequence[str]) -> Values:
    """Name a call's outputs, given as a dict by name, a tuple or list in order, or a single value."""
    wanted = f"Return {names[0] if len(names) == 1 else '(' + ', '.join(names) + ')'}" if names else ""
    if not names:
        return {}
    if isinstance(result, Mapping):
        if missing := [name for name in names if name not in result]:
            raise WrongAnswerError(f"it returned the keys {list(result)}, without {missing[0]!r}. {wanted}")
        items = [result[name] for name in names]
    elif result is None:
        raise WrongAnswerError(f"it returned nothing. {wanted}, or take each output as a parameter and write to it")
    else:
        items = list(result) if isinstance(result, tuple | list) else [result]
    if len(items) != len(names):
        raise WrongAnswerError(f"it returned {len(items)} values for {len(names)} outputs. {wanted}")
    outputs = {name: as_torch(item) for name, item in zip(names, items, strict=True)}
    for name, value in outputs.items():
        if not isinstance(value, torch.Tensor | int | float | complex):
            raise WrongAnswerError(f"its output {name!r} is a {type(value).__name__}. Return a tensor or a number")
    return outputs


def as_torch(value: Any) -> Any:
    if isinstance(value, numpy.generic):
        return value.item()
    if structure.is_dense(value):
        return structure.memory_of(value)
    return from_dlpack(value) if not isinstance(value, torch.Tensor) and hasattr(value, "__dlpack__") else value


def comparable(got: Any, want: Any, name: str, number_dtype: torch.dtype | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Both as tensors of one shape. A Python number has no dtype to get wrong."""
    both_tensors = isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)
    if not isinstance(want, torch.Tensor):
        want = torch.tensor(want, dtype=number_dtype if isinstance(want, float) else None)
    if not isinstance(got, torch.Tensor):
        got = torch.tensor(got, dtype=torch.float64 if isinstance(got, float) else None)
    if got.shape != want.shape:
        raise WrongAnswerError(f"{name!r} has the shape {list(got.shape)}, and the reference's has {list(want.shape)}")
    if both_tensors and got.dtype != want.dtype:
        kinds = f"the dtype {dtype_name(got.dtype)}, and the reference's has {dtype_name(want.dtype)}"
        raise WrongAnswerError(f"{name!r} has {kinds}")
    return got, want


class Problem(abc.ABC):
    entry: str | None = None
    """Where it is listed, for the end of an error."""
    axes: Mapping[str, int] = {}
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    """Those that a kernel may take as parameters, to write to."""
    may_change: Collection[str] = ()
    """The inputs that a call may change without saying so, such as a module's running mean."""
    constant_names: Collection[str] = ()
    """The inputs that keep their values when the others get new ones."""
    held_names: Collection[str] = ()
    """The inputs that the kernel holds and is not passed, such as a module's weights. They keep theirs too."""
    weights: Sequence[Sequence[str]] = ()
    """Those among them that the reference holds too, in groups that must stay equal. They are varied on their own."""
    may_be_packed: Collection[str] = ()
    """The inputs of which the kernel may have been given a packed form beforehand, which new values would not reach."""
    incoming_gradients: Sequence[str] = ()
    own_memory: Mapping[str, torch.Tensor] = {}
    """The user's own tensors, if the kernel is to be given those and no copies."""
    reference_origin = "The reference"
    why_unchecked = "there is no `reference` and no `check`"
    refuses_zeros = False
    """Whether an output of zeros fails, even within the tolerance."""
    output_bytes = 0
    """As far as is known before a call."""
    saved_bytes = 0
    """What each bound call keeps beside its inputs: for a backward pass, what its forward pass saved."""
    cache_caveats: Sequence[str] = ()
    """Why rotating the inputs may leave the cache warm."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.unchecked: list[str] = []
        """What no check covers."""
        self.notes: list[str] = []
        self.drawn_scalars: Values = {}
        """Those that nothing gives a value, in a sweep or a search."""

    @abc.abstractmethod
    def load(self) -> Values:
        """The inputs by name. A scalar may be left to the functions' defaults."""

    @abc.abstractmethod
    def perturbed(self, values: Values, names: Collection[str], salt: str) -> Values:
        """`values`, with new values that are as valid in the tensors among `names`."""

    @abc.abstractmethod
    def fingerprint(self, values: Values) -> str: ...

    @abc.abstractmethod
    def outputs(self, result: Any, destinations: Values, changed_inputs: Values) -> Values:
        """The kernel's outputs by name. Raises WrongAnswerError if they are not all there."""

    @abc.abstractmethod
    def reference_outputs(self, result: Any, inputs: Values) -> Values: ...

    def hold_to_form(self, outputs: Values) -> None:
        """Raise WrongAnswerError unless they have the shapes and dtypes that are stated for them, if any."""
        return

    def allows(self, values: Values) -> bool:
        """Whether these inputs meet its constraints."""
        return True

    def unshared_weights(self) -> tuple[list[str], list[str]]:
        """The tensors that the kernel alone holds, and the reference alone. They may have been made from `weights`."""
        return [], []

    def number_dtype(self, output: str) -> torch.dtype | None:
        """The precision of an output that the reference gives as a Python float."""
        return None

    def as_returned(self, outputs: Values, result: Any) -> Any:
        """What the user's own `check` is given."""
        return result

    def hint(self, wrong: torch.Tensor) -> str:
        """What to add to the error for this output."""
        return ""

    def count(self, function: Callable[..., float], call: Callable[[], Any]) -> float:
        """A unit's count, from the user's function for it."""
        return function(call())

    def differentiable(self, inputs: Mapping[str, torch.Tensor]) -> list[str]:
        """The inputs that gradients are taken for, unless the user names them."""
        return [name for name, tensor in inputs.items() if tensor.is_floating_point() and tensor.element_size() > 1]

    def missing_scalar(self, name: str) -> Any:
        """The value of an input that neither `load` nor a default gives."""
        raise KeyError(name)

    def destination(self, name: str, device: torch.device) -> torch.Tensor:
        """A tensor for one of `output_names`."""
        raise KeyError(name)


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
            return tensors.broadcast_zeros(value) if isinstance(value, torch.Tensor) else type(value)()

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
            result = deferred.reading(self.caller.bound({**scalars, **private}))()
        if self.mutates is None:
            given = tensors.tensors_in(values)
            self.mutates = {name for name, tensor in given.items() if not tensors.identical(tensor, private[name])}
        named = self.vetted(result, private)
        returned = self._problem.as_returned(named, result)
        return Answer(named, {name: private[name] for name in sorted(self.mutates)}, returned)

    def private(self, values: Values) -> Values:
        """The values, with copies of those that the reference may change."""
        return copies.copied(values, only=self.caller.takes if self.mutates is None else self.mutates)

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


class Verifier:
    """Checks outputs against the reference, within a tolerance. `answer` runs the reference on other inputs."""

    def __init__(self, problem: Problem, tolerance: Tolerance, answer: Callable[[Values], Answer]) -> None:
        self._problem, self._tolerance, self._answer = problem, tolerance, answer
        self._probed: Values | None = None
        self._probes: list[Answer | None] = []

    def judge(self, got: Values, expected: Values, values: Values, changed_inputs: bool = False) -> None:
        for name, wanted in expected.items():
            if fault := self._fault(name, got[name], wanted, values, changed_inputs):
                raise WrongAnswerError(fault)

    def blind_spots(self, cheap: Answer, what: str, expected: Answer, values: Values) -> Iterator[str]:
        """Warnings of where a cheap wrong answer would pass. `what` names it.

        An output that it equals may be a constant by design, so that counts only if it would pass for all of them.
        """
        passed, tried = [], 0
        for got, wanted, is_input in [
            (cheap.outputs, expected.outputs, False),
            (cheap.changed_inputs, expected.changed_inputs, True),
        ]:
            for name in wanted:
                mine, want = comparable(got[name], wanted[name], name, self._problem.number_dtype(name))
                tried += bool(want.numel())
                if want.numel() and not self._fault(
                    name, got[name], wanted[name], values, is_input, refuse_zeros=False
                ):
                    passed.append((name, not tensors.distance(mine, want)))
        if loose := [name for name, is_equal in passed if not is_equal]:
            yield from (f"the tolerance is so loose that {what} would pass for {name!r}. Tighten it." for name in loose)
        elif passed and len(passed) == tried:
            yield (
                f"the check cannot fail for a kernel that does nothing: {what} would pass, as the reference gives "
                "the same. Give it inputs that its output depends on."
            )

    def forget_probes(self) -> None:
        self._probed, self._probes = None, []

    def _fault(
        self, name: str, got: Any, wanted: Any, values: Values, is_input: bool, refuse_zeros: bool = True
    ) -> str | None:
        mine, want = comparable(got, wanted, name, self._problem.number_dtype(name))
        fault = compare.difference(mine, want, self._tolerance)
        if fault and self._tolerance.atol is None and not tensors.has_nan(mine):
            moved = [self._probe(values, at) for at in range(compare.probes_for(want))]
            again = [(one.changed_inputs if is_input else one.outputs)[name] if one else want for one in moved]
            if again:
                noise = compare.Noise.of([torch.as_tensor(one, dtype=want.dtype) for one in again], values)
                fault = compare.difference(mine, want, self._tolerance, noise)
        if fault:
            hint = "The output was left unwritten" if tensors.is_poison(mine) else self._problem.hint(mine)
            return f"in {'the input' if is_input else 'the output'} {name!r}, {fault}{f'. {hint}' if hint else ''}"
        if refuse_zeros and self._problem.refuses_zeros and tensors.is_zero(mine) and not tensors.is_zero(want):
            return f"the output {name!r} is all zeros, and the reference's is not"
        return None

    def _probe(self, values: Values, number: int) -> Answer | None:
        """The reference's answer for inputs moved by a rounding step. None if that took one out of its domain."""
        if self._probed is not values:
            self._probed, self._probes = values, []
        if number == len(self._probes):
            self._probes.append(None)
            with contextlib.suppress(Exception):  # such as an assert of the reference's own
                self._probes[number] = self._answer(compare.nudged(values, number))
        return self._probes[number]


def run_check(check: Callable[..., object], got: Values, returned: Any, expected: Any, values: Values) -> None:
    """The user's own check. A parameter gets the value of its name; the others get the output, then the reference's."""
    known = {**values, **got, "inputs": values, "expected": expected}
    spare = iter([returned, expected, values])
    listed = calling.parameters(check)
    arguments: Values = {}
    for at, parameter in enumerate(listed):
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments |= {name: value for name, value in values.items() if name not in arguments}
        elif parameter.name in known:
            arguments[parameter.name] = known[parameter.name]
            if at == 0 and parameter.name in got:
                next(spare)
        elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
            arguments[parameter.name] = next(spare, None)
    positional = [arguments.pop(parameter.name) for parameter in listed if parameter.kind is parameter.POSITIONAL_ONLY]
    if listed and listed[0].kind is listed[0].VAR_POSITIONAL:  # such as torch.equal
        positional, arguments = [returned, expected], {}
    name = getattr(check, "__name__", "check")
    try:
        verdict = check(*positional, **arguments)
    except AssertionError as error:
        raise WrongAnswerError(f"its check, {name}, failed: {error}") from None
    if isinstance(verdict, str):
        raise WrongAnswerError(f"its check, {name}, said: {verdict}")
    if verdict is not None and not bool(torch.as_tensor(verdict).all()):
        raise WrongAnswerError(f"its check, {name}, returned False")
