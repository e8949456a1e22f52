"""Searches for a shape that a kernel gets wrong, and shrinks it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import random
import re
from collections.abc import Callable

import hypothesis
from hypothesis.errors import NoSuchExample, Unsatisfiable

from pytest_energybench.errors import EnergybenchError, InputError, SkipError
from pytest_energybench.kernels import strategies
from pytest_energybench.kernels.checking.checks import Checks
from pytest_energybench.kernels.checking.harness import Harness
from pytest_energybench.kernels.checking.verify import WrongAnswerError
from pytest_energybench.kernels.formats.cases import Case, checked_case, is_valid, random_entry
from pytest_energybench.kernels.formats.definition import Definition
from pytest_energybench.kernels.formats.workloads import Entry, PlacedEntry
from pytest_energybench.kernels.gradients import differentiated
from pytest_energybench.kernels.inputs import offsets_total
from pytest_energybench.system import device as devices

SHAPES = 200
_SMALL_SIZES = 32
_INDICES = re.compile(r"index|indices|idx|indptr|offsets|table|positions?$|(^|_)ids$")
_SETTINGS = hypothesis.settings(
    max_examples=SHAPES, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)


def search(template: Case, make_harness: Callable[[Case], Harness]) -> int:
    """How many shapes it got right. Raises WrongAnswerError with the smallest that it did not."""
    if (definition := template.workload.definition) is None:
        raise SkipError(f"a search needs a Definition named {template.workload.name!r}.")
    _check_drawable(definition)
    attempts = _Attempts(template, definition, make_harness)
    try:
        found = hypothesis.find(
            strategies.axes(definition), attempts.fails, settings=_SETTINGS, random=random.Random(0)
        )
    except (NoSuchExample, Unsatisfiable):
        if not attempts.passed:
            raise SkipError(f"no valid inputs could be drawn for {definition.name}. {attempts.refusal}") from None
        return attempts.passed
    if not attempts.context_is_lost:
        found = _smallest(found, definition, attempts.fails)
    raise WrongAnswerError(
        f"{attempts.failure(found)}\nThe smallest such shape found, as an entry to paste into a dataset:\n"
        f"{_as_json(random_entry(definition, found, template.entry), attempts.drawn_scalars)}"
    )


@dataclasses.dataclass
class _Attempts:
    template: Case
    definition: Definition
    make_harness: Callable[[Case], Harness]
    passed: int = 0
    refusal: str = "No axes meet its constraints."
    context_is_lost: bool = False
    drawn_scalars: set[str] = dataclasses.field(default_factory=set)
    failures: dict[tuple[int, ...], str | None] = dataclasses.field(default_factory=dict)

    def fails(self, axes: dict[str, int]) -> bool:
        return self.failure(axes) is not None

    def failure(self, axes: dict[str, int]) -> str | None:
        """What is wrong at this shape, if anything.

        Each shape runs once: Hypothesis repeats itself, and needs the same verdict each time.
        """
        key = tuple(axes.values())
        if key not in self.failures:
            self.failures[key] = None if self.context_is_lost else self._attempt(axes)
        return self.failures[key]

    def _attempt(self, axes: dict[str, int]) -> str | None:
        template = self.template
        listed = PlacedEntry(
            random_entry(self.definition, axes, template.entry), template.workload.name, template.listed.path
        )
        try:
            harness = self.make_harness(checked_case(listed, template.workload))
        except (InputError, SkipError) as error:
            self.refusal = str(error)
            return None
        with contextlib.closing(harness):
            verdict = self._verdict(harness)
            self.drawn_scalars.update(harness.problem.drawn_scalars)
            return verdict

    def _verdict(self, harness: Harness) -> str | None:
        if not harness.is_checked:
            raise SkipError(f"a search needs a reference or a check, and {self.definition.name} has neither.")
        try:
            harness.expect()
        except InputError:
            raise
        except Exception as error:  # a shape that the reference refuses is outside the Definition
            self.refusal = f"The reference says: {error}"
            return None
        try:
            harness.prepare()
            Checks(harness).first_call()
            if harness.declared.mode != "forward":
                with contextlib.closing(differentiated(harness)[0]) as backward:
                    backward.prepare()
                    Checks(backward).first_call()
        except WrongAnswerError as error:
            return error.problem
        except EnergybenchError:
            raise
        except Exception as error:
            self.context_is_lost = devices.context_error() is not None
            return f"{harness.implementation.name} raised {type(error).__name__}: {error}"
        self.passed += 1
        return None


def _smallest(axes: dict[str, int], definition: Definition, fails: Callable[[dict[str, int]], bool]) -> dict[str, int]:
    """Find the smallest shape that fails.

    Hypothesis shrinks the numbers that it drew, which need not give the least size.
    """
    for name in axes:
        size = axes[name]
        near_powers = {(1 << bits) + step for bits in range(size.bit_length()) for step in (0, 1)}
        smaller = ({**axes, name: each} for each in sorted({*range(1, _SMALL_SIZES), *near_powers}) if each < size)
        axes = next((each for each in smaller if is_valid(definition, each) and fails(each)), axes)
    return axes


def _check_drawable(definition: Definition) -> None:
    """Raise if the inputs cannot be drawn at random. A random index is out of range, and on a GPU that ends the run."""
    for name, spec in definition.inputs.items():
        is_index = spec.shape and spec.dtype in ("int32", "int64") and _INDICES.search(name)
        if is_index and not definition.custom_inputs_entrypoint and not offsets_total(definition, name):
            raise SkipError(
                f"valid values cannot be drawn for {name!r}, which seems to hold indices. "
                f"Give {definition.name} a `custom_inputs_entrypoint` that makes them."
            )


def _as_json(entry: Entry, drawn_scalars: set[str]) -> str:
    data = entry.model_dump(exclude_defaults=True)
    data["inputs"] = {name: {"type": given.pop("format"), **given} for name, given in data["inputs"].items()}
    data["inputs"] |= {name: {"type": "random"} for name in sorted(drawn_scalars)}
    return json.dumps(data)
