"""`energybench compare`, `report` and `history`, which read saved runs and need neither a GPU nor torch."""

from __future__ import annotations

import collections
import contextlib
import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence, Set
from pathlib import Path

from pytest_energybench.errors import EnergybenchError, InputError, option, suggestion
from pytest_energybench.gate import drift, explanation
from pytest_energybench.gate.baseline import Lineage, find_baseline
from pytest_energybench.gate.policy import Policy
from pytest_energybench.gate.run_comparison import judge_saved_run
from pytest_energybench.gate.trends import load_trends
from pytest_energybench.reports import phrases, terminal
from pytest_energybench.reports.files import check_path, wants_history, write_report
from pytest_energybench.reports.text import aligned, counted, printable
from pytest_energybench.results.costs import Factors
from pytest_energybench.results.metrics import headline, unit_of
from pytest_energybench.results.outlines import HISTORY_RUNS, Outline, read_outline
from pytest_energybench.results.runs import Run, load_run
from pytest_energybench.results.scope import split_call
from pytest_energybench.results.storage import paths_named, saved_beside, saved_paths
from pytest_energybench.results.units import parse_share
from pytest_energybench.system.git import Repository

_DEFAULT_THRESHOLD = 0.05
_BISECTED_COMMIT = 10  # characters, enough to be unique in a large repository
_ROWS_SHOWN = 20


def compare(
    baseline_name: str,
    current_name: str,
    storage: Path,
    policy: Policy,
    reports: Sequence[Path],
    factors: Factors,
    verbose: bool,
) -> int:
    """Gate one saved run against another. Returns 1 if the gate fails."""
    for path in reports:
        check_path(path)
    candidates = paths_named(baseline_name, storage)
    current_path = paths_named(current_name, storage)[-1]
    current = load_run(current_path)
    current.factors = current.factors.overridden_by(factors)
    others = [path for path in saved_beside(candidates[-1], storage) if not path.samefile(current_path)]
    uuids = {uuid for record in current.records.values() for uuid in record.meter.uuids}
    is_one = len(candidates) == 1
    asked = [path for path in candidates if is_one or path != current_path]
    lineage = Lineage(Path.cwd(), current.sha, current.branch)
    try:
        path, baseline = find_baseline(
            asked, [one for one in others if one.parent == asked[0].parent], uuids, lineage, is_one
        )
    except InputError:
        raise
    except EnergybenchError as error:
        problem = f"no run of that name can be a baseline: {error}. Give a run's number."
        raise InputError(baseline_name, None, problem) from None
    baseline.trends_by_test = load_trends(baseline.records, others)
    baseline.own_revision = current.revision
    compared = judge_saved_run(current, baseline, policy)
    show(compared, verbose)
    write_reports(reports, [load_run(path), compared])
    return int(compared.failed)


def report(names: Sequence[str], storage: Path, reports: Sequence[Path], factors: Factors, verbose: bool) -> int:
    """Reports the last of the runs, with the others as its history. The verdicts are those that it was saved with."""
    for path in reports:
        check_path(path)
    paths = [path for name in names for path in paths_named(name, storage)] or saved_paths(storage)
    outlines = list(map(read_outline, paths))
    if not names:
        outlines.sort(key=lambda one: one.run.datetime)
    # A run of plain pytest-benchmark has no energy to report, or to draw.
    outlines = [one for one in outlines if one.tests or one.run.causes] or outlines
    earlier = max(HISTORY_RUNS, len(names)) if any(map(wants_history, reports)) else 0
    runs = [load_run(one.path) for one in outlines[-1 - earlier :]]
    runs[-1].factors = runs[-1].factors.overridden_by(factors)
    write_reports(reports, runs)
    if not reports:
        print(f"Run {printable(runs[-1].name)}")
        show(runs[-1], verbose)
    return 0


def show(run: Run, verbose: bool) -> None:
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    print("\n".join(terminal.render(run, shutil.get_terminal_size().columns, colour, verbose)))


def write_reports(reports: Sequence[Path], runs: Sequence[Run]) -> None:
    for path in reports:
        write_report(path, runs)
        print(f"Wrote {printable(str(path))}", file=sys.stderr)


def history(
    globs: Sequence[str],
    storage: Path,
    metric: str | None,
    threshold: str | None,
    all_branches: bool,
    most_runs: int | None = None,
) -> int:
    share = parse_share(threshold) if threshold else None
    if metric:
        unit_of(metric)
    if most_runs is not None and most_runs < 1:
        raise EnergybenchError(f"--runs={most_runs} leaves no run to show. Give 1 or more.")
    outlines = _outlines(storage, all_branches)
    known = sorted({nodeid for one in outlines for nodeid in one.tests})
    wanted = set(filter(Policy(accept=tuple(globs or "*")).accepts, known))
    if not wanted:
        hint = suggestion(globs[0], [nodeid.rpartition("::")[2] for nodeid in known][:50]) if globs and known else ""
        raise EnergybenchError(f"no saved run in {storage} has energy for {' or '.join(globs) or 'any test'}. {hint}")
    runs = _latest_runs(outlines, wanted, most_runs or HISTORY_RUNS)
    latest = {nodeid: record for run in runs for nodeid, record in run.records.items()}
    shown = {nodeid: metric or headline(record) for nodeid, record in latest.items()}
    found = {nodeid: entries for nodeid, name in shown.items() if (entries := drift.series(nodeid, name, runs))}
    if not found:
        raise EnergybenchError(f"none of those tests has a result with {metric or 'figures that stand'}.")
    for nodeid, entries in found.items():
        left_out = sum(nodeid in run.records for run in runs) - len(entries)
        print("\n".join(map(printable, _of_test(nodeid, shown[nodeid], entries, share, left_out))), end="\n\n")
    return 0


def _outlines(storage: Path, all_branches: bool) -> list[Outline]:
    """Oldest first: in the order of HEAD's history, or else in the order in which they were saved."""
    outlines = []
    for path in saved_paths(storage):
        with _left_out_if_corrupt():
            outlines.append(read_outline(path))
    outlines.sort(key=lambda one: one.run.datetime)
    here = Path.cwd()
    lineage = Lineage(here, "HEAD", Repository(here).answer("branch", "--show-current") or "")
    if all_branches:
        return outlines
    if not (ancestors := lineage.ancestors(outlines[::-1], lambda one: one.run)[::-1]):
        print(f"The runs are in the order in which they were saved, as {lineage.why_no_ancestor()}.\n")
    elif len(ancestors) < len(outlines):
        print(f"Left out: {counted(len(outlines) - len(ancestors), 'run')} of other branches. Add --all-branches.\n")
    return ancestors or outlines


def _latest_runs(outlines: Sequence[Outline], tests: Set[str], most_runs: int) -> list[Run]:
    """The runs with each of these tests' last `most_runs` records, and no others. Oldest first."""
    runs: list[Run] = []
    counts = collections.Counter[str]()
    for one in reversed(outlines):
        counts.update(here := one.tests & tests)
        if needed := {nodeid for nodeid in here if counts[nodeid] <= most_runs}:
            with _left_out_if_corrupt():
                runs.append(load_run(one.path, only=needed))
    if (longest := max(counts.values())) > most_runs:
        print(f"Left out: all but each test's last {counted(most_runs, 'run')}. Add --runs={longest}.\n")
    return runs[::-1]


@contextlib.contextmanager
def _left_out_if_corrupt() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        print(printable(f"Left out: {error}"))


def _of_test(
    nodeid: str, metric: str, entries: Sequence[drift.SavedResult], threshold: float | None, left_out: int
) -> Iterator[str]:
    moves = {id(move.after): move for move in drift.moves(entries, metric)}
    meters, last = phrases.MeterLegend(entry.record for entry in entries), entries[-1].record
    mark = phrases.ESTIMATE_MARK if meters.are_all_estimates and last.is_estimate(last.metrics[metric].unit) else ""
    rows = [["run", "commit", "date", mark + metric, "95%", "change", ""]]
    for entry in entries[-_ROWS_SHOWN:]:
        move, record = moves.get(id(entry)), entry.record
        figures = [meters.figure(record, metric), phrases.interval(record.metrics[metric])]
        moved = [f"{move.change.share:+.1%}", "step" if move.change.status != "unchanged" else ""] if move else ["", ""]
        commit = entry.run.revision.partition(" ")[0] + ("+" if entry.run.is_dirty else "")
        rows.append([entry.run.name[:24], commit, entry.run.datetime[:10], *figures, *moved])
    yield nodeid + (f" (the last {_ROWS_SHOWN} of {len(entries):,} runs)" if len(entries) > _ROWS_SHOWN else "")
    yield from (f"  {line}" for line in aligned(rows, right=(3, 4, 5)))
    for move in moves.values():
        if move.change.status != "unchanged":
            differing = "".join(f" {text}." for text in explanation.differences(move.before.record, move.after.record))
            yield f"  Step: {move} between {move.before} and {move.after}.{differing}"
            yield from _how_to_bisect(nodeid, metric, move)
    threshold = threshold if threshold is not None else _gated_at(entries, metric)
    if found := drift.drift(entries, metric, threshold):
        yield f"  Drift: {drift.described(found, metric, threshold)}"
    if left_out:
        yield f"  Left out: {counted(left_out, 'result')} that failed, or had another card, method or input."


def _how_to_bisect(nodeid: str, metric: str, move: drift.Move) -> Iterator[str]:
    before, after = move.before.run, move.after.run
    is_between_commits = before.sha and after.sha and before.sha != after.sha and not after.is_dirty
    if move.change.status == "regressed" and is_between_commits:
        limit = option("compare_fail", f"{metric}:{abs(move.change.share) / 2:.1%}")
        span = f"{before.sha[:_BISECTED_COMMIT]}..{after.sha[:_BISECTED_COMMIT]}"
        yield f"    To find the commit: energybench bisect {span} -- {shlex.quote(split_call(nodeid)[0])} {limit}"


def _gated_at(entries: Sequence[drift.SavedResult], metric: str) -> float:
    changes = (entry.record.verdict.changes.get(metric) for entry in reversed(entries) if entry.record.verdict)
    return next((one.threshold for one in changes if one and one.threshold is not None), _DEFAULT_THRESHOLD)
