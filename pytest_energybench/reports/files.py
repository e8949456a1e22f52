"""Reports as files. The suffix picks the form."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_energybench.errors import EnergybenchError, InputError, MissingExtraError
from pytest_energybench.formats.text import head
from pytest_energybench.reports import exports, terminal
from pytest_energybench.reports.markdown import as_markdown
from pytest_energybench.results.runs import Run, load_run
from pytest_energybench.system.writing import write_whole

_TEXT_WIDTH = 120


def _as_html(runs: Sequence[Run]) -> str:
    from pytest_energybench.reports.page import as_html

    return as_html(runs)


# A longer suffix stands before the one that it ends with.
_FORMS: dict[str, Callable[[Sequence[Run]], str]] = {
    ".md": lambda runs: as_markdown(runs[-1]),
    ".html": _as_html,
    ".csv": lambda runs: exports.as_csv(runs[-1]),
    ".txt": lambda runs: "\n".join(terminal.render(runs[-1], _TEXT_WIDTH, colour=False, verbose=True)) + "\n",
    ".bmf.json": lambda runs: exports.as_bencher(runs[-1]),
    ".bencher.json": lambda runs: exports.as_bencher(runs[-1]),
    ".json": lambda runs: exports.as_github_action_benchmark(runs[-1]),
}


def _suffix(path: Path) -> str:
    for suffix in _FORMS:
        if f".{path.name.lower()}".endswith(suffix):
            return suffix
    raise InputError(path, None, f"the suffix names no form of report. End the name in one of {', '.join(_FORMS)}.")


def wants_history(path: Path) -> bool:
    """Whether the report shows earlier runs too."""
    return _suffix(path) == ".html"


def check_path(path: Path) -> None:
    """Raises now what `write_report` would raise after the measuring. Creates nothing."""
    if _suffix(path) == ".html" and not importlib.util.find_spec("plotly"):
        raise MissingExtraError("An HTML report", "plotly", "html")
    if os.path.isdir(path):
        raise _unwritable(path, "it is a folder")
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.exists(place))
    if nearest != path and not nearest.is_dir():
        raise _unwritable(path, f"{nearest} is not a folder")
    if not os.access(nearest, os.W_OK):
        raise _unwritable(path, f"there is no permission to write to {nearest}")
    if path.suffix.lower() == ".json" and '"machine_info"' in head(path):
        raise _unwritable(path, "it is a saved run, which would be lost")


def write_report(path: Path, runs: Sequence[Run]) -> None:
    """Write the report that the suffix asks for.

    `runs` are oldest first: the last is the one reported, and the others are its history.
    """
    check_path(path)
    content = _FORMS[_suffix(path)](runs)
    try:
        write_whole(path, content)
    except OSError as error:
        raise _unwritable(path, error.strerror or str(error)) from None


def write_reports(
    paths: Sequence[Path], run: Run, earlier: Sequence[Path], say: Callable[[str], None], fail: Callable[[str], None]
) -> None:
    """Write a run's reports, with the `earlier` saved runs as their history. One bad file stops none of the others."""
    history: list[Run] = []
    for path in earlier if any(map(wants_history, paths)) else ():
        try:
            history.append(load_run(path))
        except InputError as error:
            say(f"left out of the report's history: {error}")
    for path in paths:
        try:
            write_report(path, [*history, run])
            say(f"wrote {path}")
        except EnergybenchError as error:
            fail(str(error))


def _unwritable(path: Path, cause: str) -> EnergybenchError:
    return InputError(path, None, f"the report cannot be written here: {cause}. Name another file.")
