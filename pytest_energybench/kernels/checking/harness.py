"""One implementation on one problem: its buffers, its call, and the checks before and after it is measured."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from pytest_energybench.errors import EnergybenchError, suggestion
from pytest_energybench.kernels import calling, structure, tensors
from pytest_energybench.kernels.checking import verify
from pytest_energybench.kernels.checking.verify import (
    Answer,
    FaultyReferenceError,
    Problem,
    Reference,
    WrongAnswerError,
)
from pytest_energybench.kernels.formats.fields import Tolerance
from pytest_energybench.kernels.tensors import Values
from pytest_energybench.results.record import REFERENCE
from pytest_energybench.system import device as devices
from pytest_energybench.system.clock import now_s

__tracebackhide__ = True  # an error in a kernel is shown from the kernel on

_STALE = "Does it keep an answer from an earlier call?"
_STALE_OR_CONSTANT = f"{_STALE} If an input must keep its values, name it in `constants`."
# Every attempt must show it, so that a busy machine fails no honest kernel.
_MEMO_ATTEMPTS, _MEMO_SLOWDOWN, _MEMO_LEAST_GAP_S = 8, 3, 2e-4


class Harness:
    """Calls one implementation on one problem, and checks its outputs.

    `originals` are never written to. The implementation gets `live`, whose addresses never change, so that an answer
    cached by address is caught when the values do.
    """

    def __init__(
        self,
        problem: Problem,
        implementation: calling.Implementation,
        caller: calling.Binder,
        reference: Reference | None,
        tolerance: Tolerance,
        device: torch.device,
    ) -> None:
        self.problem, self.implementation, self.caller = problem, implementation, caller
        self.reference, self.tolerance = reference, tolerance
        self.device, self.wait = device, devices.waiter(device)
        self._declared = implementation.declaration
        self._verifier = verify.Verifier(problem, tolerance, self._answer)
        self._expected: Answer | None = None
        self.warnings, self.unchecked = problem.warnings, problem.unchecked
        self.blind_spots: list[str] = []
        """Why a kernel that does nothing, or gives nonsense, would pass."""
        self.originals = problem.load()
        self.live: Values = {}
        self._others = {**problem.axes, **implementation.fixtures}
        self._changing = self.inputs_named("mutates", self._declared.mutates)
        self._constants = {*problem.constant_names, *self.inputs_named("constants", self._declared.constants)}
        self.prepared_with: list[str] = []
        """The inputs that the factory took."""
        self._has_tried_other_inputs = self._has_only_its_own_values = False

    @property
    def is_reference(self) -> bool:
        return self.implementation.name == REFERENCE

    @property
    def is_checked(self) -> bool:
        return self.reference is not None or self._declared.check is not None

    @property
    def correctness(self) -> str:
        return "reference" if self.is_reference else "checked" if self.is_checked else "not checked"

    @property
    def mutates(self) -> list[str]:
        """The inputs that change: those declared or seen to, changed by the reference, or named as outputs as well."""
        also = {*((self.reference and self.reference.mutates) or ()), *self.problem.output_names}
        return list(dict.fromkeys([*self._changing, *(name for name in self.problem.input_names if name in also)]))

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        """The tensors that the measured call is given."""
        takes = set(self.caller.takes)
        return {name: tensor for name, tensor in tensors.tensors_in(self.live).items() if name in takes}

    @property
    def cache_caveats(self) -> list[str]:
        held = [name for name in tensors.tensors_in(self.live) if name in self.prepared_with]
        held = [name for name in held if name not in self.caller.takes]
        caveats = [f"the factory holds {', '.join(held)}, which is not rotated"] if held else []
        return [*caveats, *self.problem.cache_caveats]

    @property
    def _destinations(self) -> Values:
        return {name: tensor for name, tensor in self.live.items() if name not in self.originals}

    def inputs_named(self, argument: str, names: Sequence[str]) -> list[str]:
        """The inputs that an argument of the declaration names. A nested input's name stands for all that is in it."""
        known = self.problem.input_names
        for name in names:
            if not any(structure.is_within(one, name) for one in known):
                problem = f"{self.implementation.name} names {name!r} in `{argument}`, which is no input."
                raise EnergybenchError(f"{problem} {suggestion(name, known)}")
        return [one for name in names for one in known if structure.is_within(one, name)]

    def close(self) -> None:
        """Free the tensors now: they are in reference cycles, and the collector may not come before the next item."""
        vars(self).clear()

    def bound(self, buffers: Values | None = None) -> Callable[[], Any]:
        return self.caller.bound({**self.scalars(self.caller), **self.live, **(buffers or {})})

    def call(self) -> Any:
        """Bind the call only now, as a backward pass's forward runs when it is bound."""
        return self.bound()()

    def fingerprint(self) -> str:
        return self.problem.fingerprint(self.originals)

    def run_reference_once(self, run: Callable[[Callable[[], Any]], Any]) -> None:
        """Run the reference, which is all that its own item needs when nothing is measured."""
        assert self.reference is not None
        self.live = self.originals
        self.reference.vetted(run(self.bound()), self.live)

    def expect(self) -> Answer | None:
        """The reference's answer for the problem's own values."""
        if self.reference and not self._expected:
            self._expected = self._answer(self.originals)
        return self._expected

    def prepare(self) -> None:
        """Allocate, run the factory if there is one, and get the reference's answer."""
        self.live = tensors.copied(self.originals)
        self._allocate_destinations()
        if self._declared.factory:
            self._run_factory()
        self.expect()
        if not (self.is_checked or self.is_reference):
            self.unchecked.append(f"correctness was not checked: {self.problem.why_unchecked}.")

    def check_first_call(self) -> None:
        self.check(self.call, "on its first call")

    def try_zeros(self) -> None:
        """Warn if a kernel that only writes zeros would pass."""
        if self._expected:
            self._try_cheap_answer(self._expected.zeroed(), "zeros")

    def check(self, call: Callable[[], Any], when: str, hint: str = "") -> None:
        """Check one call on the problem's own values."""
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
        try:
            result = self.call()
            expected = self._answer(values) if self.reference else None
        except Exception:
            if not (refusal := self._refusal_of(values)):
                raise
            self.unchecked.append(f"it was not checked on new values: the reference {refusal}.")
            self._has_only_its_own_values = True
            return
        with self._blamed(f"on new input values {when}", _STALE_OR_CONSTANT):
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
            self._verifier.forget_probes()  # they are as large as the outputs

    def check_not_memoised(self) -> None:
        """Check that unseen values take no longer than seen ones.

        A cache keyed on the values is always right, and shows only in the time that unseen values take.
        """
        if not self.is_checked or self._has_only_its_own_values:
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
        written = structure.tensors_of([call(), self._destinations, [self.live.get(name) for name in self.mutates]])
        self.wait()
        return list({id(tensor): tensor for tensor in written}.values())

    def check_replay(self, replay: Callable[[], Any]) -> None:
        """Check a graph's output on the problem's own values."""
        self._poison(replay())
        if self.is_checked and not self.is_reference:
            self.check(replay, "when it is replayed")
            return
        self.reset()
        if any(map(tensors.is_poison, structure.tensors_of([replay(), self._destinations]))):
            raise WrongAnswerError("a replay leaves its output unwritten")

    def reset(self, values: Values | None = None) -> None:
        for name, tensor in tensors.tensors_in(self.live).items():
            if name in self.originals:
                tensors.overwrite(tensor, (values or self.originals)[name])
            else:
                tensors.poison(tensor)
        torch.clear_autocast_cache()  # it holds casts of the old values
        self.wait()  # a side stream would not wait for these copies

    def new_values(self, salt: str) -> Values:
        """Draw new values for the inputs.

        What a factory has taken may have been repacked, so it changes only where nothing else can.
        """
        taken = [name for name in self.buffers if name in self.originals]
        names = [name for name in taken if name not in self.prepared_with] or taken or self.prepared_with
        free = [] if self._has_only_its_own_values else [name for name in names if name not in self._constants]
        return self.problem.perturbed(self.originals, free, self.implementation.name + salt)

    def scalars(self, caller: calling.Binder) -> Values:
        """The axes, the fixtures, and for an input that the problem lacks, this function's default or the other's."""
        lenders = [self.caller, *([self.reference.caller] if self.reference else [])]
        scalars = {name: value for name, value in self._others.items() if name not in self.originals}
        for name in self.problem.input_names:
            if name in self.originals or name not in caller.takes or name in self.implementation.fixtures:
                continue
            lent = [value for lender in lenders if (value := lender.defaults.get(name)) is not None]
            if name in caller.defaults or lent:
                scalars[name] = caller.defaults[name] if name in caller.defaults else lent[0]
            else:
                scalars[name] = self.problem.missing_scalar(name)
        return scalars

    def _refusal_of(self, values: Values) -> str | None:
        """How the reference refuses these values, if it does: they may have left its domain."""
        if not self.reference or devices.context_error():
            return None
        try:
            self._answer(values)
        except FaultyReferenceError:
            return "gives NaN for them"
        except Exception as error:
            return None if devices.is_out_of_memory(error) else f"raises {type(error).__name__} for them"
        return None

    def _seconds(self, values: Values) -> float:
        self.reset(values)
        call, start = self.bound(), now_s()
        call()
        self.wait()
        return now_s() - start

    def _judge(self, result: Any, values: Values, expected: Answer | None) -> None:
        self.wait()
        self._note_changed_inputs(values)
        if not self.is_checked:
            self._warn_of_form(result)
            return
        got = self._outputs(result)
        if self._declared.check:
            self.problem.hold_to_form(got)
            returned, known = self.problem.as_returned(got, result), {**self.scalars(self.caller), **values}
            verify.run_check(self._declared.check, got, returned, expected and expected.returned, known)
        elif expected:
            try:
                self._compare(got, expected, values)
            except WrongAnswerError:
                if not self._matches_with_tf32(got, values):
                    self._blame_a_random_reference(expected, values)
                    raise
        self._poison(got)

    def _note_changed_inputs(self, values: Values) -> None:
        known = set(self.mutates)
        for name, tensor in tensors.tensors_in(values).items():
            if name in known or tensors.identical(tensor, self.live[name]):
                continue
            if name not in self.problem.may_change:
                raise WrongAnswerError(f"it changed its input {name!r}. If that is meant, declare mutates=[{name!r}]")
            self._changing.append(name)

    def _blame_a_random_reference(self, expected: Answer, values: Values) -> None:
        try:
            self._verifier.judge(self._answer(values).outputs, expected.outputs, values)
        except WrongAnswerError:
            raise FaultyReferenceError(
                self.problem,
                "it gives another answer each time for the same inputs, so no kernel can match it. Remove its "
                "randomness, such as dropout in training mode, or judge the output with check=...",
            ) from None

    def _try_cheap_answer(self, cheap: Answer, what: str) -> None:
        if self._expected and not self._declared.check:
            self.blind_spots += self._verifier.blind_spots(cheap, what, self._expected, self.originals)

    def _compare(self, got: Values, expected: Answer, values: Values) -> None:
        self._verifier.judge(got, expected.outputs, values)
        self._verifier.judge(self.live, expected.changed_inputs, values, changed_inputs=True)

    def _matches_with_tf32(self, got: Values, values: Values) -> bool:
        """Whether the outputs match the reference when that may use TF32.

        A kernel that calls torch's own float32 convolution is as inexact as the reference is when torch runs it.
        """
        assert self.reference is not None
        if self.device.type != "cuda" or all(one.dtype != torch.float32 for one in structure.tensors_of([values, got])):
            return False
        with contextlib.suppress(WrongAnswerError):
            self._compare(got, self.reference.answer(values, self.scalars(self.reference.caller), exact=False), values)
            return True
        return False

    def _judge_closure(self, result: Any, values: Values, new: Answer, old: Answer) -> None:
        """Check the output of a factory's callable on new values.

        The factory took every input and may have repacked some, so all that is sure is that the answer moves.
        """
        self.wait()
        got = self._outputs(result)
        for answer in (new, old):
            with contextlib.suppress(WrongAnswerError):
                self._verifier.judge(got, answer.outputs, values)
                break
        else:
            return
        if answer is old:
            raise WrongAnswerError("its output did not change. Let the callable that the factory returns take an input")

    def _outputs(self, result: Any) -> Values:
        changed = {name: self.live[name] for name in self.mutates if name in self.live}
        return self.problem.outputs(result, self._destinations, changed)

    def _warn_of_form(self, result: Any) -> None:
        """Warn of outputs whose form is not the Definition's. With no answer to go by, that is no failure."""
        try:
            self.problem.hold_to_form(got := self._outputs(result))
            if any(map(tensors.has_nan, structure.tensors_of(got))):
                raise WrongAnswerError("it has NaN in it")
        except WrongAnswerError as error:
            self.blind_spots.append(f"the output is doubtful: {error}.")

    def _poison(self, result: Any) -> None:
        for tensor in structure.tensors_of(result):
            if not any(tensors.shares_memory(tensor, live) for live in tensors.tensors_in(self.live).values()):
                tensors.poison(tensor)

    def _answer(self, values: Values) -> Answer:
        assert self.reference is not None
        answer = self.reference.answer(values, self.scalars(self.reference.caller))
        self.wait()
        return answer

    def _allocate_destinations(self) -> None:
        for name in self.problem.output_names:
            if name in self.caller.takes and name not in self.live:
                self.live[name] = self.problem.destination(name, self.device)

    def _run_factory(self) -> None:
        name, factory = self.implementation.name, self.caller
        made = self.call()
        if not callable(made):
            problem = f"{name} is a factory, so it must return the function to measure, not a {type(made).__name__}."
            raise EnergybenchError(f"{problem} Return one, or remove factory=True.")
        self.wait()
        self.prepared_with = [name for name in factory.takes if name in self.live]
        for prepared, tensor in tensors.tensors_in(self.originals).items():
            if not tensors.identical(tensor, self.live[prepared]):  # repacked where it lay, so the factory keeps it
                self.live[prepared] = tensors.copy_of(tensor)
        rest = [name for name in self.problem.input_names if name not in factory.takes]
        others = [*self._others, *factory.takes]
        caller = calling.by_name(made, f"what {name} returns", rest, self.problem.output_names, others)
        self.caller = calling.Caller(made, caller.positional, caller.keywords, {**factory.defaults, **caller.defaults})
        self._allocate_destinations()

    @contextlib.contextmanager
    def _blamed(self, when: str, hint: str = "") -> Iterator[None]:
        try:
            yield
        except WrongAnswerError as error:
            problem = f"{self.implementation.name} is wrong {when}: {error}. {hint}".rstrip()
            raise WrongAnswerError(problem, self.problem.entry) from None
