"""A model config file to its sweep points."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from pydantic import BaseModel

from pytest_energybench.errors import InputError, suggestion
from pytest_energybench.formats import privacy
from pytest_energybench.formats.text import MAX_NESTING, read_document
from pytest_energybench.formats.validation import MAX_SWEEP_POINTS, Location, place_in, validate
from pytest_energybench.models.formats.effects import faults, why_no_effect
from pytest_energybench.models.formats.model_config import ModelConfig, ModelConfigFile, Synthetic, SyntheticDataset
from pytest_energybench.models.formats.other_forms import refuse_other_forms

MAX_SWEPT_KEYS = 100
_SYNTHETIC_KEYS = [f"dataset.synthetic.{name}" for name in Synthetic.model_fields]
_OPEN_MAPPINGS = ("options", "extra_body", "fail", "budget", "generate", "slo", "server", "quality")
_HASHED_IN_IDS = ("options", "extra_body", "fail", "budget")
"""Ids hold only a hash of these keys' lists and mappings. Baselines are keyed by ids, so that must stay."""
_OF_THE_PROMPTS = ("dataset", "max_new_tokens", "ignore_eos", "chat", "context_length")
_LONGEST_AXIS = 80
_LABEL = re.compile(r"[a-z]{1,10}([_-][a-z]{1,10})?")
_SECRET_KEY = re.compile(r"[._](token|key|secret|password)$", re.IGNORECASE)
"""Narrower than `privacy.names_a_secret`, which decides what is shown. This goes into ids, so it must not grow."""
Axis = int | float | str | bool


class _Swept(NamedTuple):
    written: Any
    axis: Axis
    """Tells it from the key's other values: itself, or a hash."""
    shown: Axis

    @property
    def hashed(self) -> Axis:
        """A text as it is shown, and a list or a mapping as its hash."""
        return self.shown if isinstance(self.written, str) else self.axis


@dataclasses.dataclass(frozen=True)
class SweepPoint:
    config: ModelConfig
    axes: dict[str, Axis]
    """The swept keys and their values here, safe to show and store."""

    label: str = ""
    """The point's part of a test id.

    Readable, and unchanged by the order of the sweep or the rest of the file. Empty if nothing is swept. The backend is
    left out, so that the backends of one point share it.
    """

    @property
    def prompt_axes(self) -> dict[str, Axis]:
        """The swept keys that change what is asked. Points that differ in these are no rivals."""
        return {
            key: value
            for key, value in self.axes.items()
            if key.partition(".")[0] in _OF_THE_PROMPTS and key.rpartition(".")[2] not in ("n", "seed")
        }


def _label(axes: dict[str, Axis], words: dict[str, Axis]) -> str:
    keys = sorted(set(axes) - {"backend"})
    shown = [identifier(f"{key.rpartition('.')[2]}_{_tail(words[key])}") for key in keys]
    return "-".join([*shown, _tag([(key, axes[key]) for key in keys])]) if keys else ""


def identifier(text: str) -> str:
    """Text that can stand in a test id and in a `-k` expression.

    Kernel ids keep more characters and hash otherwise. Baselines are keyed by both kinds, so they cannot be merged."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text).strip("_")


def read_config(path: Path) -> tuple[str, list[SweepPoint]]:
    """The config's name, and its points."""
    if (data := read_document(path)) is None:
        raise InputError(path, None, "the file holds no settings. Add `model` or `dataset`, or delete it.")
    refuse_other_forms(data, path)
    file = validate(ModelConfigFile, data, path)
    fixed = file.model_dump(include=set(ModelConfig.model_fields), exclude_unset=True)
    sweep: dict[str, list[_Swept]] = {}
    places = {}
    for written, location, values in _flattened(file.sweep, ["sweep"]):
        key = _full_key(written, path, location)
        if key in sweep:
            raise InputError(path, place_in(path, location), f"{key} is swept twice. Remove one of the two.")
        if len(sweep) == MAX_SWEPT_KEYS:
            problem = f"more keys are swept than the limit of {MAX_SWEPT_KEYS}. Move those with one value out of it."
            raise InputError(path, place_in(path, ["sweep"]), problem)
        places[key] = location
        sweep[key] = _checked_values(key, values if isinstance(values, list) else [values], path, location)
        if (size := math.prod(map(len, sweep.values()))) > MAX_SWEEP_POINTS:
            raise _too_many(size, path)

    chosen = [dict(zip(sweep, combination, strict=True)) for combination in itertools.product(*sweep.values())]
    configs = []
    for values in chosen:
        settings = fixed
        for key in sorted(sweep, key=lambda key: key.count(".")):  # outer keys first
            settings = _with_value(settings, key, values[key].written, path, places[key])
        configs.append(validate(ModelConfig, settings, path).with_inherited())
    for key, location in places.items():
        if all(reasons := [why_no_effect(key, config) for config in configs]):
            problem = f"sweeping {key} would measure the same thing each time: {reasons[0]}"
            raise InputError(path, place_in(path, location), problem)
    for location, problem in (fault for config in configs for fault in faults(config)):
        raise InputError(path, place_in(path, places.get(".".join(location), location)), problem)

    # No baseline is keyed by a hash of a server's options, so those are spelt out.
    hashed = set(_HASHED_IN_IDS) - ({"options"} if all(one.chosen_backend == "openai" for one in configs) else set())
    points = []
    for config, values in zip(configs, chosen, strict=True):
        words = {key: one.hashed if key.partition(".")[0] in hashed else one.shown for key, one in values.items()}
        label = _label({key: one.axis for key, one in values.items()}, words)
        points.append(SweepPoint(config, {key: one.shown for key, one in values.items()}, label))
    return file.name or re.sub(r"\.energy$", "", path.stem, flags=re.IGNORECASE), points


def _too_many(size: int, path: Path) -> InputError:
    problem = f"the sweep has at least {size:,} points and the limit is {MAX_SWEEP_POINTS:,}. Split it, or list fewer."
    return InputError(path, place_in(path, ["sweep"]), problem)


def _flattened(sweep: dict[str, Any], location: Location) -> Iterator[tuple[str, Location, Any]]:
    """Flatten nested keys into dotted ones.

    TOML reads a dotted key as nested tables, so both spellings mean the same.
    """
    for key, values in sweep.items():
        here = [*location, str(key)]
        if isinstance(values, dict) and values:
            yield from _flattened(values, here)
        else:
            yield ".".join(map(str, here[1:])), here, values


def _full_key(written: str, path: Path, location: Location) -> str:
    if written.count(".") >= MAX_NESTING:
        raise InputError(path, place_in(path, ["sweep"]), f"a key is nested more than {MAX_NESTING} deep. Flatten it.")
    first, dot, rest = written.partition(".")
    if written.lower() in ModelConfig.model_fields or first.lower() in _OPEN_MAPPINGS:
        return f"{first.lower()}{dot}{rest}"  # the keys inside an open mapping are another library's
    for key in _SYNTHETIC_KEYS:
        if f".{key}".endswith(f".{written.lower()}"):
            return key
    known = [*ModelConfig.model_fields, *_SYNTHETIC_KEYS, *Synthetic.model_fields]
    raise InputError(path, place_in(path, location), f"unknown key {written!r}. {suggestion(written, known)}")


def _checked_values(key: str, values: list[Any], path: Path, location: Location) -> list[_Swept]:
    if not values:
        raise InputError(path, place_in(path, location), "there are no values to sweep. List some, or remove the key.")
    if len(values) > MAX_SWEEP_POINTS:
        raise _too_many(len(values), path)
    checked: dict[str, _Swept] = {}
    for index, value in enumerate(values):
        try:
            clean: Any = validate(ModelConfig, _with_value({}, key, value, path, location), path)
        except InputError as error:
            raise InputError(path, place_in(path, [*location, index]), error.problem) from None
        for step in key.split("."):
            clean = dict(clean).get(step if isinstance(clean, dict) else step.lower())
        axis = _axis(key, clean)
        shown = _shown(key, clean, axis)
        if repr(axis) in checked:
            raise InputError(path, place_in(path, [*location, index]), f"{shown!r} is listed twice. Remove one.")
        checked[repr(axis)] = _Swept(value, axis, shown)
    is_distinct = len({repr(one.shown) for one in checked.values()}) == len(checked)
    return [one if is_distinct else one._replace(shown=one.hashed) for one in checked.values()]


def _with_value(settings: dict[str, Any], key: str, value: Any, path: Path, location: Location) -> dict[str, Any]:
    first, _, rest = key.partition(".")
    if not rest:
        return {**settings, first: value}
    inner = {} if settings.get(first) is True else settings.get(first) or {}
    if isinstance(inner, str) and inner.strip().lower() == "synthetic":
        inner = {}
    if not isinstance(inner, dict):
        problem = f"{first} is {inner!r:.60}, which has no {rest} to sweep. Change one of the two."
        raise InputError(path, place_in(path, location), problem)
    return {**settings, first: _with_value(inner, rest, value, path, location)}


def _axis(key: str, value: Any) -> Axis:
    if key == "base_url" and value:
        return privacy.shown_url(value)
    if _SECRET_KEY.search(key):
        return _tag(value)
    if isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, SyntheticDataset):
        lengths = value.model_dump(exclude_none=True)["synthetic"]
        return "_".join(["synthetic", *(f"{name}_{number}" for name, number in lengths.items())])
    return "default" if value is None else _tag(_plain(value))


def _shown(key: str, value: Any, axis: Axis) -> Axis:
    """The value as it may be shown: a text's hash unless it is harmless, and a list or a mapping in words."""
    if privacy.names_a_secret(key) and isinstance(value, str | list | dict):
        return _tag(value)
    if isinstance(value, str):
        return axis if _may_be_shown(key, str(axis)) else _tag(value)
    if value is None or axis != _tag(_plain(value)):
        return axis
    text = ", ".join(f"{name}={one}" if name else one for name, one in privacy.flattened("", _plain(value))) or "none"
    return text if len(text) <= _LONGEST_AXIS else f"...{text[-_LONGEST_AXIS:]}"


def _may_be_shown(key: str, text: str) -> bool:
    """A swept text names its tests, so a plain short word is let through too."""
    if key == "base_url":
        return all(
            map(privacy.is_harmless, filter(None, urlsplit(text if "//" in text else f"//{text}").path.split("/")))
        )
    return privacy.shown_setting(key, text) == text or bool(_LABEL.fullmatch(text))


def _plain(value: Any) -> Any:
    return value.model_dump(exclude_unset=True) if isinstance(value, BaseModel) else value


def _tail(value: Axis) -> str:
    return re.split(r"[/\\]", str(value).rstrip("/\\").removesuffix("/v1"))[-1][-60:]


def _tag(value: Any) -> str:
    try:
        text = json.dumps(value, sort_keys=True, default=str)
    except TypeError:  # YAML allows keys of mixed types, which have no order
        text = ascii(value)
    return hashlib.sha256(text.encode()).hexdigest()[:6]
