"""Finds what would make a comparison unfair although the seal holds.

A base that lacks a build or a data file need not fail: it may take a fallback, or find no inputs. So the kernel reports
which untracked files the change's side opens, in any process, and the base must have its own of each. The seal keeps
the base out of the tree, so no such open is the base's.
"""

from __future__ import annotations

import glob
import os
import re
import shlex
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from pytest_energybench.errors import EnergybenchError, first_names, option
from pytest_energybench.paired.checkout import entries_in, is_a_tools_folder, is_environment
from pytest_energybench.paired.seal import HIDDEN, WRITABLE
from pytest_energybench.paired.view import VERSION_FILES, View, is_installed
from pytest_energybench.system.opened_files import OpenedFiles
from pytest_energybench.system.processes import libraries_in, module_files

_SNIFFED = (".json", ".jsonl", ".yaml", ".yml", ".toml")  # collection opens these, to see whether they hold tests


class Witness:
    def __init__(self, view: View, changed_at_s: float, root: Path) -> None:
        """`root` is pytest's, at which the ini file's globs start."""
        self._view, self._changed_at_s, self._root = view, changed_at_s, root
        self._began_s = time.time()
        self._opens = OpenedFiles()
        self._left_out = [*view.users_caches(), *(path for path in view.rules if path != view.tree)]
        self._left_out = [path for path in self._left_out if not view.tree.is_relative_to(path)]
        self._lasting: set[Path] = set()
        """Used by the collection or a fixture, or loaded as code, and so perhaps by every later test."""
        self._of_this_test: set[Path] = set()
        self._all_opened: set[Path] = set()
        self._disregarded: set[Path] = set()

    def start(self) -> None:
        if self._view.base == self._view.tree:
            return
        for folder in dict.fromkeys(self._folders_with_untracked_files()):
            if not self._opens.watch(folder):
                raise EnergybenchError(
                    f"{folder} cannot be watched for the files that the base lacks, as inotify is at its limit. Raise "
                    f"fs.inotify.max_user_watches and max_user_instances, or name data with {option('against_share')}."
                )

    def close(self) -> None:
        self._opens.close()

    def note_collection(self, energy_test_files: set[Path], test_files: set[Path], has_fellows: bool) -> None:
        """Note the files that the collection has opened.

        `has_fellows` is for an xdist worker. The others' bases may collect during any of its tests.
        """
        sniffed = {path for path in self._opened() if path.suffix.lower() in _SNIFFED}
        self._lasting |= (self._all_opened - sniffed) | energy_test_files
        self._disregarded = (test_files | (sniffed if has_fellows else set())) - energy_test_files

    def begin_test(self) -> None:
        self._opened()
        self._of_this_test = set()

    def note_set_up(self) -> None:
        self._lasting |= self._opened()

    def note_call(self) -> None:
        """Note the files that the test has opened.

        Called before a side's process repeats the test, as that opens the files of the whole collection again.
        """
        self._of_this_test |= self._opened()

    def unfairness(self, own_pids: Iterable[int], base_pids: Iterable[int], bases_failure: str) -> str | None:
        """What the base lacks of all that this side has used, or has loaded of this side's, and the way out."""
        if self._view.base == self._view.tree:
            return None
        libraries, modules = libraries_in(own_pids), _modules(self._hidden_places())
        used = {*self._lasting, *self._of_this_test, *libraries, *modules} - self._disregarded
        if lacking := sorted(path for path in used if self._is_lacking(path, surely=True)):
            return self._what_to_add(lacking, modules)
        if shared := sorted(filter(self._may_be_the_changes, libraries & libraries_in(base_pids))):
            return (
                f"the base cannot run its own code: it has loaded {shared[0]}, as this side has, which is newer "
                "than the change. Keep builds in the tree or under XDG_CACHE_HOME, where the base has its own. If it "
                f"is not built from this tree, pass {option('against_share', shlex.quote(str(shared[0])))}."
            )
        # It has failed, so a lesser sign will do: this side opened the file at some time, or the error names it.
        named = (path for path in self._view.untracked() if self._is_named_in(bases_failure, path))
        suspects = sorted(path for path in self._all_opened if path.name in bases_failure) or [*named]
        lacking = [one for one in suspects or sorted(self._of_this_test) if self._is_lacking(one, surely=False)]
        return self._what_to_add(lacking, modules) if bases_failure and lacking else None

    def _folders_with_untracked_files(self) -> Iterator[Path]:
        for path in self._view.untracked():
            if not path.is_relative_to(self._view.tree) or not set(self._left_out).isdisjoint((path, *path.parents)):
                continue
            yield path.parent if path != self._view.tree else path
            if path.is_dir() and not path.is_symlink() and not is_a_tools_folder(path.name):
                inner = () if is_environment(path) else entries_in(path, self._left_out)
                yield from (path, *(Path(one) for one in inner if one.is_dir(follow_symlinks=False)))

    def _opened(self) -> set[Path]:
        """The files that were opened since this was last asked. Code stays loaded, so it lasts."""
        opened = set(filter(self._view.is_untracked, self._opens.since_last_asked()))
        self._all_opened |= opened
        self._lasting |= set(filter(_is_library, opened))
        return opened

    def _is_lacking(self, path: Path, surely: bool) -> bool:
        view = self._view
        if not str(path).startswith(self._hidden_places()) or view.access_to(path) != HIDDEN:
            return False
        own = view.stand_in_for(path)
        if own is None or not own.is_relative_to(view.base) or own.exists() or not path.exists():
            return False
        if path.name in VERSION_FILES or not view.is_untracked(path):
            return False
        if not surely:
            return path.suffix != ".py" or view.is_ignored(path)  # a new source is the change itself
        is_library = _is_library(path)
        if not is_library and (not view.is_ignored(path) or path.stat().st_mtime >= self._began_s):
            return False  # it is new with the change, or this side has just written it
        # A build or a cache may name its files by their content. The base then has others beside this one's place.
        is_made_here = is_library or view.is_ignored(path.parent)
        siblings = own.parent.iterdir() if is_made_here and own.parent.is_dir() else ()
        return not any(one.suffix == path.suffix and one.is_file() and not one.is_symlink() for one in siblings)

    def _hidden_places(self) -> tuple[str, ...]:
        return tuple(str(path) for path in self._view.stand_ins if self._view.rules.get(path) == HIDDEN)

    def _may_be_the_changes(self, library: Path) -> bool:
        """Whether a library outside the tree may have been built from it."""
        view, preloaded = self._view, re.split("[: ]", os.environ.get("LD_PRELOAD", ""))
        is_preloaded = library in map(Path.resolve, map(Path, preloaded))
        if is_installed(library) or is_preloaded or view.access_to(library) != WRITABLE:
            return False
        return library.is_file() and library.stat().st_mtime >= self._changed_at_s

    def _is_named_in(self, text: str, path: Path) -> bool:
        is_inside = path != self._view.tree and path.is_relative_to(self._view.tree)
        return is_inside and bool(re.search(rf"(?<![\w.-]){re.escape(path.name)}(?![\w.-])", text))

    def _what_to_add(self, lacking: list[Path], modules: dict[Path, str]) -> str:
        view = self._view

        def shown(path: Path) -> str:
            return os.path.relpath(path, self._root) if path.is_relative_to(view.tree) else str(path)

        code = [path for path in lacking if _is_library(path) or path.suffix == ".py"]
        first = (code or lacking)[0]
        is_one_of_many = not code and first.is_file() and first.parent != view.tree and view.is_untracked(first.parent)
        pattern = os.path.join(glob.escape(shown(first.parent)), "*") if is_one_of_many else glob.escape(shown(first))
        building = f"give the command that builds it with {option('against_build')}"
        line, flag = f"energybench_against_share = {pattern}", option("against_share", shlex.quote(pattern))
        sharing = f"add the line `{line}` to pytest's ini file, or pass {flag}"
        if not view.is_revision:
            sharing = f"copy or link it into {view.base}"
        if code:
            names = first_names([f"{modules.get(one) or one.name.partition('.')[0]} ({shown(one)})" for one in code])
            return (
                f"the base cannot run its own code: it needs {names}, which only this side has built. "
                f"To have the base build its own, {building}. If the change cannot affect it, {sharing}."
            )
        return (
            f"the base lacks {first_names(list(map(shown, lacking)))}, which git does not track. "
            f"If it is data, {sharing}. If it is made from your code, {building}."
        )


def _is_library(path: Path) -> bool:
    return ".so" in path.suffixes


def _modules(places: tuple[str, ...]) -> dict[Path, str]:
    """By file, this process's modules in these places. One with cached bytecode loads without being opened."""
    return {Path(file): name for name, file in module_files().items() if file.startswith(places)}
