"""`energybench schema`: JSON Schemas for editors, generated from the models that read the files."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from pytest_energybench.errors import EnergybenchError, InputError, suggestion
from pytest_energybench.kernels.formats.definition import Definition
from pytest_energybench.kernels.formats.solution import Solution
from pytest_energybench.kernels.formats.workloads import TraceLine, WorkloadDataset
from pytest_energybench.models.formats.model_config import ModelConfigFile
from pytest_energybench.reports.text import printable
from pytest_energybench.results.record import Record
from pytest_energybench.system.writing import write_whole

FORMATS: dict[str, tuple[type[BaseModel], str]] = {
    "config": (ModelConfigFile, "a language model's config, in YAML, TOML or JSON"),
    "dataset": (WorkloadDataset, "a Workload Dataset"),
    "definition": (Definition, "a kernel's Definition"),
    "solution": (Solution, "a Solution or Implementation"),
    "trace": (TraceLine, "one line of a Trace file"),
    "record": (Record, 'what a saved run holds for one test, under extra_info["energybench"]'),
}


class _WithEverySpelling(GenerateJsonSchema):
    """Generates a schema that has every spelling of each key.

    pydantic lists only the first of a key's spellings, so an editor would flag files that we read.
    """

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        made = super().model_schema(schema)
        for field in schema["cls"].model_fields.values():
            if isinstance(field.validation_alias, AliasChoices):
                spellings = [str(choice) for choice in field.validation_alias.choices]
                made["properties"] |= dict.fromkeys(spellings, made["properties"][spellings[0]])
                if field.is_required():
                    made["required"].remove(spellings[0])
                    made.setdefault("allOf", []).append({"anyOf": [{"required": [key]} for key in spellings]})
        return made


def json_schema(name: str) -> dict[str, Any]:
    if name not in FORMATS:
        raise EnergybenchError(f"unknown format {name!r}. {suggestion(name, FORMATS)}")
    generated = FORMATS[name][0].model_json_schema(schema_generator=_WithEverySpelling)
    return {"$schema": GenerateJsonSchema.schema_dialect, **generated}


def show_or_write(name: str | None, folder: Path | None) -> int:
    if folder:
        for one in [name] if name else FORMATS:
            _write(folder / f"{one}.schema.json", json_schema(one))
    elif name:
        print(json.dumps(json_schema(name), indent=2))
    else:
        print("\n".join(f"{one:<12}{what}" for one, (_, what) in FORMATS.items()))
    return 0


def _write(path: Path, schema: dict[str, Any]) -> None:
    try:
        write_whole(path, json.dumps(schema, indent=2) + "\n")
    except OSError as error:
        raise InputError(path, None, f"cannot be written: {error.strerror}. Name another folder.") from None
    print(f"Wrote {printable(str(path))}")
