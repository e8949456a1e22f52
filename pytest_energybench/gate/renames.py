"""Pairs the tests that have appeared with those that have vanished, so that a new id is no way past the gate."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from pytest_energybench.errors import first_names
from pytest_energybench.gate.comparability import IF_INTENDED, Reason
from pytest_energybench.results.record import ReasonCode, Record

_FOLDERS = re.compile(r"(?<![\w.])/(?:[^/\[\]]+/)+")  # of an absolute path


class Renames(NamedTuple):
    earlier_ids: Mapping[str, str] = {}
    """By the id of a test that has appeared, that of the vanished one which it stands for."""
    unclaimed: Collection[str] = ()
    """The vanished tests that were paired with none."""

    def why_not_new(self) -> Reason | None:
        """Why a test that has appeared, and was paired with none, cannot be taken for a new one, if so."""
        if not self.unclaimed:
            return None
        gone = first_names(sorted(self.unclaimed))
        text = f"it is new, and {gone} vanished, but the ids do not show which test stands for which."
        return Reason(ReasonCode.RENAMED, text, IF_INTENDED)


def find_renames(appeared: Collection[str], vanished: Collection[str]) -> Renames:
    """Pair two ids if each is more like the other than any third is, and then do the same among the rest."""
    new, old = ({nodeid: _pieces(nodeid) for nodeid in ids} for ids in (appeared, vanished))
    earlier_ids: dict[str, str] = {}
    while new and old:
        nearest_old, nearest_new = dict(_nearest(new, old)), dict(_nearest(old, new))
        if not (pairs := {one: other for one, other in nearest_old.items() if nearest_new.get(other) == one}):
            break
        earlier_ids |= pairs
        for one, other in pairs.items():
            del new[one], old[other]
    return Renames(earlier_ids, set(old))


def _nearest(ids: Mapping[str, set[str]], others: Mapping[str, set[str]]) -> Iterator[tuple[str, str]]:
    """Each id with the other that shares the most pieces with it, unless several do."""
    holders = collections.defaultdict(list)
    for other, pieces in others.items():
        for piece in pieces:
            holders[piece].append(other)
    telling = {piece: some for piece, some in holders.items() if len(some) < len(others)}
    for nodeid, pieces in ids.items():
        shared = collections.Counter(itertools.chain.from_iterable(telling.get(piece, ()) for piece in pieces))
        best = shared.most_common(2)
        if len(others) == 1:
            yield nodeid, next(iter(others))
        elif len(best) == 1 or (best and best[0][1] > best[1][1]):
            yield nodeid, best[0][0]


def _pieces(nodeid: str) -> set[str]:
    """Its file, its function and its parameters, each whole and word by word."""
    file, function, parameters = _parts(nodeid)
    words = re.findall(r"[^\W_]+", f"{file} {function} {parameters}")
    whole = {f"file {file}", f"function {function}", f"parameters {parameters}"}
    return {*whole, *words, *map(" ".join, itertools.pairwise(words))}


def _parts(nodeid: str) -> tuple[str, str, str]:
    """Its file, its function and its parameters. Those lose their folders, which differ between two checkouts."""
    name, _, parameters = nodeid.partition("[")
    file, _, function = name.partition("::")
    return file, function, _FOLDERS.sub("", parameters)


def has_other_numbers(nodeid: str, earlier_id: str, record: Record) -> bool:
    """Whether a plain function's parameters hold other numbers, which may size work that its fingerprint omits."""
    now, before = (re.findall(r"\d+", _parts(one)[2]) for one in (nodeid, earlier_id))
    return record.subject.kind == "function" and not record.parameters and now != before


def is_only_moved(nodeid: str, earlier_id: str, record: Record) -> bool:
    """Whether more than the likeness of the ids says that it is the same test.

    A kernel's inputs and a model's prompts are in their fingerprints, and a position's parameters have a hash.
    """
    now, before = _parts(nodeid), _parts(earlier_id)
    is_another_position = bool(record.parameters) and now[:2] == before[:2]
    return record.subject.kind != "function" or now[1:] == before[1:] or is_another_position


def as_renamed(baseline: Record, nodeid: str, earlier_id: str) -> Record:
    """The baseline's record without the hash of its parameters, if only the function's name in that has changed."""
    now, before = _parts(nodeid), _parts(earlier_id)
    return baseline.replaced(parameters=None) if now[:2] != before[:2] and now[2] == before[2] else baseline
