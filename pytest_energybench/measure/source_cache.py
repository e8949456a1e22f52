"""The source that each GPU was first read through, kept on disk so that every run reads the same one."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

import platformdirs

from pytest_energybench.writing import write_whole


def _file(uuid: str) -> Path:
    return platformdirs.user_cache_path("pytest-energybench") / "sources" / re.sub(r"[^\w.-]", "_", uuid)


def recall(uuid: str) -> str:
    """The remembered source, or ""."""
    try:
        return _file(uuid).read_text().strip()
    except (OSError, ValueError):
        return ""


def remember(uuid: str, source: str) -> None:
    with contextlib.suppress(OSError):  # a read-only home only costs the memory
        write_whole(_file(uuid), source)
