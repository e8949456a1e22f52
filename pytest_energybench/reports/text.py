"""Users' text, made safe to show and fitted to a width in terminal cells."""

from __future__ import annotations

import collections
import os
import textwrap
import unicodedata
from collections.abc import Collection, Iterable, Sequence

_GAP = ".."
_LEAST_TAIL = 4


def printable(text: str) -> str:
    """Make text safe to print.

    Control characters, direction overrides and lone surrogates are spelled out, as Python would.
    """
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def cells(text: str) -> int:
    """Its width on a terminal, where an accent takes no cell and an East Asian character two."""
    if text.isascii():
        return len(text)
    spacing = (character for character in text if unicodedata.category(character) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in spacing)


def _widest_character(text: str) -> int:
    return max([1, *map(cells, set(text))])


def padded(text: str, width: int, right: bool = False) -> str:
    space = " " * (width - cells(text))
    return space + text if right else text + space


def aligned(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """The rows as lines of a table. The columns at the places in `right` are aligned right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(cells, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(padded(text, widths[at], at in right) for at, text in enumerate(row)).rstrip() for row in rows]


def wrapped(text: str, width: int, indent: str = "", hanging: str = "", breaks_words: bool = True) -> list[str]:
    text, hanging = printable(text), hanging or indent
    if len(indent) + cells(text) <= width:
        return [indent + text]
    characters = width // _widest_character(text)
    return textwrap.wrap(
        text,
        max(characters, len(hanging) + 1),
        initial_indent=indent,
        subsequent_indent=hanging,
        break_on_hyphens=False,
        break_long_words=breaks_words,
    )


def differing_words(texts: Collection[str]) -> dict[str, str]:
    """Each text without the words with which all begin and end. Of two commands, that leaves the flag that differs."""
    split = [text.split() for text in texts]
    start = _shared_length(split)
    if start and split[0][start - 1].startswith("-"):
        start -= 1  # a value says nothing without its flag
    end = _shared_length(words[start:][::-1] for words in split)
    short = [" ".join(words[start : len(words) - end]) or "(none)" for words in split]
    return dict(zip(texts, short if len(set(short)) == len(texts) > 1 else texts, strict=True))


def _shared_length(sequences: Iterable[Sequence[str]]) -> int:
    """Of the start that they all have."""
    return len(os.path.commonprefix(list(map(list, sequences))))  # noqa: RUF071 (these are no paths)


def shortened(names: Iterable[str], width: int) -> dict[str, str]:
    """Each name within `width`, and unlike the others. One that cannot be both is left whole."""
    short = {name: _without_middle(name, width) for name in names}
    for alike in _clashes(short):
        shared = _shared_length(alike)
        # Cut from the shared start instead, keeping the word in which they differ.
        start = max(shared - width // 4, *(alike[0].rfind(mark, 0, shared) + 1 for mark in "[-_/: "))
        for name in alike:
            if cells(name) > width:
                lead = name[: min(start, width // 4)] + _GAP if start else ""
                short[name] = _without_middle(lead + name[start:], width, len(lead))
    for alike in _clashes(short):
        short |= {name: name for name in alike}
    return short


def _clashes(short: dict[str, str]) -> list[list[str]]:
    by_result = collections.defaultdict(list)
    for name, result in short.items():
        by_result[result].append(name)
    return [names for names in by_result.values() if len(names) > 1]


def _without_middle(name: str, width: int, lead: int = 0) -> str:
    if cells(name) <= width:
        return name
    kept = max(2, (width - len(_GAP)) // _widest_character(name))
    function = name.find("[") + 1  # its parameters are cut before its own name is
    head = min(kept - 1, max((kept + lead) // 2, function if function <= kept - _LEAST_TAIL else 0))
    return name[:head] + _GAP + name[head - kept :]
