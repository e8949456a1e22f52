"""Kernels as a kind of item: what a run's kernels share, and the checks that need to see them all."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_energybench.errors import EnergybenchError, suggestion
from pytest_energybench.items import (
    DataFile,
    Declared,
    FunctionSpec,
    ItemKind,
    ItemSpec,
    PassedOver,
    RunningTest,
    UserModule,
)
from pytest_energybench.kernels import declare
from pytest_energybench.kernels.building.solutions import Solutions
from pytest_energybench.kernels.calling import scalar_line
from pytest_energybench.kernels.collect import Collector
from pytest_energybench.kernels.formats.cases import Case
from pytest_energybench.kernels.formats.catalog import Catalog
from pytest_energybench.kernels.formats.expressions import ExpressionError
from pytest_energybench.kernels.formats.locations import Locator, is_remote
from pytest_energybench.kernels.implementations import Job

if TYPE_CHECKING:
    from pytest_energybench.options import Options
MAX_TENSOR_BYTES = 2**50


class Kernels(ItemKind[Job]):
    decorator = declare.ATTRIBUTE
    module_decorators = (declare.ATTRIBUTE, declare.DEFINITION_ATTRIBUTE)

    def __init__(self, options: Options, say: Callable[[str], None]) -> None:
        """`say` shows a line of progress."""
        self.options, self._flagged = options, options.invocation.flagged
        root, head_root = options.invocation.root, options.invocation.head_root
        self._catalog = Catalog(root)
        self._locator = Locator(self.options.data_root, (root, head_root) if head_root else None)
        self._collector = Collector(self.options, self._catalog, self._locator)
        self.solutions = Solutions(self.options.device, self.scratch, say, options.invocation.began_s)
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def claims(self, file: DataFile) -> bool:
        return self._catalog.file_kind(file.path) is not None and (
            file.is_named or not self._catalog.repeats(file.path)
        )

    def functions(self, file: DataFile, declared: Declared, warn: Callable[[str], None]) -> Sequence[FunctionSpec[Job]]:
        return self._collector.functions(file, declared, warn)

    def functions_in_module(
        self, module: UserModule, declared: Declared, warn: Callable[[str], None]
    ) -> Sequence[FunctionSpec[Job]]:
        return self._collector.functions_in_module(module, declared, warn)

    def passed_over(self, declared: Declared) -> Iterable[PassedOver]:
        return self._collector.passed_over(declared)

    def deselected(self, items: Sequence[ItemSpec[Job]], collection_failed: bool) -> Iterable[ItemSpec[Job]]:
        # An ini key holds for every run, even one that collects no kernel. And a collection error explains more.
        if "sweep" in self._flagged and not collection_failed:
            self._collector.check_sweep()
        replaced = (item for item in items if self._collector.gives_way(item.job))
        return [*replaced, *self._filtered_out(items), *_repeated_searches(items)]

    def files_named(self, job: Job) -> Iterable[Path]:
        for descriptor in job.case.entry.inputs.values():
            if descriptor.path and not is_remote(descriptor.path):
                with contextlib.suppress(EnergybenchError):  # the item says so when it runs
                    yield self._locator.locate(descriptor.path, self._catalog.folders(job.case.listed.path))

    def content_of(self, job: Job) -> object:
        read = (job.case.entry, job.case.workload.definition, job.spec.solution)
        dumped = [one and one.model_dump(exclude_unset=True) for one in read]
        return [*dumped, job.case.axes, job.case.listed.is_sol, job.spec.skip_reason, job.spec.problem]

    def prefetch(self, job: Job) -> None:
        for descriptor in () if job.searches else job.case.entry.inputs.values():
            if descriptor.path and is_remote(descriptor.path):
                self._locator.fetch(descriptor.path)  # one that fails is an error of its own items
        if job.spec.solution:
            self.solutions.build(job.spec.solution, job.case.workload.definition)

    def set_up(self, job: Job, missing_fixtures: Sequence[str]) -> None:
        case, definition = job.case, job.case.workload.definition
        if job.spec.problem:
            raise EnergybenchError(job.spec.problem)
        for name in missing_fixtures:  # pytest would report a misspelt input beside code that the user never wrote
            known = [*(definition.inputs if definition else case.entry.inputs), *case.axes]
            raise EnergybenchError(
                f"{job.spec.name} takes {name!r}, which is no input, output, axis or fixture. "
                f"{suggestion(name, known)} If it is a scalar, give it a default, or add the line "
                f"{scalar_line(name)} to the entry's inputs.\nEntry: {case}"
            )
        if not job.searches:
            self.files_of(case)
            if definition and definition.bytes_for(case.axes) > MAX_TENSOR_BYTES:
                raise case.listed.error("the tensors are larger than the limit of 1 PiB. Correct the axes.", "axes")

    def run(self, job: Job, test: RunningTest) -> None:
        __tracebackhide__ = True
        from pytest_energybench.kernels.run_item import run_job  # it imports torch

        run_job(job, test, self)

    def close(self) -> None:
        if self._scratch:
            self._scratch.cleanup()

    def scratch(self) -> Path:
        """The folder for sources. It outlives the items, whose tracebacks are shown at the end."""
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="energybench-")
        return Path(self._scratch.name)

    def files_of(self, case: Case) -> dict[str, Path]:
        """The entry's tensor files, by input."""
        files = {}
        for name, descriptor in case.entry.inputs.items():
            try:
                if descriptor.path:
                    files[name] = self._locator.locate(descriptor.path, self._catalog.folders(case.listed.path))
            except EnergybenchError as error:
                raise case.listed.error(str(error), "inputs", name) from None
        return files

    def _filtered_out(self, items: Sequence[ItemSpec[Job]]) -> Iterator[ItemSpec[Job]]:
        if not (wanted := self.options.axes):
            return
        entries = [item for item in items if not item.job.searches]
        known = {name for item in entries for name in item.axes}
        if "axes" in self._flagged and known and wanted.names and not wanted.names & known:
            name = min(wanted.names)
            raise EnergybenchError(f"--energybench-axes: no entry has the axis {name!r}. {suggestion(name, known)}")
        try:
            yield from (item for item in entries if not wanted.holds(item.job.case.axes))
        except ExpressionError as error:
            raise EnergybenchError(f"--energybench-axes: {error}") from None


def _repeated_searches(items: Sequence[ItemSpec[Job]]) -> Iterator[ItemSpec[Job]]:
    """The searches to drop.

    A Definition and each of its datasets offer the same search. A dataset's is kept, for its scalars.
    """
    searches = [item for item in items if item.job.searches]
    kept: dict[object, ItemSpec[Job]] = {}
    for item in sorted(searches, key=lambda item: item.job.case.listed.path == item.job.case.workload.definition_path):
        same = (item.job.case.workload.definition_path, item.job.spec.function, item.implementation, item.entry)
        if kept.setdefault(same, item) is not item:
            yield item
