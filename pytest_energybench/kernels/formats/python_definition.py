"""A Definition that is written in Python, checked as a file's is."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pytest_energybench.errors import InputError
from pytest_energybench.formats.validation import place_in, validate
from pytest_energybench.kernels.declare import PythonDefinition
from pytest_energybench.kernels.formats.cases import Workload
from pytest_energybench.kernels.formats.definition import Definition, fault_in

_TENSOR = re.compile(r"\s*(?:torch\.)?(?P<dtype>\w+)\s*(?:\[(?P<shape>[^][]*)\])?\s*")


def workload_of(written: PythonDefinition) -> Workload:
    path, keys = Path(written.file), dict(written.keys)

    def error(place: str | None, problem: str) -> InputError:
        return InputError(path, ", ".join(filter(None, [f"line {written.line}", place])), problem)

    def spelt_out(group: str, spell: Callable[[Any], Any]) -> Any:
        given = keys[group]
        return {name: spell(one) for name, one in given.items()} if isinstance(given, Mapping) else given

    keys |= {"axes": spelt_out("axes", _axis), **{group: spelt_out(group, _tensor) for group in ("inputs", "outputs")}}
    keys["custom_inputs_entrypoint"] = "make_inputs" if written.make_inputs else None
    try:
        definition = validate(Definition, keys, path, locate=False)
    except InputError as invalid:
        raise error(invalid.place, invalid.problem) from None
    if fault := fault_in(definition):
        raise error(place_in(None, fault[0]), fault[1])
    return Workload(definition.name, definition, path, written.reference, written.make_inputs)


def _axis(written: Any) -> Any:
    if written in ("var", None):
        return {"type": "var"}
    if isinstance(written, str):
        return {"type": "expr", "expression": written}
    return written if isinstance(written, Mapping) else {"type": "const", "value": written}


def _tensor(written: Any) -> Any:
    if isinstance(written, Mapping):
        return written
    if not (found := _TENSOR.fullmatch(str(written))):
        return {"shape": None, "dtype": str(written)}  # whose error lists the dtypes
    shape = found["shape"]
    return {"dtype": found["dtype"], "shape": None if shape is None else shape.replace(",", " ").split()}
