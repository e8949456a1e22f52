"""Saves runs in pytest-benchmark's folder, journals them as they go, and finds them by number or name."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pytest_energybench.errors import EnergybenchError, InputError, suggestion
from pytest_energybench.system.writing import drafted

_RUNS = "[0-9][0-9][0-9][0-9]*_*.json"

_JOURNAL_SUFFIX = ".energybench-journal"


def saved_paths(storage: Path) -> list[Path]:
    """The saved runs, by folder, of which there is one for each OS and Python, and then oldest first."""
    found = [*storage.glob(_RUNS), *storage.glob(f"*/{_RUNS}")]
    if not found:
        raise EnergybenchError(
            f"no run is saved in {storage}. Save one with `pytest --energybench --benchmark-autosave`, "
            "or name the folder with --storage."
        )
    return sorted(found, key=lambda path: (path.parent, path.name.index("_"), path.name))


def saved_beside(path: Path, storage: Path) -> list[Path]:
    """The runs that were saved in the same folder as this one, or else in the storage. Oldest first."""
    for folder in (path.parent, storage) if path.match(_RUNS) else (storage,):
        with contextlib.suppress(EnergybenchError):
            return saved_paths(folder)
    return []


def runs_named(name: str, saved: Sequence[Path]) -> list[Path]:
    """Those of this number (7 or 0007), or else of this name (0007_main, or main, which several may share)."""
    by_number = [path for path in saved if path.stem.partition("_")[0] == name.zfill(4)]
    return by_number or [path for path in saved if name in (path.stem, path.stem.partition("_")[2])]


def paths_named(name: str, storage: Path) -> list[Path]:
    """A file, or the storage's runs of that number or name, which FOLDER/ may precede. Oldest first."""
    if os.path.exists(name) and not os.path.isdir(name):
        return [Path(name)]
    try:
        saved = saved_paths(storage)
    except EnergybenchError as error:
        raise InputError(name, None, f"there is no such file, and {error}") from None
    folder, _, wanted = name.removesuffix(".json").rpartition("/")
    found = runs_named(wanted, [path for path in saved if folder in ("", path.parent.name)])
    if not found:
        known = suggestion(wanted, (path.stem for path in saved[-20:]))
        raise InputError(name, None, f"there is no such file, and no run of that number or name in {storage}. {known}")
    if len(folders := {path.parent.name for path in found}) > 1:
        choices = " or ".join(f"{one}/{wanted}" for one in sorted(folders))
        raise InputError(name, None, f"several folders of {storage} have such a run. Write {choices}.")
    return found


def save_run(folder: Path, name: str, text: str) -> Path:
    """Save a run under the next number.

    The run gets its number only once it is whole on disk, and no two runs get the same.
    """
    with drafted(folder, text) as draft, _locked(folder):
        numbers = [path.name.partition("_")[0] for path in folder.glob("*_*.json")]
        path = folder / f"{max((int(one) for one in numbers if one.isdecimal()), default=0) + 1:04}_{name}.json"
        return draft.rename(path)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


class Journal:
    """A line for each finished test. It is locked while its run lives, so an unlocked one was left by a killed run."""

    def __init__(self, folder: Path, header: dict[str, Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f".{uuid.uuid4().hex}{_JOURNAL_SUFFIX}"
        self._file = self.path.open("ab", buffering=0)
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        self.append(header)

    def append(self, line: dict[str, Any]) -> None:
        self._file.write(b"\n" + json.dumps(line).encode())  # a line that was cut short spoils no other

    def close(self, keep: bool) -> None:
        if not keep:
            self.path.unlink(missing_ok=True)
        self._file.close()


def orphaned_journals(folder: Path) -> Iterator[tuple[dict[str, Any], list[dict[str, Any]]]]:
    """The header and the lines of each journal that a killed run left.

    One is deleted when the caller comes back for the next.
    """
    for path in sorted(folder.glob(f".*{_JOURNAL_SUFFIX}")):
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(path.open("r+b"))
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                continue
            lines = []
            for line in file if path.exists() else ():
                with contextlib.suppress(ValueError):
                    lines.append(json.loads(line))
            if len(lines) > 1:
                yield lines[0], lines[1:]
            if lines:  # an empty one may belong to a run that is about to lock it
                path.unlink(missing_ok=True)
