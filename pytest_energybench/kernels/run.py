"""One kernel item from start to end: load, check, measure, check again. Imported when the first one runs."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from pytest_energybench import device as devices
from pytest_energybench.errors import EnergybenchError
from pytest_energybench.items import RunningTest, SkipError
from pytest_energybench.kernels import launch
from pytest_energybench.kernels.building import sources
from pytest_energybench.kernels.building.sources import CannotRunError
from pytest_energybench.kernels.calling import Implementation
from pytest_energybench.kernels.checking import reference
from pytest_energybench.kernels.checking.harness import Harness
from pytest_energybench.kernels.formats.cases import Case
from pytest_energybench.kernels.formats.fields import SOL_DEFAULTS, Tolerance
from pytest_energybench.kernels.inputs import Inputs
from pytest_energybench.kernels.job import Job
from pytest_energybench.measure.task import Annotations, Measured, Task
from pytest_energybench.measure.work import Site, Work
from pytest_energybench.results.record import Subject
from pytest_energybench.torch_state import TorchState

if TYPE_CHECKING:
    from pytest_energybench.kernels.kind import Kernels

__tracebackhide__ = True

COPIES_TO_CHECK = 3  # the entry's own values, the kernel's buffers, and the reference's or new values


def run_job(job: Job, test: RunningTest, kernels: Kernels) -> None:
    device = devices.resolve(kernels.options.device)
    ending: EnergybenchError
    try:
        with devices.made_current(device), contextlib.ExitStack() as stack:
            return _Run(job, test, kernels, device, stack).run()
    except CannotRunError as error:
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
        if harness.is_reference and not test.measuring:
            harness.run_reference_once(lambda call: test.measure(Task(Work(call, site=self._site()))))
            return
        harness.prepare()
        harness.try_zeros()
        if not harness.is_reference:
            harness.check_first_call()
            harness.check_new_values("before it is measured")
        if test.measuring:
            self._measure(harness)
        else:
            harness.check_again(lambda: test.measure(Task(Work(harness.bound(), site=self._site()))))
            for text in dict.fromkeys(harness.warnings):  # there is no record to hold them
                test.warn(text)

    def _measure(self, harness: Harness) -> None:
        if not harness.is_reference:
            harness.check_again(harness.bound())
        restores = harness.implementation.declaration.restore and harness.mutates
        rotation = launch.Rotation(harness, cold=self.kernels.options.cache == "cold" and not restores)
        plan = launch.plan(harness, rotation, self.kernels.options.launch)
        rotation.reset()

        def annotate(_: Measured) -> Annotations:
            added = self._annotations(harness, plan)
            if harness.mutates and not plan.setup:
                added.warnings += rotation.drift()
                rotation.reset()  # the gate may measure again
            return added

        case = harness.case
        task = Task(
            Work(plan.call, devices.waiter(self.device), plan.setup, batch=plan.calls, site=self._site()),
            fingerprint=harness.fingerprint(),
            subject=Subject(
                kind="kernel",
                workload=case.workload.name,
                entry=case.id,
                implementation=self._label(),
                axes=dict(case.var_axes),
            ),
            method={"launch": plan.kind, "cache": plan.cache},
            annotate=annotate,
        )
        result = self.test.measure(task)
        if not harness.is_reference:
            harness.check_measured(result)
            harness.check_new_values("after it was measured")
            harness.check_not_memoised()

    def _harness_maker(self) -> Callable[[Case], Harness]:
        """What makes a Harness for any entry. Code is imported once, however many shapes a search tries."""
        workload = self.job.case.workload
        definition = workload.definition
        run = custom = None
        state = self.test.torch_state
        if definition and definition.reference:
            origin = f"the reference in {workload.definition_path}"
            with state.applied():  # what the reference sets as it is imported holds for it alone
                module = self._imported({"reference.py": definition.reference}, "reference.py", origin)
                state = TorchState()
            run, custom = module.run, getattr(module, definition.custom_inputs_entrypoint or "", None)
        implementation = self._implementation(run)
        if implementation.function is run:
            state.restore()

        def make_harness(case: Case) -> Harness:
            if not custom and any(descriptor.format == "custom" for descriptor in case.entry.inputs.values()):
                raise CannotRunError(f"the inputs are made by the reference of {workload.name}, and there is none.")
            inputs = Inputs(case, self.kernels.files_of(case), self.device, state, custom)
            needed, available = COPIES_TO_CHECK * inputs.needed_bytes(), devices.available_bytes(self.device)
            if needed > available:
                sizes = (
                    f"{needed / 2**30:,.1f} GiB to be checked, and {self.device} has {available / 2**30:,.1f} GiB free"
                )
                raise CannotRunError(f"{case.id} would not fit in memory: it needs {sizes}.")
            answers = reference.Reference(run, case, definition, state) if run and definition else None
            return Harness(case, implementation, answers, inputs, self._tolerance(case), self.device)

        return make_harness

    def _tolerance(self, case: Case) -> Tolerance:
        """The tolerance that applies to this item. Each setting comes from the last of these that has it."""
        definition, own = case.workload.definition, self.job.contender.declaration
        return (
            (SOL_DEFAULTS if case.listed.is_sol and case.entry.tolerance else Tolerance())
            .overridden_by(definition.tolerance if definition else None)
            .overridden_by(case.entry.tolerance)
            .overridden_by(self.kernels.options.tolerance_for(case.workload.name))
            .overridden_by(Tolerance(atol=own.atol, rtol=own.rtol, matched_ratio=own.matched_ratio))
        )

    def _implementation(self, reference_function: Any) -> Implementation:
        contender = self.job.contender
        if contender.function:
            fixtures = dict(self.test.fixtures)
            return Implementation(contender.name, contender.function, contender.declaration, fixtures=fixtures)
        if not (solution := contender.solution):
            return reference.as_implementation(reference_function)
        definition = self.job.case.workload.definition
        return self.stack.enter_context(self.kernels.solutions.loaded(contender.name, solution, definition, self.device))

    def _imported(self, files: dict[str, str], file: str, origin: str) -> Any:
        return self.stack.enter_context(
            sources.imported(files, file, origin, self.kernels.scratch(), self.device.type == "cpu")
        )

    def _site(self) -> Site:
        return Site(gpu_uuids=(devices.uuid_of(self.device),)) if self.device.type == "cuda" else Site()

    def _label(self) -> str:
        """The implementation's name in reports.

        Parametrised variants of one function are told apart, as `packed[64]`.
        """
        variant = self.test.variant
        return f"{self.job.contender.name}[{variant}]" if variant else self.job.contender.name

    def _warnings(self) -> list[str]:
        warnings = []
        solution = self.job.contender.solution
        if solution and "triton" in solution.languages and sources.triton_is_interpreted():
            warnings.append("this is the energy of Triton's interpreter, not of the kernel. Unset TRITON_INTERPRET.")
        return warnings

    def _annotations(self, harness: Harness, plan: launch.Launch) -> Annotations:
        added = Annotations(warnings=[*dict.fromkeys(harness.warnings), *self._warnings()], notes=list(plan.notes))
        added.notes += [
            f"{name} has no default, so it is random: {value}." for name, value in harness.drawn_scalars.items()
        ]
        added.versions["torch"] = str(torch.__version__)
        if triton := sys.modules.get("triton"):
            added.versions["triton"] = str(triton.__version__)
        added.details.update(correctness=harness.correctness, input_copies=plan.copies, device=str(self.device))
        if dataset := harness.case.listed.dataset:
            added.details.update(dataset=dataset.name, environment=dataset.environment.model_dump(exclude_none=True))
            recorded, here = dataset.environment.device, devices.name_of(self.device)
            if not _words(recorded) <= _words(here):
                added.notes.append(f"the dataset was recorded on {recorded}, and ran here on {here}.")
        return added


def _words(device_name: str) -> set[str]:
    """The words of a device's name. NVIDIA_H100 names an "NVIDIA H100 80GB HBM3"."""
    return set(re.findall(r"[a-z0-9]+", device_name.lower()))
