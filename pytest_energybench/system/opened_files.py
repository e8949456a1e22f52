"""Which files are opened in some folders, by any process and by native code too, as the kernel's inotify reports it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
from pathlib import Path

_IN_OPEN, _IN_ISDIR = 0x20, 0x40000000
_EVENT = struct.Struct("iIII")  # the watch, the mask, a cookie, and the length of the name that follows
_READ_BYTES = 2**16
_libc = ctypes.CDLL(None, use_errno=True)


class OpenedFiles:
    def __init__(self) -> None:
        self._inotify, self._folders = -1, dict[int, Path]()

    def watch(self, folder: Path) -> bool:
        """False if inotify is at its limit. A folder that cannot be read needs no watch."""
        if self._inotify < 0:
            self._inotify = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if (watch := _libc.inotify_add_watch(self._inotify, bytes(folder), _IN_OPEN)) >= 0:
            self._folders[watch] = folder
        return watch >= 0 or not os.access(folder, os.R_OK)

    def since_last_asked(self) -> set[Path]:
        opened = set()
        with contextlib.suppress(OSError):  # there are no more
            while events := os.read(self._inotify, _READ_BYTES):
                while events:
                    watch, mask, _, length = _EVENT.unpack_from(events)
                    name, events = events[_EVENT.size : _EVENT.size + length], events[_EVENT.size + length :]
                    if watch in self._folders and name and not mask & _IN_ISDIR:
                        opened.add(self._folders[watch] / os.fsdecode(name.rstrip(b"\0")))
        return opened

    def close(self) -> None:
        if self._inotify >= 0:
            os.close(self._inotify)
            self._inotify = -1
