"""A Definition: what a kernel computes. One model for the first generation, FlashInfer Trace and SOL-ExecBench."""

from __future__ import annotations

import ast
import functools
import graphlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from pytest_energybench.errors import InputError, suggestion
from pytest_energybench.formats import dtypes
from pytest_energybench.formats.text import read_json
from pytest_energybench.formats.validation import Folded, Location, place_in, validate
from pytest_energybench.kernels.formats.expressions import Expression, ExpressionError, parse
from pytest_energybench.kernels.formats.fields import Name, OpenModel, Size, Tolerance

MAX_DIMENSIONS = 64

ExpressionText = Annotated[str, AfterValidator(lambda text: parse(text).text)]
Dimension = Annotated[Name, AfterValidator(lambda text: re.sub(r"^(\d+)\.0+$", r"\1", text))]
_INT64_DIGITS = 19


class Axis(OpenModel):
    type: Annotated[Literal["const", "var", "expr"], Folded]
    value: Size | None = None
    expression: ExpressionText | None = None

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> Self:
        for kind, key in (("const", "value"), ("expr", "expression")):
            if self.type == kind and getattr(self, key) is None:
                raise ValueError(f"a {kind} axis needs the key {key!r}. Add it.")
        return self


class TensorSpec(OpenModel):
    shape: Annotated[list[Dimension], Field(max_length=MAX_DIMENSIONS)] | None
    """Axis names or sizes. null is a Python scalar."""
    dtype: dtypes.DType = "float16"
    optional: bool = False
    strides: list[Dimension] | None = None
    """In elements, as axis names or numbers. Default: row-major, or as the file or the custom function has them."""
    description: Any = None

    @model_validator(mode="after")
    def _has_a_stride_for_each_dimension(self) -> Self:
        if self.strides is not None and len(self.strides) != len(self.shape or ()):
            raise ValueError("`strides` and `shape` differ in length. Give one stride for each dimension.")
        return self

    @property
    def dtype_is_stated(self) -> bool:
        return "dtype" in self.model_fields_set

    def shape_for(self, axes: Mapping[str, int]) -> tuple[int, ...]:
        return _sizes(self.shape, axes)

    def strides_for(self, axes: Mapping[str, int]) -> tuple[int, ...]:
        """A tensor's strides for these axes. Empty where the Definition gives none."""
        return _sizes(self.strides, axes)

    def bytes_for(self, axes: Mapping[str, int]) -> int:
        return math.prod(self.shape_for(axes)) * dtypes.BYTES[self.dtype]


def _sizes(written: list[str] | None, axes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(axes[size] if size in axes else int(size) for size in written or ())


class Definition(OpenModel):
    is_sol: ClassVar[bool] = False

    name: Name
    type: str | None = None
    """The category, in the first generation."""
    op_type: str | None = None
    axes: dict[Name, Axis]
    inputs: dict[Name, TensorSpec]
    outputs: dict[Name, TensorSpec]
    reference: str | None = None
    """Python source that defines `run`."""
    constraints: list[ExpressionText] = Field(default_factory=list)
    custom_inputs_entrypoint: str | None = None
    """The function in the reference that makes `custom` inputs."""
    tolerance: Tolerance | None = None

    @classmethod
    def _from_dialect(cls, data: dict[str, Any]) -> dict[str, Any]:
        is_placeholder = isinstance(data.get("reference"), str) and not data["reference"].strip(". \r\n")
        return {**data, "reference": None} if is_placeholder else data

    def is_python_scalar(self, spec: TensorSpec) -> bool:
        """The shape [] meant a scalar in the first generation. Since then it is a tensor with no dimension."""
        is_first_generation = self.op_type is None and not (self.is_sol and self.type is None)
        return spec.shape is None or (not spec.shape and is_first_generation)

    def as_sol(self) -> Definition:
        return _SolDefinition.model_construct(self.model_fields_set, **dict(self))

    @functools.cached_property
    def var_axes(self) -> list[str]:
        return [name for name, axis in self.axes.items() if axis.type == "var"]

    @functools.cached_property
    def derived_axes(self) -> dict[str, Expression]:
        """The `expr` axes, each after those that it needs."""
        derived = {name: parse(axis.expression or "") for name, axis in self.axes.items() if axis.type == "expr"}
        order = graphlib.TopologicalSorter({name: expression.names for name, expression in derived.items()})
        return {name: derived[name] for name in order.static_order() if name in derived}

    def all_axes(self, given: Mapping[str, int]) -> dict[str, int]:
        """Every axis, from the var ones. In a SOL-ExecBench problem, any others that are given count too."""
        values = {name: axis.value or 0 for name, axis in self.axes.items() if axis.type == "const"}
        values |= given if self.is_sol else {name: given[name] for name in self.var_axes}
        for name, expression in self.derived_axes.items():
            value = expression.evaluate(values)
            if not isinstance(value, int | float) or not 0 <= value < 2**63 or value % 1:
                raise ExpressionError(f"the axis {name} = {expression.text} is {value}, which is no size. Correct it.")
            values[name] = int(value)
        return values

    def broken_constraint(self, values: Mapping[str, Any]) -> str | None:
        """Tries those constraints for which `values` has every name: axes alone, or axes and inputs."""
        for constraint in map(parse, self.constraints):
            if constraint.names <= values.keys() and not constraint.holds(values):
                numbers = [f"{name}={values[name]}" for name in sorted(constraint.names & self.axes.keys())]
                where = f" for {', '.join(numbers)}" if numbers else ""
                return f"the constraint `{constraint.text}` of {self.name} does not hold{where}"
        return None

    def bytes_for(self, axes: Mapping[str, int]) -> int:
        return sum(spec.bytes_for(axes) for spec in (*self.inputs.values(), *self.outputs.values()))


class _SolDefinition(Definition):
    """A Definition as SOL-ExecBench reads it. Its files have no mark of their own, so their workloads' form tells."""

    is_sol: ClassVar[bool] = True


def read_definition(path: Path) -> Definition:
    definition = validate(Definition, read_json(path), path)
    if fault := fault_in(definition):
        raise InputError(path, place_in(path, fault[0]), fault[1])
    return definition


def fault_in(definition: Definition) -> tuple[Location, str] | None:
    return _unknown_name(definition) or _cycle(definition) or _faulty_reference(definition)


def _unknown_name(definition: Definition) -> tuple[Location, str] | None:
    axes = set(definition.axes)
    uses: list[tuple[Location, set[str], set[str]]] = []
    for group, specs in (("inputs", definition.inputs), ("outputs", definition.outputs)):
        for name, spec in specs.items():
            for key, written in (("shape", spec.shape), ("strides", spec.strides)):
                sizes = {size for size in written or () if not (size.isdecimal() and len(size) < _INT64_DIGITS)}
                uses.append(((group, name, key), sizes, axes))
    for name, axis in definition.axes.items():
        if axis.expression:
            uses.append((("axes", name, "expression"), set(parse(axis.expression).names), axes))
    for index, text in enumerate(definition.constraints):
        uses.append((("constraints", index), set(parse(text).names), axes | set(definition.inputs)))
    for location, names, known in uses:
        for name in sorted(names - known):
            return location, f"{name!r} is not declared under `axes`. {suggestion(name, known)}"
    return None


def _cycle(definition: Definition) -> tuple[Location, str] | None:
    try:
        definition.derived_axes  # noqa: B018
    except graphlib.CycleError as error:
        return ("axes",), f"these axes are defined by each other: {' -> '.join(error.args[1])}. Make one var or const."
    return None


def _faulty_reference(definition: Definition) -> tuple[Location, str] | None:
    if definition.reference is None:
        return None
    try:
        tree = ast.parse(definition.reference)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return ("reference",), f"this is not valid Python: {error}. Correct it.".replace("<unknown>, ", "its ")
    defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    defined |= {node.asname or node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}
    defined |= {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    for function in ("run", definition.custom_inputs_entrypoint):
        if function and function not in defined:
            return ("reference",), f"the code does not define `{function}`. Give the function that name."
    return None
