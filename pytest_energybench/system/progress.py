"""What the running test is doing, for whoever shows progress. It is put into words only when it is asked for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

_stages: list[Callable[[], str]] = []


@contextlib.contextmanager
def stage(in_words: Callable[[], str]) -> Iterator[None]:
    _stages.append(in_words)
    try:
        yield
    finally:
        _stages.remove(in_words)


def stages() -> list[str]:
    """The outermost first. Any thread may ask."""
    return [in_words() for in_words in _stages.copy()]
