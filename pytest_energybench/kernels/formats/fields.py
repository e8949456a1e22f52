"""Field types that the kernel formats share."""

from __future__ import annotations

import difflib
import functools
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StringConstraints, model_validator

from pytest_energybench.formats.validation import NUMERIC, Integer, UnknownKeyError, folded_keys

_MISSPELLING_SIMILARITY = 0.8

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Size = Annotated[Integer, Field(ge=0, lt=2**63)]
Bound = Annotated[float, Field(ge=0, allow_inf_nan=False), NUMERIC]


class OpenModel(BaseModel):
    """The base of formats that other tools keep extending: a foreign key is ignored, but a misspelt one is an error.

    Keys may be in any letter case, and an optional one that is null counts as absent.
    """

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _tidy_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known, required = _keys(cls)
        if not data.keys() <= known:
            data = _folded(data, known)
        if None in data.values():
            data = {key: value for key, value in data.items() if value is not None or key in required}
        return cls._from_dialect(data)

    @classmethod
    def _from_dialect(cls, data: dict[str, Any]) -> dict[str, Any]:
        return data


@functools.cache
def _keys(model: type[BaseModel]) -> tuple[set[str], set[str]]:
    """All the model's keys, and those that are required."""
    known, required = set(), set()
    for name, field in model.model_fields.items():
        alias = field.validation_alias
        names = {str(choice) for choice in alias.choices} if isinstance(alias, AliasChoices) else {name}
        known |= names
        required |= names if field.is_required() else set()
    return known, required


def _folded(data: dict[str, Any], known: set[str]) -> dict[str, Any]:
    folded = folded_keys(data)
    for key in folded.keys() - known:
        if meant := _misspelt(key, frozenset(known - folded.keys())):
            raise UnknownKeyError(key, meant)
    return folded


@functools.lru_cache(maxsize=1024)
def _misspelt(key: str, absent: frozenset[str]) -> list[str]:
    return difflib.get_close_matches(key, absent, n=1, cutoff=_MISSPELLING_SIMILARITY)


class Tolerance(OpenModel):
    """An element is right within `atol + rtol * |reference|`. What is left out fits the output's dtype and size."""

    atol: Bound | None = Field(default=None, validation_alias=AliasChoices("atol", "max_atol"))
    rtol: Bound | None = Field(default=None, validation_alias=AliasChoices("rtol", "max_rtol"))
    matched_ratio: Annotated[float, Field(gt=0, le=1), NUMERIC] | None = Field(
        default=None, validation_alias=AliasChoices("matched_ratio", "required_matched_ratio", "required_match_ratio")
    )
    """The share of the elements that must be right. Default: all."""
    max_error_cap: Bound | None = None
    """No element may be further off than this, whatever `matched_ratio` allows."""

    def overridden_by(self, other: Tolerance | None) -> Tolerance:
        return self.model_copy(update=other.model_dump(exclude_none=True)) if other else self


SOL_DEFAULTS = Tolerance(atol=1e-2, rtol=1e-2, matched_ratio=0.99)
"""What a SOL-ExecBench line's tolerance means by the keys that it leaves out."""
