"""One collected kernel item: loads its code and its inputs, and poses its problem. Imported when the first runs."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch

from pytest_energybench.errors import EnergybenchError, SkipError
from pytest_energybench.items import RunningTest
from pytest_energybench.kernels import calling, measuring, tensors
from pytest_energybench.kernels.building import sources
from pytest_energybench.kernels.calling import Implementation, caller_for
from pytest_energybench.kernels.checking import verify
from pytest_energybench.kernels.checking.harness import Harness
from pytest_energybench.kernels.checking.verify import Problem, Reference, WrongAnswerError, as_implementation
from pytest_energybench.kernels.formats.cases import Case
from pytest_energybench.kernels.formats.fields import SOL_DEFAULTS, Tolerance
from pytest_energybench.kernels.implementations import Job
from pytest_energybench.kernels.inputs import Inputs, torch_dtype
from pytest_energybench.kernels.tensors import Values
from pytest_energybench.measure.record_builder import Annotations
from pytest_energybench.measure.task import Task, Work
from pytest_energybench.results.record import REFERENCE, Subject
from pytest_energybench.system import device as devices
from pytest_energybench.system.torch_state import TorchState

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
        ending = SkipError(f"{job.spec.name}: {error}")
    except Exception as error:
        if not devices.is_out_of_memory(error):
            raise
        said = str(error).partition("\n")[0]
        problem = f"{job.spec.name} ran out of memory. Leave the entry out with --energybench-axes. {said}"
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
        if harness.is_reference and not test.measuring and job.spec.declaration.mode == "forward":
            site = measuring.site_of(self.device)
            harness.run_reference_once(lambda call: test.measure(Task(Work(call, site=site))))
            return
        name = REFERENCE if harness.is_reference else job.spec.name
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
        definition, own = case.workload.definition, self.job.spec.declaration
        return (
            (SOL_DEFAULTS if case.listed.is_sol and case.entry.tolerance else Tolerance())
            .overridden_by(definition.tolerance if definition else None)
            .overridden_by(case.entry.tolerance)
            .overridden_by(self.kernels.options.tolerance_for(case.workload.name))
            .overridden_by(measuring.declared_tolerance(own))
        )

    def _implementation(self, reference_function: Any) -> Implementation:
        spec = self.job.spec
        if spec.function:
            fixtures = dict(self.test.fixtures)
            return Implementation(spec.name, spec.function, spec.declaration, fixtures=fixtures)
        if not (solution := spec.solution):
            return dataclasses.replace(as_implementation(reference_function), declaration=spec.declaration)
        definition = self.job.case.workload.definition
        return self.stack.enter_context(self.kernels.solutions.loaded(spec.name, solution, definition, self.device))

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


class EntryProblem(Problem):
    def __init__(self, case: Case, inputs: Inputs) -> None:
        super().__init__()
        self._case, self._inputs, self.warnings = case, inputs, inputs.warnings
        self._definition = definition = case.workload.definition
        self._specs = definition.outputs if definition else {}
        self.entry, self.axes = str(case), case.axes
        self.input_names = list(definition.inputs if definition else case.entry.inputs)
        self.output_names = list(self._specs)
        self.reference_origin = f"The reference in {case.workload.definition_path}"
        self.why_unchecked = f"{case.workload.name} has no {'reference' if definition else 'Definition'}"
        self.refuses_zeros = bool(case.entry.tolerance)  # a file's blanket tolerance may be larger than a whole softmax
        self.output_bytes = sum(
            math.prod(spec.shape_for(case.axes)) * torch_dtype(spec).itemsize for spec in self._specs.values()
        )

    def load(self) -> Values:
        return self._inputs.load()

    def perturbed(self, values: Values, names: Collection[str], salt: str) -> Values:
        return self._inputs.perturbed(values, names, salt)

    def fingerprint(self, values: Values) -> str:
        return self._inputs.fingerprint(values)

    def outputs(self, result: Any, destinations: Values, changed_inputs: Values) -> Values:
        if not self._definition:
            return {"output": result}
        rest = [name for name in self.output_names if name not in destinations]
        if destinations and isinstance(result, tuple | list) and len(result) == len(self.output_names):
            result = dict(zip(self.output_names, result, strict=True))
        if result is None and rest:  # in place: the outputs are the inputs that it changed
            changed = rest if set(rest) <= set(changed_inputs) else list(changed_inputs)
            result = [changed_inputs[name] for name in changed] if len(changed) == len(rest) else None
        found = destinations | verify.named(result, rest)
        return {name: found[name] for name in self.output_names}

    def reference_outputs(self, result: Any, inputs: Values) -> Values:
        is_in_place = result is None and self._specs.keys() <= inputs.keys()
        return verify.named(inputs if is_in_place else result, self.output_names)

    def hold_to_form(self, outputs: Values) -> None:
        for name, spec in self._specs.items():
            value, shape = outputs[name], spec.shape_for(self.axes)
            if (actual := tuple(getattr(value, "shape", ()))) != shape:
                raise WrongAnswerError(f"{name!r} has the shape {list(actual)}, and the Definition has {list(shape)}")
            if shape and spec.dtype_is_stated and (dtype := tensors.dtype_name(value.dtype)) != spec.dtype:
                raise WrongAnswerError(f"{name!r} has the dtype {dtype}, and the Definition has {spec.dtype}")

    def allows(self, values: Values) -> bool:
        return not self._inputs.broken_constraint(values)

    def number_dtype(self, output: str) -> torch.dtype | None:
        spec = self._specs.get(output)
        return torch_dtype(spec) if spec and "float" in spec.dtype and spec.dtype_is_stated else None

    def as_returned(self, outputs: Values, result: Any) -> Any:
        return next(iter(outputs.values()), None) if len(outputs) < 2 else tuple(outputs.values())

    def hint(self, wrong: torch.Tensor) -> str:
        is_sampling = self._definition and "sampling" in (self._definition.op_type, self._definition.type)
        return "A sampling kernel needs its own check: @kernel(check=...)" if is_sampling else ""

    def count(self, function: Callable[..., float], call: Callable[[], Any]) -> float:
        return float(calling.by_name(function, "a function in `units`", [], [], self.axes).bound(self.axes)())

    def missing_scalar(self, name: str) -> Any:
        if self._definition and self._definition.inputs[name].optional:
            return None
        if not (self._case.is_generated or self._case.listed.is_sol):
            problem = f"the scalar {name!r} has no value here, and no default in the function."
            raise self._case.listed.error(f"{problem} Add the line {calling.scalar_line(name)}.", "inputs")
        if name not in self.drawn_scalars:  # it is asked for again for each of thousands of copies of the inputs
            self.drawn_scalars[name] = self._inputs.drawn(name)
        return self.drawn_scalars[name]

    def destination(self, name: str, device: torch.device) -> torch.Tensor:
        spec = self._specs[name]
        return tensors.zeros(spec.shape_for(self.axes), torch_dtype(spec), device, spec.strides_for(self.axes))
