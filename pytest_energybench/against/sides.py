"""The two sides of a paired run, as the options name them: their files, and how to start a pytest in each."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic import BaseModel

from pytest_energybench.against.checkout import Checkout, check_out
from pytest_energybench.against.launch import Command, Invocation, find_interpreter, launch_in
from pytest_energybench.errors import EnergybenchError, option
from pytest_energybench.git import Repository
from pytest_energybench.items import Options
from pytest_energybench.results.runs import Run
from pytest_energybench.results.units import parse_amount


class Sides(BaseModel):
    """Made once for a run, and sent to xdist's workers."""

    name: str
    """The base's, as reports show it."""
    own_revision: str
    base: Command
    twin: Command
    """A second process in the user's own tree, for work that must be measured in whole runs."""
    is_same_code: bool
    timeout_s: float | None


def prepare_sides(options: Options, invocation: Invocation, new_scratch: Callable[[], Path]) -> Sides:
    """Check the base out, and find its interpreter. `new_scratch` makes a folder that lasts as long as the run."""
    root = invocation.root

    def start_of(name: str) -> Path:
        """Where a relative path starts: a flag's in the working directory, and an ini key's in the root."""
        return options.cwd if name in options.flagged else root

    with _blamed_on(options, "against_timeout") as text:
        timeout_s = parse_amount(text, "s") if text else None
    with _blamed_on(options, "against_python") as text:
        python = find_interpreter(text, start_of("against_python")) if text else None
    own = checkout = Checkout("this tree", root, root, has_same_files=True)
    with _blamed_on(options, "against") as text:
        if text:
            checkout = check_out(text, root, start_of("against"), new_scratch())
    with _blamed_on(options, "against_python" if python else "against"):
        base = launch_in(checkout, python or sys.executable, invocation)
    return Sides(
        name=" under ".join(filter(None, [checkout.name, options.texts.get("against_python")])),
        own_revision=_revision_of(root) or own.name,
        base=base,
        twin=launch_in(own, sys.executable, invocation),
        is_same_code=checkout.has_same_files and not python,
        timeout_s=timeout_s,
    )


def shared_flags(options: Options, with_operators: bool) -> list[str]:
    """This run's ways of measuring, which hold for the base too, whatever its ini file says."""
    texts = {"against": "."} | {name: text for name, text in options.texts.items() if name != "data_root"}
    if "data_root" in options.texts and "data_root" not in options.flagged:
        texts["data_root"] = str(options.root / options.texts["data_root"])
    flags = [option(name, text) for name, text in texts.items()]
    return ["--energybench", *flags, *[option("operators")] * with_operators]


@contextlib.contextmanager
def _blamed_on(options: Options, name: str) -> Iterator[str]:
    """Gives the option's text, and puts the option before any error."""
    text = options.texts.get(name, "")
    try:
        yield text
    except EnergybenchError as error:
        raise EnergybenchError(f"{option(name, text)}: {error}") from None


def _revision_of(root: Path) -> str:
    repository, run = Repository(root), Run("", {})
    run.note_commit({"id": repository.commit_of("HEAD"), "dirty": repository.answer("status", "--porcelain", "-uno")})
    return run.revision
