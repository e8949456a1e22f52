"""The `definition` decorator. A conftest.py imports this on every pytest run, so it imports nothing heavy."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from pytest_energybench.kernels.declare import FunctionT, as_function

ATTRIBUTE = "energybench_definition"


class Written(NamedTuple):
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
        plain.__dict__[ATTRIBUTE] = Written(keys, function, make_inputs, file, line)
        return cast(FunctionT, plain)

    caller = sys._getframe(1)
    file, line = caller.f_code.co_filename, caller.f_lineno
    return declare
