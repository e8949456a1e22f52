"""Entries to run, from a Workload Dataset, FlashInfer Trace lines or SOL-ExecBench lines."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, JsonValue, RootModel, ValidationInfo, field_validator, model_validator

from pytest_energybench.errors import InputError, suggestion
from pytest_energybench.formats.json_keys import starts_an_array
from pytest_energybench.formats.text import head, read_json, read_json_lines
from pytest_energybench.formats.validation import Location, place_in, validate
from pytest_energybench.kernels.formats.fields import Name, OpenModel, Size, Tolerance

MAX_ENTRIES = 100_000
FILE_FORMATS = ("safetensors", "numpy_npy", "pytorch_pt")
_FORMATS = (*FILE_FORMATS, "scalar", "literal", "random", "custom")
_FORMAT_ALIASES = {"numpy_npz": "numpy_npy", "npy": "numpy_npy", "npz": "numpy_npy", "pt": "pytorch_pt"}
_TAG_CHARACTERS = 8


class Descriptor(OpenModel):
    """Where one input's value comes from."""

    format: Literal["safetensors", "numpy_npy", "pytorch_pt", "scalar", "literal", "random", "custom"] = Field(
        validation_alias=AliasChoices("format", "type")
    )
    path: Name | None = None
    tensor_key: str | None = None
    value: JsonValue = None
    """A scalar's number. A literal is any other argument, such as a text, and is passed as it stands."""
    strides: list[Size] | None = None
    """In elements. A safetensors file cannot hold them."""
    seed: Size = 0

    @classmethod
    def _from_dialect(cls, data: dict[str, Any]) -> dict[str, Any]:
        kinds = {_format(data[key]) for key in ("format", "type") if key in data}
        if len(kinds) > 1:
            raise ValueError("`format` and `type` disagree. Keep one.")
        if not kinds:
            raise ValueError(
                f"the required key 'format' is missing. Add it, or 'type', as one of: {', '.join(_FORMATS)}."
            )
        return {**data, "format": kinds.pop()}

    @field_validator("value", mode="before")
    @classmethod
    def _is_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        if info.data.get("format") == "literal":
            return value
        if isinstance(value, str):
            if (word := value.strip().lower()) in ("true", "false"):
                return word == "true"
            with contextlib.suppress(ValueError):
                value = int(word) if word.lstrip("+-").isdecimal() else float(word)
        if not isinstance(value, int | float) or (isinstance(value, int) and value.bit_length() > 64):
            raise ValueError(f"should be a number such as 1e-6, true or false, but is {value!r:.60}. Correct it.")
        return value

    @model_validator(mode="after")
    def _has_what_its_format_needs(self) -> Self:
        needs = {"path": self.format in FILE_FORMATS} | (
            {} if self.format == "literal" else {"value": self.format == "scalar"}
        )
        for key, needed in needs.items():
            if needed and getattr(self, key) is None:
                raise ValueError(f"the required key {key!r} is missing from this {self.format} input. Add it.")
            if not needed and getattr(self, key) is not None:
                raise ValueError(f"a {self.format} input takes no {key!r}. Remove it, or correct the format.")
        return self

    @property
    def identity(self) -> tuple[object, ...]:
        """What identifies the input, however its descriptor was spelt."""
        path = self.path and self.path.replace("\\", "/").removeprefix("./")
        value = float(self.value) if isinstance(self.value, int | float) else self.value
        return self.format, path, self.tensor_key, value, self.seed, *(self.strides or ())


def _format(written: Any) -> str:
    name = str(written).strip().lower()
    if (name := _FORMAT_ALIASES.get(name, name)) not in _FORMATS:
        raise ValueError(f"unknown kind of input {written!r:.60}. {suggestion(name, _FORMATS)}")
    return name


class Entry(OpenModel):
    axes: dict[Name, Size]
    inputs: dict[Name, Descriptor]
    uuid: Name | None = None
    tolerance: Tolerance | None = None

    @property
    def identity(self) -> list[tuple[object, ...]]:
        return sorted((name, *descriptor.identity) for name, descriptor in self.inputs.items())


class Environment(OpenModel):
    """Where the entries were recorded."""

    device: Name
    libs: dict[str, str]
    framework: str | None = None
    model: str | None = None

    @model_validator(mode="after")
    def _model_comes_with_framework(self) -> Self:
        if self.framework and not self.model:
            raise ValueError("the key 'model' is required when 'framework' is set. Add it, or remove 'framework'.")
        return self


class WorkloadDataset(OpenModel):
    name: Name
    workload: Name
    """The name of the Definition."""
    description: str | None = None
    environment: Environment
    entries: list[Entry]


class TraceLine(OpenModel):
    """One line of a FlashInfer Trace file. Another tool's evaluation of it is not read."""

    definition: Name
    workload: Entry


@dataclasses.dataclass(frozen=True)
class PlacedEntry:
    """An entry, and where it stands."""

    entry: Entry
    workload: str | None
    """None on a SOL-ExecBench line, whose Definition is the one beside the file."""
    path: Path
    location: Location = ()
    line: int | None = None
    dataset: WorkloadDataset | None = None

    @property
    def is_sol(self) -> bool:
        return self.workload is None

    def error(self, problem: str, *steps: str) -> InputError:
        return InputError(self.path, place_in(self.path, (*self.location, *steps), self.line), problem)


def read_dataset(path: Path) -> list[PlacedEntry]:
    data = read_json(path)
    if isinstance(data, dict) and isinstance(data.get("entries"), list):
        _check_count(len(data["entries"]), path)
    dataset = validate(WorkloadDataset, data, path)
    return [
        PlacedEntry(entry, dataset.workload, path, ("entries", index), dataset=dataset)
        for index, entry in enumerate(dataset.entries)
    ]


def read_lines(path: Path) -> list[PlacedEntry]:
    """The entries of a file that has one on each line, or all in one JSON array."""
    if starts_an_array(head(path)):
        items = read_json(path)
        _check_count(len(items), path)
        if items and isinstance(items[0], dict) and _is_trace(items[0]):
            traces = validate(RootModel[list[TraceLine]], items, path).root
            return [PlacedEntry(one.workload, one.definition, path, (at, "workload")) for at, one in enumerate(traces)]
        return [
            PlacedEntry(one, None, path, (at,))
            for at, one in enumerate(validate(RootModel[list[Entry]], items, path).root)
        ]
    listed = []
    for count, (line, data) in enumerate(read_json_lines(path), start=1):
        _check_count(count, path)
        if isinstance(data, dict) and _is_trace(data):
            trace = validate(TraceLine, data, path, line)
            listed.append(PlacedEntry(trace.workload, trace.definition, path, ("workload",), line))
        else:
            listed.append(PlacedEntry(validate(Entry, data, path, line), None, path, (), line))
    return listed


def _is_trace(data: dict[str, Any]) -> bool:
    return any(key.lower() in ("workload", "definition") for key in data)


def _check_count(count: int, path: Path) -> None:
    if count > MAX_ENTRIES:
        raise InputError(path, None, f"there are more entries than the limit of {MAX_ENTRIES:,}. Split the file.")


def tag(*identity: object) -> str:
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:_TAG_CHARACTERS]
