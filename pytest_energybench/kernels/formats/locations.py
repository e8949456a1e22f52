"""From the path or URI in a descriptor to a file on this machine."""

from __future__ import annotations

import hashlib
import os
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.formats.privacy import shown_url
from pytest_energybench.formats.validation import without_escapes

_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_DRIVE = re.compile(r"[A-Za-z]:/")
_TIMEOUT_S = 60
_BLOCK_BYTES = 2**20
MOST_DOWNLOAD_BYTES = 4 * 2**30


def is_remote(written: str) -> bool:
    return bool(_URI.match(written)) and not written.lower().startswith("file://")


def shown_location(written: str) -> str:
    """A tensor file's path or URI as it may be shown."""
    if is_remote(written):
        return shown_url(written)
    return re.split("[?#]", written)[0] if _URI.match(written) else written


class Locator:
    def __init__(self, data_root: Path | None, mirror: tuple[Path, Path] | None = None) -> None:
        """A file that is missing below the first folder of `mirror` is looked for at its place below the second."""
        self._data_root, self._mirror = data_root, mirror
        self._fetched: dict[str, Path | str] = {}

    def local(self, written: str, folders: Sequence[Path]) -> str | None:
        """The file, if it is here as written. Quick and quiet. A relative path starts at each of `folders`."""
        return next(filter(os.path.isfile, self._candidates(written, folders)), None)

    def locate(self, written: str, folders: Sequence[Path]) -> Path:
        fetched = self.fetch(written) if is_remote(written) else None
        if isinstance(fetched, Path):
            return fetched
        candidates = self._candidates(written, folders)
        if found := self.local(written, folders) or next(filter(None, map(_in_any_case, candidates)), None):
            return Path(found)
        written = shown_location(written)
        try:
            without_escapes(written)
        except ValueError as error:
            raise EnergybenchError(f"the tensor file {error}") from None
        problem = fetched or f"the tensor file {written} does not exist"
        tried = f" Looked for: {', '.join(dict.fromkeys(map(os.path.normpath, candidates)))}." if candidates else ""
        raise EnergybenchError(
            f"{problem}.{tried} Correct it, or name the folder that holds it: --energybench-data-root=DIR."
        )

    def fetch(self, uri: str) -> Path | str:
        """The cached copy, or why there is none. Each URI is tried once in a run."""
        if uri not in self._fetched:
            self._fetched[uri] = _download(uri)
        return self._fetched[uri]

    def _candidates(self, written: str, folders: Sequence[Path]) -> list[str]:
        path = written.replace("\\", "/")
        if _URI.match(path):
            path = urllib.parse.unquote(shown_location(path).split("://", 1)[1].removeprefix("localhost"))
        if is_remote(written):
            candidates = []
        elif path.startswith(("/", "~/")) or _DRIVE.match(path):
            candidates = [os.path.expanduser(path)]
        else:
            candidates = [os.path.join(folder, path) for folder in folders]
            if self._mirror:
                here, there = self._mirror
                candidates += [os.path.join(there, os.path.relpath(one, here)) for one in candidates]
        if self._data_root:  # the longest end of the path that is there, down to the file's name
            parts = [part for part in path.split("/") if part not in ("", ".", "..")]
            candidates += [os.path.join(self._data_root, *parts[start:]) for start in range(len(parts))]
        return candidates


def _in_any_case(candidate: str) -> Path | None:
    """Find a file whatever its letter case.

    A path that was written on Windows or macOS may differ from its file in letter case.
    """
    found, *parts = Path(os.path.abspath(candidate)).parts
    for part in parts:
        if not os.path.exists(os.path.join(found, part)):
            try:
                (part,) = (name for name in os.listdir(found) if name.casefold() == part.casefold())
            except (OSError, ValueError):
                return None
        found = os.path.join(found, part)
    return Path(found) if os.path.isfile(found) else None


def _download(uri: str) -> Path | str:
    import http.client
    import urllib.request

    import filelock

    from pytest_energybench.system import host_cache

    shown = shown_location(uri)
    if not uri.lower().startswith(("http://", "https://")):
        return f"{shown} cannot be fetched: only http, https and file URIs can"
    name = re.sub(r"[^\w.-]", "_", PurePosixPath(shown).name)[-100:]
    folder = host_cache.folder() / "tensors"
    target = folder / f"{hashlib.sha256(ascii(uri).encode()).hexdigest()[:16]}-{name}"
    if target.exists():
        return target
    partial = Path(f"{target}.part")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{target}.lock"):
            if not target.exists():  # another worker may have fetched it meanwhile
                request = urllib.parse.quote(uri, safe="%/:=&?~#+!$,;'@()*[]")
                try:
                    with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as reply, partial.open("wb") as file:
                        while file.tell() + (reply.length or 0) <= MOST_DOWNLOAD_BYTES:
                            if not file.write(reply.read(_BLOCK_BYTES)):
                                break
                        else:
                            return f"{shown} is over the limit of {MOST_DOWNLOAD_BYTES / 2**30:g} GiB for a download"
                        if reply.length:
                            return f"{shown} could not be fetched: the reply ended {reply.length:,} bytes early"
                    partial.replace(target)
                finally:
                    partial.unlink(missing_ok=True)
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = "a URL with a user and password is not supported" if "@" in uri.split("/")[2] else str(error)
        return f"{shown} could not be fetched: {cause.replace(uri, shown).partition('?')[0]}"
    return target
