"""Runs a paired comparison of two commits, neither of which is the user's tree.

Both are written out, built and sealed as bases are. The later one's pytest leads the run, and starts the earlier one's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pytest_energybench.errors import EnergybenchError, option
from pytest_energybench.paired.seal import WRITABLE
from pytest_energybench.paired.sides import PytestCommand, Sides, prepare_sides
from pytest_energybench.results.runs import Run, load_run
from pytest_energybench.system.janitor import Scratch
from pytest_energybench.system.processes import ChildProcess, last_lines

if TYPE_CHECKING:
    from pytest_energybench.options import Options

FLAG = option("two_commits")
"""Names a file. If it is there, pytest reads a Plan from it, and otherwise writes a Description to it."""
RUN_FILE, CAUSE_FILE = "run.json", "cause.txt"
"""Beside the plan: the results, and why the first test or file failed."""


class Description(NamedTuple):
    """What pytest makes of the user's arguments in the user's tree."""

    options: Options
    started: PytestCommand
    named_files: Sequence[Path]
    """Those that its datasets and configs name."""


class Plan(NamedTuple):
    sides: Sides
    only: str | None
    """The id of the one test to run."""


class TwoCommits:
    def __init__(self, arguments: Sequence[str], say: Callable[[str], None]) -> None:
        """`arguments` are pytest's. Raises if pytest refuses them."""
        file = (scratch := Scratch()).path / "description"
        flags = ["--energybench", *arguments]
        describing = [option("against", "."), "--collect-only", f"-ocache_dir={scratch.path}", f"{FLAG}={file}"]
        command = [sys.executable, "-B", "-m", "pytest", *flags, *describing]
        with contextlib.closing(ChildProcess(command, os.environ, scratch=scratch)) as process:
            process.status(None)
            if not file.exists():
                raise EnergybenchError(f"pytest cannot be run with these arguments.{last_lines(process.output())}")
            self.options, started, self._named_files = Description(*pickle.loads(file.read_bytes()))
        variables = {name: text for name, text in started.variables.items() if name in os.environ}
        self._started = dataclasses.replace(
            started, arguments=started.arguments[: -len(describing)], variables=variables
        )
        self._say = say

    def compare(self, base: str, change: str, flags: Sequence[str], only: str | None) -> Run:
        """The run of `change` against `base`. Raises if either cannot be built, or nothing was measured."""
        with contextlib.ExitStack() as cleanup:
            earlier, later = (self._prepared(commit, flags, cleanup) for commit in (base, change))
            later.view.rules |= {path: WRITABLE for path, access in earlier.view.rules.items() if access == WRITABLE}
            seed = {"PYTHONHASHSEED": earlier.base.variables["PYTHONHASHSEED"]}
            leader = dataclasses.replace(later.base, variables={**later.base.variables, **seed})
            sides = dataclasses.replace(
                earlier,
                change=leader,
                own_revision=later.name,
                is_same_code=False,
                changed_at_s=math.inf,
                last_changed_source=None,
            )
            plan, saved = (scratch := Scratch()).path / "plan", scratch.path / RUN_FILE
            plan.write_bytes(pickle.dumps(Plan(sides, only)))
            process = leader.start(scratch, [f"{FLAG}={plan}"])
            cleanup.callback(process.close, interrupts=True)
            process.status(None)
            run = load_run(saved) if saved.exists() else None
            if run and any(record.verdict for record in run.records.values()):
                return run
            cause = scratch.path / CAUSE_FILE
            raise EnergybenchError(
                cause.read_text() if cause.exists() else f"no test ran.{last_lines(process.output())}"
            )

    def _prepared(self, commit: str, flags: Sequence[str], cleanup: contextlib.ExitStack) -> Sides:
        options = dataclasses.replace(self.options, texts={**self.options.texts, "against": commit})
        started = dataclasses.replace(self._started, arguments=[*self._started.arguments, *flags])
        sides = prepare_sides(options, started, cleanup, self._say)
        sides.view.share(self._named_files)
        return sides
