"""`energybench compare`, which needs neither a GPU nor torch."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pytest_energybench.cli.report import show, write_reports
from pytest_energybench.errors import EnergybenchError, InputError
from pytest_energybench.gate.baseline import find_baseline
from pytest_energybench.gate.history import load_histories
from pytest_energybench.gate.lineage import Lineage
from pytest_energybench.gate.policy import Policy
from pytest_energybench.gate.run_comparison import judge_saved_run
from pytest_energybench.reports.files import check_path
from pytest_energybench.results.runs import load_run
from pytest_energybench.results.storage import paths_named, saved_beside


def compare(baseline_name: str, current_name: str, storage: Path, policy: Policy, reports: Sequence[Path]) -> int:
    """Gate one saved run against another. Returns 1 if the gate fails."""
    for path in reports:
        check_path(path)
    candidates = paths_named(baseline_name, storage)
    current_path = paths_named(current_name, storage)[-1]
    current = load_run(current_path)
    others = [path for path in saved_beside(candidates[-1], storage) if not path.samefile(current_path)]
    uuids = {device.uuid for record in current.records.values() for device in record.meter.devices}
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
    baseline.histories = load_histories(baseline.records, others)
    baseline.own_revision = current.revision
    compared = judge_saved_run(current, baseline, policy)
    show(compared)
    write_reports(reports, [load_run(path), compared])
    return int(compared.failed)
