"""The two sides of a paired run, as the options name them: their files, the base's build, and how to start each."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import random
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_energybench.errors import EnergybenchError, option
from pytest_energybench.paired import interpreter
from pytest_energybench.paired.checkout import Checkout, KeptBase, find_checkout
from pytest_energybench.paired.view import View, choose_seal
from pytest_energybench.results.runs import Run
from pytest_energybench.system.clock import now_s
from pytest_energybench.system.git import Repository
from pytest_energybench.system.janitor import Scratch
from pytest_energybench.system.processes import ChildProcess, last_lines

if TYPE_CHECKING:
    from pytest_energybench.options import Options

_MAIN = "import sys, pytest_energybench, pytest; sys.exit(pytest.main())"
_PROBE_S = 120
_FIRST_PROGRESS_S, _PROGRESS_S = 2, 10


@dataclasses.dataclass(frozen=True)
class PytestCommand:
    """How this run was started."""

    arguments: list[str]
    positional: list[str]
    variables: Mapping[str, str] = dataclasses.field(repr=False)
    cwd: Path
    root: Path
    ini: Path | None
    imports_from_cwd: bool
    has_cache: bool


@dataclasses.dataclass(frozen=True)
class SideCommand:
    """How to start a pytest that does on one side what this one does."""

    program: list[str]
    arguments: list[str]
    cwd: Path
    variables: Mapping[str, str] = dataclasses.field(repr=False)
    has_cache: bool = False
    view: View | None = None
    """None on the change's side, which sees the machine as it is."""

    def start(
        self, scratch: Scratch, own_arguments: Sequence[str] = (), log: Path | None = None, has_pipes: bool = False
    ) -> ChildProcess:
        command, variables = [*self.program, *own_arguments, *self.arguments], dict(self.variables)
        if view := self.view:
            variables["TMPDIR"] = str(scratch.path)
            variables["PYTHONPATH"] = view.redirecting(scratch.path, variables.get("PYTHONPATH"))
            command = view.sealed(command, scratch.path)
        return ChildProcess(command, variables, self.cwd, scratch=scratch, log=log, has_pipes=has_pipes)


@dataclasses.dataclass(frozen=True)
class Sides:
    """How to start each side of a paired run. It is made once, and sent to xdist's workers."""

    name: str
    """The base's, as reports show it."""
    is_same_code: bool
    has_other_python: bool
    own_revision: str
    base: SideCommand
    change: SideCommand
    view: View
    changed_at_s: float
    last_changed_source: Path | None
    """Of compiled code, in a project that has a build command."""
    timeout_s: float | None


def prepare_sides(
    options: Options, started: PytestCommand, cleanup: contextlib.ExitStack, say: Callable[[str], None]
) -> Sides:
    """Check the base out, and build it. `cleanup` lasts as long as the run, and `say` shows a line of progress."""
    root, start_of = started.root, options.invocation.start_of
    with _blamed_on(options, "against_python") as other_python:
        python = _find_interpreter(other_python, start_of("against_python")) if other_python else sys.executable
    with _blamed_on(options, "against") as text:
        checkout = find_checkout(text, root, start_of("against")) if text else Checkout("this tree", root, root)
    with _blamed_on(options, "against_seal"):
        method = choose_seal(options.against_seal)
    with _blamed_on(options, "against_build"):
        if (build := options.against_build) and checkout.folder == checkout.tree:
            raise EnergybenchError(f"the base is your own tree. Name a revision with {option('against')}.")
    with _blamed_on(options, "against_python" if other_python else "against"):
        facts = _describe(python, started, checkout.tree, checkout.tree)
        kept = KeptBase([checkout.identity(), python, facts["packages"], build], cleanup)
        folder = checkout.folder or kept.path / "files" / checkout.tree.name
        if not (is_ready := not checkout.folder and kept.restore(folder)) and not checkout.folder:
            kept.export(checkout, folder)
        view = View(checkout, folder, kept.path / "home", started.variables, method)
        _share_the_interpreter(view, _describe(python, started, checkout.tree, folder), python == sys.executable)
    view.guard_links()
    for pattern in options.against_share:
        for start in {root, start_of("against_share")}:
            view.share_matches(pattern, start)

    # One seed of hashes, so that two sides' processes lay their sets and dictionaries out alike.
    seeded = {"PYTHONHASHSEED": str(random.SystemRandom().randrange(1, 2**32))}
    base, change = _side_command(view, python, started), _side_command(None, sys.executable, started)
    if build and not is_ready:
        with _blamed_on(options, "against_build"):
            _build(build, base, python, checkout.name, kept.path / "build.log", say)
    if view.is_revision:
        if not is_ready:
            kept.note_finished(folder, left_out=view.links)
        view.copy_version_files()
    return Sides(
        name=" under ".join(filter(None, [checkout.name, other_python])),
        is_same_code=checkout.has_same_files() and not other_python,
        has_other_python=bool(other_python),
        own_revision=_revision_of(root) or "this tree",
        base=dataclasses.replace(base, variables={**seeded, **base.variables}),
        change=dataclasses.replace(change, variables={**seeded, **change.variables}),
        view=view,
        changed_at_s=checkout.changed_at_s(),
        last_changed_source=checkout.last_changed_source() if build else None,
        timeout_s=options.against_timeout,
    )


def shared_flags(options: Options) -> list[str]:
    """This run's ways of measuring, which hold for the base too, whatever its ini file says."""
    texts = {"against": "."} | {name: text for name, text in options.texts.items() if name != "data_root"}
    if options.data_root and "data_root" not in options.invocation.flagged:
        texts["data_root"] = str(options.data_root)
    flags = [option(name, text) for name, text in texts.items()]
    switches = {"operators": options.wants_operators, "affected": options.affected}
    return ["--energybench", *flags, *(option(name) for name, is_on in switches.items() if is_on)]


@contextlib.contextmanager
def _blamed_on(options: Options, name: str) -> Iterator[str]:
    """Gives the option's text, and puts the option before any error."""
    text = options.texts.get(name, "")
    try:
        yield text
    except EnergybenchError as error:
        raise EnergybenchError(f"{option(name, text)}: {error}") from None


def _find_interpreter(text: str, cwd: Path) -> str:
    """A program, or a virtual environment's folder. Links are kept, as they are what makes it that environment's."""
    path = cwd / Path(text).expanduser()
    found = shutil.which(path / "bin/python" if path.is_dir() else path if os.sep in text else text)
    if not found:
        raise EnergybenchError("there is no such program. Name a Python, as in .venv-old/bin/python.")
    return os.path.abspath(found)


def _describe(python: str, started: PytestCommand, tree: Path, base: Path) -> dict[str, Any]:
    """What `interpreter.py` says when that Python runs it. Raises if it cannot run the plugin."""
    command = [python, "-P", interpreter.__file__, str(tree), str(base), *map(os.path.realpath, sys.path)]
    try:
        done = subprocess.run(
            command, env=started.variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_S
        )
        facts = dict(json.loads(done.stdout.splitlines()[-1]))
        lacking = facts["lacking"]
    except (OSError, subprocess.TimeoutExpired) as error:
        raise EnergybenchError(f"{python} cannot be run: {error}. Name another Python.") from None
    except (ValueError, LookupError, TypeError):
        said = os.fsdecode(done.stderr).strip().rpartition("\n")[2]
        raise EnergybenchError(f"{python} is no working Python of 3.11 or later. Name one. {said}".strip()) from None
    if lacking:
        install = shlex.join([python, "-m", "pip", "install"])
        raise EnergybenchError(f"{python} lacks {', '.join(lacking)}. Install pytest-energybench with `{install}`.")
    return facts


def _share_the_interpreter(view: View, facts: Mapping[str, Any], is_ours_too: bool) -> None:
    """Let the base read its interpreter's folders, wherever they are, without what was installed from the change."""
    folders = [Path(folder).resolve() for folder in facts["folders"]]
    # A folder of the tree's that the base has too holds sources, whatever was installed beside them.
    own = {one: view.stand_in_for(one) for one in folders if one.is_relative_to(view.tree)}
    view.keep_readable(one for one in folders if not ((place := own.get(one)) and place.exists()))
    if is_ours_too:  # or `pip install -e .` in the base would point the user's environment there
        view.protect(Path(facts["prefix"]).resolve())
    view.hide({Path(copy): Path(source) for copy, source in facts["copies"].items()})


def _side_command(view: View | None, python: str, started: PytestCommand) -> SideCommand:
    def moved(path: Path) -> Path:
        real = path.resolve()
        return view.base / real.relative_to(view.tree) if view and real.is_relative_to(view.tree) else path

    def moved_folder(path: Path) -> Path:
        return moved(path) if not view or moved(path).is_dir() else view.base

    def translated(argument: str) -> str:
        flag, equals, value = argument.partition("=") if argument.startswith("-") else ("", "", argument)
        text, colons, inside = value.partition("::")
        here = Path(os.path.abspath(started.cwd / text))
        if not text or not os.path.exists(here):
            return argument
        there = moved(here) if argument in started.positional or moved(here).exists() else here
        return argument if Path(os.path.abspath(cwd / text)) == there else f"{flag}{equals}{there}{colons}{inside}"

    cwd, ini = moved_folder(started.cwd), started.ini and moved(started.ini)
    # The same root gives the same test ids, whether or not the base has the file that decided it.
    anchors = [f"--rootdir={moved_folder(started.root)}", f"--energybench-head-root={started.root}"]
    anchors += [f"--config-file={ini}"] if ini and ini.is_file() else []
    return SideCommand(
        program=[python, *([] if started.imports_from_cwd else ["-P"]), "-c", _MAIN],
        arguments=[*anchors, *map(translated, started.arguments)],
        cwd=cwd,
        variables=view.variables(cwd, started.cwd) if view else started.variables,
        has_cache=started.has_cache,
        view=view,
    )


def _build(command: str, base: SideCommand, python: str, name: str, log: Path, say: Callable[[str], None]) -> None:
    """Run the command in the base's folder, sealed as its tests are. In it, `python` is the base's."""
    assert base.view is not None
    path = os.pathsep.join([os.path.dirname(python), base.variables.get("PATH", os.defpath)])
    variables = {**base.variables, "PATH": path, "PWD": str(base.view.base), "PYTHONUNBUFFERED": "1"}
    launch, began_s = SideCommand(["/bin/sh", "-c", command], [], base.view.base, variables, view=base.view), now_s()

    say(f"building the base, {name}: {command}")
    with contextlib.closing(launch.start(Scratch(), log=log)) as build:
        wait_s = _FIRST_PROGRESS_S
        while (status := build.status(wait_s)) is None:
            say(f"building the base, {now_s() - began_s:.0f} s: {last_lines(build.output(), 1).strip()}")
            wait_s = _PROGRESS_S
    if status:
        raise EnergybenchError(
            f"it {build.how_it_ended()} in {base.view.base}, where it cannot read your tree or change "
            f"your environment. If it lacks an untracked file, name that with {option('against_share')}. "
            f"Its whole output is in {log}.{last_lines(build.output())}"
        )
    say(f"built the base in {now_s() - began_s:.0f} s")


def _revision_of(root: Path) -> str:
    repository, run = Repository(root), Run("", {})
    run.note_commit({"id": repository.commit_of("HEAD"), "dirty": repository.answer("status", "--porcelain", "-uno")})
    return run.revision
