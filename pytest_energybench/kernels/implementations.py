"""What runs on a workload: its reference, the declared functions and the Solutions. And which had no workload."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pytest_energybench.errors import InputError, first_names
from pytest_energybench.items import Declared, PassedOver
from pytest_energybench.kernels import declare
from pytest_energybench.kernels.building import sources
from pytest_energybench.kernels.declare import Declaration
from pytest_energybench.kernels.formats.cases import Case, Workload, id_safe
from pytest_energybench.kernels.formats.catalog import Catalog, equally_near
from pytest_energybench.kernels.formats.python_definition import workload_of
from pytest_energybench.kernels.formats.solution import Solution
from pytest_energybench.results.record import REFERENCE

_MISSPELT_LIKENESS = 0.85


@dataclasses.dataclass(frozen=True)
class ImplementationSpec:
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
    spec: ImplementationSpec
    searches: bool = False
    """It looks for a failing shape, and takes only scalars and tolerances from the entry."""


class CollectedFile(NamedTuple):
    """The file that is being collected."""

    path: Path
    is_named: bool
    declared: Declared
    warn: Callable[[str], None]

    def written(self) -> dict[str, declare.PythonDefinition]:
        """The Definitions in Python that it sees, by name."""
        found = (
            vars(function)[declare.DEFINITION_ATTRIBUTE]
            for function in self.declared(declare.DEFINITION_ATTRIBUTE).values()
        )
        return {one.keys["name"]: one for one in found}

    def written_workload(self, name: str) -> Workload | None:
        return workload_of(found) if (found := self.written().get(name)) else None


class Implementations:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._solutions_seen: dict[Path, Solution] = {}
        self._solutions_used: set[Path] = set()
        self._definitions_used: set[Path] = set()
        self._functions_used: dict[str, set[str]] = {}
        """For each workload that has items, the names of the declared functions that run on it."""

    def of(self, source: CollectedFile, workload: Workload) -> list[ImplementationSpec]:
        functions = source.declared(declare.ATTRIBUTE)
        found = [ImplementationSpec(REFERENCE)] if workload.has_reference else []
        found += declared_for(workload, functions)
        for name, function in functions.items():
            if not declare.declarations_for(function, workload.name):
                self._warn_if_misspelt(source, name, declare.workloads_of(function), [workload.name])
        file = None if workload.reference else workload.definition_path
        self._definitions_used.update(filter(None, [file]))
        running = (name for name, function in functions.items() if declare.declarations_for(function, workload.name))
        self._functions_used.setdefault(workload.name, set()).update(running)
        for name, paths in self._catalog.find_solutions(workload.name, file, source.path).items():
            self._solutions_used.update(paths)
            found.append(self._solution(name, paths))
        return _named_apart(found, workload) or [
            ImplementationSpec(REFERENCE, skip_reason=self._why_nothing_runs(source, workload))
        ]

    def note_solution(self, source: CollectedFile) -> Solution:
        """Validate a Solution's file, which has no tests. A Solution's items are those of the datasets."""
        solution = self._catalog.solution(source.path)
        self._warn_if_misspelt(source, solution.name, [solution.workload_name], self._definition_names(source))
        if not source.is_named:
            self._solutions_seen[source.path] = solution
        return solution

    def passed_over(self, declared: Mapping[str, Callable[..., object]]) -> Iterator[PassedOver]:
        """The Solutions and declared functions that were seen, and that no test runs."""
        idle = []
        for path, solution in self._solutions_seen.items():
            workload = solution.workload_name
            if path in self._solutions_used:
                continue
            if self._is_beside_a_copy(path, workload):
                problem = (
                    f"{path}: the Solution {solution.name} runs on no dataset, though {workload} has one. A nearer "
                    "copy of the Definition or of the Solution hides one from the other. Remove that copy, give it "
                    "workloads of its own, or leave the folder out with --ignore."
                )
                yield PassedOver(problem, path)
            else:
                idle.append(f"{solution.name} ({workload})")
        if idle:
            yield PassedOver(f"no dataset was collected for the Solutions {first_names(idle)}.")
        for name, function in declared.items():
            fitting = [one for one in self._functions_used if declare.declarations_for(function, one)]
            if fitting and not any(name in self._functions_used[one] for one in fitting):
                yield PassedOver(
                    f"@kernel {name} runs on no dataset of {fitting[0]}, as its conftest.py is in no folder above one."
                )

    def _is_beside_a_copy(self, solution_path: Path, workload: str) -> bool:
        """Whether the Solution's Definition equals one that has items. Another problem may share only its name."""
        with contextlib.suppress(InputError):
            if path := self._catalog.find_definition(workload, solution_path):
                return self._catalog.definition(path) in map(self._catalog.definition, self._definitions_used)
        return False

    def _solution(self, name: str, paths: list[Path]) -> ImplementationSpec:
        if len(paths) > 1:
            return ImplementationSpec(id_safe(name), problem=equally_near("Solution", name, paths))
        try:
            solution = self._catalog.solution(paths[0])
        except InputError as error:
            return ImplementationSpec(id_safe(name), problem=str(error))
        return ImplementationSpec(id_safe(solution.name), solution=solution, skip_reason=sources.why_skipped(solution))

    def _warn_if_misspelt(self, source: CollectedFile, who: str, named: Sequence[str], meant: Sequence[str]) -> None:
        """Warn of a workload's name that looks like a slip.

        An implementation of a workload that does not exist would otherwise never run, and nobody would know.
        """
        for name in named:
            if (near := _nearly(name, meant)) and name not in self._definition_names(source):
                source.warn(f"{who} is for the workload {name!r}, which has no Definition. Did you mean {near!r}?")

    def _why_nothing_runs(self, source: CollectedFile, workload: Workload) -> str:
        lack = "its Definition has no reference" if workload.definition else "no Definition has that name"
        names = [] if workload.definition else self._definition_names(source)
        hint = f"Did you mean {near!r}?" if (near := _nearly(workload.name, names)) else ""
        return (
            f"nothing to run for {workload.name}: {lack}, and there is no Solution and no "
            f'@kernel("{workload.name}") function. {hint}'.rstrip()
        )

    def _definition_names(self, source: CollectedFile) -> list[str]:
        return [*source.written(), *self._catalog.definition_names(source.path)]


def declared_for(workload: Workload, functions: Mapping[str, Callable[..., object]]) -> list[ImplementationSpec]:
    """Each function in each of its modes, after the reference in those modes that have a backward pass."""
    found: list[ImplementationSpec] = []
    references: dict[str, ImplementationSpec] = {}
    for name, function in functions.items():
        declarations = declare.declarations_for(function, workload.name)
        for one in declarations:
            has_backward = one.mode != "forward"
            found.append(
                ImplementationSpec(f"{name}_{one.mode}" if has_backward and declarations[1:] else name, function, one)
            )
            if has_backward and workload.has_reference:
                alike = Declaration(mode=one.mode, wrt=one.wrt)
                references.setdefault(one.mode, ImplementationSpec(f"{REFERENCE}_{one.mode}", declaration=alike))
    return [*references.values(), *found]


def _named_apart(specs: Sequence[ImplementationSpec], workload: Workload) -> list[ImplementationSpec]:
    """The specs, with an error in place of those that share a name or take the reference's."""
    by_name: dict[str, ImplementationSpec] = {}
    for spec in specs:
        name = spec.name
        is_reserved = name == REFERENCE and spec != ImplementationSpec(REFERENCE)
        if is_reserved or name in by_name:
            problem = f"{name!r} is the name of two implementations of {workload.name}, or is reserved."
            spec = ImplementationSpec(
                name + ("_" if is_reserved else ""), problem=f"{problem} Rename the function or the Solution."
            )
        by_name[spec.name] = spec
    return list(by_name.values())


def _nearly(name: str, known: Sequence[str]) -> str | None:
    """The name that this one looks like a slip for. Globs, and names that differ in a size, are meant as they are."""

    def folded(text: str) -> str:
        return unicodedata.normalize("NFKC", text).casefold()

    alike = {folded(each): each for each in known if re.findall(r"\d+|[*?]", each) == re.findall(r"\d+|[*?]", name)}
    return next(
        (alike[near] for near in difflib.get_close_matches(folded(name), alike, 1, cutoff=_MISSPELT_LIKENESS)), None
    )
