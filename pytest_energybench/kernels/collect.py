"""From a kernel file to its tests: a function for each implementation, parametrised over the entries."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_energybench.errors import EnergybenchError, InputError, suggestion
from pytest_energybench.items import DataFile, Declared, FunctionSpec, ItemSpec, PassedOver, SkipError
from pytest_energybench.kernels import calling, declare
from pytest_energybench.kernels.building import solutions
from pytest_energybench.kernels.formats.cases import (
    Case,
    Workload,
    cases_of,
    checked_case,
    id_safe,
    random_entry,
    sweep_points,
)
from pytest_energybench.kernels.formats.catalog import Catalog, equally_near
from pytest_energybench.kernels.formats.locations import Locator
from pytest_energybench.kernels.formats.solution import Solution
from pytest_energybench.kernels.formats.workloads import Entry, Listed, read_dataset, read_lines
from pytest_energybench.kernels.job import Contender, Job
from pytest_energybench.kernels.options import KernelOptions
from pytest_energybench.results.record import REFERENCE

SEARCH = "search"
_MISSPELT_LIKENESS = 0.85
_NAMES_SHOWN = 5


class _Source(NamedTuple):
    """The file that is being collected."""

    path: Path
    is_named: bool
    declared: Declared
    warn: Callable[[str], None]


class Collector:
    def __init__(self, options: KernelOptions, catalog: Catalog, locator: Locator) -> None:
        self._options, self._catalog, self._locator = options, catalog, locator
        self._var_axes: set[str] = set()
        """Of the Definitions that were collected."""
        self._unswept_axes: dict[str, list[str]] = {}
        """For each Definition that the sweep touches, the var axes that it leaves out."""
        self._dataset_paths: dict[str, Path] = {}
        self._solutions_seen: dict[Path, Solution] = {}
        self._solutions_used: set[Path] = set()
        self._definitions_used: set[Path] = set()
        self._functions_used: dict[str, set[str]] = {}
        """For each workload that has items, the names of the declared functions that run on it."""

    def functions(self, file: DataFile, declared: Declared, warn: Callable[[str], None]) -> list[FunctionSpec[Job]]:
        source, seen = _Source(file.path, file.is_named, declared, warn), self._catalog.glimpse(file.path)
        if seen and seen.kind == "solution":
            self._validate_solution(source)
            return []
        if seen and seen.kind == "definition":
            return self._of_definition(source)
        return self._of_dataset(source, is_lines=bool(seen and seen.kind == "lines"))

    def passed_over(self, declared: Mapping[str, Callable[..., object]]) -> Iterator[PassedOver]:
        """The Solutions and declared functions that were seen, and that no test runs."""
        idle = []
        for path, solution in self._solutions_seen.items():
            workload = solution.definition or solution.workload or ""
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
            more = f" and {len(idle) - _NAMES_SHOWN} more" * (len(idle) > _NAMES_SHOWN)
            yield PassedOver(f"no dataset was collected for the Solutions {', '.join(idle[:_NAMES_SHOWN])}{more}.")
        for name, function in declared.items():
            fitting = [one for one in self._functions_used if declare.declaration_for(function, one)]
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

    def check_sweep(self) -> None:
        """Raise if the sweep fits none of the Definitions that were collected."""
        for name in self._options.sweep:
            if name not in self._var_axes:
                hint = suggestion(name, self._var_axes) if self._var_axes else "Name a Definition file, or its folder."
                raise EnergybenchError(
                    f"--energybench-sweep: no collected Definition has the var axis {name!r}. {hint}"
                )
        if self._unswept_axes and all(self._unswept_axes.values()) and not self._options.search:
            name, axes = min(self._unswept_axes.items(), key=lambda pair: len(pair[1]))
            raise EnergybenchError(
                f"--energybench-sweep: every var axis needs values. To run {name}, add {_sweep_flags(axes)}"
            )

    def _of_dataset(self, source: _Source, is_lines: bool) -> list[FunctionSpec[Job]]:
        path = source.path
        if not (entries := (read_lines if is_lines else read_dataset)(path)):
            raise SkipError(f"{path.name} has no entries.")
        if (dataset := entries[0].dataset) and (other := self._dataset_paths.setdefault(dataset.name, path)) != path:
            source.warn(
                f"the dataset's name {dataset.name!r} is also that of {other}, but should be unique. Rename one."
            )
        cases = cases_of(entries, self._catalog, self._locator, source.warn)
        return self._of_cases(source, cases, searched=cases)

    def _of_definition(self, source: _Source) -> list[FunctionSpec[Job]]:
        """The tests of a Definition's file. A Definition has items of its own only in a sweep or a search."""
        definition, options = self._catalog.definition(source.path), self._options
        if source.path.name == "definition.json" and source.path.with_name("workload.jsonl").exists():
            definition = definition.as_sol()
        workload = Workload(definition.name, definition, source.path)
        self._var_axes.update(definition.var_axes)
        unswept = [name for name in definition.var_axes if name not in options.sweep]
        is_swept = len(unswept) < len(definition.var_axes)
        if is_swept:
            self._unswept_axes[definition.name] = unswept
        points = list(sweep_points(definition, options.sweep)) if is_swept and not unswept else []
        if not points and not options.search:
            if is_swept and not unswept:
                raise SkipError(f"no point of the sweep meets the constraints of {definition.name}.")
            if is_swept or source.is_named:
                raise SkipError(f"to run {definition.name}, name a dataset or add {_sweep_flags(unswept)}")
            return []
        entries = [Listed(random_entry(definition, point), definition.name, source.path) for point in points]
        template = Case("", Listed(Entry(axes={}, inputs={}), definition.name, source.path), workload, {})
        return self._of_cases(source, [checked_case(listed, workload) for listed in entries], searched=[template])

    def _validate_solution(self, source: _Source) -> None:
        """Validate a Solution's file, which has no tests. A Solution's items are those of the datasets."""
        solution = self._catalog.solution(source.path)
        named = [solution.definition or solution.workload or ""]
        self._warn_if_misspelt(source, solution.name, named, self._catalog.definition_names(source.path))
        if source.is_named:
            raise SkipError(f"to run {solution.name}, name a dataset and add -k {id_safe(solution.name)}")
        self._solutions_seen[source.path] = solution

    def _of_cases(self, source: _Source, cases: Sequence[Case], searched: Sequence[Case]) -> list[FunctionSpec[Job]]:
        templates = {case.workload.name: case for case in reversed(searched)}
        contenders = {name: self._contenders(source, case.workload) for name, case in templates.items()}
        jobs = [Job(case, contender) for case in cases for contender in contenders[case.workload.name]]
        for name, case in templates.items() if self._options.search else ():
            label = SEARCH if len(templates) == 1 else f"{SEARCH}-{id_safe(name)}"
            rivals = [contender for contender in contenders[name] if contender.name != REFERENCE]
            jobs += [Job(dataclasses.replace(case, id=label), contender, searches=True) for contender in rivals]
        by_name: dict[str, list[Job]] = {}
        for job in jobs:
            by_name.setdefault(job.contender.name, []).append(job)
        return [_function(name, own) for name, own in by_name.items()]

    def _contenders(self, source: _Source, workload: Workload) -> list[Contender]:
        definition, catalog = workload.definition, self._catalog
        found = [Contender(REFERENCE)] if definition and definition.reference else []
        for name, function in source.declared(declare.ATTRIBUTE).items():
            if declaration := declare.declaration_for(function, workload.name):
                found.append(Contender(name, function, declaration))
            else:
                self._warn_if_misspelt(source, name, declare.workloads_of(function), [workload.name])
        self._definitions_used.update(filter(None, [workload.definition_path]))
        self._functions_used.setdefault(workload.name, set()).update(one.name for one in found if one.function)
        for name, paths in catalog.find_solutions(workload.name, workload.definition_path, source.path).items():
            self._solutions_used.update(paths)
            found.append(self._solution(name, paths))
        return _named_apart(found, workload) or [
            Contender(REFERENCE, skip_reason=self._why_nothing_runs(source, workload))
        ]

    def _solution(self, name: str, paths: list[Path]) -> Contender:
        if len(paths) > 1:
            return Contender(id_safe(name), problem=equally_near("Solution", name, paths))
        try:
            solution = self._catalog.solution(paths[0])
        except InputError as error:
            return Contender(id_safe(name), problem=str(error))
        return Contender(id_safe(solution.name), solution=solution, skip_reason=solutions.why_skipped(solution))

    def _warn_if_misspelt(self, source: _Source, who: str, named: Sequence[str], meant: Sequence[str]) -> None:
        """Warn of a workload's name that looks like a slip.

        An implementation of a workload that does not exist would otherwise never run, and nobody would know.
        """
        for name in named:
            if (near := _nearly(name, meant)) and name not in self._catalog.definition_names(source.path):
                source.warn(f"{who} is for the workload {name!r}, which has no Definition. Did you mean {near!r}?")

    def _why_nothing_runs(self, source: _Source, workload: Workload) -> str:
        lack = "its Definition has no reference" if workload.definition else "no Definition has that name"
        names = [] if workload.definition else self._catalog.definition_names(source.path)
        hint = f"Did you mean {near!r}?" if (near := _nearly(workload.name, names)) else ""
        return (
            f"nothing to run for {workload.name}: {lack}, and there is no Solution and no "
            f'@kernel("{workload.name}") function. {hint}'.rstrip()
        )


def _named_apart(contenders: Sequence[Contender], workload: Workload) -> list[Contender]:
    """The contenders, with an error in place of those that share a name or take the reference's."""
    by_name: dict[str, Contender] = {}
    for contender in contenders:
        name = contender.name
        is_reserved = name == REFERENCE and contender != Contender(REFERENCE)
        if is_reserved or name in by_name:
            problem = f"{name!r} is the name of two implementations of {workload.name}, or is reserved."
            contender = Contender(name + "_" * is_reserved, problem=f"{problem} Rename the function or the Solution.")
        by_name[contender.name] = contender
    return list(by_name.values())


def _function(name: str, jobs: Sequence[Job]) -> FunctionSpec[Job]:
    items = [
        ItemSpec(
            job,
            job.case.workload.name,
            name,
            job.case.id,
            {} if job.searches else job.case.axes,
            job.contender.skip_reason,
        )
        for job in jobs
    ]
    var_axes = {tuple(job.case.var_axes) for job in jobs if not job.searches}
    shared_axes = sorted(set.intersection(*map(set, var_axes))) if var_axes else []
    declared = next((job.contender.function for job in jobs if job.contender.function), None)
    return FunctionSpec(name, items, shared_axes, declared, _parameters(declared, jobs) if declared else {})


def _parameters(function: Callable[..., object], jobs: Sequence[Job]) -> dict[str, bool]:
    """Each parameter, with whether it must be a fixture: it has no default, and no entry fills it."""
    filled: set[str] = set()
    for job in jobs:
        if definition := job.case.workload.definition:
            filled.update(definition.inputs, definition.outputs, definition.axes)
        else:
            filled.update(job.case.entry.inputs, job.case.axes)
    unfilled = set(calling.required_names(function)) - filled
    return {parameter.name: parameter.name in unfilled for parameter in calling.parameters(function)}


def _sweep_flags(axes: Sequence[str]) -> str:
    return " ".join(f"--energybench-sweep={axis}=1,8,64" for axis in axes)


def _nearly(name: str, known: Sequence[str]) -> str | None:
    """The name that this one looks like a slip for. Globs, and names that differ in a size, are meant as they are."""

    def folded(text: str) -> str:
        return unicodedata.normalize("NFKC", text).casefold()

    alike = {folded(each): each for each in known if re.findall(r"\d+|[*?]", each) == re.findall(r"\d+|[*?]", name)}
    return next(
        (alike[near] for near in difflib.get_close_matches(folded(name), alike, 1, cutoff=_MISSPELT_LIKENESS)), None
    )
