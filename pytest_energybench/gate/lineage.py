"""Which saved runs a commit descends from. Only those are a fair baseline, or a fair history."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.git import Repository
from pytest_energybench.results.runs import Run

_TRUNKS = ("main", "master")


class Lineage:
    def __init__(self, folder: Path, commit: str, branch: str = "") -> None:
        """Of that commit of the repository around `folder`. With no such commit, nothing is known to be an ancestor."""
        self._branch, self._is_shallow = branch, False
        self._distances: dict[str, int] = {}
        with contextlib.suppress(EnergybenchError, OSError):
            if commit:
                repository = Repository(folder)
                self._distances = {one: place for place, one in enumerate(repository.ancestors(commit))}
                self._is_shallow = repository.is_shallow()

    def ancestors(self, runs: Sequence[Run]) -> list[Run]:
        """Those of the runs that are, nearest first. Runs of one commit keep their order."""
        return sorted(filter(self.is_ancestor, runs), key=lambda run: self._distances[run.commit])

    def is_ancestor(self, run: Run) -> bool:
        is_another_branchs_draft = run.is_dirty and run.branch not in (self._branch, *_TRUNKS) and bool(self._branch)
        return run.commit in self._distances and not is_another_branchs_draft

    def may_be_ancestor(self, run: Run) -> bool:
        return self.is_ancestor(run) or not run.sha or (self._is_shallow and run.commit not in self._distances)

    def why_no_ancestor(self) -> str:
        if not self._distances:
            return "there is no git history to choose an ancestor by"
        advice = ". This clone is shallow: `git fetch --unshallow` may find one" * self._is_shallow
        return f"no saved run is from an ancestor of this commit{advice}"
