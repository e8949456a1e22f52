"""With --energybench-affected: asks the scout about each energy test, and skips those that the change cannot reach."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import pickle
from collections.abc import Callable
from pathlib import Path

import pytest

from pytest_energybench.errors import first_line
from pytest_energybench.paired.affected.trees import Trees
from pytest_energybench.paired.head import Head
from pytest_energybench.paired.messages import Finished, Listing, RunTest
from pytest_energybench.paired.side_process import SideLostError, SideProcess
from pytest_energybench.paired.sides import Sides
from pytest_energybench.plugin.messages import WHY_MEASURED
from pytest_energybench.plugin.selection import is_energy_test, make_up_of
from pytest_energybench.system.janitor import Scratch

# The follower starts before pytest, whose plugins may be the project's.
_MAIN = """
import pathlib, pickle, sys, pytest
from pytest_energybench.paired.affected.follower import Follower

follower = Follower(*pickle.loads(pathlib.Path(sys.argv.pop(1)).read_bytes()))
follower.start()
sys.exit(pytest.main(plugins=[follower]))
"""


class AffectedTests:
    def __init__(
        self, config: pytest.Config, sides: Sides, head: Head, id_in_base: Callable[[str], str | None]
    ) -> None:
        self._config, self._sides, self._head, self._id_in_base = config, sides, head, id_in_base
        self._scout: SideProcess | None = None
        self._reason_for_all = "the base has another interpreter" if sides.has_other_python else None
        self._next: pytest.Item | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, nextitem: pytest.Item | None) -> None:
        self._next = nextitem

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if not is_energy_test(item):
            return
        reason = item.stash[WHY_MEASURED] = self._why_measured(item)
        if reason and self._scout:
            self._make_way(self._scout)
        self._head.witness.begin_test()  # what the scout has opened is not this test's
        if not reason:
            raise pytest.skip.Exception("not affected by the change", _use_item_location=True)

    def _why_measured(self, item: pytest.Item) -> str:
        """Empty if the change cannot reach it."""
        if not (in_base := self._id_in_base(item.nodeid)):
            return "it is new"
        if not (scout := self._started()):
            return self._reason_for_all or ""
        if not (make_up := make_up_of(item)):
            return "its kind of item cannot be followed"
        if make_up != self._head.tests[in_base].make_up:
            return "its fixtures, or its entry in a dataset or a config, changed"
        try:
            if item.nodeid not in scout.listing().tests:
                return "a second process does not find it"
            answer = scout.ask(RunTest(item.nodeid, self._next.nodeid if self._next else None))
        except SideLostError as error:
            return first_line(error)
        assert isinstance(answer, Finished)
        self._reason_for_all = answer.problem if answer.holds_for_all else None
        if answer.stored is not None:
            trees, modules, _ = pickle.loads(self._plan.read_bytes())
            self._plan.write_bytes(pickle.dumps((trees, modules, answer.stored)))
        return answer.problem

    def _started(self) -> SideProcess | None:
        """The scout, unless every test must be measured. It starts late, as the collection decides what is shared."""
        if not (self._scout or self._reason_for_all):
            sides, listing = self._sides, self._head.listing
            assert isinstance(listing, Listing)
            trees = Trees(sides.view, sides.changed_at_s, self._config.inipath)
            self._reason_for_all = trees.why_all_are_affected()
            self._plan.write_bytes(pickle.dumps((trees, listing.modules, {})))
            program = [*sides.change.program[:-1], _MAIN, str(self._plan)]
            self._scout = self._head.add_process("the scout", dataclasses.replace(sides.change, program=program))
        return None if self._reason_for_all else self._scout

    @functools.cached_property
    def _plan(self) -> Path:
        """The file of the follower's arguments, which it needs before pytest starts."""
        self._config.add_cleanup((scratch := Scratch()).close)
        return scratch.path / "plan"

    def _make_way(self, scout: SideProcess) -> None:
        """Leave the card, its memory and the cores to the measurement."""
        with contextlib.suppress(SideLostError):
            scout.close() if self._reason_for_all else scout.release()
        scout.freeze()
