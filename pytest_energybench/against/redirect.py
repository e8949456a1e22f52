"""Makes the base import the base's code, wherever an editable install or a path would lead it to the user's tree.

A copy of this file is `sitecustomize` on the base's PYTHONPATH, so that the servers and workers that its tests start
are redirected too. It therefore imports only the standard library.
"""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

VARIABLE = "ENERGYBENCH_REDIRECT"
"""Names the JSON file that holds the arguments of `Redirect`."""
_PLUGIN = "pytest_energybench"
_VERSION_FILES = ("version.py", "_version.py", "__version__.py")  # written by a build, and no part of the work


class Redirect:
    def __init__(
        self, tree: str, base: str, plugin: str, copies: dict[str, str], ignored: Sequence[str], log: str
    ) -> None:
        """`plugin` is the one copy of this package that both sides use. `log` lists the code that was shared."""
        self._tree, self._base, self._plugin, self._log = Path(tree), Path(base), Path(plugin), Path(log)
        self._ignored = set(map(Path, ignored))
        self._mirrors = {self._tree: self._base} | {Path(copy): Path(source) for copy, source in copies.items()}
        prefixes = (Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))
        self._spared = {self._base, self._plugin, *filter(self._is_environment, map(_real, sys.path))}
        self._spared |= {prefix for prefix in prefixes if self._tree in prefix.parents}
        self._counterpart_of = functools.cache(self._counterpart)

    @classmethod
    def from_environment(cls) -> Redirect:
        return cls(**json.loads(Path(os.environ[VARIABLE]).read_bytes()))

    def install(self) -> None:
        sys.path[:] = [str(self._counterpart_of(entry) or entry) if entry else entry for entry in sys.path]
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == _PLUGIN:
            return PathFinder.find_spec(name, [str(self._plugin.parent)])
        later = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None:  # it may be something that only the user's tree has built
            theirs = PathFinder.find_spec(name, [*self._originals(sys.path if path is None else path)])
            return theirs if theirs and theirs.origin and self._is_shared_freely(name, theirs.origin) else None
        if not spec.has_location or not spec.origin or not (own := self._counterpart_of(spec.origin)):
            return spec
        if own.is_file():
            return importlib.util.spec_from_file_location(name, own)
        if found := PathFinder.find_spec(name, [str(own.parents[bool(spec.submodule_search_locations)])]):
            return found
        if self._is_shared_freely(name, spec.origin):
            return spec
        raise ModuleNotFoundError(f"No module named {name!r} in the base", name=name)

    def shared_code(self) -> list[str]:
        """What the base needed or loaded of the other side's code, by any route."""
        modules = (one for one in list(sys.modules.items()) if isinstance(one[1], ModuleType))
        loaded = {file: name for name, module in modules if isinstance(file := vars(module).get("__file__"), str)}
        mapped = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_bytes().splitlines())
        libraries = {os.fsdecode(fields[5]) for fields in mapped if b"x" in fields[1] and fields[5:]}
        found = self._log.read_text().splitlines()
        for file, name in ({file: os.path.basename(file) for file in libraries} | loaded).items():
            if os.path.isabs(file) and self._counterpart_of(file) and not file.endswith(_VERSION_FILES):
                found.append(f"{name} ({file})")
        return list(dict.fromkeys(found))

    def _counterpart(self, file: str) -> Path | None:
        """The place in the base of a file of the other side's. None for any other file."""
        real = _real(file)
        for place in (real, *real.parents):
            if place in self._spared:
                return None
            if place in self._mirrors:
                return self._mirrors[place] / real.relative_to(place)
        return None

    def _originals(self, folders: Sequence[str]) -> Iterator[str]:
        for folder in map(_real, folders):
            for theirs, ours in self._mirrors.items():
                if theirs != ours and folder.is_relative_to(ours):
                    yield str(theirs / folder.relative_to(ours))

    def _is_shared_freely(self, name: str, file: str) -> bool:
        """For a file that the base lacks. A new source is simply missing there, but a built one is logged."""
        if not (own := self._counterpart_of(file)):
            return False
        source = self._tree / own.relative_to(self._base)
        is_ignored = not self._ignored.isdisjoint((source, *source.parents))
        if source.is_file() and not is_ignored and not file.endswith(tuple(EXTENSION_SUFFIXES)):
            return False
        if os.path.basename(file) in _VERSION_FILES:
            return True
        with self._log.open("a") as log:
            print(f"{name} ({file})", file=log)
        return False

    def _is_environment(self, folder: Path) -> bool:
        """Whether it is a folder in the tree that packages were installed into."""
        is_inside = self._tree in folder.parents and not (self._base / folder.relative_to(self._tree)).exists()
        return is_inside and any(folder.glob("*.dist-info"))


def _real(path: str) -> Path:
    return Path(os.path.realpath(path))


def _run_the_hidden_sitecustomize() -> None:
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != os.path.dirname(__file__)])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if VARIABLE in os.environ:
        Redirect.from_environment().install()
    _run_the_hidden_sitecustomize()
