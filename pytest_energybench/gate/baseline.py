"""Each test's baseline: its last good result that can be compared, in a saved run that this commit descends from."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, SkipValidation

from pytest_energybench.errors import EnergybenchError, InputError
from pytest_energybench.gate.comparability import MEND_THE_BASE, Reason, obstacles
from pytest_energybench.gate.heat import Trends
from pytest_energybench.gate.policy import Policy
from pytest_energybench.gate.verdicts import is_gated
from pytest_energybench.results.outlines import HISTORY_RUNS, Outline, read_outline
from pytest_energybench.results.record import ReasonCode, Record
from pytest_energybench.results.runs import Run, load_run
from pytest_energybench.results.scope import enclosing, split_call
from pytest_energybench.system.git import Repository

_MOST_RESULTS = 8  # for one test, each under conditions of its own

_TRUNKS = ("main", "master")

Saved = TypeVar("Saved", Run, Outline)


class Result(BaseModel):
    """A passing record of a saved run."""

    nodeid: str
    record: Record
    run_name: str
    revision: str = ""
    rank: int
    """Its run's place in the order of preference."""


class Baseline(BaseModel):
    name: str | None = None
    """That of the preferred run."""
    results: dict[str, list[Result]] = {}
    """By test id, the preferred first. The others could not be compared with it."""
    expected: set[str] = set()
    """The tests that no later run has dropped, and which this one should therefore measure."""
    without_result: dict[str, str] = {}
    """The tests and files that it had and got no result from, each with what happened to it."""
    with_thresholds: set[str] = set()
    """The tests that have thresholds of their own, or may have: an earlier release did not store them."""
    trends_by_test: dict[str, Trends] = {}
    """For each test's preferred result."""
    problem: str | None = None
    """Why there is none, though one was asked for."""
    why_incomplete: str | None = None
    """Why a test that it lacks may not be new."""
    note: str | None = None
    """How its run was chosen, unless that is simply the newest and an ancestor."""
    own_revision: str = ""
    """The commit of the run that is compared with it."""
    runs: Annotated[list[Run], SkipValidation] = Field(default=[], exclude=True)
    """The sound runs that lead up to it, oldest first, in which to look for drift. They stay in this process."""

    @classmethod
    def of(cls, runs: Sequence[Run], reserves: Iterable[Run] = (), uuids: Collection[str] = ()) -> Baseline:
        """Gather the results of `runs`, the preferred first. `reserves` serve only the tests that those lack."""
        own = [run for run in runs if _is_from(run, uuids)]
        ranked = [*own, *(run for run in runs if not _is_from(run, uuids))]
        baseline = cls(name=ranked[0].name)
        for rank, run in enumerate(ranked):
            baseline._add(run, rank, barred=())
        covered = set(baseline.results)
        for rank, run in enumerate(reserves, start=len(ranked)):
            baseline._add(run, rank, barred=covered)
        for run in reversed(own or ranked):
            baseline.expected = {one for one in baseline.expected if not run.has_dropped(one)} | set(run.passing())
            kept = {one: why for one, why in baseline.without_result.items() if not run.has_dropped(one)}
            baseline.without_result = kept | {one: f"{why} in {run.name}" for one, why in run.without_result().items()}
        baseline.with_thresholds = {
            one for one, results in baseline.results.items() if results[0].record.thresholds != {}
        }
        if ranked[0].partial:
            baseline.why_incomplete = f"{ranked[0].name} stopped early. Save a whole run, or name one."
        return baseline

    @functools.cached_property
    def records(self) -> dict[str, Record]:
        """Each test's preferred record."""
        return {nodeid: results[0].record for nodeid, results in self.results.items()}

    def results_for(self, nodeid: str, parameters: str | None, all_parameters: Collection[str]) -> list[Result]:
        """What a test may be compared with, the preferred first.

        Results follow their parameters from one positional id to another. `all_parameters` are those of every test
        that is there now.
        """
        own = self.results.get(nodeid, [])
        if not parameters:
            return own
        same = sorted(self._by_parameters.get(parameters, ()), key=lambda one: (one.rank, one.nodeid != nodeid))
        return [*same, *(one for one in own if one.record.parameters not in all_parameters)]

    @functools.cached_property
    def further_calls(self) -> dict[str, list[str]]:
        """By test id, the names of the expected calls after its first."""
        found: dict[str, list[str]] = collections.defaultdict(list)
        for test, call in map(split_call, sorted(self.expected)):
            found[test] += [call] if call else []
        return dict(found)

    def gates(self, nodeid: str, policy: Policy) -> bool:
        """Whether a threshold holds this test of its own. A base that is measured in turns has no records to ask."""
        record = self.records.get(nodeid)
        is_held = is_gated(record, policy) if record else bool(policy.thresholds)
        return is_held or nodeid in self.with_thresholds

    def why_not_new(self, nodeid: str) -> Reason | None:
        """Why a test that has no result here may have been here all the same."""
        for place in sorted(enclosing(nodeid) & self.without_result.keys(), reverse=True):
            text = f"it is not new, but has no result to compare with: {'it' if place == nodeid else place} "
            return Reason(ReasonCode.NO_BASELINE, f"{text}{self.without_result[place]}.", MEND_THE_BASE)
        if self.why_incomplete:
            return Reason(ReasonCode.NO_BASELINE, f"it has no result in the baseline, and {self.why_incomplete}")
        return None

    @functools.cached_property
    def _by_parameters(self) -> dict[str | None, list[Result]]:
        found = collections.defaultdict(list)
        for results in self.results.values():
            for result in results:
                found[result.record.parameters].append(result)
        return found

    def _add(self, run: Run, rank: int, barred: Collection[str]) -> None:
        for nodeid, record in run.passing().items():
            kept = self.results.get(nodeid, [])
            if (
                nodeid not in barred
                and len(kept) < _MOST_RESULTS
                and all(obstacles(one.record, record) for one in kept)
            ):
                bare = record.replaced(trace=None)
                self.results[nodeid] = [
                    *kept,
                    Result(nodeid=nodeid, record=bare, run_name=run.name, revision=run.revision, rank=rank),
                ]


def find_baseline(
    asked: Sequence[Path], saved: Sequence[Path], uuids: Collection[str], lineage: Lineage, whatever_it_is: bool = False
) -> tuple[Path, Baseline]:
    """The baseline from the runs that were asked for, and the file of the preferred one. Paths are oldest first.

    The nearest ancestor is preferred, and with one, no run of another branch is used.
    Runs that are partial or failed their gate, and those that were `saved` before under other names, are reserves.
    A corrupt file is an error if it might have been preferred: passing it over would change the baseline in silence.
    """
    earlier = saved[: saved.index(asked[-1])] if asked and asked[-1] in saved else []
    sound: dict[Path, Run] = {}
    flawed: list[Run] = []
    unreadable: list[InputError] = []
    for path, run in _newest_first(_worth_loading(asked, lineage, HISTORY_RUNS), unreadable):
        if whatever_it_is or not _flaw(run):
            sound[path] = run
        else:
            flawed.append(run)
    if unreadable and not any(_is_from(run, uuids) for run in sound.values()):
        raise unreadable[0]
    if not sound:
        passed_over = ", ".join(f"{run.name} ({_flaw(run)})" for run in flawed[:5])
        raise EnergybenchError(f"passed over {passed_over}" if flawed else "no run is saved there")
    unasked = _worth_loading(sorted(set(earlier) - set(asked)), lineage, nearest=0)
    others = [run for _, run in _newest_first(unasked, unreadable)]
    newest, reserves = list(sound.values()), [*others, *flawed]
    if runs := lineage.ancestors(newest, lambda run: run):
        reserves = list(
            filter(lineage.may_be_ancestor, [*(run for run in newest if not lineage.is_ancestor(run)), *reserves])
        )
    reserves.sort(key=lambda run: (not _is_from(run, uuids), bool(_flaw(run))))
    baseline = Baseline.of(runs or newest, reserves, uuids)
    baseline.runs = (runs or newest)[:HISTORY_RUNS][::-1]
    if not runs and not whatever_it_is:
        baseline.note = f"{baseline.name} is the baseline for being the newest, as {lineage.why_no_ancestor()}."
    elif runs and runs[0] is not newest[0]:
        baseline.note = (
            f"{baseline.name} is the baseline, as the nearest saved ancestor. The newer {newest[0].name} is not."
        )
    if unreadable:
        baseline.why_incomplete = f"an earlier run cannot be read: {unreadable[0]} Restore or delete it."
    return next(path for path, run in sound.items() if run.name == baseline.name), baseline


def _worth_loading(paths: Sequence[Path], lineage: Lineage, nearest: int) -> list[Path]:
    """The `nearest` runs that would be preferred, and any other that has something which no run before it has.

    That is a test, or a result under other conditions, among the runs of one standing and scope. Both lists are oldest
    first, and go back only to the last file that cannot be read.
    """
    if len(paths) <= nearest:
        return list(paths)
    outlines: list[Outline] = []
    chosen: set[Path] = set()
    for path in reversed(paths):
        try:
            outlines.append(read_outline(path))
        except InputError:
            chosen.add(path)
            break
    sound = [one for one in outlines if one.has_a_pass and not (one.run.partial or one.run.gate_failed)]
    preferred = lineage.ancestors(sound, lambda one: one.run) or sound
    chosen.update(one.path for one in preferred[:nearest])
    # Reserves are searched newest first, and ancestors nearest first.
    for order in (outlines, preferred):
        seen: dict[str, set[int]] = {}
        for one in order:
            run = one.run
            standing = (lineage.is_ancestor(run), lineage.may_be_ancestor(run), run.partial, run.gate_failed)
            lacking = (run.scope, run.selection, run.removed, run.skipped, run.unmeasured, run.uncollected)
            kind = repr((standing, one.has_a_pass, lacking))
            if kind not in seen or not one.results <= seen[kind]:
                seen.setdefault(kind, set()).update(one.results)
                chosen.add(one.path)
    return [path for path in paths if path in chosen]


def _newest_first(paths: Sequence[Path], unreadable: list[InputError]) -> Iterator[tuple[Path, Run]]:
    """The runs as far back as the first that cannot be read, whose error is added to the list."""
    try:
        for path in reversed(paths):
            yield path, load_run(path)
    except InputError as error:
        unreadable.append(error)


def _flaw(run: Run) -> str | None:
    flaws = {"partial": run.partial, "failed the gate": run.gate_failed, "no passing energy": not run.passing()}
    return next((text for text, present in flaws.items() if present), None)


def _is_from(run: Run, uuids: Collection[str]) -> bool:
    """Whether it used one of these GPUs. A run that used none goes by its CPU."""
    meters = [record.meter for record in run.passing().values()]
    return any(one.uuid in uuids for meter in [m for m in meters if m.is_gpu] or meters for one in meter.devices)


class Lineage:
    """Which saved runs a commit descends from. Only those are a fair baseline, or a fair history."""

    def __init__(self, folder: Path, commit: str, branch: str = "") -> None:
        """Of that commit of the repository around `folder`. With no such commit, nothing is known to be an ancestor."""
        self._branch, self._is_shallow = branch, False
        self._distances: dict[str, int] = {}
        with contextlib.suppress(EnergybenchError, OSError):
            if commit:
                repository = Repository(folder)
                self._distances = {one: place for place, one in enumerate(repository.ancestors(commit))}
                self._is_shallow = repository.is_shallow()

    def ancestors(self, saved: Sequence[Saved], run_of: Callable[[Saved], Run]) -> list[Saved]:
        """Those that are, nearest first. Runs of one commit keep their order."""
        found = (one for one in saved if self.is_ancestor(run_of(one)))
        return sorted(found, key=lambda one: self._distances[run_of(one).commit])

    def is_ancestor(self, run: Run) -> bool:
        is_another_branchs_draft = run.is_dirty and run.branch not in (self._branch, *_TRUNKS) and bool(self._branch)
        return run.commit in self._distances and not is_another_branchs_draft

    def may_be_ancestor(self, run: Run) -> bool:
        return self.is_ancestor(run) or not run.sha or (self._is_shallow and run.commit not in self._distances)

    def why_no_ancestor(self) -> str:
        if not self._distances:
            return "there is no git history to choose an ancestor by"
        advice = ". This clone is shallow: `git fetch --unshallow` may find one" if self._is_shallow else ""
        return f"no saved run is from an ancestor of this commit{advice}"
