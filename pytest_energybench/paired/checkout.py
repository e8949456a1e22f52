"""The base's files: a folder that the user names, or a revision that is written out and kept for later runs."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import os
import shutil
import time
from collections.abc import Collection, Iterator
from pathlib import Path

import filelock

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.system import host_cache
from pytest_energybench.system.git import Repository, short_commit
from pytest_energybench.system.janitor import Scratch
from pytest_energybench.system.writing import write_whole

KEPT_BASES = 8
_COMPILED_SUFFIXES = {".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hpp", ".pyx", ".rs"}
_TOOLS_FOLDERS = {".git", "__pycache__", ".pytest_cache", ".benchmarks", ".hypothesis", ".mypy_cache", ".ruff_cache"}


@dataclasses.dataclass(frozen=True)
class Checkout:
    """What `--energybench-against` names."""

    name: str
    tree: Path
    """The user's own."""
    folder: Path | None
    """The user's other copy of that tree. None for a revision."""
    repository: Repository | None = None
    commit: str | None = None

    def has_same_files(self) -> bool:
        if not (self.repository and self.commit):
            return self.folder == self.tree
        new = [path for path in self.repository.untracked(ignored=False) if not is_a_tools_folder(path.name)]
        return not new and not self.repository.changed_since(self.commit)

    def changed_at_s(self) -> float:
        """When the change began, by the clock that dates files. Nothing older was built from it."""
        if not (self.repository and self.commit):
            return time.time()
        changed = self.repository.changed_since(self.commit)
        return min((path.stat().st_mtime for path in changed if path.exists()), default=math.inf)

    def last_changed_source(self) -> Path | None:
        """Of the compiled languages' sources that differ from the base's, the one that was edited last."""
        changed = self.repository.changed_since(self.commit) if self.repository and self.commit else ()
        sources = (path for path in changed if path.suffix in _COMPILED_SUFFIXES and path.exists())
        return max(sources, key=os.path.getmtime, default=None)

    def identity(self) -> object:
        """Differs between any two bases whose files differ."""
        if self.repository and self.commit:
            return [str(self.tree), self.commit, self.repository.submodules(self.commit)]
        assert self.folder is not None
        return [str(self.folder), _stamps(entries_in(self.folder, left_out=[kept_bases()]))]


def find_checkout(wanted: str, root: Path, cwd: Path) -> Checkout:
    """Find the base that `wanted` names, which is a revision or a folder. `root` is pytest's."""
    root, folder = root.resolve(), (cwd / Path(wanted).expanduser()).resolve()
    try:
        repository = Repository.around(root)
    except EnergybenchError as error:
        if folder.is_dir():
            return Checkout(wanted, root, folder)
        raise EnergybenchError(f"it is no folder, and a revision needs a git repository at {root}. {error}") from None
    if folder.is_dir():
        if not wanted.startswith((".", "/")) and repository.commit_of(wanted):
            raise EnergybenchError(f"it is both a folder and a revision. Write ./{wanted}, or its full ref.")
        tree = repository.root if (folder / root.relative_to(repository.root)).is_dir() and folder != root else root
        return Checkout(wanted, tree, folder, repository)
    commit = repository.base_commit(wanted)
    name = short_commit(commit) if commit.startswith(wanted) else f"{wanted} ({short_commit(commit)})"
    return Checkout(name, repository.root, None, repository, commit)


def kept_bases() -> Path:
    return host_cache.folder().resolve() / "bases"


class KeptBase:
    """The folder that holds one base's files, build and caches from run to run. One run has it at a time."""

    def __init__(self, identity: object, cleanup: contextlib.ExitStack) -> None:
        key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
        try:
            self.path = _claimed(kept_bases(), key, cleanup)
        except OSError:  # a read-only home only costs the time to make it again
            cleanup.callback((scratch := Scratch()).close)
            self.path = scratch.path
        self._listing = self.path / "files.json"

    def restore(self, folder: Path) -> bool:
        """Remove what earlier tests left there. False if it is not as `note_finished` saw it, and must be made anew."""
        try:
            stamps = json.loads(self._listing.read_text())
        except (OSError, ValueError):
            return False
        found = _stamps(entries_in(folder, is_whole=True))
        for path in map(Path, found.keys() - stamps.keys()):
            shutil.rmtree(path, ignore_errors=True) if found[str(path)] is None else path.unlink(missing_ok=True)
        return all(path in found and found[path] == stamp for path, stamp in stamps.items())

    def export(self, checkout: Checkout, folder: Path) -> None:
        assert checkout.repository is not None
        assert checkout.commit is not None
        self._listing.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        checkout.repository.export(checkout.commit, folder, self.path / "index")
        checkout.repository.lend_history(checkout.commit, folder)
        for link in (Path(entry) for entry in list(entries_in(folder, is_whole=True)) if entry.is_symlink()):
            place = link.relative_to(folder).parent / link.readlink()
            if os.path.normpath(place).split(os.sep)[0] == os.pardir:  # it leads to something beside the user's tree
                link.unlink()
                link.symlink_to(os.path.normpath(checkout.tree / place))

    def note_finished(self, folder: Path, left_out: Collection[Path]) -> None:
        write_whole(self._listing, json.dumps(_stamps(entries_in(folder, left_out, is_whole=True))))


def _claimed(bases: Path, key: str, cleanup: contextlib.ExitStack) -> Path:
    """Lock the key's folder, or another if a run has it just now. Then remove those that were longest unused."""
    bases.mkdir(mode=0o700, parents=True, exist_ok=True)
    for number in itertools.count():
        with contextlib.suppress(filelock.Timeout):
            path = bases / f"{key}-{number}"
            cleanup.enter_context(filelock.FileLock(f"{path}.lock", timeout=0))
            break
    path.mkdir(exist_ok=True)
    os.utime(path)
    with contextlib.suppress(FileNotFoundError):  # another run is removing some too
        for old in sorted(filter(Path.is_dir, bases.iterdir()), key=os.path.getmtime)[:-KEPT_BASES]:
            with contextlib.suppress(filelock.Timeout), filelock.FileLock(f"{old}.lock", timeout=0):
                shutil.rmtree(old, ignore_errors=True)
    return path


def is_a_tools_folder(name: str) -> bool:
    return name in _TOOLS_FOLDERS or name.endswith((".egg-info", ".dist-info"))


def is_environment(folder: str | os.PathLike[str]) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name in ("pyvenv.cfg", "conda-meta"))


def entries_in(folder: Path, left_out: Collection[Path] = (), is_whole: bool = False) -> Iterator[os.DirEntry[str]]:
    """All below the folder, with no link followed. Unless `is_whole`, without what tools keep there for themselves."""
    folders, skipped = [str(folder)], set(map(str, left_out))
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.path in skipped or entry.name == ".git" or (not is_whole and is_a_tools_folder(entry.name)):
                    continue
                yield entry
                if entry.is_dir(follow_symlinks=False) and (is_whole or not is_environment(entry)):
                    folders.append(entry.path)


def _stamps(entries: Iterator[os.DirEntry[str]]) -> dict[str, str | None]:
    """By path, what changes whenever the file does. None for a folder."""

    def stamp(entry: os.DirEntry[str]) -> str | None:
        facts = entry.stat(follow_symlinks=False)
        return None if entry.is_dir(follow_symlinks=False) else f"{facts.st_mode} {facts.st_size} {facts.st_mtime_ns}"

    return dict(sorted((entry.path, stamp(entry)) for entry in entries))
