"""An entry joined to its Definition and checked against it, with the id that its tests go by."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_energybench.errors import EnergybenchError, InputError, suggestion
from pytest_energybench.formats.validation import MAX_SWEEP_POINTS, place_in
from pytest_energybench.kernels.formats.catalog import Catalog
from pytest_energybench.kernels.formats.definition import Definition, TensorSpec
from pytest_energybench.kernels.formats.expressions import ExpressionError
from pytest_energybench.kernels.formats.locations import Locator, shown_location
from pytest_energybench.kernels.formats.tensor_files import Header, choose_key, read_headers
from pytest_energybench.kernels.formats.workloads import Descriptor, Entry, PlacedEntry, tag

_NOT_IN_IDS = re.compile(r"[^\w.+-]")


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    definition: Definition | None
    definition_path: Path | None
    reference: Callable[..., Any] | None = None
    make_inputs: Callable[..., Any] | None = None
    """These two are of a Definition that is written in Python."""

    @property
    def has_reference(self) -> bool:
        return bool(self.reference or (self.definition and self.definition.reference))


@dataclasses.dataclass(frozen=True)
class Case:
    id: str
    listed: PlacedEntry
    workload: Workload
    axes: dict[str, int]
    """All of them, const and expr ones too."""

    @property
    def entry(self) -> Entry:
        return self.listed.entry

    @property
    def var_axes(self) -> dict[str, int]:
        definition = self.workload.definition
        return {name: self.axes[name] for name in (definition.var_axes if definition else sorted(self.axes))}

    @property
    def is_generated(self) -> bool:
        """Whether a sweep or a search made it, so that no file lists it."""
        return not self.listed.line and not self.listed.location

    def __str__(self) -> str:
        listed = self.listed
        place = f"line {listed.line}" if listed.line else place_in(None, listed.location[: 1 + bool(listed.dataset)])
        facts = [f"{name}={value}" for name, value in self.var_axes.items()]
        facts += [f"uuid {self.entry.uuid}"] if self.entry.uuid else []
        return f"{self.id} ({', '.join(filter(None, [str(listed.path), place, *facts]))})"


@functools.lru_cache(maxsize=1024)
def id_safe(name: str) -> str:
    """A name as part of a test id that -k can match."""
    return _NOT_IN_IDS.sub("_", name)


def cases_of(
    entries: Sequence[PlacedEntry],
    written: Callable[[str], Workload | None],
    catalog: Catalog,
    locator: Locator,
    warn: Callable[[str], None],
) -> list[Case]:
    """Join each entry to its Definition.

    `written` finds a Definition in Python by its name. That comes before a file's.
    """

    @functools.cache
    def workload_named(name: str | None) -> Workload:
        if name and (workload := written(name)):
            return workload
        start = entries[0].path
        path = catalog.find_definition(name, start) if name else catalog.definition_beside(start)
        definition = catalog.definition(path) if path else None
        definition = definition.as_sol() if definition and name is None else definition
        return Workload(definition.name if definition else name or start.parent.name, definition, path)

    @functools.cache
    def headers_of(written: str, file_format: str) -> dict[str | None, Header]:
        found = locator.local(written, catalog.folders(entries[0].path))
        try:
            return read_headers(found, file_format) if found else {}
        except InputError:
            return {}  # a missing or damaged file is an error of its own items alone

    cases: dict[str, Case] = {}
    by_uuid: dict[tuple[str, str], Case] = {}
    copies: dict[str, int] = {}
    extras: dict[str, None] = {}
    for listed in entries:
        if listed.is_sol and (definition := workload_named(None).definition):
            extras |= dict.fromkeys(_extras(listed.entry, definition))
        case = checked_case(listed, workload_named(listed.workload))
        if case.entry.uuid and (first := by_uuid.setdefault((case.workload.name, case.entry.uuid), case)) is not case:
            if first.entry == case.entry:
                continue  # a file of results lists a workload once for each solution
            raise listed.error(f"this uuid is also that of {first}. Give each entry its own.", "uuid")
        for name, descriptor in case.entry.inputs.items():
            if descriptor.path and (headers := headers_of(descriptor.path, descriptor.format)):
                _check_header(case, name, headers)
        while case.id in cases:  # entries that nothing tells apart, so their order cannot matter
            copies[case.id] = copy = copies.get(case.id, 0) + 1
            case = dataclasses.replace(case, id=_id(case.var_axes, tag(case.id, copy)))
        cases[case.id] = case
    for text in extras:
        warn(text)
    return list(cases.values())


def checked_case(listed: PlacedEntry, workload: Workload) -> Case:
    entry, definition = listed.entry, workload.definition
    axes = _checked_axes(listed, definition) if definition else entry.axes
    identity = entry.uuid or (entry.identity, entry.tolerance and entry.tolerance.model_dump(exclude_none=True))
    if definition and listed.is_sol:
        entry = _as_sol_takes_it(entry, definition)
        listed = dataclasses.replace(listed, entry=entry)
    for name, descriptor in entry.inputs.items():
        if problem := _input_problem(name, descriptor, workload):
            raise listed.error(problem, "inputs", name)
    for name, spec in definition.inputs.items() if definition else ():
        if name not in entry.inputs and spec.shape and not spec.optional:
            line = f'{json.dumps(name)}: {{"type": "random"}}'
            raise listed.error(f"the input {name!r} is missing. Add its file, or the line {line}.", "inputs")
    named = {name: axes[name] for name in definition.var_axes} if definition else axes
    return Case(_id(named, tag(listed.workload, identity)), listed, workload, axes)


def _as_sol_takes_it(entry: Entry, definition: Definition) -> Entry:
    """The entry as SOL-ExecBench reads it.

    Without the inputs that the Definition lacks, and with random values for the tensors that the line omits.
    """
    omitted = (
        name for name, spec in definition.inputs.items() if not definition.is_python_scalar(spec) and not spec.optional
    )
    given = {name: descriptor for name, descriptor in entry.inputs.items() if name in definition.inputs}
    return entry.model_copy(update={"inputs": dict.fromkeys(omitted, Descriptor(format="random")) | given})


def _extras(entry: Entry, definition: Definition) -> Iterator[str]:
    """Warnings of what SOL-ExecBench accepts in a line, though it may be a slip."""
    for name in sorted(entry.inputs.keys() - definition.inputs.keys()):
        yield f"{definition.name} has no input {name!r}, so it is left out. {suggestion(name, definition.inputs)}"
    for name, value in entry.axes.items():
        if (axis := definition.axes.get(name)) is None:
            yield f"{definition.name} has no axis {name!r}, so it sizes nothing. {suggestion(name, definition.axes)}"
        elif axis.type == "const" and value != axis.value:
            yield f"a line sets the const axis {name!r} to {value}, in place of {axis.value}."


def random_entry(definition: Definition, axes: Mapping[str, int], like: Entry | None = None) -> Entry:
    """An entry with no files. Its scalars are those of `like`, or else are left to the functions' defaults."""
    drawn = Descriptor(format="custom" if definition.custom_inputs_entrypoint else "random")
    inputs = {name: drawn for name, spec in definition.inputs.items() if spec.shape or drawn.format == "custom"}
    inputs.update((name, given) for name, given in (like.inputs if like else {}).items() if not given.path)
    return Entry(axes=dict(axes), inputs=inputs, tolerance=like.tolerance if like else None)


def sweep_points(definition: Definition, values: Mapping[str, Sequence[int]]) -> Iterator[dict[str, int]]:
    """Every combination that meets the Definition's constraints on axes."""
    lists = [values[name] for name in definition.var_axes]
    if (count := math.prod(map(len, lists))) > MAX_SWEEP_POINTS:
        problem = f"gives {definition.name} {count:,} points, and the limit is {MAX_SWEEP_POINTS:,}"
        raise EnergybenchError(f"--energybench-sweep {problem}. Give fewer values.")
    points = (dict(zip(definition.var_axes, point, strict=True)) for point in itertools.product(*lists))
    return (point for point in points if is_valid(definition, point))


def is_valid(definition: Definition, var_axes: Mapping[str, int]) -> bool:
    try:
        return not definition.broken_constraint(definition.all_axes(var_axes))
    except ExpressionError:
        return False


def _id(axes: Mapping[str, int], ending: str) -> str:
    return "-".join(
        [*(f"{id_safe(name)}{'_' if name[-1].isdigit() else ''}{axes[name]}" for name in sorted(axes)), ending]
    )


def _checked_axes(listed: PlacedEntry, definition: Definition) -> dict[str, int]:
    given = listed.entry.axes
    for name in given:
        if name not in definition.axes and not definition.is_sol:
            problem = f"{definition.name} has no axis {name!r}. {suggestion(name, definition.var_axes)}"
            raise listed.error(problem, "axes", name)
    for name in definition.var_axes:
        if name not in given:
            raise listed.error(f"the var axis {name!r} of {definition.name} has no value. Add it.", "axes")
    try:
        axes = definition.all_axes(given)
        broken = definition.broken_constraint(axes)
    except ExpressionError as error:
        raise listed.error(str(error), "axes") from None
    for name, value in {} if definition.is_sol else given.items():
        # Only the Workload Dataset forbids repeating a fixed value.
        if (kind := definition.axes[name].type) != "var" and (listed.dataset or value != axes[name]):
            problem = f"{name!r} is a {kind} axis, which {definition.name} sets to {axes[name]}. Remove it here."
            raise listed.error(problem, "axes", name)
    if broken:
        raise listed.error(f"{broken}. Correct the axes.", "axes")
    return axes


def _input_problem(name: str, descriptor: Descriptor, workload: Workload) -> str | None:
    if (definition := workload.definition) is None:
        return None
    spec = definition.inputs.get(name)
    if spec and descriptor.strides is not None and len(descriptor.strides) != len(spec.shape or ()):
        return f"`strides` has {len(descriptor.strides)} numbers for {len(spec.shape or ())} dimensions. Correct it."
    if name not in definition.inputs:
        return f"{definition.name} has no input {name!r}. {suggestion(name, definition.inputs)}"
    if descriptor.format == "custom" and not definition.custom_inputs_entrypoint:
        return f"a custom input needs `custom_inputs_entrypoint` in {workload.definition_path}. Add it there."
    return _scalar_problem(definition.inputs[name], descriptor.value) if descriptor.format == "scalar" else None


def _scalar_problem(spec: TensorSpec, value: Any) -> str | None:
    if spec.shape:
        return (
            f"the Definition has a tensor of the shape [{', '.join(spec.shape)}], not a scalar. Give a file or random."
        )
    if not re.search("float|complex", spec.dtype) and not float(value or 0).is_integer():
        return f"the Definition has the dtype {spec.dtype}, but the value is {value}. Give a whole number."
    return None


def _check_header(case: Case, name: str, headers: dict[str | None, Header]) -> None:
    descriptor, definition = case.entry.inputs[name], case.workload.definition
    try:
        header = headers[choose_key(headers, descriptor.tensor_key, name, shown_location(descriptor.path or ""))]
    except InputError:
        return  # as with a missing file
    if definition and (mismatch := header.mismatch(definition.inputs[name], case.axes)):
        raise case.listed.error(
            f"{shown_location(descriptor.path or '')} {mismatch}. Correct the entry or the file.", "inputs", name
        )
