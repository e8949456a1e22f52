"""`@kernel` in a test module, and a Definition that is written in Python."""

import pytest
from kernel_files import dataset, definition, entry

DOUBLE = """
    @definition("op", axes={"n": "var", "d": 64}, inputs={"x": "float32[n, d]"}, outputs={"y": "float32[n, d]"})
    def doubled(x):
        return x * 2
"""
KERNELS = """
    @kernel("op")
    def right(x): return x + x

    @kernel("o*")
    def test_wrong(x): return x * 3
"""


def names(run):
    return [name.partition("-")[0] for name in run.ids]


@pytest.mark.parametrize("paths", [(), ("tests",)])
def test_a_modules_kernels_run_on_the_datasets_with_its_fixtures(repo, paths):
    repo.simple("", entry(4), entry(8))
    source = """
    @pytest.fixture
    def factor(): return 2

    @pytest.mark.parametrize("offset", [0])
    @kernel("op")
    def scaled(x, factor, offset): return x * factor + offset
    """
    run = repo.tests(KERNELS + source, "tests/test_op.py").check(*paths, "-k", "not reference")
    assert list(run.outcomes.values()) == ["passed"] * 2 + ["failed"] * 2 + ["passed"] * 2
    run.assert_failed("test_wrong[n4", "test_wrong is wrong")
    assert repo.pytester.inline_run().ret == pytest.ExitCode.NO_TESTS_COLLECTED


def test_it_takes_the_runs_datasets_or_else_the_nearest_and_never_an_ignored_one(repo):
    repo.simple("", entry(1))
    for folder, n in (("tests", 2), ("tests/old", 3)):
        repo.write(f"{folder}/data.json", dataset(entry(n), name=f"data{n}"))
    repo.tests(KERNELS, "tests/test_op.py")
    assert names(repo.collect("-k", "right")) == ["right[n1", "right[n2", "right[n3"]
    assert names(repo.collect("-k", "right", "tests/test_op.py", "data.json")) == ["right[n1"]
    assert names(repo.collect("-k", "right", "tests/test_op.py", "--ignore=tests/old")) == ["right[n2"]


def test_one_that_a_conftest_has_too_runs_once(repo):
    repo.simple("from shared import right")
    repo.write("shared.py", "from pytest_energybench import kernel\nright = kernel('op')(lambda x: x + x)")
    assert names(repo.tests("from shared import right").collect()) == ["reference[n4", "right[n4"]


def test_one_with_nothing_to_run_on_is_named(repo):
    repo.write("op.json", definition(name="rmsnorm"))
    repo.tests('misspelt = kernel("rms_norm")(abs)\nidle = kernel("rmsnorm")(abs)')
    result = repo.pytester.runpytest("--energybench", "--benchmark-disable")
    result.assert_outcomes(failed=1, warnings=1)
    result.stdout.fnmatch_lines(["*misspelt never runs*Did you mean 'rmsnorm'?", "*idle does not run*sweep*"])


def test_a_broken_dataset_is_an_error_of_the_module_that_needs_it(repo):
    repo.simple("", {"axes": {"n": "many"}, "inputs": {}})
    assert "data.json" in repo.tests(KERNELS).check("test_kernels.py").errors


@pytest.mark.parametrize("defined_in", ["conftest.py", "test_kernels.py"])
def test_a_definition_in_python_serves_datasets_kernels_and_sweeps(repo, defined_in):
    repo.write("data.json", dataset())
    repo.tests(DOUBLE * (defined_in == "conftest.py") + "\n    above = kernel('op')(lambda x: x - x)", "conftest.py")
    run = repo.tests(DOUBLE * (defined_in != "conftest.py") + KERNELS).measure("--energybench-cache=warm")
    outcomes = {name.partition("[")[0]: outcome for name, outcome in run.outcomes.items()}
    assert outcomes == {"reference": "passed", "above": "failed", "right": "passed", "test_wrong": "failed"}
    assert len(run.ids) == 4
    assert run.record("right")["fingerprint"] == run.record("reference")["fingerprint"]
    assert names(repo.collect("--energybench-sweep=n=4,7", "-k", "right")) == ["right[n4", "right[n7"]


@pytest.mark.parametrize(
    ("typed", "slip", "words"),
    [("float32[n, d]", "float32[n, e]", "'e'"), ("float32", "flaot32", "float32"), ('"d": 64', '"d": "n +"', "axes")],
)
def test_a_slip_in_a_definition_names_its_line(repo, typed, slip, words):
    repo.write("data.json", dataset())
    errors = repo.tests(DOUBLE.replace(typed, slip, 1), "conftest.py").check().errors
    for expected in ("conftest.py", "line 4", words):
        assert expected in errors
