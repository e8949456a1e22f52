"""How to start a pytest that does in the base what this one does in the user's tree."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from pydantic import BaseModel

from pytest_energybench.against import installed_copies, redirect
from pytest_energybench.against.checkout import Checkout
from pytest_energybench.errors import EnergybenchError

_PACKAGE = Path(__file__).resolve().parents[1]
_MAIN = "import sys, pytest_energybench, pytest; sys.exit(pytest.console_main())"
_PROBE_S = 120


class Invocation(BaseModel):
    """This run's own command line."""

    arguments: list[str]
    positional: list[str]
    cwd: Path
    root: Path
    ini: Path | None
    imports_from_cwd: bool
    has_cache: bool


class Command(BaseModel):
    program: list[str]
    arguments: list[str]
    cwd: Path
    leaders_cwd: Path
    has_cache: bool
    redirect: dict[str, object]
    """The arguments of `Redirect`, but for its log."""
    guarded: list[Path]
    """Where it may not write."""


def find_interpreter(text: str, cwd: Path) -> str:
    """A program, or a virtual environment's folder. Links are kept, as they are what makes it that environment's."""
    path = cwd / Path(text).expanduser()
    found = shutil.which(path / "bin/python" if path.is_dir() else path if os.sep in text else text)
    if not found:
        raise EnergybenchError("there is no such program. Name a Python, as in .venv-old/bin/python.")
    return os.path.abspath(found)


def launch_in(checkout: Checkout, python: str, invocation: Invocation) -> Command:
    """Raises if that interpreter cannot run the plugin."""
    tree, base = checkout.tree, checkout.folder

    def moved(path: Path) -> Path:
        real = path.resolve()
        return base / real.relative_to(tree) if real.is_relative_to(tree) else path

    cwd = next(folder for folder in (moved(invocation.cwd), base) if folder.is_dir())

    def translated(argument: str) -> str:
        flag, equals, value = argument.partition("=") if argument.startswith("-") else ("", "", argument)
        text, colons, inside = value.partition("::")
        here = Path(os.path.abspath(invocation.cwd / text))
        if not text or not os.path.exists(here):
            return argument
        there = moved(here) if argument in invocation.positional or moved(here).exists() else here
        return argument if Path(os.path.abspath(cwd / text)) == there else f"{flag}{equals}{there}{colons}{inside}"

    # The same root gives the same test ids, whether or not the base has the file that decided it.
    ini = invocation.ini and moved(invocation.ini)
    root = moved(invocation.root) if moved(invocation.root).is_dir() else base
    anchors = [
        f"--rootdir={root}",
        f"--energybench-leader-root={invocation.root}",
        *([f"--config-file={ini}"] if ini and ini.is_file() else []),
    ]
    arguments = [*anchors, *map(translated, invocation.arguments)]
    settings: dict[str, object] = {"tree": str(tree), "base": str(base), "plugin": str(_PACKAGE)}
    settings["ignored"] = list(map(str, checkout.ignored))
    is_this_run = python == sys.executable and tree == base
    settings["copies"] = {} if is_this_run else _probe(python, tree, base, {os.path.realpath(one) for one in sys.path})
    program = [python, *["-P"] * (not invocation.imports_from_cwd), "-c", _MAIN]
    return Command(
        program=program,
        arguments=arguments,
        cwd=cwd,
        leaders_cwd=invocation.cwd,
        has_cache=invocation.has_cache,
        redirect=settings,
        guarded=list(checkout.linked),
    )


def redirecting(launch: Command, folder: Path, python_path: str) -> dict[str, str]:
    """Write the redirection into a scratch folder, and return the variables that switch it on."""
    site, settings, log = folder / "site", folder / "redirect.json", folder / "shared-code.txt"
    site.mkdir()
    log.touch()
    shutil.copy(redirect.__file__, site / "sitecustomize.py")
    settings.write_text(json.dumps(launch.redirect | {"log": str(log)}))
    paths = [str(site), *(str(launch.leaders_cwd / entry) for entry in python_path.split(os.pathsep) if python_path)]
    return {redirect.VARIABLE: str(settings), "PYTHONPATH": os.pathsep.join(paths)}


def _probe(python: str, tree: Path, base: Path, shared_paths: Collection[str]) -> dict[str, str]:
    command: Sequence[str | Path] = [python, "-P", installed_copies.__file__, tree, base, *shared_paths]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_S)
        found = json.loads(done.stdout.splitlines()[-1])
        lacking, copies = found["lacking"], dict(found["copies"])
    except (OSError, subprocess.TimeoutExpired) as error:
        raise EnergybenchError(f"{python} cannot be run: {error}. Name another Python.") from None
    except (ValueError, LookupError, TypeError):
        said = os.fsdecode(done.stderr).strip().rpartition("\n")[2]
        raise EnergybenchError(f"{python} is no working Python of 3.11 or later. Name one. {said}".strip()) from None
    if lacking:
        install = shlex.join([python, "-m", "pip", "install"])
        raise EnergybenchError(f"{python} lacks {', '.join(lacking)}. Install pytest-energybench with `{install}`.")
    return copies
