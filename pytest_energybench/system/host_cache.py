"""Small facts about this machine that one run leaves for the next, in the user's cache folder."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

import platformdirs

from pytest_energybench.system.writing import write_whole


def folder() -> Path:
    """This package's own, in the user's cache folder."""
    return platformdirs.user_cache_path("pytest-energybench")


def _file(kind: str, name: str) -> Path:
    return folder() / kind / re.sub(r"[^\w.-]", "_", name)


def recall(kind: str, name: str) -> str:
    """The remembered text, or ""."""
    try:
        return _file(kind, name).read_text().strip()
    except (OSError, ValueError):
        return ""


def remember(kind: str, name: str, text: str) -> None:
    with contextlib.suppress(OSError):  # a read-only home only costs the memory
        write_whole(_file(kind, name), text)
