"""Writing a file whole or not at all, so that a full disk or a kill spoils nothing that was there."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def drafted(folder: Path, text: str) -> Iterator[Path]:
    """A hidden file that holds `text` on disk, to be renamed. It is removed otherwise."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{uuid.uuid4().hex}.tmp"
    try:
        with draft.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    # A pipe, a device or a file mounted into a container cannot be replaced by another.
    if not path.exists() or _is_replaceable(path):
        target = path.resolve()
        with drafted(target.parent, text) as draft:
            if target.exists():
                shutil.copymode(target, draft)
            with contextlib.suppress(OSError):
                draft.replace(target)
                return
    path.write_text(text, encoding="utf-8", newline="")


def _is_replaceable(path: Path) -> bool:
    is_stream = path.absolute().is_relative_to("/dev") and not path.absolute().is_relative_to("/dev/shm")
    return path.is_file() and not is_stream and os.access(path.resolve().parent, os.W_OK)
