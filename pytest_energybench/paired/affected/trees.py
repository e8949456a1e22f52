"""Which files differ between the change and the base, and which of those differences nothing can follow."""

from __future__ import annotations

import filecmp
import fnmatch
import os
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from pytest_energybench.paired.checkout import entries_in, is_environment
from pytest_energybench.paired.seal import READ_ONLY
from pytest_energybench.paired.view import View, is_installed

_UNFOLLOWED = {
    "a compiler reads it": (
        *("*.c", "*.cc", "*.cpp", "*.cxx", "*.cu", "*.cuh", "*.h", "*.hh", "*.hpp", "*.inl", "*.hip", "*.ptx"),
        *("*.pyx", "*.pxd", "*.rs", "*.cmake", "CMakeLists.txt", "Makefile", "meson.build", "Cargo.toml", "*.so"),
    ),
    "it names dependencies or configures pytest": (
        *("pyproject.toml", "setup.py", "setup.cfg", "tox.ini", "*pytest.ini", "*pytest.toml", "*requirements*.txt"),
        *("constraints*.txt", "environment*.y*ml", "*.lock", "Pipfile", ".python-version", ".gitmodules"),
    ),
}
_TRITONS_LIBRARIES = ("__triton_launcher.", "cuda_utils.", "hip_utils.")  # in its cache
_PROSE = (".md", ".rst")
_NO_FILES = ("/proc/", "/sys/", "/etc/")  # of a program's making


class Trees:
    """The two sides' files. Paths are the change's, with links resolved."""

    def __init__(self, view: View, changed_at_s: float, ini: Path | None) -> None:
        self._view, self._ini, self._since_s = view, ini and ini.resolve(), min(changed_at_s, time.time())
        self.changed = {path for path in self._all_paths() if self._differs(path)}
        self.on_one_side = {path for path in self.changed if not self._is_on_both_sides(path)}
        self._by_the_author = sorted(path for path in self.changed if not view.is_ignored(path) and not path.is_dir())

    def in_base(self, path: Path) -> Path | None:
        """The base's place for a file of the project. None for any other, such as a library's."""
        return self._view.stand_in_for(path) if self._view.is_the_changes(path) else None

    def is_the_bases(self, path: Path) -> bool:
        view = self._view
        return path.is_relative_to(view.base) and view.is_the_changes(view.tree / path.relative_to(view.base))

    def shown(self, path: Path) -> str:
        own = self.in_base(path)
        return str(own.relative_to(self._view.base) if own else path)

    def why_all_are_affected(self) -> str | None:
        links = (path for path in self.changed if path.is_symlink() and not self._view.is_ignored(path))
        for path in sorted(links):
            return f"the link {self.shown(path)} changed"
        for path in self._by_the_author:
            for why, globs in _UNFOLLOWED.items():
                if any(fnmatch.fnmatchcase(path.name, glob) for glob in globs):
                    return f"{self.shown(path)} changed, and {why}"
            if path == self._ini or (path.parent.name == "requirements" and path.suffix in (".txt", ".in")):
                return f"{self.shown(path)} changed, and it configures the run"
        return None

    def why_reading_matters(self, path: Path) -> str | None:
        if self.in_base(path):
            return f"it reads {self.shown(path)}, which changed" if self._differs(path) else None
        if is_installed(path) or str(path).startswith(_NO_FILES) or self._view.access_to(path) == READ_ONLY:
            return None
        if os.path.isfile(path) and os.path.getmtime(path) >= self._since_s:
            return f"it reads {path}, which is newer than the change, and so may be a cached result"
        return None

    def why_libraries_matter(self, libraries: Iterable[Path], followed: Collection[Path]) -> str | None:
        """What the project's own compiled code is built from is not known, unless only `followed` files changed."""
        own = sorted(path for path in libraries if self.in_base(path) or not is_installed(path))
        own = [path for path in own if not path.name.startswith(_TRITONS_LIBRARIES)]
        others = [path for path in self._by_the_author if path not in followed and path.suffix not in _PROSE]
        return (
            f"it has loaded {own[0].name}, which may be built from {self.shown(others[0])}" if own and others else None
        )

    def _all_paths(self) -> Iterator[Path]:
        view = self._view
        left_out = [path for path in view.rules if path not in (view.tree, view.base)]
        for place in filter(view.is_the_changes, view.stand_ins):  # the tree, and what was installed from it
            yield from map(Path, entries_in(place, [*left_out, view.base]))
        if view.base != view.tree:
            in_base = map(Path, entries_in(view.base, view.links))
            yield from (view.tree / path.relative_to(view.base) for path in in_base)

    def _is_on_both_sides(self, path: Path) -> bool:
        return os.path.lexists(path) and os.path.lexists(self.in_base(path) or path)

    def _differs(self, path: Path) -> bool:
        if not (own := self.in_base(path)) or is_environment(path):
            return False
        if path.is_symlink():
            target = Path(os.path.realpath(path))
            return Path(os.path.realpath(own)) not in (target, self.in_base(target))
        if os.path.isfile(path) and os.path.isfile(own):
            return not os.access(path, os.R_OK) or not filecmp.cmp(path, own, shallow=False)
        return (os.path.isfile(path), os.path.isdir(path)) != (os.path.isfile(own), os.path.isdir(own))
