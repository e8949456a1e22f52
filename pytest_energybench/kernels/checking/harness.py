"""One implementation on one entry: its buffers, its call, and the checks before and after it is measured."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_energybench import device as devices
from pytest_energybench.clock import now_s
from pytest_energybench.errors import EnergybenchError, suggestion
from pytest_energybench.kernels import calling, tensors
from pytest_energybench.kernels.checking import outputs, verify
from pytest_energybench.kernels.checking.outputs import WrongAnswerError
from pytest_energybench.kernels.checking.reference import Answer, FaultyReferenceError, Reference
from pytest_energybench.kernels.formats.cases import Case
from pytest_energybench.kernels.formats.fields import Tolerance
from pytest_energybench.kernels.inputs import Inputs, torch_dtype
from pytest_energybench.kernels.tensors import Values
from pytest_energybench.results.record import REFERENCE

__tracebackhide__ = True  # an error in a kernel is shown from the kernel on

_STALE = "Does it keep an answer from an earlier call?"
# Every attempt must show it, so that a busy machine fails no honest kernel.
_MEMO_ATTEMPTS, _MEMO_SLOWDOWN, _MEMO_LEAST_GAP_S = 8, 3, 2e-4


class Harness:
    """Calls one implementation on one entry, and checks its outputs.

    `originals` are never written to. The implementation gets `live`, whose addresses never change, so that an answer
    cached by address is caught when the values do.
    """

    def __init__(
        self,
        case: Case,
        implementation: calling.Implementation,
        reference: Reference | None,
        inputs: Inputs,
        tolerance: Tolerance,
        device: torch.device,
    ) -> None:
        self.case, self.implementation, self.device = case, implementation, device
        self._reference, self._inputs, self.wait = reference, inputs, devices.waiter(device)
        self._definition = definition = case.workload.definition
        self._declared = implementation.declaration
        self._input_names = list(definition.inputs if definition else case.entry.inputs)
        self._output_names = list(definition.outputs) if definition else []
        self._comparison = verify.Comparison(case, definition, tolerance, self._answer) if definition else None
        self._expected: Answer | None = None
        self.warnings = inputs.warnings
        self.drawn_scalars: Values = {}
        """Those that nothing gives a value, in a sweep or a search."""
        self.originals = inputs.load()
        self.live: Values = {}
        self._others = {**case.axes, **implementation.fixtures}
        self._caller = calling.caller_for(implementation, self._input_names, self._output_names, self._others)
        self._prepared_with: list[str] = []
        self._has_tried_other_inputs = False

    @property
    def is_reference(self) -> bool:
        return self.implementation.name == REFERENCE

    @property
    def is_checked(self) -> bool:
        return self._reference is not None or self._declared.check is not None

    @property
    def correctness(self) -> str:
        return "reference" if self.is_reference else "checked" if self.is_checked else "not checked"

    @property
    def mutates(self) -> list[str]:
        """The inputs that may change: those declared, changed by the reference too, or named as outputs as well."""
        also = {*((self._reference and self._reference.mutates) or ()), *self._output_names}
        return list(dict.fromkeys([*self._declared.mutates, *(name for name in self._input_names if name in also)]))

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        """The tensors that the measured call is given."""
        return {name: tensor for name, tensor in tensors.tensors_in(self.live).items() if name in self._caller.takes}

    @property
    def held_by_factory(self) -> list[str]:
        return [
            name for name in self._prepared_with if name in tensors.tensors_in(self.live) and name not in self.buffers
        ]

    @property
    def output_bytes(self) -> int:
        """The size of the outputs, as far as the Definition says."""
        outputs = self._definition.outputs.values() if self._definition else ()
        return sum(math.prod(spec.shape_for(self.case.axes)) * torch_dtype(spec).itemsize for spec in outputs)

    @property
    def _destinations(self) -> Values:
        return {name: tensor for name, tensor in self.live.items() if name not in self.originals}

    def close(self) -> None:
        """Free the tensors now: they are in reference cycles, and the collector may not come before the next item."""
        vars(self).clear()

    def bound(self, buffers: Values | None = None) -> Callable[[], Any]:
        return self._caller.bound({**self._others, **self._scalars(self._caller), **self.live, **(buffers or {})})

    def fingerprint(self) -> str:
        return self._inputs.fingerprint(self.originals)

    def run_reference_once(self, run: Callable[[Callable[[], Any]], Any]) -> None:
        """Run the reference, which is all that its own item needs when nothing is measured."""
        assert self._reference is not None
        self.live = self.originals
        result = run(self.bound())
        self._reference.vetted(self.live if result is None else result)

    def expect(self) -> Answer | None:
        """The reference's answer for the entry's own values."""
        if self._reference and not self._expected:
            self._expected = self._answer(self.originals)
        return self._expected

    def prepare(self) -> None:
        """Allocate, run the factory if there is one, and get the reference's answer."""
        for name in self._declared.mutates:
            if name not in self._input_names:
                problem = f"{self.implementation.name} declares that it mutates {name!r}, which is no input."
                raise EnergybenchError(f"{problem} {suggestion(name, self._input_names)}")
        self.live = tensors.copied(self.originals)
        self._allocate_destinations()
        if self._declared.factory:
            self._run_factory()
        self.expect()
        if not self.is_checked:
            lack = "has no reference" if self._definition else "has no Definition"
            self.warnings.append(f"correctness was not checked: {self.case.workload.name} {lack}.")

    def check_first_call(self) -> None:
        self.check(self.bound(), "on its first call")

    def try_zeros(self) -> None:
        """Warn if a kernel that only writes zeros would pass."""
        if self._expected:
            self._try_cheap_answer(self._expected.zeroed(), "zeros")

    def check(self, call: Callable[[], Any], when: str, hint: str = "") -> None:
        """Check one call on the entry's own values."""
        self.reset()
        result = call()
        with self._blamed(when, hint):
            self._judge(result, self.originals, self._expected)

    def check_again(self, call: Callable[[], Any]) -> None:
        """Check a further call. The last call's outputs were overwritten, so handing them back fails."""
        self.check(call, "when it is called again", _STALE)

    def check_measured(self, result: Any) -> None:
        """Check the output of the last measured call.

        Inputs that are changed in place have moved on, so there is no answer.
        """
        with self._blamed("in its last measured call"):
            if not self.mutates:
                self._judge(result, self.originals, self._expected)

    def check_new_values(self, when: str) -> None:
        """Check a call on new values at the same addresses.

        The implementation goes first, so that it cannot inherit memory that holds the reference's answer.
        """
        if not self.is_checked:
            return
        values = self.new_values(when)
        self.reset(values)
        result = self.bound()()
        try:
            expected = self._answer(values) if self._reference else None
        except FaultyReferenceError:
            self.warnings.append("it was not checked on new values: the reference gives NaN for them.")
            return
        with self._blamed(f"on new input values {when}", _STALE):
            if self.buffers.keys() & self.originals.keys():
                self._judge(result, values, expected)
            elif expected and self._expected:
                self._judge_closure(result, values, expected, self._expected)
        if expected and not self._has_tried_other_inputs:
            self._has_tried_other_inputs = True
            if any(
                not tensors.identical(one, self.originals[name]) for name, one in tensors.tensors_in(values).items()
            ):
                self._try_cheap_answer(expected, "the answer for other inputs")
            if self._comparison:
                self._comparison.forget_probes()  # they are as large as the outputs

    def check_not_memoised(self) -> None:
        """Check that unseen values take no longer than seen ones.

        A cache keyed on the values is always right, and shows only in the time that unseen values take.
        """
        if not self.is_checked:
            return
        for attempt in range(_MEMO_ATTEMPTS):
            values = self.new_values(f"to be timed, {attempt}")
            _, unseen_s, seen_s = (self._seconds(each) for each in (self.originals, values, values))
            if unseen_s < max(_MEMO_SLOWDOWN * seen_s, seen_s + _MEMO_LEAST_GAP_S):
                return
        with self._blamed("to measure", _STALE):
            raise WrongAnswerError(f"it takes {unseen_s / seen_s:.0f} times as long on values that it has not seen")

    def written_by(self, call: Callable[[], Any]) -> list[torch.Tensor]:
        """Make one call, and give all that it writes to: results, destinations and the inputs that it changes."""
        written = _all_tensors([call(), self._destinations, [self.live.get(name) for name in self.mutates]])
        self.wait()
        return list({id(tensor): tensor for tensor in written}.values())

    def check_replay(self, replay: Callable[[], Any]) -> None:
        """Check a graph's output on the entry's own values."""
        self._poison(replay())
        if self.is_checked and not self.is_reference:
            self.check(replay, "when it is replayed")
            return
        self.reset()
        if any(map(tensors.is_poison, _all_tensors([replay(), self._destinations]))):
            raise WrongAnswerError("a replay leaves its output unwritten")

    def reset(self, values: Values | None = None) -> None:
        for name, tensor in tensors.tensors_in(self.live).items():
            if name in self.originals:
                tensors.overwrite(tensor, (values or self.originals)[name])
            else:
                tensors.poison(tensor)
        self.wait()  # a side stream would not wait for these copies

    def new_values(self, salt: str) -> Values:
        """Draw new values for the inputs.

        What a factory has taken may have been repacked, so it changes only where nothing else can.
        """
        taken = [name for name in self.originals if name in self.buffers]
        names = [name for name in taken if name not in self._prepared_with] or taken or self._prepared_with
        return self._inputs.renewed(self.originals, names, self.implementation.name + salt)

    def _seconds(self, values: Values) -> float:
        self.reset(values)
        call, start = self.bound(), now_s()
        call()
        self.wait()
        return now_s() - start

    def _judge(self, result: Any, values: Values, expected: Answer | None) -> None:
        self.wait()
        for name, tensor in tensors.tensors_in(values).items():
            if name not in self.mutates and not tensors.identical(tensor, self.live[name]):
                raise WrongAnswerError(f"it changed its input {name!r}. If that is meant, declare mutates=[{name!r}]")
        if not self.is_checked:
            self._warn_of_form(result)
            return
        got = self._outputs(result)
        if self._declared.check:
            if self._definition:
                outputs.hold_to_definition(got, self._definition, self.case.axes)
            known = {**self._scalars(self._caller), **values}
            verify.run_check(self._declared.check, got, expected.outputs if expected else None, known, self.case)
        elif self._comparison and expected:
            try:
                self._compare(got, expected, values)
            except WrongAnswerError:
                if not self._matches_with_tf32(got, values):
                    self._blame_a_random_reference(expected, values)
                    raise
        self._poison(got)

    def _blame_a_random_reference(self, expected: Answer, values: Values) -> None:
        assert self._comparison is not None
        try:
            again = self._answer(values).outputs
            self._comparison.judge(again, expected.outputs, values)
        except WrongAnswerError:
            raise FaultyReferenceError(
                f"The reference in {self.case.workload.definition_path} is at fault: it gives another answer each time "
                "for the same inputs, so no kernel can match it. Remove its randomness, such as dropout in training "
                f"mode, or judge the output with @kernel(check=...).\nEntry: {self.case}"
            ) from None

    def _try_cheap_answer(self, cheap: Answer, what: str) -> None:
        if self._comparison and self._expected and not self._declared.check:
            self.warnings += self._comparison.blind_spots(cheap, what, self._expected, self.originals)

    def _compare(self, got: Values, expected: Answer, values: Values) -> None:
        assert self._comparison is not None
        self._comparison.judge(got, expected.outputs, values)
        self._comparison.judge(self.live, expected.changed_inputs, values, changed_inputs=True)

    def _matches_with_tf32(self, got: Values, values: Values) -> bool:
        """Whether the outputs match the reference when that may use TF32.

        A kernel that calls torch's own float32 convolution is as inexact as the reference is when torch runs it.
        """
        assert self._reference is not None
        if self.device.type != "cuda" or all(one.dtype != torch.float32 for one in _all_tensors([values, got])):
            return False
        with contextlib.suppress(WrongAnswerError):
            self._compare(
                got, self._reference.answer(values, self._scalars(self._reference.caller), exact=False), values
            )
            return True
        return False

    def _judge_closure(self, result: Any, values: Values, new: Answer, old: Answer) -> None:
        """Check the output of a factory's callable on new values.

        The factory took every input and may have repacked some, so all that is sure is that the answer moves.
        """
        assert self._comparison is not None
        self.wait()
        got = self._outputs(result)
        for answer in (new, old):
            with contextlib.suppress(WrongAnswerError):
                self._comparison.judge(got, answer.outputs, values)
                break
        else:
            return
        if answer is old:
            raise WrongAnswerError("its output did not change. Let the callable that the factory returns take an input")

    def _outputs(self, result: Any) -> Values:
        if not self._definition:
            return {"output": result}
        written = self._destinations
        rest = [name for name in self._output_names if name not in written]
        if written and isinstance(result, tuple | list) and len(result) == len(self._output_names):
            result = dict(zip(self._output_names, result, strict=True))
        if result is None and rest:  # in place: the outputs are the inputs that it changed
            changed = rest if set(rest) <= set(self.originals) else self.mutates
            result = [self.live[name] for name in changed] if len(changed) == len(rest) else None
        found = written | outputs.named(result, rest)
        return {name: found[name] for name in self._output_names}

    def _warn_of_form(self, result: Any) -> None:
        """Warn of outputs whose form is not the Definition's. With no answer to go by, a doubt is no failure."""
        try:
            if self._definition:
                outputs.hold_to_definition(self._outputs(result), self._definition, self.case.axes)
            if any(map(tensors.has_nan, _all_tensors(self._outputs(result)))):
                raise WrongAnswerError("it has NaN in it")
        except WrongAnswerError as error:
            self.warnings.append(f"the output is doubtful: {error}.")

    def _poison(self, result: Any) -> None:
        for tensor in _all_tensors(result):
            if not any(tensors.shares_memory(tensor, live) for live in tensors.tensors_in(self.live).values()):
                tensors.poison(tensor)

    def _answer(self, values: Values) -> Answer:
        assert self._reference is not None
        answer = self._reference.answer(values, self._scalars(self._reference.caller))
        self.wait()
        return answer

    def _scalars(self, caller: calling.Caller) -> Values:
        """For the inputs that the entry leaves out: this function's default, or else that of the other side."""
        lenders = [self._caller, *([self._reference.caller] if self._reference else [])]
        scalars = {}
        for name in self._input_names:
            if name in self.originals or name not in caller.takes:
                continue
            lent = [value for lender in lenders if (value := lender.defaults.get(name)) is not None]
            if name in self.implementation.fixtures:  # parametrised
                scalars[name] = self.implementation.fixtures[name]
            elif name in caller.defaults or lent:
                scalars[name] = caller.defaults[name] if name in caller.defaults else lent[0]
            elif self._definition and self._definition.inputs[name].optional:
                scalars[name] = None
            elif self.case.is_generated or self.case.listed.is_sol:
                scalars[name] = self.drawn_scalars[name] = self._inputs.drawn(name)
            else:
                problem = f"the scalar {name!r} has no value here, and no default in the function."
                raise self.case.listed.error(f"{problem} Add the line {calling.scalar_line(name)}.", "inputs")
        return scalars

    def _allocate_destinations(self) -> None:
        for name, spec in self._definition.outputs.items() if self._definition else ():
            if name in self._caller.takes and name not in self.live:
                shape = spec.shape_for(self.case.axes)
                self.live[name] = tensors.zeros(shape, torch_dtype(spec), self.device, spec.strides_for(self.case.axes))

    def _run_factory(self) -> None:
        name, factory = self.implementation.name, self._caller
        made = self.bound()()
        if not callable(made):
            problem = f"{name} is a factory, so it must return the function to measure, not a {type(made).__name__}."
            raise EnergybenchError(f"{problem} Return one, or remove factory=True.")
        self.wait()
        self._prepared_with = [name for name in factory.takes if name in self.live]
        for prepared, tensor in tensors.tensors_in(self.originals).items():
            if not tensors.identical(tensor, self.live[prepared]):  # repacked where it lay, so the factory keeps it
                self.live[prepared] = tensors.copy_of(tensor)
        rest = [name for name in self._input_names if name not in factory.takes]
        others = [*self._others, *factory.takes]
        caller = calling.by_name(made, f"what {name} returns", rest, self._output_names, others)
        self._caller = calling.Caller(made, caller.positional, caller.keywords, {**factory.defaults, **caller.defaults})
        self._allocate_destinations()

    @contextlib.contextmanager
    def _blamed(self, when: str, hint: str = "") -> Iterator[None]:
        try:
            yield
        except WrongAnswerError as error:
            problem = f"{self.implementation.name} is wrong {when}: {error}. {hint}".rstrip()
            raise WrongAnswerError(problem, self.case) from None


def _all_tensors(result: Any) -> list[torch.Tensor]:
    if isinstance(result, dict | tuple | list):
        parts = result.values() if isinstance(result, dict) else result
        return [tensor for part in parts for tensor in _all_tensors(part)]
    return [result] if isinstance(result, torch.Tensor) else []
