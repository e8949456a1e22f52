"""Whole reports of made-up runs, so that a change to one is seen in review. UPDATE_SNAPSHOTS=1 rewrites them."""

import os
from pathlib import Path

import pytest
from report_samples import dead_server, mixed_gate, one_regression_in_200, plain_run, slo_sweep

from pytest_energybench.reports.markdown import as_markdown
from pytest_energybench.reports.terminal import render

SNAPSHOTS = Path(__file__).parent / "snapshots"


def terminal(width, verbose=False):
    return lambda run: "\n".join(render(run, width, colour=False, verbose=verbose)) + "\n"


CASES = {
    "one-regression.txt": (one_regression_in_200, terminal(80)),
    "mixed-gate.txt": (mixed_gate, terminal(100)),
    "mixed-gate.md": (mixed_gate, as_markdown),
    "plain.txt": (plain_run, terminal(100)),
    "plain-verbose.txt": (plain_run, terminal(100, verbose=True)),
    "plain.md": (plain_run, as_markdown),
    "slo-sweep.txt": (slo_sweep, terminal(120)),
    "dead-server.md": (dead_server, as_markdown),
}


@pytest.mark.parametrize("name", CASES)
def test_the_report_is_as_it_was(name):
    run, form = CASES[name]
    text = form(run())
    if os.environ.get("UPDATE_SNAPSHOTS"):
        (SNAPSHOTS / name).write_text(text, encoding="utf-8")
    assert text == (SNAPSHOTS / name).read_text(encoding="utf-8")
