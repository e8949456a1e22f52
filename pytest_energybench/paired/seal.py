"""Has the kernel hide some paths from a program and make others read-only, for it and every process that it starts.

There are two ways, and neither needs a privilege:

- **mount**: in a mount namespace, each hidden folder shows the files of its stand-in. Stock containers forbid this.
- **landlock**: a hidden file cannot be opened. Landlock can only allow, so each thing beside a guarded path is allowed,
  and nothing new can be made directly in a folder above one.

As a script it seals itself and then becomes the program, so it imports only the standard library.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import resource
import struct
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

HIDDEN, READ_ONLY, WRITABLE = "hidden", "read-only", "writable"
Rules = Mapping[Path, str]
"""The access to each of some resolved paths and all below it. The deepest rule holds, and the rest is writable."""

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_SLAVE = 1, 1 << 5, 1 << 12, 1 << 14, 1 << 19
_LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # a user namespace may not drop these
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION, _PATH_BENEATH, _PR_SET_NO_NEW_PRIVS = 1, 1, 38
_EXECUTE, _WRITE_FILE, _READ_FILE, _REMOVE_OR_MAKE, _REFER, _TRUNCATE = 1, 1 << 1, 1 << 2, 0x1FF << 4, 1 << 13, 1 << 14
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int, what: object) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(what))
    return result


def _mount(source: Path, target: Path, flags: int) -> None:
    _checked(_libc.mount(bytes(source), bytes(target), None, ctypes.c_ulong(flags), None), target)


def seal_by_mounts(rules: Rules, stand_ins: Mapping[Path, Path], scratch: Path) -> None:
    _enter_a_mount_namespace()
    above_rules = {folder for path in rules for folder in path.parents}
    sources: dict[Path, Path] = {}

    def facade(place: Path, stand_in: Path, made: Path) -> None:
        """Make what shows at the place: the stand-in's entries, and a mount point for each rule below it."""
        made.mkdir()
        names = {path.name for path in (*rules, *above_rules) if path.parent == place}
        for own in stand_in.iterdir() if stand_in.is_dir() else ():
            if own.name not in names and own.is_dir() and not own.is_symlink():
                (made / own.name).mkdir()
                sources[place / own.name] = own
            elif own.name not in names:
                (made / own.name).symlink_to(own)
        for name in names:
            if place / name not in rules:
                facade(place / name, stand_in / name, made / name)
            else:
                (made / name).mkdir() if (place / name).is_dir() else (made / name).touch()

    for number, (path, access) in enumerate(rules.items()):
        source = sources[path] = scratch / f"facade-{number}" if access == HIDDEN else path
        if access == HIDDEN and path.is_dir():
            facade(path, stand_ins[path], source)
        elif access == HIDDEN:
            source.write_bytes(stand_ins[path].read_bytes() if stand_ins[path].is_file() else b"")
    # All are opened first, since a mount hides the sources that are below it.
    limits, cwd = resource.getrlimit(resource.RLIMIT_NOFILE), os.getcwd()
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    opened = {target: Path(f"/proc/self/fd/{os.open(source, os.O_PATH)}") for target, source in sources.items()}
    inner_mounts = _mount_points()
    for target in sorted(opened, key=lambda path: len(path.parts)):
        _mount(opened[target], target, _MS_BIND | _MS_REC)
        if rules.get(target) == READ_ONLY:
            for path in {target, *(one for one in inner_mounts if one.is_relative_to(target) and os.path.exists(one))}:
                _mount(path, path, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | (os.statvfs(path).f_flag & _LOCKED_FLAGS))
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    os.chdir(cwd)  # or it would still be in the mount that is now covered


def _enter_a_mount_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    if _libc.unshare(_NEW_MOUNTS) < 0:  # only root can, and in a user namespace root would lose its other rights
        _checked(_libc.unshare(_NEW_USERS | _NEW_MOUNTS), "unshare")
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    _mount(Path("/"), Path("/"), _MS_REC | _MS_SLAVE)  # so that no other process sees our mounts


def _mount_points() -> list[Path]:
    escaped = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return [Path(os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), one))) for one in escaped]


def seal_by_landlock(rules: Rules) -> None:
    version = _checked(_libc.syscall(_CREATE_RULESET, None, 0, _ASK_VERSION), "Landlock")
    to_read, to_write = _READ_FILE | _EXECUTE, _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    to_arrange = _REMOVE_OR_MAKE | (_REFER if version >= 2 else 0)
    handled = struct.pack("=Q", to_read | to_write | to_arrange)
    ruleset = _checked(_libc.syscall(_CREATE_RULESET, handled, len(handled), 0), "Landlock")
    for rights, refusing in ((to_read, {HIDDEN}), (to_write | to_arrange, {HIDDEN, READ_ONLY})):
        for place in _allowed({Path("/"): WRITABLE, **rules}, refusing):
            with contextlib.suppress(OSError):  # it has just been removed
                descriptor = os.open(place, os.O_PATH)
                rule = struct.pack("=Qi", rights if place.is_dir() else rights & ~to_arrange, descriptor)
                _libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
                os.close(descriptor)
    _checked(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl")
    _checked(_libc.syscall(_RESTRICT_SELF, ruleset, 0), "Landlock")


def _allowed(rules: Rules, refusing: Collection[str]) -> Iterator[Path]:
    """The places that are not refused, and that hold nothing that is. A link leads to what has a rule of its own."""
    refused = {path for path, access in rules.items() if access in refusing}
    above_refused = {folder for path in refused for folder in path.parents}
    places = [path for path in rules if path not in refused]
    while places:
        if (place := places.pop()) not in above_refused:
            yield place
            continue
        with contextlib.suppress(OSError):
            places += [one for one in place.iterdir() if one not in rules and not one.is_symlink()]


def main(plan_file: str, *program: str) -> None:
    plan = json.loads(Path(plan_file).read_text())
    rules = {Path(path): access for path, access in plan["rules"].items() if os.path.exists(path)}
    stand_ins = {Path(path): Path(own) for path, own in plan["stand_ins"].items()}
    try:
        if plan["method"] == "mount":
            seal_by_mounts(rules, stand_ins, Path(plan_file).parent)
        else:
            seal_by_landlock(rules)
        if program:
            os.execv(program[0], program)
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}")


if __name__ == "__main__":
    main(*sys.argv[1:])
