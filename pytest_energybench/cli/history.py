"""`energybench history`: each test over the saved runs. It needs neither a GPU nor torch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_energybench.errors import EnergybenchError, InputError, suggestion
from pytest_energybench.gate import drift, explanation
from pytest_energybench.gate.lineage import Lineage
from pytest_energybench.gate.policy import Policy
from pytest_energybench.git import Repository
from pytest_energybench.reports import phrases
from pytest_energybench.reports.text import aligned, counted, printable
from pytest_energybench.results.metrics import headline, unit_of
from pytest_energybench.results.runs import Run, load_run
from pytest_energybench.results.storage import saved_paths
from pytest_energybench.results.units import parse_share

_DEFAULT_THRESHOLD = 0.05
_ROWS_SHOWN = 20


def history(globs: Sequence[str], storage: Path, metric: str | None, threshold: str | None, all_branches: bool) -> int:
    share = parse_share(threshold) if threshold else None
    if metric:
        unit_of(metric)
    runs = _runs(storage, all_branches)
    latest = {nodeid: record for run in runs for nodeid, record in run.records.items()}
    chosen = list(filter(Policy(accept=tuple(globs or "*")).accepts, latest))
    if not chosen:
        hint = suggestion(globs[0], [nodeid.rpartition("::")[2] for nodeid in latest][:50]) if globs and latest else ""
        raise EnergybenchError(f"no saved run in {storage} has energy for {' or '.join(globs) or 'any test'}. {hint}")
    shown = {nodeid: metric or headline(latest[nodeid]) for nodeid in chosen}
    found = {nodeid: entries for nodeid, name in shown.items() if (entries := drift.series(nodeid, name, runs))}
    if not found:
        raise EnergybenchError(f"none of those tests has a result with {metric or 'figures that stand'}.")
    for nodeid, entries in found.items():
        left_out = sum(nodeid in run.records for run in runs) - len(entries)
        print("\n".join(map(printable, _of_test(nodeid, shown[nodeid], entries, share, left_out))), end="\n\n")
    return 0


def _runs(storage: Path, all_branches: bool) -> list[Run]:
    """Oldest first: in the order of HEAD's history, or else in the order in which they were saved."""
    runs = []
    for path in saved_paths(storage):
        try:
            runs.append(load_run(path))
        except InputError as error:
            print(printable(f"Left out: {error}"))
    runs.sort(key=lambda run: run.datetime)
    here = Path.cwd()
    lineage = Lineage(here, "HEAD", Repository(here).answer("branch", "--show-current") or "")
    if all_branches:
        return runs
    if not (ancestors := lineage.ancestors(runs[::-1])[::-1]):
        print(f"The runs are in the order in which they were saved, as {lineage.why_no_ancestor()}.\n")
    elif len(ancestors) < len(runs):
        print(f"Left out: {counted(len(runs) - len(ancestors), 'run')} of other branches. Add --all-branches.\n")
    return ancestors or runs


def _of_test(
    nodeid: str, metric: str, entries: Sequence[drift.SavedResult], threshold: float | None, left_out: int
) -> Iterator[str]:
    moves = {id(move.after): move for move in drift.moves(entries, metric)}
    rows = [["run", "commit", "date", metric, "95%", "change", ""]]
    for entry in entries[-_ROWS_SHOWN:]:
        move, record = moves.get(id(entry)), entry.record
        figures = [phrases.figure(record, metric), phrases.interval(record.metrics[metric])]
        moved = [f"{move.change.share:+.1%}", "step" * (move.change.status != "unchanged")] if move else ["", ""]
        commit = entry.run.revision.partition(" ")[0] + "+" * entry.run.is_dirty
        rows.append([entry.run.name[:24], commit, entry.run.datetime[:10], *figures, *moved])
    yield nodeid + f" (the last {_ROWS_SHOWN} of {len(entries):,} runs)" * (len(entries) > _ROWS_SHOWN)
    yield from (f"  {line}" for line in aligned(rows, right=(3, 4, 5)))
    for move in moves.values():
        if move.change.status != "unchanged":
            differing = "".join(f" {text}." for text in explanation.differences(move.before.record, move.after.record))
            yield f"  Step: {move} between {move.before} and {move.after}.{differing}"
    threshold = threshold if threshold is not None else _gated_at(entries, metric)
    if found := drift.drift(entries, metric, threshold):
        yield f"  Drift: {drift.described(found, metric, threshold)}"
    if left_out:
        yield f"  Left out: {counted(left_out, 'result')} that failed, or had another card, method or input."


def _gated_at(entries: Sequence[drift.SavedResult], metric: str) -> float:
    changes = (entry.record.verdict.changes.get(metric) for entry in reversed(entries) if entry.record.verdict)
    return next((one.threshold for one in changes if one and one.threshold is not None), _DEFAULT_THRESHOLD)
