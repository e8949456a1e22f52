"""Which tests a run would have measured, had they been there."""

from __future__ import annotations

import functools
import re

from pydantic import BaseModel

EVERYTHING = "."
_CALL = re.compile(r"(.*::.*)#([^\[\]:/#]+)", re.DOTALL)


class Scope(BaseModel):
    """Each entry is a folder, a file, a class, a function or one test, written as in test ids."""

    paths: list[str] = []
    """What the run was asked for. Empty for the whole project."""
    left_out: list[str] = []
    """What was deselected, was ignored, or could not be collected."""

    def covers(self, nodeid: str) -> bool:
        places = enclosing(nodeid)
        return (not self.paths or not places.isdisjoint(self.paths)) and places.isdisjoint(self._left_out)

    @functools.cached_property
    def _left_out(self) -> set[str]:
        return set(self.left_out)

    def __str__(self) -> str:
        return " ".join([*self.paths, *(["(some left out)"] if self.left_out else [])])


def call_id(nodeid: str, call: str | None) -> str:
    """The id of one of a test's measured calls. The first has no name here, and keeps the test's own."""
    return f"{nodeid}#{call}" if call else nodeid


def split_call(nodeid: str) -> tuple[str, str | None]:
    """The reverse of `call_id`."""
    return (found[1], found[2]) if (found := _CALL.fullmatch(nodeid)) else (nodeid, None)


def enclosing(nodeid: str) -> set[str]:
    """The id, and the ids of all that holds the test."""
    function = (test := split_call(nodeid)[0]).partition("[")[0]
    return {EVERYTHING, nodeid, test, function, *(function[: mark.start()] for mark in re.finditer("/|::", function))}
