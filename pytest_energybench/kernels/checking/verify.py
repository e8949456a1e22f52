"""Whether one call's outputs are right."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_energybench.kernels import calling, tensors
from pytest_energybench.kernels.checking import compare, conditioning, outputs
from pytest_energybench.kernels.checking.outputs import WrongAnswerError
from pytest_energybench.kernels.checking.problem import Problem
from pytest_energybench.kernels.checking.reference import Answer
from pytest_energybench.kernels.formats.fields import Tolerance
from pytest_energybench.kernels.tensors import Values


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
                mine, want = outputs.comparable(got[name], wanted[name], name, self._problem.number_dtype(name))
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
        mine, want = outputs.comparable(got, wanted, name, self._problem.number_dtype(name))
        fault = compare.difference(mine, want, self._tolerance)
        if fault and self._tolerance.atol is None and not tensors.has_nan(mine):
            moved = [self._probe(values, at) for at in range(conditioning.probes_for(want))]
            again = [(one.changed_inputs if is_input else one.outputs)[name] if one else want for one in moved]
            if again:
                noise = conditioning.Noise.of([torch.as_tensor(one, dtype=want.dtype) for one in again], values)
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
                self._probes[number] = self._answer(conditioning.nudged(values, number))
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
