"""What one kernel item does."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from pytest_energybench.kernels.declare import Declaration
from pytest_energybench.kernels.formats.cases import Case
from pytest_energybench.kernels.formats.solution import Solution


@dataclasses.dataclass(frozen=True)
class Contender:
    """One implementation of a workload: a declared function, a Solution, or with neither, the reference."""

    name: str
    function: Callable[..., Any] | None = None
    declaration: Declaration = Declaration()  # noqa: RUF009 (it is frozen)
    solution: Solution | None = None
    skip_reason: str | None = None
    problem: str | None = None
    """Why its items are errors, such as a fault in its file."""

    @property
    def is_reference(self) -> bool:
        return not (self.function or self.solution or self.problem)

    @property
    def stands_for_none(self) -> bool:
        """Whether it is there only to say that the workload has no implementation."""
        return self.is_reference and self.skip_reason is not None


class Job(NamedTuple):
    case: Case
    contender: Contender
    searches: bool = False
    """It looks for a failing shape, and takes only scalars and tolerances from the entry."""
