"""`energybench bisect`: makes the comparisons, keeps them so that it can resume, and says what they showed."""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from pytest_energybench.errors import EnergybenchError, first_names, option
from pytest_energybench.gate import bisection
from pytest_energybench.paired.two_commits import TwoCommits
from pytest_energybench.reports.text import counted, printable
from pytest_energybench.results.record import Change, Verdict
from pytest_energybench.results.scope import split_call
from pytest_energybench.system import host_cache
from pytest_energybench.system.git import Repository, short_commit
from pytest_energybench.system.writing import write_whole

_DEFAULT_THRESHOLD = "energy:1%"
_NAMES_SHOWN = 5
_NONE_NAMED = 1


class _Comparison(BaseModel):
    verdicts: dict[str, Verdict] = {}
    """Of the tests that were compared, by id."""
    problem: str = ""
    """Why there is no verdict."""


_KEPT = TypeAdapter(dict[str, _Comparison])


def bisect(span: str, arguments: Sequence[str]) -> int:
    repository = Repository.around(Path.cwd())
    good, bad = _ends(repository, span)
    if not (parents := repository.between(good, bad)):
        raise EnergybenchError(f"{span}: no commit leads from the first to the second. Write the older one first.")
    for argument in (one for one in arguments if one.partition("=")[0] in (option("against"), "--benchmark-compare")):
        raise EnergybenchError(f"{argument}: bisect chooses each baseline itself. Leave that out.")
    comparisons = _Comparisons(arguments, [good, bad])
    _say(f"Bisecting {counted(len(parents), 'commit')}, in about {math.ceil(math.log2(len(parents))) + 2} comparisons.")
    status = _search(repository, parents, good, bad, comparisons)
    comparisons.forget()
    return status


def _ends(repository: Repository, span: str) -> tuple[str, str]:
    good, dots, bad = span.partition("..")
    if not good or not dots or bad.startswith("."):
        raise EnergybenchError(f"{span} is no range. Write GOOD..BAD, as in v1.2..main.")
    return repository.existing_commit(good), repository.existing_commit(bad or "HEAD")


def _search(repository: Repository, parents: dict[str, list[str]], good: str, bad: str, made: _Comparisons) -> int:
    if not (ends := made.of(good, bad, None, None)).verdicts:
        raise EnergybenchError(f"the two ends cannot be compared: {ends.problem}")
    gated = [
        (test, metric, change)
        for test, verdict in ends.verdicts.items()
        for metric, change in verdict.changes.items()
        if change.threshold is not None
    ]
    if not (
        rises := sorted((one for one in gated if one[2].status == "regressed"), key=lambda one: -abs(one[2].share))
    ):
        _say("The two ends do not differ by more than the threshold, so no commit is named.")
        for test, verdict in list(ends.verdicts.items())[:_NAMES_SHOWN]:
            _say(f"  {test}: {verdict.reason}")
        return _NONE_NAMED
    test, metric, rise = rises[0]
    _say(f"{short_commit(good)} to {short_commit(bad)}: {metric} {rise.in_words()} in {test}")
    if others := list(dict.fromkeys(one for one, *_ in rises if one != test)):
        _say(f"These regressed less, and each needs a bisection of its own: {first_names(others, _NAMES_SHOWN)}.")

    def compare(base: str, commit: str, threshold: float) -> Change | None:
        found = made.of(base, commit, test, f"{metric}:{threshold:.4%}")
        why = found.problem.partition("\n")[0] or "it lacks the call or the metric."
        change = found.verdicts[test].changes.get(metric) if test in found.verdicts else None
        outcome = change.in_words() if change else f"stepped over: {why}"
        _say(f"{short_commit(base)} to {short_commit(commit)}: {outcome}")
        return change

    finding = bisection.bisect(parents, good, metric, rise, compare)
    last, parent = finding.suspects[-1], finding.parent
    if not finding.step:
        made.forget(parent, last)
        raise EnergybenchError(
            f"{short_commit(last)} cannot be compared with {short_commit(parent)}. Run this again to retry that."
        )
    _say("")
    if not finding.explains_the_rise:
        ranges = [
            f"{short_commit(one)}..{short_commit(other)}"
            for one, other in ((good, parent), (last, bad))
            if one != other
        ]
        _say(
            f"The rise of {rise.share:+.1%} is spread over several commits, so none is named. Half of it is reached "
            f"at {short_commit(last)}, whose own step is {finding.step.in_words()}. "
            f"The rest is in {' and '.join(ranges)}."
        )
        return _NONE_NAMED
    if len(finding.suspects) > 1:
        _say("The rise is in one of these. All but the last do not run, so none is named.")
        for commit in finding.suspects:
            _say(f"  {repository.run('log', '-1', '--format=%h %s', commit)}")
        return _NONE_NAMED
    _say(f"First regressed commit: {last}")
    _say(f"  {repository.run('log', '-1', '--format=%s (%an, %as)', last)}")
    _say(f"  {test}: {metric} {finding.step.in_words()} against its parent, of {rise.share:+.1%} in all.")
    for line in made.of(parent, last, test, None).verdicts[test].explanation:
        _say(f"  {line}")
    return 0


class _Comparisons:
    """Those of one bisection. Each is kept in the user's cache until the bisection has its answer."""

    def __init__(self, arguments: Sequence[str], ends: Sequence[str]) -> None:
        key = hashlib.sha256(json.dumps([os.getcwd(), *ends, *arguments]).encode()).hexdigest()[:16]
        self._file = host_cache.folder() / "bisections" / f"{key}.json"
        self._commits = TwoCommits(arguments, _say)
        try:
            self._made = _KEPT.validate_json(self._file.read_bytes())
            _say(f"Resuming after {counted(len(self._made), 'comparison')}. To start afresh, delete {self._file}.")
        except (OSError, ValidationError):
            self._made = {}

    def of(self, base: str, commit: str, test: str | None, threshold: str | None) -> _Comparison:
        """With no `test`, of all that the arguments select. With no `threshold`, at the user's."""
        if (key := f"{base}..{commit}") not in self._made:
            threshold = threshold or (None if self._commits.options.policy.thresholds else _DEFAULT_THRESHOLD)
            found = self._compared(base, commit, test, [option("compare_fail", threshold)] if threshold else [])
            if not (found.verdicts or test):  # the ends, which the user is about to mend
                return found
            self._made[key] = found
            self._keep()
        return self._made[key]

    def forget(self, *pair: str) -> None:
        """That pair's comparison, or all."""
        if pair:
            del self._made["..".join(pair)]
            self._keep()
        else:
            self._file.unlink(missing_ok=True)

    def _keep(self) -> None:
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self._file, _KEPT.dump_json(self._made).decode())
        except OSError as error:
            _say(f"{self._file}: {error.strerror}, so this bisection cannot be resumed.")

    def _compared(self, base: str, commit: str, test: str | None, flags: list[str]) -> _Comparison:
        try:
            run = self._commits.compare(base, commit, flags, test and split_call(test)[0])
        except EnergybenchError as error:
            return _Comparison(problem=str(error))
        verdicts = {nodeid: record.verdict for nodeid, record in run.records.items() if record.verdict}
        compared = {nodeid: verdict for nodeid, verdict in verdicts.items() if verdict.changes}
        return _Comparison(verdicts=compared, problem="" if compared else next(iter(verdicts.values())).reason)


def _say(text: str) -> None:
    print("\n  ".join(map(printable, text.split("\n"))), flush=True)
