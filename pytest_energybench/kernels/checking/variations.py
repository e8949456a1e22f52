"""Checks on what new values leave as it is: ones and zeros, a module's weights, and the incoming gradients.

Nothing says which other values are valid for these. So a variation counts only if the reference takes it and its
answer moves, and a kernel is failed only for an error that is large beside that move.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from pytest_energybench.errors import first_names
from pytest_energybench.kernels import copies, perturbing, structure, tensors
from pytest_energybench.kernels.checking.checks import IF_CONSTANT, Checks
from pytest_energybench.kernels.checking.verify import Answer, WrongAnswerError
from pytest_energybench.kernels.tensors import Values
from pytest_energybench.system import device as devices

__tracebackhide__ = True

_SIZES = (0.25, 16.0, 1024.0)  # tried in turn, until one shows in the reference's answer
_GRADIENT_FACTORS = (-16.0, -1024.0)
_GROSS_SHARE = 0.1  # of the move. A smaller error may come from the conditioning of values that nobody chose.
_TRIED_ALONE = 8  # more neutral inputs than this are varied together
_HUGE = 1e30  # stands for a move to or from infinity

Tied = Sequence[str]
"""The names of inputs that must stay equal. Most are one name."""
New = Mapping[str, torch.Tensor]


class _Trial(NamedTuple):
    """One variation that the reference has shown to be valid."""

    error: WrongAnswerError | None
    is_refused: bool = False
    """Whether the kernel raised an error for it, which misleads nobody."""


class Variations:
    def __init__(self, checks: Checks) -> None:
        """Its harness must have the reference's answer."""
        self._checks, self._harness = checks, checks.harness
        self._problem, self._originals = checks.harness.problem, checks.harness.originals
        assert checks.harness.expected is not None
        self._usual = _tensors_of(checks.harness.expected)

    def check_incoming_gradients(self) -> None:
        for name in self._problem.incoming_gradients:
            self._check_incoming_gradient(name)

    def check_inputs(self) -> None:
        problem, fixed = self._problem, self._harness.declared_constants
        weights = [tied for tied in problem.weights if fixed.isdisjoint(tied)]
        fixed = {*fixed, *problem.held_names, *problem.incoming_gradients}
        passed = [[name] for name in tensors.tensors_in(self._originals) if name not in fixed]
        neutral = [tied for tied in (*passed, *weights) if perturbing.is_neutral(self._originals[tied[0]])]
        for some in [neutral] if len(neutral) > _TRIED_ALONE else [[tied] for tied in neutral]:
            for tied, error in self._gotten_wrong(some, self._at_each_size):
                self._judge_neutral(tied, error)
        real = [tied for tied in weights if tied not in neutral and perturbing.has_fractions(self._originals[tied[0]])]
        for tied, error in self._gotten_wrong(real, lambda some: [self._rescaled(some, "weights")]):
            self._judge_weight(tied, error)

    def _check_incoming_gradient(self, name: str) -> None:
        """Try it at another scale, as loss scaling gives, and with the strides that the next operator may give it."""
        gradient = self._originals[name]
        scaled = ({name: (gradient * factor).to(gradient.dtype)} for factor in _GRADIENT_FACTORS)
        if gradient.element_size() > 1 and (trial := self._first_valid(scaled)) and trial.error:
            self._fail(trial.error, f"for another scale of the {name}")
        for what, strided in _strided(gradient):
            values = {**self._originals, name: tensors.copy_of(strided, gradient.stride())}
            if isinstance(expected := self._harness.answer_or_refusal(values), str):
                continue
            sizes = {output: tensors.norm(tensor) for output, tensor in self._usual.items()}
            trial = self._trial(values, expected, sizes, {name: strided})
            if trial.error:
                self._fail(trial.error, f"when the {name} is {what}", "Call .contiguous() on it, or pass its strides.")
            if trial.is_refused:
                self._harness.notes.append(f"its backward pass raises an error when the {name} is {what}.")

    def _gotten_wrong(
        self, some: Sequence[Tied], variations: Callable[[Sequence[Tied]], Iterable[New]]
    ) -> Iterator[tuple[Tied, WrongAnswerError]]:
        """Vary these together, and if the kernel is wrong, halve them until each one at fault stands alone."""
        trial = self._first_valid(variations(some)) if some else None
        if not (trial and trial.error):
            return
        if len(some) == 1:
            yield some[0], trial.error
            return
        for half in (some[: len(some) // 2], some[len(some) // 2 :]):
            yield from self._gotten_wrong(half, variations)

    def _judge_neutral(self, tied: Tied, error: WrongAnswerError) -> None:
        some, neutral = [tied], self._originals[tied[0]]
        # Zeros are at the edge of two domains: a variance is never below them, and a decay's logarithm never above.
        if tensors.is_zero(neutral) and _is_right(self._first_valid(self._graded(some, -size) for size in _SIZES)):
            return
        is_ignored = self._ignores(*(self._graded(some, _SIZES[0], salt) for salt in ("one", "another")))
        if is_ignored and tensors.is_real(neutral):  # or it tells only two values apart, as in a mask
            paddings = (1, torch.finfo(neutral.dtype).min) if tensors.is_zero(neutral) else (0,)
            masks = [*(perturbing.padded(neutral, padding) for padding in paddings), neutral.detach().roll(1)]
            if any(_is_right(self._first_valid([dict.fromkeys(tied, mask)])) for mask in masks):
                return
        self._fail_unless_packed(error, tied, is_ignored)

    def _judge_weight(self, tied: Tied, error: WrongAnswerError) -> None:
        """A kernel may have packed such a weight. The first check would have shown if it did not use it at all."""
        if not self._ignores(self._rescaled([tied], "one"), self._rescaled([tied], "another")):
            if not any(self._problem.unshared_weights()):
                self._fail_unless_packed(error, tied, is_ignored=False)
        elif any(self._does_no_more_than(tied, level) for level in (0, 1)):
            self._fail_unless_packed(error, tied, is_ignored=True)

    def _does_no_more_than(self, tied: Tied, level: float) -> bool:
        """Whether the reference's answer is the same with that level in each element."""
        level_values = dict.fromkeys(tied, torch.full_like(self._originals[tied[0]], level))
        answer = self._harness.answer_or_refusal(values := copies.with_values(self._originals, level_values))
        return not isinstance(answer, str) and self._is_comparable(answer) and not self._has_moved(answer, values)

    def _fail_unless_packed(self, error: WrongAnswerError, tied: Tied, is_ignored: bool) -> None:
        names, problem = first_names(list(tied)), self._problem
        packed = problem.unshared_weights()[0] if is_ignored and tied in problem.weights else []
        if packed or (is_ignored and tied[0] in problem.may_be_packed):
            source = first_names(packed) if packed else "a packed form of it"
            self._harness.unchecked.append(
                f"it ignores other values of {names}, whose own could hide a mistake. It may be reading {source} "
                "instead. Give it random values before it is packed, or name it in `constants`."
            )
        else:
            self._fail(error, f"for other values of {names}", IF_CONSTANT)

    def _fail(self, error: WrongAnswerError, when: str, hint: str = "") -> None:
        with self._checks.blamed(when, hint):
            raise error

    def _at_each_size(self, some: Sequence[Tied]) -> Iterator[New]:
        return (self._graded(some, size) for size in (None, *_SIZES, *(-size for size in _SIZES)))

    def _graded(self, some: Sequence[Tied], size: float | None, salt: str = "") -> New:
        new: dict[str, torch.Tensor] = {}
        for tied in some:
            neutral = self._originals[tied[0]]
            if neutral.dtype == torch.bool or tensors.has_wide_integers(neutral):
                varied = perturbing.padded(neutral, tensors.is_zero(neutral))
            else:
                own_size = _SIZES[0] if size is None and tensors.is_zero(neutral) else size
                varied = perturbing.graded(neutral, perturbing.seed_of(tied[0], salt), own_size)
            new |= dict.fromkeys(tied, varied)
        return new

    def _rescaled(self, some: Sequence[Tied], salt: str) -> New:
        new = perturbing.perturbed({tied[0]: self._originals[tied[0]] for tied in some}, salt)
        return {name: new[tied[0]] for tied in some for name in tied}

    def _first_valid(self, variations: Iterable[New]) -> _Trial | None:
        """Try the kernel on the first of these that the reference takes, and that moves its answer."""
        for new in variations:
            values = copies.with_values(self._originals, new)
            if not self._problem.allows(values) or isinstance(expected := self._harness.answer_or_refusal(values), str):
                continue
            if self._is_comparable(expected) and self._has_moved(expected, values):
                now = _tensors_of(expected)
                moves = {name: tensors.distance(one, now[name]) for name, one in self._usual.items()}
                return self._trial(values, expected, moves, self._buffers_for(new))
        return None

    def _is_comparable(self, answer: Answer) -> bool:
        """Whether it has the usual answer's form, and has not overflowed."""
        now = _tensors_of(answer)
        return now.keys() == self._usual.keys() and all(
            math.isfinite(tensors.distance(usual, now[name])) or _is_masked(usual, now[name])
            for name, usual in self._usual.items()
        )

    def _has_moved(self, answer: Answer, values: Values) -> bool:
        """Whether a kernel that went on giving the usual answer would fail."""
        assert self._harness.expected is not None
        return not self._checks.would_pass(self._harness.expected, answer, values)

    def _trial(self, values: Values, expected: Answer, sizes: Mapping[str, float], buffers: New) -> _Trial:
        """Call the kernel on these buffers. `sizes` are what each output's error is held against."""
        harness = self._harness
        with harness.in_place_of_its_own(buffers):
            try:
                result = self._call(buffers)
            except Exception as error:
                if devices.is_fatal(error):
                    raise
                return _Trial(None, is_refused=True)
            try:
                self._checks.judge(result, values, expected)
            except WrongAnswerError as error:
                return _Trial(error if self._is_gross(result, expected, sizes) else None)
        return _Trial(None)

    def _is_gross(self, result: Any, expected: Answer, sizes: Mapping[str, float]) -> bool:
        harness = self._harness
        changed = {name: harness.live[name] for name in expected.changed_inputs}
        got = _tensors_of(Answer(harness.outputs(result), changed))
        return any(
            tensors.distance(got[name].to(want), want) >= _GROSS_SHARE * min(sizes[name], _HUGE) > 0
            for name, want in _tensors_of(expected).items()
        )

    def _ignores(self, one: New, other: New) -> bool:
        """Whether the kernel's outputs are the same for both, though they differ."""
        harness, outputs = self._harness, []
        for new in (one, other):
            with harness.in_place_of_its_own(buffers := self._buffers_for(new)):
                try:
                    written = harness.written_by(lambda: self._call(buffers))
                except Exception as error:
                    if devices.is_fatal(error):
                        raise
                    return False
                varied = set(map(tensors.address, buffers.values()))
                outputs.append([tensors.copy_of(each) for each in written if tensors.address(each) not in varied])
        return tensors.agree(*outputs)

    def _buffers_for(self, new: New) -> New:
        """New tensors, so that nothing which a kernel has cached by their addresses is in the way."""
        values = copies.with_values(self._originals, new)
        return {name: one for name, one in tensors.tensors_in(values).items() if one is not self._originals[name]}

    def _call(self, buffers: New) -> Any:
        harness = self._harness
        return harness.call_afresh() if any(name in buffers for name in harness.prepared_with) else harness.call()


def _is_right(trial: _Trial | None) -> bool:
    return trial is not None and not (trial.error or trial.is_refused)


def _is_masked(usual: torch.Tensor, now: torch.Tensor) -> bool:
    """Whether its only new infinities are negative, as a mask's are. An overflow gives positive ones too."""
    is_alike = (usual.shape, usual.dtype) == (now.shape, now.dtype) and tensors.is_real(now)
    return is_alike and not any(bool(piece.double().isposinf().any()) for piece in tensors.pieces(now))


def _tensors_of(answer: Answer) -> dict[str, torch.Tensor]:
    named = answer.outputs | {f"the input {name}": one for name, one in answer.changed_inputs.items()}
    return {name: structure.memory_of(torch.as_tensor(one)) for name, one in named.items()}


def _strided(gradient: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """It in other layouts. Each has a dense tensor's room and more, so that a kernel which ignores them reads NaN."""
    if gradient.numel() < 2:
        return
    *rows, width = gradient.shape
    wide = torch.empty((*rows, 2 * width), device="meta").stride()
    transposed = torch.empty(gradient.shape[::-1], device="meta").stride()[::-1]
    layouts = {
        "a slice of a wider one, as torch.cat gives": wide,
        "transposed": transposed,
        "one value, expanded, as sum() gives": (0,) * gradient.dim(),
    }
    for what, strides in layouts.items():
        if strides != gradient.stride():
            tensors.poison(memory := gradient.new_empty(2 * gradient.numel()))
            tensors.overwrite(strided := memory.as_strided(gradient.shape, strides), gradient)
            yield what, strided
