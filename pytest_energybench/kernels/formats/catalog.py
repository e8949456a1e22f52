"""Finds Definitions, Solutions and datasets by their keys and by the names inside them, broken ones too."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from pytest_energybench.errors import InputError
from pytest_energybench.formats.json_keys import key_paths, starts_an_array
from pytest_energybench.formats.text import HEAD_BYTES, head, read_json
from pytest_energybench.kernels.formats.definition import read_definition
from pytest_energybench.kernels.formats.solution import read_solution
from pytest_energybench.kernels.formats.workloads import PlacedEntry, read_dataset, read_lines

Kind = Literal["dataset", "definition", "solution", "lines"]

# A file is of a kind if it has one of the first keys, and that many of the first and second together.
_Sign = tuple[Kind, set[str], set[str], int]
_SIGNS: dict[str, list[_Sign]] = {
    ".json": [
        ("solution", {"sources.content", "spec.entry_point"}, {"spec.language", "author", "definition", "workload"}, 2),
        ("dataset", {"entries.axes"}, {"workload", "entries.inputs", "environment"}, 2),
        ("dataset", {"workload"}, {"name", "entries", "entries.inputs", "environment.device", "environment.libs"}, 3),
        ("definition", {"inputs.*.shape", "axes.*.type"}, {"axes", "outputs", "reference"}, 3),
    ],
    ".jsonl": [
        ("lines", {"workload.axes", "workload.inputs"}, {"definition", "workload.uuid"}, 2),
        ("lines", {"axes", "inputs.*.type"}, {"inputs", "uuid"}, 3),
        ("lines", {"inputs.*.format"}, {"axes"}, 2),
    ],
}
_ANY_SIGN = re.compile("axes|workload|sources|entry_point|shape|uuid", re.IGNORECASE)
_LONG_HEAD_BYTES = 16 * 2**20
# Code, a log or a description can be long enough to push the other keys out of the head.
_LONG_VALUE_KEY = re.compile(r'"(sources|reference|evaluation|description)"\s*:', re.IGNORECASE)

_WITH_ENTRIES = ("dataset", "lines")
_PASSED_OVER = {"node_modules", "__pycache__", "site-packages"}


@dataclasses.dataclass(frozen=True)
class FileKind:
    kind: Kind
    texts: dict[str, str]
    """The top-level keys that hold text, such as `name`."""
    evaluated: bool
    """Whether the lines carry another tool's results."""


def file_kind(path: Path) -> FileKind | None:
    signs = _SIGNS.get(path.suffix.lower(), [])
    if not signs:
        return None
    text = head(path)
    if starts_an_array(text) and (listed := _recognised(text, _SIGNS[".jsonl"])):
        return listed  # lines, saved as one array
    seen = _recognised(text, signs)
    if seen is None and _LONG_VALUE_KEY.search(text):
        return _recognised(head(path, _LONG_HEAD_BYTES), signs)
    return seen


def _recognised(text: str, signs: list[_Sign]) -> FileKind | None:
    if len(text) <= HEAD_BYTES and not _ANY_SIGN.search(text):  # the quick way out, for a short text
        return None
    keys, texts = key_paths(text)
    for kind, telling, supporting, needed in signs:
        if keys & telling and len(keys & (telling | supporting)) >= needed:
            return FileKind(kind, texts, evaluated="evaluation.status" in keys)
    return None


@dataclasses.dataclass(frozen=True)
class _IndexEntry:
    path: Path
    kind: str
    name: str
    workload: str


class Catalog:
    """An index of the kernel files. Each folder is listed once, and each file read once."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._index_entries: dict[str, list[_IndexEntry]] = {}
        self.file_kind = functools.cache(file_kind)
        self.definition = functools.cache(read_definition)
        self.solution = functools.cache(read_solution)
        self.entries = functools.cache(self._entries)
        self.folders = functools.cache(self._folders)
        self._index = functools.cache(self._indexed)

    def find_definition(self, name: str, start: Path) -> Path | None:
        """The nearest Definition of this name to the file `start`."""
        for folder in self.folders(start):
            if entries := self._index(folder).get(("definition", name)):
                return _only(entries, folder, start)
        return None

    def definition_beside(self, start: Path) -> Path | None:
        entries = [entry for entry in self._under(start.parent) if entry.kind == "definition"]
        beside = [entry for entry in entries if entry.path.parent == start.parent]
        usual = [entry for entry in beside if entry.path.name.lower() == "definition.json"]
        return _only(usual or beside, start.parent, start) if beside else None

    def definition_names(self, start: Path) -> list[str]:
        return [name for kind, name in self._index(self.folders(start)[-1]) if kind == "definition"]

    def find_solutions(self, workload: str, definition: Path | None, start: Path) -> dict[str, list[Path]]:
        """The Solutions of a Definition, by name. Several that share a name and are equally near are all given.

        One that has a Definition of the same name nearer to itself belongs to that one.
        """
        found: dict[str, list[Path]] = {}
        for folder in self.folders(start):
            by_name: dict[str, list[_IndexEntry]] = {}
            for entry in self._index(folder).get(("solution", workload), ()):
                if entry.name not in found and self._belongs(entry, definition):
                    by_name.setdefault(entry.name, []).append(entry)
            found.update((name, _nearest(entries, folder)) for name, entries in by_name.items())
        return found

    def datasets_for(
        self, module: Path, run_paths: Sequence[Path], is_ignored: Callable[[Path], bool]
    ) -> dict[str, list[Path]]:
        """By workload, its datasets within the run's paths or, if it has none there, those nearest to the module."""
        found: dict[str, list[Path]] = {}
        for places in (run_paths, *([folder] for folder in self.folders(module))):
            files = dict.fromkeys(path for place in places for path in self._datasets_in(place, is_ignored))
            here: dict[str, list[Path]] = {}
            for path in files:
                for name in self._workloads_in(path):
                    here.setdefault(name, []).append(path)
            found = here | found
        return found

    def repeats(self, path: Path) -> bool:
        """Whether the file is another tool's results, for workloads that have files of their own."""
        root = trace_set_root(path) if (seen := self.file_kind(path)) and seen.evaluated else None
        return bool(root and (root / "workloads").is_dir() and not path.is_relative_to(root / "workloads"))

    def _datasets_in(self, place: Path, is_ignored: Callable[[Path], bool]) -> Iterator[Path]:
        if place.is_dir():
            paths = (entry.path for entry in self._under(place) if entry.kind == "entries")
            yield from (path for path in paths if not is_ignored(path))
        elif (seen := self.file_kind(place)) and seen.kind in _WITH_ENTRIES:
            yield place

    def _workloads_in(self, path: Path) -> list[str]:
        """The workloads that a file has entries for.

        Of a file that cannot be read, what its start names, so that its error shows where it is needed.
        """
        seen = self.file_kind(path)
        assert seen is not None
        named = [seen.texts[key] for key in ("definition", "workload") if key in seen.texts]
        with contextlib.suppress(InputError):
            if seen.kind == "dataset" and named:
                return named[-1:]
            if None not in (names := dict.fromkeys(listed.workload for listed in self.entries(path))):
                return list(map(str, names))
        with contextlib.suppress(InputError):
            if not named and (beside := self.definition_beside(path)):
                return [self.definition(beside).name]
        return named

    def _entries(self, path: Path) -> list[PlacedEntry]:
        return (read_lines if (seen := self.file_kind(path)) and seen.kind == "lines" else read_dataset)(path)

    def _belongs(self, solution: _IndexEntry, definition: Path | None) -> bool:
        for folder in self.folders(solution.path):
            if entries := self._index(folder).get(("definition", solution.workload)):
                return any(entry.path == definition for entry in entries)
        return True

    def _folders(self, file: Path) -> list[Path]:
        """The folders in which a file's references are looked for.

        From the file's folder up to the root of its tree: pytest's root, or its trace set's if that is higher.
        """
        parents = list(file.parents)
        roots = (file.parent, self._root, trace_set_root(file))
        return parents[: max(height for height, folder in enumerate(parents) if folder in roots) + 1]

    def _indexed(self, folder: Path) -> dict[tuple[str, str], list[_IndexEntry]]:
        index: dict[tuple[str, str], list[_IndexEntry]] = {}
        for entry in self._under(folder):
            index.setdefault((entry.kind, entry.workload), []).append(entry)
        return index

    def _under(self, folder: Path) -> list[_IndexEntry]:
        key = os.path.realpath(folder)
        if key not in self._index_entries:
            self._index_entries[key] = []  # so that a link back to this folder ends here
            self._index_entries[key] = list(self._listed(folder))
        return self._index_entries[key]

    def _listed(self, folder: Path) -> Iterable[_IndexEntry]:
        with contextlib.suppress(OSError):
            for child in sorted(os.scandir(folder), key=lambda child: child.name):
                if child.name.startswith(".") or child.name in _PASSED_OVER:
                    continue
                if child.is_dir():
                    leads_up = child.is_symlink() and folder.resolve().is_relative_to(os.path.realpath(child))
                    if not leads_up and not os.path.exists(os.path.join(child, "pyvenv.cfg")):
                        yield from self._under(Path(child))
                elif child.name.lower().endswith((".json", ".jsonl")) and child.is_file():
                    yield from filter(None, [self._index_entry(Path(child))])

    def _index_entry(self, path: Path) -> _IndexEntry | None:
        seen = self.file_kind(path)
        if seen is None or self.repeats(path):
            return None
        if seen.kind in _WITH_ENTRIES:
            return _IndexEntry(path, "entries", "", "")
        keys = ["name"] if seen.kind == "definition" else ["definition", "workload"]
        texts = seen.texts
        if "name" not in texts or not texts.keys() & keys:  # they may come after long sources
            with contextlib.suppress(InputError):
                if isinstance(data := read_json(path), dict):
                    texts = {key.strip().lower(): str(value).strip() for key, value in data.items() if value}
        workload = next((texts[key] for key in keys if key in texts), "")
        return _IndexEntry(path, seen.kind, texts.get("name", path.stem), workload)


def trace_set_root(file: Path) -> Path | None:
    """The folder that holds `definitions/` beside the part of a FlashInfer trace set that this file is in."""
    for folder in file.parents:
        if (
            folder.name in ("workloads", "traces", "definitions", "solutions")
            and (folder.parent / "definitions").is_dir()
        ):
            return folder.parent
    return None


def _nearest(entries: list[_IndexEntry], folder: Path) -> list[Path]:
    nearest = [entry for entry in entries if entry.path.parent == folder] or entries
    return sorted({entry.path.resolve(): entry.path for entry in reversed(nearest)}.values())


def _only(entries: list[_IndexEntry], folder: Path, start: Path) -> Path:
    if len(paths := _nearest(entries, folder)) > 1:
        raise InputError(start, None, equally_near("Definition", entries[0].name, paths))
    return paths[0]


def equally_near(kind: str, name: str, paths: list[Path]) -> str:
    listed = " and ".join(map(str, paths))
    return f"more than one {kind} could be {name!r}, and they are equally near: {listed}. Remove or rename all but one."
