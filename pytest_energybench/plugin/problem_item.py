"""A test that stands for a fault which no real test would show, so that every kind of report has a failure."""

from __future__ import annotations

import os
from collections.abc import Generator

import pytest

GATE = "energybench::gate"


class ProblemItem(pytest.Item):
    problem: str

    @classmethod
    def of(cls, session: pytest.Session, nodeid: str, problem: str) -> ProblemItem:
        item: ProblemItem = cls.from_parent(session, name=nodeid.rpartition("::")[2], nodeid=nodeid)
        item.problem = problem
        return item

    def runtest(self) -> None:
        pytest.fail(self.problem, pytrace=False)

    def reportinfo(self) -> tuple[os.PathLike[str], int, str]:
        return self.path, 0, self.name


class UnmeasuredLimits:
    """Fails a run that was plainly meant as a gate, and whose tests have limits, but which measures nothing."""

    def __init__(self, sign: str, cause: str) -> None:
        """`sign` is the flag that shows a gate, and `cause` says why nothing is measured."""
        self._sign, self._cause = sign, cause

    # Outermost, so that no selection of tests drops or skips the failure.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        yield
        limited = (item for item in items for mark in item.iter_markers("energybench") if any(mark.kwargs.values()))
        if first := next(limited, None):
            problem = f"{self._sign} is given, and {first.nodeid} has limits, but {self._cause}"
            items.insert(0, ProblemItem.of(session, GATE, problem))
