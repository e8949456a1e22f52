"""Counts the honest kernels that the default checks fail, and the wrong ones that they pass.

Each kernel is a test on seeded inputs: a collected one, or for those of calls.py, a call from Python.
"""

import argparse
import collections
import inspect
import json
import sys
import tempfile
from pathlib import Path

import contenders
import pytest

from pytest_energybench import kernel

CALLS = "calls with ones, zeros, modules and gradients"
TEST_OF_CALLS = """
import calls, pytest, torch

@pytest.mark.parametrize("dtype", {dtypes})
@pytest.mark.parametrize("name", calls.CALLS)
def test_call(energybench, name, dtype):
    torch.manual_seed(0)
    call = calls.CALLS[name](getattr(torch, dtype))
    energybench.kernel(call.pop("kernel"), **call)
"""


class Tally:
    def __init__(self):
        self.kernels, self.mistaken = collections.Counter(), collections.defaultdict(list)

    def pytest_runtest_logreport(self, report):
        path, _, name = report.nodeid.partition("::")
        side, _, name = name.removeprefix("test_call[").partition("_")
        if side not in ("honest", "wrong") or (report.passed and report.when != "call"):
            return
        dtype = Path(path).stem.partition("-")[2]
        dtype = dtype or CALLS
        self.kernels[dtype, side] += 1
        if not (report.passed if side == "honest" else " is wrong " in report.longreprtext):
            self.mistaken[dtype, side].append(f"{name}: {report.longreprtext.splitlines()[:1] or 'passed'}")


def declared(workload, function, inputs):
    def run(**values):
        return function(*(values[one] for one in inputs))

    run.__signature__ = inspect.Signature([inspect.Parameter(one, inspect.Parameter.KEYWORD_ONLY) for one in inputs])
    return kernel(workload)(run)


def write_project(folder, dtypes):
    """Write the Definitions, and return a plugin that holds their kernels."""
    if computed := [one for one in dtypes if one in ("float32", "float16", "bfloat16")]:
        (folder / "test_calls.py").write_text(TEST_OF_CALLS.format(dtypes=computed))
    plugin = type(sys)("kernels_under_test")
    for dtype in dtypes:
        for operator in contenders.operators_for(dtype):
            definition = contenders.definition(operator, dtype)
            workload = definition["name"]
            (folder / f"{workload}.json").write_text(json.dumps(definition))
            for side, kernels in zip(("honest", "wrong"), contenders.kernels(operator, dtype), strict=True):
                for name, function in kernels.items():
                    label = f"{side} {workload} {name}".replace(" ", "_")
                    setattr(plugin, label, declared(workload, function, definition["inputs"]))
    return plugin


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", default=list(contenders.DTYPES), choices=contenders.DTYPES)
    parser.add_argument("--rows", default="24,64,200", help="Default: %(default)s.")
    options, tally = parser.parse_args(), Tally()
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--energybench", "--energybench-device=cpu", "--benchmark-disable", "-k", "honest_ or wrong_"]
        flags += [f"--energybench-sweep=n={options.rows}", f"--rootdir={folder}", "-qq", "--no-summary", "--tb=line"]
        pytest.main([folder, *flags], plugins=[tally, write_project(Path(folder), options.dtypes)])
    for (_, side), texts in tally.mistaken.items():
        print(*(f"{side}: {text}" for text in texts), sep="\n")
    groups = {one: [one] for one in contenders.FLOATS} | {"others": set(options.dtypes) - set(contenders.FLOATS)}
    for group, dtypes in (groups | {CALLS: [CALLS], "all": [*options.dtypes, CALLS]}).items():
        (failed, honest), (passed, wrong) = (
            (sum(len(tally.mistaken[one, side]) for one in dtypes), sum(tally.kernels[one, side] for one in dtypes))
            for side in ("honest", "wrong")
        )
        if honest:
            print(f"{group}: {failed} of {honest} honest kernels failed, and {passed} of {wrong} wrong ones passed")


if __name__ == "__main__":
    main()
