import json

import pytest
from burning import MODULE, QUICK, SAME


@pytest.fixture
def run(pytester, scripted_clock):
    def run(source, *flags, subprocess=False):
        pytester.makepyfile(test_cost=MODULE + source)
        return (pytester.runpytest_subprocess if subprocess else pytester.runpytest)(*QUICK, *flags)

    return run


@pytest.fixture
def baseline(run, pytester):
    """Saves a baseline, and gives a function that edits the stored record of test_it."""
    run(SAME, "--benchmark-save=main").assert_outcomes(passed=2)
    (path,) = pytester.path.glob(".benchmarks/*/*.json")

    def edit(change):
        document = json.loads(path.read_text())
        change(document["benchmarks"][-1]["extra_info"]["energybench"])
        path.write_text(json.dumps(document))

    edit.path = path
    return edit
