"""Python data to a pydantic model, with faults named by file, line and field."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from pytest_energybench.errors import InputError, suggestion
from pytest_energybench.formats.text import MAX_CONFIG_BYTES, read_text

MAX_SWEEP_POINTS = 10_000
ModelT = TypeVar("ModelT", bound=BaseModel)
Location = Sequence[str | int]
_MAX_FAULTS_SHOWN = 5


def _not_boolean(wanted: str) -> BeforeValidator:
    def check(value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError(f"should be {wanted}, not {str(value).lower()}. Correct it.")
        return value

    return BeforeValidator(check)


Integer = Annotated[int, _not_boolean("a whole number")]
"""Takes 4, 4.0 and "4"; refuses 4.5 and true."""
NUMERIC = _not_boolean("a number")
"""For a float, which would take true for 1. It goes after the bounds, or they do not reach the JSON Schema."""
Folded = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def without_escapes(path: str) -> str:
    r"""Refuse a text whose backslashes were read as escapes.

    In double quotes, the Windows path data\test.jsonl is read as holding a tab.
    """
    if found := re.search(r"[\x00-\x1f]", path):
        raise ValueError(f"{path!r:.80} holds {found[0]!r}, as a backslash starts an escape. In a path, write /.")
    return path


def folded_keys(data: dict[Any, Any]) -> dict[str, Any]:
    folded: dict[str, Any] = {}
    for key, value in data.items():
        if (name := _folded(key)) in folded:
            raise ValueError(f"duplicate key {key!r}, but for its letter case. Remove one of the two.")
        folded[name] = value
    return folded


def _folded(key: object) -> str:
    return str(key).strip().lower()


class ClosedModel(BaseModel):
    """A model for which an unknown key is an error that suggests the nearest one.

    Keys may be in any letter case, and a blank one counts as absent."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _tidy_keys(cls: type[Self], data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data:
            if _folded(key) not in known:
                raise UnknownKeyError(str(key), known)
        return {key: value for key, value in folded_keys(data).items() if value is not None}


class UnknownKeyError(ValueError):
    def __init__(self, key: str, known: Sequence[str]) -> None:
        super().__init__(f"unknown key {key!r}. {suggestion(key, known)}")
        self.key = key


def validate(model: type[ModelT], data: Any, path: Path, line: int | None = None, locate: bool = True) -> ModelT:
    """Validate the data, or raise an error that gives the place.

    `line` is the number of the line, when `data` is one line of a JSONL file. `locate` is False when `data` is only a
    part of the file, so that a fault's line cannot be looked up.
    """
    try:
        return model.model_validate(data)
    except ValidationError as error:
        faults = [_explain(fault, data, path if locate else None, line) for fault in error.errors()[:_MAX_FAULTS_SHOWN]]
        more = error.error_count() - len(faults)
        rest = [f"\n{InputError(path, *fault)}" for fault in faults[1:]] + ([f"\n... and {more} more."] if more else [])
        raise InputError(path, faults[0][0], faults[0][1] + "".join(rest)) from None


def place_in(path: Path | None, location: Location, line: int | None = None) -> str | None:
    """Where a field is in the file, such as "line 12, entries[0].axes".

    Parses the file again, so call it only for an error.
    """
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).lstrip(".")
    line = line or (_line_of(path, location) if path else None)
    return ", ".join(filter(None, [f"line {line}" if line else "", field])) or None


def _explain(fault: ErrorDetails, data: Any, path: Path | None, line: int | None) -> tuple[str | None, str]:
    location = list(_steps_in_data(fault["loc"], data))
    cause = fault.get("ctx", {}).get("error")
    if fault["type"] == "missing":
        problem = f"the required key {fault['loc'][-1]!r} is missing. Add it."
    elif cause is not None:
        problem = str(cause)
        location += [cause.key] if isinstance(cause, UnknownKeyError) else []
    elif fault["type"] == "string_too_short":
        problem = "the text is empty. Fill it in."
    elif fault["type"] == "too_long":
        problem = "it has {actual_length:,} items and the limit is {max_length:,}. List fewer.".format(**fault["ctx"])
    elif fault["type"] == "string_type" and isinstance(fault["input"], int | float):
        problem = f"should be text, but is read as {fault['input']!r:.60}. Put it in quotes."
    else:
        wanted = "should be an object of keys and values" if fault["type"] == "model_type" else fault["msg"]
        problem = f"{wanted.removeprefix('Input ')}, but is {fault['input']!r:.60}. Correct it."
    return place_in(path, location, line), problem


def _steps_in_data(location: Location, data: Any) -> Iterator[str | int]:
    """Leave out the steps that name a member of a union, which the user never wrote."""
    for step in location:
        if isinstance(data, dict) and step not in data:
            step = next((key for key in data if _folded(key) == step), step)
        if (isinstance(data, dict) and step in data) or (isinstance(data, list) and step in range(len(data))):
            data = data[step]  # type: ignore[index]
            yield step


def _line_of(path: Path, location: Location) -> int | None:
    """Find a field's line. JSON is near enough to YAML for YAML's parser to find a line in both."""
    if path.suffix.lower() == ".toml" or not location:
        return None
    try:
        text = read_text(path, MAX_CONFIG_BYTES).replace("\t", " ")
        node = yaml.compose(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (InputError, yaml.YAMLError):
        return None
    line = None
    for step in location:
        if isinstance(node, yaml.MappingNode):
            alike = [pair for pair in node.value if _folded(pair[0].value) == _folded(step)]
            start, node = min(alike, key=lambda pair: pair[0].value != str(step), default=(None, None))
        elif isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step < len(node.value):
            start = node = node.value[step]
        else:
            break
        line = start.start_mark.line + 1 if start else line
    return line
