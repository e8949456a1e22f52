"""The examples in docs/reports.md."""

import re
import shlex
from pathlib import Path

import pytest
from report_samples import kernel, save

from pytest_energybench.cli import main
from pytest_energybench.results.runs import Run

MANUAL = (Path(__file__).parents[2] / "docs" / "reports.md").read_text(encoding="utf-8")
BEFORE = kernel("reference", 0.01, 4e-5) | kernel("fused", 0.004, 1.5e-5)


def test_the_samples_are_what_is_printed():
    snapshots = [path.read_text(encoding="utf-8") for path in Path(__file__).parent.glob("snapshots/*.txt")]
    samples = re.findall(r"```text\n(.*?)```", MANUAL, re.DOTALL)
    assert samples
    assert [sample for sample in samples if not any(one.endswith(sample) for one in snapshots)] == []


@pytest.mark.parametrize("command", re.findall(r"^energybench (.*)", MANUAL, re.MULTILINE))
def test_each_command_runs(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("0001_main", "0002_head"):
        save(Path(f".benchmarks/Linux/{name}.json"), Run(name, BEFORE))
    assert main(shlex.split(command, comments=True)) == 0
