"""The `kernel` and `definition` decorators. A conftest.py imports them on every run, so they import nothing heavy."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import math
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, cast, get_args

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
ATTRIBUTE = "energybench_kernel"
Mode = Literal["forward", "backward", "full"]
Names = str | Iterable[str]
Units = Mapping[str, float | Callable[..., float]]

DEFINITION_ATTRIBUTE = "energybench_definition"


@dataclasses.dataclass(frozen=True)
class Declaration:
    """The arguments of `kernel`."""

    workloads: tuple[str, ...] = ()
    factory: bool = False
    atol: float | None = None
    rtol: float | None = None
    matched_ratio: float | None = None
    mutates: tuple[str, ...] = ()
    check: Callable[..., object] | None = None
    restore: bool = False
    mode: Mode = "forward"
    wrt: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()
    units: Units = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name, bound in (("atol", self.atol), ("rtol", self.rtol)):
            if bound is not None and not (isinstance(bound, int | float) and 0 <= bound < math.inf):
                raise ValueError(f"kernel: {name} must be a finite number, 0 or more, not {bound!r}.")
        if self.matched_ratio is not None and not 0 < self.matched_ratio <= 1:
            raise ValueError(f"kernel: matched_ratio must be above 0 and at most 1, not {self.matched_ratio!r}.")
        if self.check is not None and not callable(self.check):
            raise TypeError(f"kernel: check must be a function that judges the output, not {self.check!r}.")
        if self.mode not in get_args(Mode):
            raise ValueError(f'kernel: mode must be "forward", "backward" or "full", not {self.mode!r}.')
        if not isinstance(self.units, Mapping):
            raise TypeError(f'kernel: units must be counts by name, as in {{"flop": 1e9}}, not {self.units!r}.')


def as_names(names: Names) -> tuple[str, ...]:
    listed = (names,) if isinstance(names, str) else tuple(names)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError("kernel: mutates, wrt and constants take the names of parameters, not their values.")
    return listed


def kernel(
    *workloads: str,
    factory: bool = False,
    atol: float | None = None,
    rtol: float | None = None,
    matched_ratio: float | None = None,
    mutates: Names = (),
    check: Callable[..., object] | None = None,
    restore: bool = False,
    mode: Mode = "forward",
    wrt: Names = (),
    constants: Names = (),
    units: Units | None = None,
) -> Callable[[FunctionT], FunctionT]:
    """Declare a function in a conftest.py or a test module as an implementation of these workloads or globs.

    Its parameters ask by name for inputs, outputs to write into, axes, fixtures and parametrised values.

    factory: the function runs once, unmeasured, and returns the callable that is checked and measured.
    atol, rtol: an element is right within `atol + rtol * |reference|`.
    matched_ratio: the share of the elements that must be right.
    mutates: the inputs that it changes.
    check: judges the output in place of the comparison, as a sampling kernel needs. It takes the output, then
        by name any inputs and `expected`, and returns False or raises AssertionError.
    restore: put back the inputs that it changes before every measured call.
    mode: measure the forward pass, the backward pass alone, or both ("full").
    wrt: the inputs to take gradients for. Default: all the floating-point tensors.
    constants: the inputs that must keep their values in every check.
    units: what one call does, such as {"flop": lambda M, N, K: 2 * M * N * K}. Each gives an `energy_per_<unit>`.
    """
    if not workloads or not all(isinstance(name, str) and name for name in workloads):
        raise TypeError('@kernel needs the name of a workload, or a glob: @kernel("rmsnorm").')
    declaration = Declaration(
        *(workloads, factory, atol, rtol, matched_ratio, as_names(mutates), check, restore),
        *(mode, as_names(wrt), as_names(constants), units or {}),
    )

    def declare(function: FunctionT) -> FunctionT:
        plain = function if isinstance(function, types.FunctionType) else as_function(function)
        plain.__dict__[ATTRIBUTE] = (declaration, *plain.__dict__.get(ATTRIBUTE, ()))
        plain.__dict__["__test__"] = False  # whatever its name, it is no test until it has entries
        return cast(FunctionT, plain)

    return declare


def declarations_for(function: Callable[..., Any], workload: str) -> list[Declaration]:
    """The uppermost one for each mode."""
    by_mode: dict[Mode, Declaration] = {}
    for declaration in function.__dict__[ATTRIBUTE]:
        if any(matches(workload, glob) for glob in declaration.workloads):
            by_mode.setdefault(declaration.mode, declaration)
    return list(by_mode.values())


def matches(workload: str, glob: str) -> bool:
    return workload == glob or fnmatch.fnmatchcase(workload, glob)


def workloads_of(function: Callable[..., Any]) -> list[str]:
    return [name for declaration in function.__dict__[ATTRIBUTE] for name in declaration.workloads]


def as_function(target: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a callable in a plain function.

    An extension's function, a partial or a module cannot carry the declaration itself.
    """

    @functools.wraps(getattr(target, "forward", target), updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    function.__dict__["pytestmark"] = list(getattr(target, "pytestmark", []))
    return function


class PythonDefinition(NamedTuple):
    """A Definition as it was typed, which is checked once a dataset needs it."""

    keys: dict[str, Any]
    reference: Callable[..., Any]
    make_inputs: Callable[..., Any] | None
    file: str
    line: int


def definition(
    name: str | None = None,
    *,
    axes: Mapping[str, Any],
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    constraints: Sequence[str] = (),
    tolerance: Mapping[str, float] | None = None,
    make_inputs: Callable[..., Mapping[str, Any]] | None = None,
    op_type: str = "other",
) -> Callable[[FunctionT], FunctionT]:
    """Declare a function in a conftest.py or a test module as the reference of a workload, in place of a JSON file.

    name: what datasets and `@kernel` call the workload. Default: the function's name.
    axes: each is "var", a size, or an expression of other axes.
    inputs, outputs: each is a tensor, as "float16[rows, width]", or a Python scalar, as "float32".
        A dict is taken as in the JSON format, here and for an axis.
    make_inputs: takes the axes and scalars as a dict, and the device. It returns the `custom` inputs by name.
    """

    def declare(function: FunctionT) -> FunctionT:
        plain = function if isinstance(function, types.FunctionType) else as_function(function)
        keys: dict[str, Any] = {"name": name or plain.__name__, "op_type": op_type, "axes": axes, "inputs": inputs}
        keys |= {"outputs": outputs, "constraints": constraints, "tolerance": tolerance}
        plain.__dict__[DEFINITION_ATTRIBUTE] = PythonDefinition(keys, function, make_inputs, file, line)
        return cast(FunctionT, plain)

    caller = sys._getframe(1)
    file, line = caller.f_code.co_filename, caller.f_lineno
    return declare
