"""The problem that a dataset's entry and its Definition pose."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import torch

from pytest_energybench.kernels import calling, tensors
from pytest_energybench.kernels.checking import outputs
from pytest_energybench.kernels.checking.outputs import WrongAnswerError
from pytest_energybench.kernels.checking.problem import Problem
from pytest_energybench.kernels.formats.cases import Case
from pytest_energybench.kernels.inputs import Inputs, torch_dtype
from pytest_energybench.kernels.tensors import Values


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

    def renewed(self, values: Values, names: Collection[str], salt: str) -> Values:
        return self._inputs.renewed(values, names, salt)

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
        found = destinations | outputs.named(result, rest)
        return {name: found[name] for name in self.output_names}

    def reference_outputs(self, result: Any, inputs: Values) -> Values:
        is_in_place = result is None and self._specs.keys() <= inputs.keys()
        return outputs.named(inputs if is_in_place else result, self.output_names)

    def hold_to_form(self, outputs: Values) -> None:
        for name, spec in self._specs.items():
            value, shape = outputs[name], spec.shape_for(self.axes)
            if (actual := tuple(getattr(value, "shape", ()))) != shape:
                raise WrongAnswerError(f"{name!r} has the shape {list(actual)}, and the Definition has {list(shape)}")
            if shape and spec.dtype_is_stated and (dtype := tensors.dtype_name(value.dtype)) != spec.dtype:
                raise WrongAnswerError(f"{name!r} has the dtype {dtype}, and the Definition has {spec.dtype}")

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
