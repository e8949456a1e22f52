"""From a kernel file or a test module to its tests: a function for each implementation, over the entries."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_energybench.errors import EnergybenchError, SkipError, suggestion
from pytest_energybench.items import DataFile, Declared, FunctionSpec, ItemSpec, PassedOver, UserModule
from pytest_energybench.kernels import calling, declare
from pytest_energybench.kernels.formats.cases import (
    Case,
    Workload,
    cases_of,
    checked_case,
    id_safe,
    random_entry,
    sweep_points,
)
from pytest_energybench.kernels.formats.catalog import Catalog
from pytest_energybench.kernels.formats.locations import Locator
from pytest_energybench.kernels.formats.workloads import Entry, PlacedEntry
from pytest_energybench.kernels.implementations import (
    CollectedFile,
    Implementations,
    ImplementationSpec,
    Job,
    declared_for,
)

if TYPE_CHECKING:
    from pytest_energybench.options import Options
SEARCH = "search"


class Collector:
    def __init__(self, options: Options, catalog: Catalog, locator: Locator) -> None:
        self._options, self._catalog, self._locator = options, catalog, locator
        self._implementations = Implementations(catalog)
        self._var_axes: set[str] = set()
        """Of the Definitions that were collected."""
        self._unswept_axes: dict[str, list[str]] = {}
        """For each Definition that the sweep touches, the var axes that it leaves out."""
        self._dataset_paths: dict[str, Path] = {}
        self._idle_in_modules: list[PassedOver] = []
        self._run_by_modules: dict[tuple[Path, str], bool] = {}
        """By dataset and workload that a test module runs, whether the module has the Definition."""

    def functions(self, file: DataFile, declared: Declared, warn: Callable[[str], None]) -> list[FunctionSpec[Job]]:
        source, seen = CollectedFile(file.path, file.is_named, declared, warn), self._catalog.file_kind(file.path)
        if seen and seen.kind == "solution":
            name = self._implementations.note_solution(source).name
            if source.is_named:
                raise SkipError(f"to run {name}, name a dataset and add -k {id_safe(name)}")
            return []
        return self._of_definition(source) if seen and seen.kind == "definition" else self._of_dataset(source)

    def functions_in_module(
        self, module: UserModule, declared: Declared, warn: Callable[[str], None]
    ) -> list[FunctionSpec[Job]]:
        """The tests of a module's own kernels, and of all the implementations of its own Definitions."""
        source, kernels = CollectedFile(module.path, False, declared, warn), module.declared(declare.ATTRIBUTE)
        defined = source._replace(declared=module.declared).written()
        datasets = self._catalog.datasets_for(module.path, module.run_paths, module.is_ignored)
        known = list(dict.fromkeys([*source.written(), *datasets, *self._catalog.definition_names(module.path)]))
        wanted = {name: [name] for name in defined} | {name: declare.workloads_of(one) for name, one in kernels.items()}

        def implementations_of(workload: Workload) -> list[ImplementationSpec]:
            is_own = workload.name in defined
            return self._implementations.of(source, workload) if is_own else declared_for(workload, kernels)

        jobs: list[Job] = []
        for name in (name for name in known if any(_matching([name], globs) for globs in wanted.values())):
            cases = self._cases_in_module(source, name, datasets.get(name, []))
            self._run_by_modules |= {(path, name): name in defined for path in datasets.get(name, [])}
            workload = cases[0].workload if cases else self._workload_named(name, source)
            swept, searched = self._swept(workload) if workload and workload.definition else ([], [])
            listed = {case.id for case in cases}
            every = [*cases, *(case for case in swept if case.id not in listed)]
            jobs += self._jobs(every, cases or searched, implementations_of)
        running = {job.case.workload.name for job in jobs}
        jobs = [_apart(job) if job.searches and len(running) > 1 else job for job in jobs]
        self._idle_in_modules += (
            _idle(module.path, who, globs, known) for who, globs in wanted.items() if not _matching(running, globs)
        )
        return _functions(jobs)

    def gives_way(self, job: Job) -> bool:
        """Whether a dataset's own item lacks the Definition or the implementation that a test module has."""
        case = job.case
        if (is_defined := self._run_by_modules.get((case.listed.path, case.workload.name))) is None:
            return False
        return job.spec.stands_for_none or (is_defined and not case.workload.definition)

    def passed_over(self, declared: Declared) -> Iterator[PassedOver]:
        yield from self._idle_in_modules
        yield from self._implementations.passed_over(declared(declare.ATTRIBUTE))

    def check_sweep(self) -> None:
        """Raise if the sweep fits none of the Definitions that were collected."""
        for name in dict(self._options.sweep):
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

    def _of_dataset(self, source: CollectedFile) -> list[FunctionSpec[Job]]:
        path = source.path
        if not (entries := self._catalog.entries(path)):
            raise SkipError(f"{path.name} has no entries.")
        if (dataset := entries[0].dataset) and (other := self._dataset_paths.setdefault(dataset.name, path)) != path:
            source.warn(
                f"the dataset's name {dataset.name!r} is also that of {other}, but should be unique. Rename one."
            )
        cases = cases_of(entries, source.written_workload, self._catalog, self._locator, source.warn)
        return _functions(self._jobs(cases, cases, lambda workload: self._implementations.of(source, workload)))

    def _of_definition(self, source: CollectedFile) -> list[FunctionSpec[Job]]:
        """The tests of a Definition's file. A Definition has items of its own only in a sweep or a search."""
        workload = self._workload_in(source.path)
        cases, searched = self._swept(workload)
        if not cases and not self._options.search:
            var_axes = self._catalog.definition(source.path).var_axes
            unswept = [name for name in var_axes if name not in dict(self._options.sweep)]
            if var_axes and not unswept:
                raise SkipError(f"no point of the sweep meets the constraints of {workload.name}.")
            if len(unswept) < len(var_axes) or source.is_named:
                raise SkipError(f"to run {workload.name}, name a dataset or add {_sweep_flags(unswept)}")
            return []
        return _functions(self._jobs(cases, searched, lambda workload: self._implementations.of(source, workload)))

    def _workload_in(self, path: Path) -> Workload:
        definition = self._catalog.definition(path)
        is_sol = path.name == "definition.json" and path.with_name("workload.jsonl").exists()
        return Workload(definition.name, definition.as_sol() if is_sol else definition, path)

    def _workload_named(self, name: str, source: CollectedFile) -> Workload | None:
        if written := source.written_workload(name):
            return written
        return self._workload_in(path) if (path := self._catalog.find_definition(name, source.path)) else None

    def _swept(self, workload: Workload) -> tuple[list[Case], list[Case]]:
        """A Definition's points of the sweep, and what a search of it starts from."""
        definition, path, sweep = workload.definition, workload.definition_path, dict(self._options.sweep)
        assert definition is not None
        assert path is not None
        self._var_axes.update(definition.var_axes)
        unswept = [name for name in definition.var_axes if name not in sweep]
        if is_swept := len(unswept) < len(definition.var_axes):
            self._unswept_axes[definition.name] = unswept
        points = sweep_points(definition, sweep) if is_swept and not unswept else ()
        entries = (PlacedEntry(random_entry(definition, point), definition.name, path) for point in points)
        template = Case("", PlacedEntry(Entry(axes={}, inputs={}), definition.name, path), workload, {})
        return [checked_case(listed, workload) for listed in entries], [template]

    def _cases_in_module(self, source: CollectedFile, name: str, datasets: Sequence[Path]) -> list[Case]:
        cases: dict[str, Case] = {}
        for path in datasets:
            entries = [listed for listed in self._catalog.entries(path) if listed.workload in (name, None)]
            for case in cases_of(entries, source.written_workload, self._catalog, self._locator, source.warn):
                own_id = f"{case.id}-{id_safe(path.stem)}" if case.id in cases else case.id
                cases[own_id] = dataclasses.replace(case, id=own_id)
        return list(cases.values())

    def _jobs(
        self,
        cases: Sequence[Case],
        searched: Sequence[Case],
        implementations_of: Callable[[Workload], list[ImplementationSpec]],
    ) -> list[Job]:
        templates = {case.workload.name: case for case in reversed(searched)}
        specs = {name: implementations_of(case.workload) for name, case in templates.items()}
        jobs = [Job(case, spec) for case in cases for spec in specs[case.workload.name]]
        for name, case in templates.items() if self._options.search else ():
            label = SEARCH if len(templates) == 1 else f"{SEARCH}-{id_safe(name)}"
            rivals = [spec for spec in specs[name] if not spec.is_reference]
            jobs += [Job(dataclasses.replace(case, id=label), spec, searches=True) for spec in rivals]
        return jobs


def _apart(search: Job) -> Job:
    """The search, with its workload in its id."""
    return search._replace(case=dataclasses.replace(search.case, id=f"{SEARCH}-{id_safe(search.case.workload.name)}"))


def _matching(names: Iterable[str], globs: Sequence[str]) -> list[str]:
    return [name for name in names if any(declare.matches(name, glob) for glob in globs)]


def _idle(module: Path, who: str, globs: Sequence[str], known: Sequence[str]) -> PassedOver:
    if found := _matching(known, globs):
        return PassedOver(f"{module}: {who} does not run, as {found[0]} has no entries. Add a dataset or a sweep.")
    problem = f"{who} never runs, as no Definition or dataset is for the workload {globs[0]!r}."
    return PassedOver(f"{module}: {problem} {suggestion(globs[0], known) if known else 'Add one.'}", module)


def _functions(jobs: Sequence[Job]) -> list[FunctionSpec[Job]]:
    by_name: dict[str, list[Job]] = {}
    for job in jobs:
        by_name.setdefault(job.spec.name, []).append(job)
    return [_function(name, own) for name, own in by_name.items()]


def _function(name: str, jobs: Sequence[Job]) -> FunctionSpec[Job]:
    items = [
        ItemSpec(
            job,
            job.case.workload.name,
            name,
            job.case.id,
            {} if job.searches else job.case.axes,
            job.spec.skip_reason,
        )
        for job in jobs
    ]
    var_axes = {tuple(job.case.var_axes) for job in jobs if not job.searches}
    shared_axes = sorted(set.intersection(*map(set, var_axes))) if var_axes else []
    declared = next((job.spec.function for job in jobs if job.spec.function), None)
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
