"""One collected kernel item: loads its code and its inputs. Imported when the first one runs."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from pytest_energybench import device as devices
from pytest_energybench.errors import EnergybenchError, SkipError
from pytest_energybench.items import RunningTest
from pytest_energybench.kernels import measuring
from pytest_energybench.kernels.building import sources
from pytest_energybench.kernels.calling import Implementation, caller_for
from pytest_energybench.kernels.checking.harness import Harness
from pytest_energybench.kernels.checking.reference import Reference, as_implementation
from pytest_energybench.kernels.entry_problem import EntryProblem
from pytest_energybench.kernels.formats.cases import Case
from pytest_energybench.kernels.formats.fields import SOL_DEFAULTS, Tolerance
from pytest_energybench.kernels.inputs import Inputs
from pytest_energybench.kernels.job import Job
from pytest_energybench.measure.record_builder import Annotations
from pytest_energybench.measure.task import Task
from pytest_energybench.measure.work import Work
from pytest_energybench.results.record import REFERENCE, Subject
from pytest_energybench.torch_state import TorchState

if TYPE_CHECKING:
    from pytest_energybench.kernels.kind import Kernels

__tracebackhide__ = True


def run_job(job: Job, test: RunningTest, kernels: Kernels) -> None:
    device = devices.resolve(kernels.options.device)
    ending: EnergybenchError
    try:
        with devices.made_current(device), devices.memory_capped(device), contextlib.ExitStack() as stack:
            return _Run(job, test, kernels, device, stack).run()
    except SkipError as error:
        ending = SkipError(f"{job.contender.name}: {error}")
    except Exception as error:
        if not devices.is_out_of_memory(error):
            raise
        said = str(error).partition("\n")[0]
        problem = f"{job.contender.name} ran out of memory. Leave the entry out with --energybench-axes. {said}"
        ending = EnergybenchError(f"{problem}\nEntry: {job.case}")
    raise ending  # out here, so that it does not keep the first error's frames, and their tensors


@dataclasses.dataclass
class _Run:
    job: Job
    test: RunningTest
    kernels: Kernels
    device: torch.device
    stack: contextlib.ExitStack

    def run(self) -> None:
        job, test = self.job, self.test
        make_harness = self._harness_maker()
        if job.searches:
            from pytest_energybench.kernels.checking.search import search

            test.add_property("shapes_tried", search(job.case, make_harness))
            return
        harness = make_harness(job.case)
        self.stack.callback(harness.close)
        if harness.is_reference and not test.measuring and job.contender.declaration.mode == "forward":
            site = measuring.site_of(self.device)
            harness.run_reference_once(lambda call: test.measure(Task(Work(call, site=site))))
            return
        name = REFERENCE if harness.is_reference else job.contender.name
        subject = Subject(
            kind="kernel",
            workload=job.case.workload.name,
            entry=job.case.id,
            implementation=f"{name}[{test.variant}]" if test.variant else name,  # a parametrised one, as `packed[64]`
            axes=dict(job.case.var_axes),
        )
        measuring.check_and_measure(harness, test, self.kernels.options, subject, self._origin())

    def _harness_maker(self) -> Callable[[Case], Harness]:
        """What makes a Harness for any entry. Code is imported once, however many shapes a search tries."""
        workload = self.job.case.workload
        definition = workload.definition
        run, custom = workload.reference, workload.make_inputs
        state = self.test.torch_state
        if definition and definition.reference:
            origin = f"the reference in {workload.definition_path}"
            with state.applied():  # what the reference sets as it is imported holds for it alone
                module = self._imported({"reference.py": definition.reference}, "reference.py", origin)
                state = TorchState()
            run, custom = module.run, getattr(module, definition.custom_inputs_entrypoint or "", None)
        implementation = self._implementation(run)
        if implementation.name == REFERENCE:
            state.restore()

        def make_harness(case: Case) -> Harness:
            if not custom and any(descriptor.format == "custom" for descriptor in case.entry.inputs.values()):
                raise SkipError(f"the inputs are made by the reference of {workload.name}, and there is none.")
            inputs = Inputs(case, self.kernels.files_of(case), self.device, state, custom)
            measuring.require_room(case.id, inputs.needed_bytes(), devices.available_bytes(self.device), self.device)
            problem = EntryProblem(case, inputs)
            names, others = problem.input_names, {*case.axes, *implementation.fixtures}
            caller = caller_for(implementation, names, problem.output_names, others)
            reference = Reference(caller_for(as_implementation(run), names, [], []), problem, state) if run else None
            return Harness(problem, implementation, caller, reference, self._tolerance(case), self.device)

        return make_harness

    def _tolerance(self, case: Case) -> Tolerance:
        """The tolerance that applies to this item. Each setting comes from the last of these that has it."""
        definition, own = case.workload.definition, self.job.contender.declaration
        return (
            (SOL_DEFAULTS if case.listed.is_sol and case.entry.tolerance else Tolerance())
            .overridden_by(definition.tolerance if definition else None)
            .overridden_by(case.entry.tolerance)
            .overridden_by(self.kernels.options.tolerance_for(case.workload.name))
            .overridden_by(measuring.declared_tolerance(own))
        )

    def _implementation(self, reference_function: Any) -> Implementation:
        contender = self.job.contender
        if contender.function:
            fixtures = dict(self.test.fixtures)
            return Implementation(contender.name, contender.function, contender.declaration, fixtures=fixtures)
        if not (solution := contender.solution):
            return dataclasses.replace(as_implementation(reference_function), declaration=contender.declaration)
        definition = self.job.case.workload.definition
        return self.stack.enter_context(
            self.kernels.solutions.loaded(contender.name, solution, definition, self.device)
        )

    def _imported(self, files: dict[str, str], file: str, origin: str) -> Any:
        return self.stack.enter_context(
            sources.imported(files, file, origin, self.kernels.scratch(), self.device.type == "cpu")
        )

    def _origin(self) -> Annotations:
        added = Annotations()
        if dataset := self.job.case.listed.dataset:
            added.details.update(dataset=dataset.name, environment=dataset.environment.model_dump(exclude_none=True))
            recorded, here = dataset.environment.device, devices.name_of(self.device)
            if not _words(recorded) <= _words(here):
                added.notes.append(f"the dataset was recorded on {recorded}, and ran here on {here}.")
        return added


def _words(device_name: str) -> set[str]:
    """The words of a device's name. NVIDIA_H100 names an "NVIDIA H100 80GB HBM3"."""
    return set(re.findall(r"[a-z0-9]+", device_name.lower()))
