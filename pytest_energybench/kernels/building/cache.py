"""Built libraries, in the user's cache folder. Each is built once, however many processes ask for it."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.kernels.building import builder, sources
from pytest_energybench.kernels.building.build_plan import BuildPlan
from pytest_energybench.system import host_cache
from pytest_energybench.system.clock import now_s

_LIBRARY = f"{builder.MODULE}.so"
_LINES_SHOWN, _LINES_BEFORE_THE_ERROR, _LINE_CHARACTERS = 12, 3, 300
_FROM_NINJA = re.compile(r"^(.*\[\d+/\d+\] .*|FAILED: .*\n.*|ninja[: ].*|std(out|err):|)\n", re.MULTILINE)


class BuildError(EnergybenchError):
    """There is no library, or it does not load."""


class BuildCache:
    def __init__(self, say: Callable[[str], None], began_s: float) -> None:
        """`say` shows a line of progress. `began_s` is when this run began, by the clock that dates files."""
        self._say, self._began_s = say, began_s

    def library(self, name: str, plan: BuildPlan, search_path: str) -> Path:
        """The library of the Solution `name`. It is built unless it is there, or has failed to build in this run."""
        folder = host_cache.folder() / "builds" / plan.key
        log = folder / "failure.log"
        try:
            if library := _built_in(folder):
                return library
            folder.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(folder / "lock")  # the system frees it if its holder is killed
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                self._say(f"waiting for another process to build {name}")
                lock.acquire()
            try:
                # An earlier run's failure is tried again, since its cause may have been outside the plan.
                has_failed = log.exists() and log.stat().st_mtime >= self._began_s
                if library := _built_in(folder) or (None if has_failed else self._build(name, plan, search_path, log)):
                    return library
                said = log.read_text(encoding="utf-8")
            finally:
                lock.release()
        except OSError as error:
            way_out = "Make room there, or set XDG_CACHE_HOME to a folder that you can write to."
            raise BuildError(f"it cannot be built in {folder}: {error.strerror}. {way_out}") from None
        raise BuildError(
            f"it does not build with the {plan.binding} binding. Correct its sources or its `compile_options`.\n"
            f"{_first_lines(said)}\nThe whole output is in {log}"
        )

    def _build(self, name: str, plan: BuildPlan, search_path: str, log: Path) -> Path | None:
        """Build in a new folder, so that nothing is met that a killed build left, such as torch's own lock file."""
        self._say(f"building {name} ({plan.binding}, {plan.architecture or 'C++'})")
        began_s, began_at_s, folder, library = now_s(), time.time(), log.parent, None
        for left in folder.glob("draft-*"):
            shutil.rmtree(left, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix="draft-", dir=folder, ignore_cleanup_errors=True) as made:
            draft = Path(made).resolve()
            sources.write(plan.files, draft / builder.SOURCES)
            ended = subprocess.run(
                [sys.executable, "-P", builder.__file__],
                input=json.dumps(dataclasses.asdict(plan)),
                cwd=draft,
                env=os.environ | plan.environment | {"PATH": search_path, "PYTHONPATH": _module_path()},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
            if ended.returncode:
                said = ended.stdout.replace(f"{draft / builder.SOURCES}/", "").replace(f"{draft}/", "")
                if ended.returncode < 0:
                    said += f"Building or loading it ended with a signal: {signal.strsignal(-ended.returncode)}.\n"
                log.write_text(said, encoding="utf-8")
            else:
                headers = json.loads((draft / builder.HEADERS).read_text())
                library = _place_for(folder, headers)
                if any(began_at_s <= os.stat(header).st_mtime <= time.time() for header in headers):
                    library = folder / f"edited-{draft.name}" / _LIBRARY  # it may have either text, so no run finds it
                library.parent.mkdir(exist_ok=True)
                (draft / _LIBRARY).replace(library)
                (draft / builder.HEADERS).replace(folder / builder.HEADERS)
                log.unlink(missing_ok=True)
        self._say(f"{name} {'failed to build after' if ended.returncode else 'was built in'} {now_s() - began_s:.0f} s")
        return library


def _built_in(folder: Path) -> Path | None:
    """The plan's library, if one was built from the headers as they are now."""
    with contextlib.suppress(OSError, ValueError):
        library = _place_for(folder, json.loads((folder / builder.HEADERS).read_text()))
        return library if library.exists() else None
    return None


def _place_for(folder: Path, headers: Sequence[str]) -> Path:
    """Each content of the headers has a folder of its own, since a process cannot load one path twice."""
    digest = hashlib.sha256(folder.name.encode())
    for header in headers:
        digest.update(os.fsencode(header) + hashlib.sha256(Path(header).read_bytes()).digest())
    return folder / digest.hexdigest()[:24] / _LIBRARY


def _module_path() -> str:
    """PYTHONPATH, for a process in another folder."""
    return os.pathsep.join(map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))))


def _first_lines(said: str) -> str:
    """The first error with what leads to it, and neither ninja's commands nor the warnings before."""
    lines = _FROM_NINJA.sub("", said[max(said.find("FAILED: "), 0) :]).splitlines()
    first_error = next((index for index, line in enumerate(lines) if re.search(r"\b(error|fatal)\b.*:", line)), 0)
    shown = lines[max(first_error - _LINES_BEFORE_THE_ERROR, 0) :][:_LINES_SHOWN]
    return "\n".join(f"  {line[:_LINE_CHARACTERS]}" for line in shown)
