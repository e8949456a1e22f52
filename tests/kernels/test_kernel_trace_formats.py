"""FlashInfer Trace folders, SOL-ExecBench problems, and the Solution files of all generations."""

import importlib.util
import json
import os
import shutil
import sys

import outside_data
import pytest
import torch
from kernel_files import RANDOM, dataset, definition, entry, scalar, solution, tensor
from safetensors.torch import save_file

CORPUS, needs_corpus = outside_data.find("corpus")
BY_VALUE = "def run(a): return a * 2"
BY_DESTINATION = "def run(a, out): out.copy_(a * 2)"


def trace(uuid, n=4, **inputs):
    return {"definition": "op", "solution": None, "workload": {"uuid": uuid, **entry(n, **inputs)}, "evaluation": None}


def test_a_trace_set_runs_each_workload_once(repo):
    blob = {"type": "safetensors", "path": "./blob/x.safetensors", "tensor_key": "x"}
    lines = [trace("first"), trace("second", x=blob)]
    results = [{**line, "solution": name, "evaluation": {"status": "PASSED"}} for line in lines for name in "ab"]
    repo.write("set/definitions/test/op.json", definition())
    repo.write("set/solutions/me/test/op/mine.json", solution("mine", BY_DESTINATION))
    workloads = repo.write("set/workloads/test/op.jsonl", lines)
    repo.write("set/traces/me/test/op.jsonl", results)
    (repo.path / "set/blob").mkdir()
    save_file({"x": torch.ones(4, 64)}, "set/blob/x.safetensors")
    (whole := repo.check()).assert_passed(4)
    assert repo.collect("set/traces/me/test/op.jsonl").ids == whole.ids
    repo.check(workloads, f"--rootdir={workloads.parent}").assert_passed(4)


def test_a_bad_line_is_named(repo):
    repo.write("op.json", definition())
    repo.write("op.jsonl", [trace("a"), trace("b", x={"type": "sparse"})])
    repo.collect().assert_refused("op.jsonl: line 2, workload.inputs.x", "unknown kind of input 'sparse'")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_workload_file_may_hold_an_array(repo, indent):
    repo.write("op.json", definition())
    repo.write("op.jsonl", json.dumps([trace("a"), trace("b")], indent=indent))
    repo.check().assert_passed(2)


def test_a_sol_problem_has_expr_axes_custom_inputs_and_tolerances(repo):
    reference = """
import torch
def make(sizes, device):
    return {"x": torch.rand(sizes["n"], sizes["half"], device=device) + sizes["low"], "at": torch.tensor([0, 1, 1])}
def run(x, at, low):
    assert x.min() >= low == 10
    return x[at]
"""
    axes = {
        "half": {"type": "expr", "expression": "whole // 2"},
        "whole": {"type": "expr", "expression": "n * 4"},
        "n": {"type": "var"},
    }
    inputs = {"x": tensor("n", "half"), "at": tensor("3", dtype="int64"), "low": scalar()}
    problem = definition(axes=axes, inputs=inputs, outputs={"y": tensor("3", "half")}, reference=reference)
    line = entry(x={"type": "custom"}, at={"type": "custom"}, low={"type": "scalar", "value": 10})
    forgiving = {"max_atol": 1e-3, "max_rtol": 0, "required_matched_ratio": 0.9, "allow_negative_inf": False}
    repo.write("a/definition.json", {**problem, "custom_inputs_entrypoint": "make"})
    repo.write("a/workload.jsonl", [{**line, "uuid": "1"}, {**line, "uuid": "2", "tolerance": forgiving}])
    flawed = "def run(x, at, low):\n y = x[at]\n y[0, 0] = 0\n return y"
    repo.write("a/solution.json", solution("flawed", flawed, language=None, languages=["pytorch"]))
    repo.write("b/definition.json", definition())
    repo.write("b/solution.json", solution("of_another_problem", BY_VALUE))
    state = torch.get_rng_state()
    assert list(repo.check().outcomes.values()) == ["passed", "passed", "failed", "passed"]
    assert torch.equal(state, torch.get_rng_state())


def test_solutions_run_by_value_and_by_destination(repo):
    repo.simple()
    honest = [
        solution("value", BY_VALUE, destination_passing_style=False),
        solution("value from before the flag", BY_VALUE),
        solution("destination", BY_DESTINATION, destination_passing_style=True),
        solution("destination_by_default", BY_DESTINATION),
        solution("in_place", "def run(a): return a.mul_(2)", mutates=["x"]),
        solution("relative", "from .utils import run", [("utils.py", BY_VALUE)]),
        solution(
            "plain", "def run(a):\n import utils\n return utils.twice(a)", [("utils.py", "twice = lambda a: a + a")]
        ),
        solution("nested", "", [("src\\k.py", BY_VALUE)], entry_point="src/k.py::run", language="Python"),
    ]
    for at, each in enumerate(honest):
        repo.write(f"solutions/{at}.json", each)
    path = list(sys.path)
    run = repo.check()
    run.assert_passed(1 + len(honest))
    assert run.outcome("value_from_before_the_flag") == "passed"
    assert (sys.path, "utils" in sys.modules) == (path, False)


def test_an_implementation_of_the_first_generation_is_called_by_keyword(repo):
    repo.simple(body="x - z", inputs={"x": tensor("n", "d"), "z": tensor("n", "d")})
    repo.write("data.json", dataset(entry(x=RANDOM, z=RANDOM)))
    for name, source in [
        ("returns", "def go(*, z, x): return {'y': x - z}"),
        ("writes", "def go(y, z, x): y[:] = x - z"),
    ]:
        old = {**solution(name, source, entry_point="go", language="Python"), "workload": "op", "evaluations": []}
        del old["definition"]
        repo.write(f"{name}.json", old)
    repo.check().assert_passed(3)


def test_what_cannot_run_here_is_skipped_and_what_is_broken_fails(repo, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    repo.simple()
    table = [
        (solution("cuda", "", [("k.cu", "//")], language="CUDA", entry_point="k.cu::run"), "skipped", "needs a GPU"),
        (solution("triton", BY_VALUE, language="triton"), "skipped", "Triton"),
        (solution("library", "import no_such_library"), "skipped", "no_such_library, which is not installed"),
        (solution("guard", "def run(a):\n if not a.is_cuda: raise RuntimeError('no')"), "skipped", "needs a GPU"),
        (solution("asserts", "def run(a): assert a.device.type == 'cuda'"), "skipped", "needs a GPU"),
        (solution("moves", "def run(a): return a.cuda() * 2"), "skipped", "needs a GPU"),
        (solution("typo", "def run(a): return gpu"), "failed", "NameError"),
        (solution("says_so", "def run(a): raise RuntimeError('bad CUDA tile')"), "failed", "bad CUDA tile"),
        (solution("own_module", "from . absent import run"), "failed", "ModuleNotFoundError"),
        (solution("raises", "def run(a):\n    return a[99]"), "failed", "return a[99]"),
        (solution("arity", "def run(a, b, c): ..."), "failed", "takes (a, b, c), but is called with (x, y)"),
        (solution("unnamed", "def other(a): ..."), "failed", "no function 'run'"),
        (solution("lazy", "def run(a, out): return a * 2"), "failed", "left unwritten"),
    ]
    for each, _, _ in table:
        repo.write(f"{each['name']}.json", each)
    run = repo.check()
    for each, outcome, words in table:
        run.assert_failed(each["name"], words, outcome=outcome)


@pytest.mark.parametrize("path", ["../out.py", "/tmp/out.py", "C:\\out.py", "a/../../out.py"])
def test_a_source_cannot_be_written_outside_its_folder(repo, path):
    repo.simple().write("bad.json", solution("bad", BY_VALUE, [(path, "")]))
    run = repo.check()
    run.assert_failed("bad", "bad.json: line", "sources[1].path", "leads out of", outcome="error")
    assert run.outcome("reference") == "passed"


TRITON = """
import triton
import triton.language as tl

@triton.jit
def double(x, y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, mask=at < count) * 2, mask=at < count)

def run(x, y):
    double[(triton.cdiv(x.numel(), 128),)](x, y, x.numel(), BLOCK=128)
"""


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_triton_runs_in_its_interpreter(repo, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    repo.simple("", entry(5))
    repo.write("right.json", solution("right", TRITON, language="triton"))
    repo.write("floor.json", solution("floor", TRITON.replace("triton.cdiv(x.numel(), 128)", "2"), language="triton"))
    # In its own process, because Triton reads the variable when it is imported.
    result = repo.pytester.runpytest_subprocess("--energybench", "--energybench-max-time=0.05", "-k", "not reference")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*floor is wrong*64 of 320 elements*", "*energy of Triton's interpreter*"])


@needs_corpus
@pytest.mark.parametrize(("folder", "count"), [("flashinfer-2026-04", 663), ("sol-execbench", 55)])
def test_every_published_workload_collects(repo, folder, count):
    run = repo.collect(CORPUS / folder, "-p", "no:cacheprovider")
    assert (run.errors, len(run.ids)) == ("", count)


@needs_corpus
def test_a_sample_of_the_published_workloads_passes(repo):
    shutil.copytree(
        CORPUS / "flashinfer-2026-04", "set", ignore=shutil.ignore_patterns("blob"), copy_function=os.symlink
    )
    repo.kernels("""
        @kernel("gemm_*")
        def in_float32(A, B):
            return (A.float() @ B.float().t()).half()
    """)
    run = repo.check(
        "set/workloads/gemm", "set/workloads/rmsnorm", "--energybench-axes=batch_size == 1 or M == 1 and N <= 256"
    )
    run.assert_passed(8 + 2 * 2)
