"""Has the kernel refuse a program's writes under some paths, and those of every process that it starts.

It uses Landlock, which needs no privilege. That can only allow, so each thing beside the guarded paths is allowed, and
nothing new can be made directly in a folder above one. As a script it guards itself and then becomes the program, so
it imports only the standard library.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import struct
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION, _PATH_BENEATH, _PR_SET_NO_NEW_PRIVS = 1, 1, 38
_WRITE_FILE, _REMOVE_OR_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF << 4, 1 << 13, 1 << 14
_libc = ctypes.CDLL(None, use_errno=True)


def landlock_version() -> int:
    """0 where the kernel has none, or a sandbox forbids it."""
    return max(0, int(_libc.syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)))


def guarded(command: Sequence[str], paths: Collection[Path], except_in: Collection[Path]) -> list[str]:
    """The command, to be run so that it cannot write under `paths`. All paths must be resolved."""
    places = json.dumps([list(map(str, paths)), list(map(str, except_in))])
    return [sys.executable, "-I", "-S", __file__, places, *command] if paths else list(command)


def _beside(paths: Collection[Path], folder: Path) -> Iterator[Path]:
    """All in the folder that neither is nor holds one of the paths. A link leads to what has a rule of its own."""
    with contextlib.suppress(OSError):
        for child in folder.iterdir():
            if any(child in path.parents for path in paths) and child not in paths:
                yield from _beside(paths, child)
            elif child not in paths and not child.is_symlink():
                yield child


def _checked(result: int) -> int:
    if result < 0:
        sys.exit(f"Landlock could not guard your files from the base: {os.strerror(ctypes.get_errno())}")
    return result


def _allow_writes_only_in(places: Sequence[Path]) -> None:
    version = landlock_version()
    of_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    of_folders = of_files | _REMOVE_OR_MAKE | (_REFER if version >= 2 else 0)
    handled = struct.pack("=Q", of_folders)
    ruleset = _checked(_libc.syscall(_CREATE_RULESET, handled, len(handled), 0))
    for place in places:
        with contextlib.suppress(OSError):  # it has just been removed
            descriptor = os.open(place, os.O_PATH)
            rule = struct.pack("=Qi", of_folders if place.is_dir() else of_files, descriptor)
            _libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
            os.close(descriptor)
    _checked(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    _checked(_libc.syscall(_RESTRICT_SELF, ruleset, 0))


if __name__ == "__main__":
    forbidden, allowed = (list(map(Path, some)) for some in json.loads(sys.argv[1]))
    _allow_writes_only_in([*_beside(forbidden, Path("/")), *allowed])
    os.execv(sys.argv[2], sys.argv[2:])
