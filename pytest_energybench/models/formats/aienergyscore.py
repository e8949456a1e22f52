"""The built-in prompts, and how the original that they stand in for is recognised."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterable
from pathlib import Path

from pytest_energybench.errors import InputError
from pytest_energybench.models.formats.prompt import Prompt

BUILT_IN_FILE = Path(__file__).with_name("data") / "aienergyscore.json"
ORIGINAL_SHA256 = "027d3e7490da6f6251cc8df470d0899311c56f2eb8d669f7ff05a0e98a103698"
ORIGINAL_PROMPTS = 1000
_ORIGINAL_MAX_BYTES = 16 * 2**20  # it has under 2 million characters, so a larger file need not be read


def built_in_texts() -> list[str]:
    try:
        content = BUILT_IN_FILE.read_bytes()
        pinned = BUILT_IN_FILE.with_suffix(".sha256").read_text(encoding="ascii").split()[:1]
    except OSError as error:
        raise InputError(error.filename, None, f"{error.strerror}. Reinstall pytest-energybench.") from None
    # git may check a text file out with CRLF.
    if [hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()] != pinned:
        raise InputError(BUILT_IN_FILE, None, "does not match its checksum. Reinstall pytest-energybench.")
    texts: list[str] = json.loads(content)
    return texts


def is_original(path: Path, prompts: Iterable[Prompt]) -> bool:
    """Whether the file's prompts are AI Energy Score's own.

    The fingerprint is SHA-256 over each stripped prompt, followed by a zero byte.
    """
    if path.stat().st_size > _ORIGINAL_MAX_BYTES:
        return False
    digest = hashlib.sha256()
    try:
        for prompt in itertools.islice(prompts, ORIGINAL_PROMPTS + 1):
            if prompt.timing.session:
                return False
            digest.update(prompt.text.strip().encode() + b"\0")
    except InputError:  # past the lines in use, which were read before
        return False
    return digest.hexdigest() == ORIGINAL_SHA256
