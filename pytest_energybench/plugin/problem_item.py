"""A test that stands for a fault which no real test would show, so that every kind of report has a failure."""

from __future__ import annotations

import os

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
