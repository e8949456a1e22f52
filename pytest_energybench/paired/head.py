"""What a paired run keeps from test to test: its sides' processes, the base's list of tests, and the witness."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from pytest_energybench.errors import option
from pytest_energybench.paired.autotuning import Autotuners
from pytest_energybench.paired.messages import ListedTest, Listing
from pytest_energybench.paired.seal import WRITABLE
from pytest_energybench.paired.side_process import SideLostError, SideProcess
from pytest_energybench.paired.sides import SideCommand, Sides
from pytest_energybench.paired.view import is_installed
from pytest_energybench.paired.witness import Witness
from pytest_energybench.results.scope import enclosing
from pytest_energybench.system.processes import family_of, libraries_in

_REFUSED = re.compile("Permission denied|Read-only file system")
_PATH = re.compile(r"""(?<=['"])/[^'"\n]+(?=['"])|(?<![\w.'"])/[^\s:'",]+""")


class Head:
    def __init__(self, sides: Sides, root: Path, helpers: set[int], workers_variables: Mapping[str, str]) -> None:
        """`helpers` is given the ids of the sides' processes. An xdist worker adds variables of its own."""
        self._helpers, self._view, self._timeout_s = helpers, sides.view, sides.timeout_s
        self._workers_variables, self._processes = workers_variables, list[SideProcess]()
        self.base = self.add_process("the base", sides.base)
        # These two are started only for a test that needs them.
        self.second_base = self.add_process("the base", sides.base)
        self.rerun = self.add_process("the change's further runs", sides.change)
        self.witness, self.autotuners = Witness(sides.view, sides.changed_at_s, root), Autotuners()
        self.tests: dict[str, ListedTest] = {}
        """The base's."""
        self.revisions = (sides.name, sides.own_revision)
        self._last_changed_source = sides.last_changed_source
        self.comparisons = 1
        """How many the whole run makes."""

    def add_process(self, name: str, command: SideCommand) -> SideProcess:
        command = dataclasses.replace(command, variables={**command.variables, **self._workers_variables})
        self._processes.insert(0, SideProcess(name, command, self._helpers, self._timeout_s))
        return self._processes[0]

    def share(self, paths: Iterable[Path]) -> None:
        """Let the base read these too. A seal cannot be widened, so if any is new, the base is started again."""
        if self._view.share(paths) and self.base.pid:
            self.base.close(is_urgent=True)
            self.base.start()

    @functools.cached_property
    def listing(self) -> Listing | str:
        """What the base collected, or why it could not."""
        try:
            listing = self.base.listing() if self.base.pid else Listing({}, {})
        except SideLostError as error:
            advice = self.unfairness(str(error)) or self.refusal_in(str(error))
            return "\n".join(filter(None, [f"the base's tests cannot be collected: {error}", advice]))
        self.tests |= listing.tests
        return listing

    def collection_errors(self, nodeid: str | None = None) -> str:
        """What the base said of the files and folders that hold this test, or of all."""
        errors = self.listing.errors if isinstance(self.listing, Listing) else {}
        return " ".join(
            f"{place} {what}." for place, what in errors.items() if not nodeid or place in enclosing(nodeid)
        )

    def same_test(self, nodeid: str, parameters: str | None, all_parameters: Collection[str]) -> str | None:
        """The test's id in the base. It follows its parameters from one positional id to another."""
        same_id = None if isinstance(self.listing, str) else self.tests.get(nodeid)
        if parameters and not (same_id and same_id.parameters == parameters):
            if moved := self._by_parameters.get(parameters):
                return moved
            if same_id and same_id.parameters in all_parameters:
                return None
        return nodeid if same_id else None

    @functools.cached_property
    def _by_parameters(self) -> dict[str | None, str]:
        return {test.parameters: nodeid for nodeid, test in self.tests.items()}

    def unfairness(self, bases_failure: str = "") -> str | None:
        """What the base lacks of this side's files, or has of this side's code, and the way out."""
        bases = {*self.base.family(), *self.second_base.family()}
        ours = {one.pid for one in family_of(os.getpid())} - bases - self._helpers
        return self.witness.unfairness(ours, bases, bases_failure)

    def stale_build(self) -> str | None:
        """A warning if this side was last built before its source was edited. Only the base is built for the user."""
        if not (source := self._last_changed_source) or not source.exists():
            return None
        built = [one for one in libraries_in([os.getpid()]) if one.is_relative_to(self._view.tree)]
        built = [one for one in built if one.exists() and not is_installed(one) and self._view.is_untracked(one)]
        if not built or (newest := max(built, key=os.path.getmtime)).stat().st_mtime >= source.stat().st_mtime:
            return None
        return (
            f"{newest.name} was built before {os.path.relpath(source, self._view.tree)} was changed, so this may be "
            "your old code. Build your own tree, and run again."
        )

    def refusal_in(self, output: str) -> str | None:
        """The file that the seal refused, if the base's output names one, and the way out."""
        view = self._view
        if view.method == "landlock" and "Invalid cross-device link" in output:
            return f"Before Linux 5.19, Landlock lets no file move between folders. See {option('against_seal')}."
        lines = (line for line in output.splitlines() if _REFUSED.search(line))
        paths = [view.base / one for line in lines for one in _PATH.findall(line) or re.findall("'([^']+)'", line)]
        for path in (Path(os.path.realpath(one)) for one in paths):
            is_above_a_rule = view.method == "landlock" and any(path.parent in one.parents for one in view.rules)
            if view.access_to(path) != WRITABLE or is_above_a_rule:
                return (
                    f"The base is sealed, and was refused {path}: it cannot read your tree, or change what it shares. "
                    "Have the test find its files from `__file__`, keep the environment of the processes that it "
                    "starts, and write to `tmp_path`."
                )
        return None

    def release(self, but: SideProcess | None = None) -> None:
        """Have the sides' processes free all that they hold. One that is lost holds nothing either."""
        for process in self._processes:
            with contextlib.suppress(SideLostError):
                if process is not but:
                    process.release()

    def close(self) -> None:
        with contextlib.ExitStack() as cleanup:
            for close in (self.witness.close, self.autotuners.close, *(one.close for one in reversed(self._processes))):
                cleanup.callback(close)
