"""Errors that the user can act on. They are shown as a message, never as a traceback."""

from __future__ import annotations

import contextvars
from collections.abc import Iterable
from os import PathLike

in_library_call = contextvars.ContextVar("in_library_call", default=False)
"""Whether the caller is `measure_energy`, which has keyword arguments where pytest has flags."""
SHAREABLE_CAUSE = "energybench_cause"
"""An attribute of any exception whose own text may be private. Reports and saved runs hold this text instead."""


class EnergybenchError(Exception):
    """An error that the user can act on. The message gives the cause and the way out."""


class InputError(EnergybenchError):
    """A fault in one of the user's files. `place` is where in it, such as "line 3" or "entries[2].axes"."""

    def __init__(self, path: str | PathLike[str], place: str | None, problem: str) -> None:
        super().__init__(path, place, problem)
        self.path, self.place, self.problem = path, place, problem

    def __str__(self) -> str:
        return f"{self.path}: {self.place}: {self.problem}" if self.place else f"{self.path}: {self.problem}"


class MeterError(EnergybenchError):
    """A sensor is missing or failed, so there is no figure."""


class LoggedError(EnergybenchError):
    """Another process failed. `cause` is free of secrets and names its `log`, so every report shows it."""

    def __init__(self, cause: str, log: str, details: str) -> None:
        super().__init__(cause, log, details)
        self.cause, self.log, self.details = cause, log, details

    def __str__(self) -> str:
        return f"{self.cause}\n{self.details}"


class SkipError(EnergybenchError):
    """Nothing is wrong with the file or the item, but it cannot run here."""


class MissingExtraError(EnergybenchError):
    """An optional dependency is not installed."""

    def __init__(self, feature: str, package: str, extra: str) -> None:
        super().__init__(feature, package, extra)

    def __str__(self) -> str:
        feature, package, extra = self.args
        return f"{feature} needs {package}. Run `pip install {package}`, or install pytest-energybench[{extra}]."


def option(name: str, value: str = "") -> str:
    """An option as the caller would write it: `--energybench-max-time` under pytest, and otherwise `max_time=`."""
    if in_library_call.get():
        return f"{name}={value!r}" if value else f"{name}="
    flag = f"--energybench-{name.replace('_', '-')}"
    return f"{flag}={value}" if value else flag


def under_pytest(advice: str) -> str:
    """The advice, or nothing for a caller that cannot follow it."""
    return "" if in_library_call.get() else advice


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or else all of them."""
    import difflib  # here, since every pytest run imports this file

    by_folded = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Choose from: {', '.join(sorted(by_folded.values()))}."


def first_line(error: BaseException) -> str:
    """What it says first, without a full stop, to be quoted in a sentence."""
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


def first_names(names: list[str], most: int = 3) -> str:
    """Such as "a, b, c and 2 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
