"""The checks of one implementation, before and after it is measured."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_energybench.errors import first_names
from pytest_energybench.kernels import copies, deferred, structure, tensors
from pytest_energybench.kernels.checking import verify
from pytest_energybench.kernels.checking.harness import Harness
from pytest_energybench.kernels.checking.verify import Answer, FaultyReferenceError, WrongAnswerError
from pytest_energybench.kernels.tensors import Values
from pytest_energybench.system import device as devices

__tracebackhide__ = True  # an error in a kernel is shown from the kernel on

_STALE = "Does it keep an answer from an earlier call?"
IF_CONSTANT = "If an input must keep its values, name it in `constants`."
# Every attempt must show it, so that a busy machine fails no honest kernel.
_MEMO_ATTEMPTS, _MEMO_SLOWDOWN, _MEMO_LEAST_GAP_S = 8, 3, 2e-4


class Checks:
    def __init__(self, harness: Harness) -> None:
        self.harness = harness
        self._verifier = verify.Verifier(harness.problem, harness.tolerance, harness.answer)
        self._has_tried_other_inputs = self._has_only_its_own_values = False

    def first_call(self) -> None:
        harness = self.harness
        self.one_call(harness.first_call, "on its first call")
        if not (harness.is_checked or harness.is_reference):
            harness.unchecked.append(f"correctness was not checked: {harness.problem.why_unchecked}.")

    def try_zeros(self) -> None:
        """Warn if a kernel that only writes zeros would pass."""
        if expected := self.harness.expected:
            self._try_cheap_answer(expected.zeroed(), "zeros")

    def one_call(self, call: Callable[[], Any], when: str, hint: str = "") -> None:
        """Check one call on the problem's own values."""
        self.harness.reset()
        result = call()
        with self.blamed(when, hint):
            self.judge(result, self.harness.originals, self.harness.expected)

    def again(self, call: Callable[[], Any]) -> None:
        """Check a further call. The last call's outputs were overwritten, so handing them back fails."""
        self.one_call(call, "when it is called again", _STALE)

    def measured(self, result: Any) -> None:
        """Check the output of the last measured call.

        Inputs that are changed in place have moved on, so there is no answer.
        """
        with self.blamed("in its last measured call"):
            if not self.harness.mutates:
                self.judge(result, self.harness.originals, self.harness.expected)

    def new_values(self, when: str) -> None:
        """Check a call on new values at the same addresses."""
        harness = self.harness
        if not harness.is_checked:
            return
        values = harness.new_values(when)
        try:
            expected = self._on_values(values, when)
        except WrongAnswerError:
            if not (packed := self._packed_inputs(values, when)):
                raise
            harness.constants |= set(packed)
            names = first_names(packed)
            harness.notes.append(f"it does not follow new values of {names}, and is taken to read a packed form.")
            expected = self._on_values(values := harness.new_values(when), when)
        if expected and not self._has_tried_other_inputs:
            self._has_tried_other_inputs = True
            if self._changed_in(values):
                self._try_cheap_answer(expected, "the answer for other inputs")

    def not_memoised(self) -> None:
        """Check that unseen values take no longer than seen ones.

        A cache keyed on the values is always right, and shows only in the time that unseen values take.
        """
        harness = self.harness
        if not harness.is_checked or self._has_only_its_own_values:
            return
        for attempt in range(_MEMO_ATTEMPTS):
            values = harness.new_values(f"to be timed, {attempt}")
            _, unseen_s, seen_s = (self._seconds(each) for each in (harness.originals, values, values))
            if unseen_s < max(_MEMO_SLOWDOWN * seen_s, seen_s + _MEMO_LEAST_GAP_S):
                return
        with self.blamed("to measure", _STALE):
            raise WrongAnswerError(f"it takes {unseen_s / seen_s:.0f} times as long on values that it has not seen")

    def replay(self, replay: Callable[[], Any]) -> None:
        """Check a graph's output on the problem's own values."""
        harness = self.harness
        self._poison(replay(), harness.originals)
        if harness.is_checked and not harness.is_reference:
            self.one_call(replay, "when it is replayed")
            return
        harness.reset()
        if any(map(tensors.is_poison, structure.tensors_of([replay(), harness.destinations]))):
            raise WrongAnswerError("a replay leaves its output unwritten")

    def judge(self, result: Any, values: Values, expected: Answer | None) -> None:
        """Raise WrongAnswerError unless this is the right result for these values. It is then overwritten."""
        harness = self.harness
        harness.wait()
        if not harness.reads_results and deferred.is_deferred(result):
            raise WrongAnswerError("it defers work into its result, which its first call did not")
        self._note_changed_inputs(values)
        if not harness.is_checked:
            self._warn_of_form(result)
            return
        got = harness.outputs(result)
        if harness.declared.check:
            harness.problem.hold_to_form(got)
            returned, known = harness.problem.as_returned(got, result), {**harness.scalars(harness.caller), **values}
            verify.run_check(harness.declared.check, got, returned, expected and expected.returned, known)
        elif expected:
            try:
                self._compare(Answer(got, harness.live), expected, values)
            except WrongAnswerError:
                if not self._matches_with_tf32(got, values):
                    self._blame_a_random_reference(expected, values)
                    raise
        self._poison(got, values)

    def would_pass(self, other: Answer, expected: Answer, values: Values) -> bool:
        """Whether a kernel that gave the other answer for these values would pass."""
        with contextlib.suppress(WrongAnswerError):
            self._compare(other, expected, values)
            return True
        return False

    def forget_probes(self) -> None:
        """Free the reference's answers for nudged values, which are as large as the outputs."""
        self._verifier.forget_probes()

    @contextlib.contextmanager
    def blamed(self, when: str, hint: str = "") -> Iterator[None]:
        try:
            yield
        except WrongAnswerError as error:
            problem = f"{self.harness.implementation.name} is wrong {when}: {error}. {hint}".rstrip()
            raise WrongAnswerError(problem, self.harness.problem.entry) from None

    def _on_values(self, values: Values, when: str) -> Answer | None:
        """Check a call on these values, and return the reference's answer if it has one.

        The implementation goes first, so that it cannot inherit memory that holds that answer.
        """
        harness = self.harness
        harness.reset(values)
        try:
            result = harness.call()
            expected = harness.answer(values) if harness.reference else None
        except Exception as error:
            may_be_refused = harness.reference and not devices.is_fatal(error)
            if not (may_be_refused and isinstance(refusal := harness.answer_or_refusal(values), str)):
                raise
            harness.unchecked.append(f"it was not checked on new values: the reference {refusal}.")
            harness.constants, self._has_only_its_own_values = set(harness.originals), True
            return None
        with self.blamed(f"on new input values {when}", f"{_STALE} {IF_CONSTANT}"):
            if harness.buffers.keys() & harness.originals.keys():
                self.judge(result, values, expected)
            elif expected and harness.expected:
                self._judge_closure(result, values, expected, harness.expected)
        return expected

    def _changed_in(self, values: Values) -> list[str]:
        originals = self.harness.originals
        return [name for name, one in tensors.tensors_in(values).items() if not tensors.identical(one, originals[name])]

    def _packed_inputs(self, values: Values, when: str) -> list[str]:
        """The inputs that may have been packed and whose new values it gets wrong, if it gets another's right."""
        harness, packed = self.harness, []
        varied = self._changed_in(values)
        for name in (name for name in varied if name in harness.problem.may_be_packed):
            try:
                self._on_values(copies.with_values(harness.originals, {name: values[name]}), when)
            except WrongAnswerError:
                packed.append(name)
        return packed if len(packed) < len(varied) else []

    def _seconds(self, values: Values) -> float:
        self.harness.reset(values)
        return self.harness.duration_s(self.harness.bound())

    def _note_changed_inputs(self, values: Values) -> None:
        harness, known = self.harness, set(self.harness.mutates)
        for name, tensor in tensors.tensors_in(values).items():
            if name in known or tensors.identical(tensor, harness.live[name]):
                continue
            if name not in harness.problem.may_change and not self._changed_through(known, name, values):
                raise WrongAnswerError(f"it changed its input {name!r}. If that is meant, declare mutates=[{name!r}]")
            harness.changing.append(name)

    def _changed_through(self, others: set[str], name: str, values: Values) -> bool:
        """Whether this input changed only where it shares memory with those others."""
        live = self.harness.live
        written = {one: live[one] for one in tensors.tensors_in(values) if one in others}
        return tensors.identical(copies.with_values(values, written)[name], live[name])

    def _blame_a_random_reference(self, expected: Answer, values: Values) -> None:
        try:
            self._verifier.judge(self.harness.answer(values).outputs, expected.outputs, values)
        except WrongAnswerError:
            raise FaultyReferenceError(
                self.harness.problem,
                "it gives another answer each time for the same inputs, so no kernel can match it. Remove its "
                "randomness, such as dropout in training mode, pass any state that it keeps as an argument, or judge "
                "the output with check=...",
            ) from None

    def _try_cheap_answer(self, cheap: Answer, what: str) -> None:
        harness = self.harness
        if harness.expected and not harness.declared.check:
            harness.blind_spots += self._verifier.blind_spots(cheap, what, harness.expected, harness.originals)

    def _compare(self, got: Answer, expected: Answer, values: Values) -> None:
        self._verifier.judge(got.outputs, expected.outputs, values)
        self._verifier.judge(got.changed_inputs, expected.changed_inputs, values, changed_inputs=True)

    def _matches_with_tf32(self, got: Values, values: Values) -> bool:
        """Whether the outputs match the reference when that may use TF32.

        A kernel that calls torch's own float32 convolution is as inexact as the reference is when torch runs it.
        """
        harness, reference = self.harness, self.harness.reference
        assert reference is not None
        has_float32 = any(one.dtype == torch.float32 for one in structure.tensors_of([values, got]))
        if harness.device.type != "cuda" or not has_float32:
            return False
        with contextlib.suppress(WrongAnswerError):
            inexact = reference.answer(values, harness.scalars(reference.caller), exact=False)
            self._compare(Answer(got, harness.live), inexact, values)
            return True
        return False

    def _judge_closure(self, result: Any, values: Values, new: Answer, old: Answer) -> None:
        """Check the output of a factory's callable on new values.

        The factory took every input and may have repacked some, so all that is sure is that the answer moves.
        """
        self.harness.wait()
        got = self.harness.outputs(result)
        for answer in (new, old):
            with contextlib.suppress(WrongAnswerError):
                self._verifier.judge(got, answer.outputs, values)
                break
        else:
            return
        if answer is old:
            raise WrongAnswerError("its output did not change. Let the callable that the factory returns take an input")

    def _warn_of_form(self, result: Any) -> None:
        """Warn of outputs whose form is not the Definition's. With no answer to go by, that is no failure."""
        try:
            self.harness.problem.hold_to_form(got := self.harness.outputs(result))
            if any(map(tensors.has_nan, structure.tensors_of(got))):
                raise WrongAnswerError("it has NaN in it")
        except WrongAnswerError as error:
            self.harness.blind_spots.append(f"the output is doubtful: {error}.")

    def _poison(self, result: Any, values: Values) -> None:
        """Overwrite the outputs, but for those that are inputs too."""
        inputs = set(map(tensors.address, structure.tensors_of([self.harness.live, self.harness.originals, values])))
        for tensor in structure.tensors_of(result):
            if tensors.address(tensor) not in inputs:
                tensors.poison(tensor)
