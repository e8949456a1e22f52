"""A config whose settings are nested, as LLenergyMeasure's are. It is told how to say the same here."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_energybench.errors import InputError
from pytest_energybench.formats.privacy import shown_name
from pytest_energybench.formats.validation import Location, place_in
from pytest_energybench.models.formats.model_config import BUILT_IN_DATASETS

_BESIDE_A_TASK = {"engine", "measurement", "study_name", "study_execution", "runners", "serving_mode"}
_BESIDE_A_MODEL = {"n", "max_new_tokens", "max_output_tokens", "max_input_tokens", "base_url", "slo", "request_rate"}
_OF_THEIR_DATASET = {"source", "n_prompts"}
_OF_A_DATASET = {*_OF_THEIR_DATASET, "synthetic"}
_DEEPEST = 3


def nested_settings(data: Any, anywhere: bool) -> Location | None:
    """Where a mapping names a model and its prompts, below the top.

    It must be LLenergyMeasure's `task`, unless it may be `anywhere`: results often quote the settings behind them.
    """
    for location, parent, settings in _mappings(data, []):
        dataset = settings.get("dataset")
        has_prompts = dataset in BUILT_IN_DATASETS or (isinstance(dataset, dict) and _OF_A_DATASET & set(dataset))
        is_task = location[-1] == "task"
        if (
            isinstance(settings.get("model"), str)
            and (anywhere or location == ["task"] or (is_task and location[0] == "experiments"))
            and (
                has_prompts
                or _BESIDE_A_MODEL & set(settings)
                or (is_task and (_BESIDE_A_TASK & set(parent) or len(parent) == 1))
            )
        ):
            return location
    return None


def refuse_other_forms(data: Any, path: Path) -> None:
    """Raise for nested settings, or for LLenergyMeasure's `dataset`, with the config that they stand for."""
    dataset = data.get("dataset") if isinstance(data, dict) else None
    location: Location | None = [] if isinstance(dataset, dict) and _OF_THEIR_DATASET & set(dataset) else None
    is_flat = isinstance(data, dict) and not {"model", "server", "base_url", "dataset"}.isdisjoint(data)
    if location is None and (is_flat or (location := nested_settings(data, anywhere=True)) is None):
        return
    settings = data
    for step in location:
        settings = settings[step]
    dataset = settings.get("dataset") if isinstance(settings.get("dataset"), dict) else {}
    if location[-1:] != ["task"] and not _OF_THEIR_DATASET & set(dataset):
        problem = (
            "a config's keys, such as `model`, belong at the top of its file, and each config in a file of its own."
        )
        raise InputError(path, place_in(path, location), f"{problem} Move them up, and list what varies under `sweep`.")
    same = {
        "model": shown_name(str(settings.get("model", "NAME"))),
        "dataset": shown_name(str(dataset.get("source", "aienergyscore"))),
        "n": dataset.get("n_prompts", 100),
        "max_new_tokens": settings.get("max_output_tokens", 256),
    }
    raise InputError(
        path,
        place_in(path, location or ["dataset"]),
        f"this is LLenergyMeasure's form, which is not read. Write its task as {json.dumps(same, default=str)}, with "
        "`precision` and `batch_size` for transformers, or `server` for another engine.",
    )


def _mappings(data: Any, location: Location) -> Iterator[tuple[Location, Any, dict[Any, Any]]]:
    """Each mapping below the top, with its place and what holds it."""
    inner = data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ()
    for key, value in inner if len(location) < _DEEPEST else ():
        if isinstance(value, dict):
            yield [*location, key], data, value
        yield from _mappings(value, [*location, key])
