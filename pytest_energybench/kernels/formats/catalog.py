"""Finds Definitions, Solutions and datasets by the names inside them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from pytest_energybench.errors import InputError
from pytest_energybench.formats.text import read_json
from pytest_energybench.kernels.formats.definition import read_definition
from pytest_energybench.kernels.formats.sniffing import glimpse
from pytest_energybench.kernels.formats.solution import read_solution
from pytest_energybench.kernels.formats.workloads import Listed, read_dataset, read_lines

_WITH_ENTRIES = ("dataset", "lines")
_PASSED_OVER = {"node_modules", "__pycache__", "site-packages"}


@dataclasses.dataclass(frozen=True)
class _Card:
    path: Path
    kind: str
    name: str
    workload: str


class Catalog:
    """Each folder is listed once, and each file read once."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._cards: dict[str, list[_Card]] = {}
        self.glimpse = functools.cache(glimpse)
        self.definition = functools.cache(read_definition)
        self.solution = functools.cache(read_solution)
        self.entries = functools.cache(self._entries)
        self.folders = functools.cache(self._folders)
        self._index = functools.cache(self._indexed)

    def find_definition(self, name: str, start: Path) -> Path | None:
        """The nearest Definition of this name to the file `start`."""
        for folder in self.folders(start):
            if cards := self._index(folder).get(("definition", name)):
                return _only(cards, folder, start)
        return None

    def definition_beside(self, start: Path) -> Path | None:
        cards = [card for card in self._under(start.parent) if card.kind == "definition"]
        beside = [card for card in cards if card.path.parent == start.parent]
        usual = [card for card in beside if card.path.name.lower() == "definition.json"]
        return _only(usual or beside, start.parent, start) if beside else None

    def definition_names(self, start: Path) -> list[str]:
        return [name for kind, name in self._index(self.folders(start)[-1]) if kind == "definition"]

    def find_solutions(self, workload: str, definition: Path | None, start: Path) -> dict[str, list[Path]]:
        """The Solutions of a Definition, by name. Several that share a name and are equally near are all given.

        One that has a Definition of the same name nearer to itself belongs to that one.
        """
        found: dict[str, list[Path]] = {}
        for folder in self.folders(start):
            by_name: dict[str, list[_Card]] = {}
            for card in self._index(folder).get(("solution", workload), ()):
                if card.name not in found and self._belongs(card, definition):
                    by_name.setdefault(card.name, []).append(card)
            found.update((name, _nearest(cards, folder)) for name, cards in by_name.items())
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
        root = trace_set_root(path) if (seen := self.glimpse(path)) and seen.evaluated else None
        return bool(root and (root / "workloads").is_dir() and not path.is_relative_to(root / "workloads"))

    def _datasets_in(self, place: Path, is_ignored: Callable[[Path], bool]) -> Iterator[Path]:
        if place.is_dir():
            paths = (card.path for card in self._under(place) if card.kind == "entries")
            yield from (path for path in paths if not is_ignored(path))
        elif (seen := self.glimpse(place)) and seen.kind in _WITH_ENTRIES:
            yield place

    def _workloads_in(self, path: Path) -> list[str]:
        """Of a file that cannot be read, what its start names, so that its error shows where it is needed."""
        seen = self.glimpse(path)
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

    def _entries(self, path: Path) -> list[Listed]:
        return (read_lines if (seen := self.glimpse(path)) and seen.kind == "lines" else read_dataset)(path)

    def _belongs(self, solution: _Card, definition: Path | None) -> bool:
        for folder in self.folders(solution.path):
            if cards := self._index(folder).get(("definition", solution.workload)):
                return any(card.path == definition for card in cards)
        return True

    def _folders(self, file: Path) -> list[Path]:
        """From the file's folder up to the root of its tree: pytest's root, or its trace set's if that is higher."""
        parents = list(file.parents)
        roots = (file.parent, self._root, trace_set_root(file))
        return parents[: max(height for height, folder in enumerate(parents) if folder in roots) + 1]

    def _indexed(self, folder: Path) -> dict[tuple[str, str], list[_Card]]:
        index: dict[tuple[str, str], list[_Card]] = {}
        for card in self._under(folder):
            index.setdefault((card.kind, card.workload), []).append(card)
        return index

    def _under(self, folder: Path) -> list[_Card]:
        key = os.path.realpath(folder)
        if key not in self._cards:
            self._cards[key] = []  # so that a link back to this folder ends here
            self._cards[key] = list(self._listed(folder))
        return self._cards[key]

    def _listed(self, folder: Path) -> Iterable[_Card]:
        with contextlib.suppress(OSError):
            for child in sorted(os.scandir(folder), key=lambda child: child.name):
                if child.name.startswith(".") or child.name in _PASSED_OVER:
                    continue
                if child.is_dir():
                    leads_up = child.is_symlink() and folder.resolve().is_relative_to(os.path.realpath(child))
                    if not leads_up and not os.path.exists(os.path.join(child, "pyvenv.cfg")):
                        yield from self._under(Path(child))
                elif child.name.lower().endswith((".json", ".jsonl")) and child.is_file():
                    yield from filter(None, [self._card(Path(child))])

    def _card(self, path: Path) -> _Card | None:
        seen = self.glimpse(path)
        if seen is None or self.repeats(path):
            return None
        if seen.kind in _WITH_ENTRIES:
            return _Card(path, "entries", "", "")
        keys = ["name"] if seen.kind == "definition" else ["definition", "workload"]
        texts = seen.texts
        if "name" not in texts or not texts.keys() & keys:  # they may come after long sources
            with contextlib.suppress(InputError):
                if isinstance(data := read_json(path), dict):
                    texts = {key.strip().lower(): str(value).strip() for key, value in data.items() if value}
        workload = next((texts[key] for key in keys if key in texts), "")
        return _Card(path, seen.kind, texts.get("name", path.stem), workload)


def trace_set_root(file: Path) -> Path | None:
    """The folder that holds `definitions/` beside the part of a FlashInfer trace set that this file is in."""
    for folder in file.parents:
        if (
            folder.name in ("workloads", "traces", "definitions", "solutions")
            and (folder.parent / "definitions").is_dir()
        ):
            return folder.parent
    return None


def _nearest(cards: list[_Card], folder: Path) -> list[Path]:
    nearest = [card for card in cards if card.path.parent == folder] or cards
    return sorted({card.path.resolve(): card.path for card in reversed(nearest)}.values())


def _only(cards: list[_Card], folder: Path, start: Path) -> Path:
    if len(paths := _nearest(cards, folder)) > 1:
        raise InputError(start, None, equally_near("Definition", cards[0].name, paths))
    return paths[0]


def equally_near(kind: str, name: str, paths: list[Path]) -> str:
    listed = " and ".join(map(str, paths))
    return f"more than one {kind} could be {name!r}, and they are equally near: {listed}. Remove or rename all but one."
