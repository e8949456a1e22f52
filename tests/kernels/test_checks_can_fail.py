"""Wrong kernels that once passed, right ones that once failed, and the warning that a check is blind."""

import sys
from pathlib import Path

import pytest
import torch
from kernel_files import RANDOM, definition, entry, file, solution, tensor
from safetensors.torch import save_file


@pytest.mark.thorough
def test_no_kernel_of_the_table_gets_the_wrong_verdict_in_bfloat16_or_float8(pytester):
    table = Path(__file__).parents[2] / "benchmarks/kernel_checks"
    result = pytester.run(sys.executable, table, "--dtypes", "bfloat16", "float8_e4m3fn", "float8_e5m2", "--rows=64")
    assert result.outlines[-1] == "all: 0 of 157 honest kernels failed, and 0 of 405 wrong ones passed"


@pytest.mark.parametrize("width", [1024, 4096, 32768, 262144])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_a_wide_float8_softmax_of_zeros_does_not_pass(repo, dtype, width):
    source = f"""
        def test_it(energybench):
            x, narrow = torch.randn(4, {width}, generator=torch.manual_seed(0)), torch.{dtype}
            energybench.kernel(lambda x: (x * 0).to(narrow), (x,), reference=lambda x: x.softmax(-1).to(narrow))
    """
    text = repo.tests(source).measure("--energybench-strict", "--energybench-cache=warm").text("test_it")
    assert "is wrong" in text or "zeros would pass" in text


def test_float8_that_is_rounded_at_random_passes(repo):
    source = """
        def test_it(energybench):
            def dithered(x):
                step = torch.exp2(x.abs().log2().floor() - 3)
                return ((x / step + torch.rand_like(x)).floor() * step).to(torch.float8_e4m3fn)
            energybench.kernel(dithered, (torch.randn(256, 256),), reference=lambda x: x.to(torch.float8_e4m3fn))
    """
    repo.tests(source).check().assert_passed(1)


def test_ones_and_zeros_from_a_file_take_other_values_unless_they_are_constants(repo):
    save_file({"weight": torch.ones(64)}, "weight")
    source = """
        right = kernel("op")(lambda x, weight: weight * x)
        never_takes_it = kernel("op")(lambda x: x.clone())
        meant_so = kernel("op", constants="weight")(lambda x: x.clone())
    """
    inputs = {"x": tensor("n", "d"), "weight": tensor("d")}
    run = repo.simple(source, entry(x=RANDOM, weight=file("weight")), body="x * weight", inputs=inputs).check()
    run.assert_failed("never_takes_it", "wrong for other values of weight")
    assert (run.outcome("right"), run.outcome("meant_so")) == ("passed", "passed")


def test_neutral_weights_that_cannot_be_varied_are_warned_of(repo):
    source = """
        class Folded(torch.nn.LayerNorm):
            def forward(self, x):
                self.folded = getattr(self, "folded", self.weight.detach()[None].clone())
                return torch.nn.functional.layer_norm(x, (64,), bias=self.bias) * self.folded

        KERNELS = {"folded": Folded(64), "none": lambda x: torch.nn.functional.layer_norm(x, (64,))}

        @pytest.mark.parametrize("name", KERNELS)
        def test_it(energybench, name):
            energybench.kernel(KERNELS[name], (torch.randn(64, 64),), reference=torch.nn.LayerNorm(64))
    """
    run = repo.tests(source).measure()
    run.assert_passed(2)
    assert "It may be reading self.folded instead" in run.record("test_it[folded]")["unchecked"][0]
    assert "the reference's self.weight, self.bias kept" in run.record("test_it[none]")["unchecked"][0]


@pytest.mark.parametrize("large", ["torch.arange(64) > 20", "torch.arange(64) % 2", "x.roll(1, -1) > 0"])
def test_large_neighbours_in_its_row_do_not_excuse_an_element(repo, large):
    source = f"""
        @kernel("op")
        def only_the_large(x):
            return (-10000 * ({large})).to(x.dtype).expand_as(x)
    """
    repo.simple(source, entry(64), body=f"x - 10000 * ({large})", dtype="bfloat16")
    repo.check().assert_failed("only_the_large", "is wrong")


@pytest.mark.parametrize(
    ("body", "more", "warning"),
    [
        ("x * 0", {}, "cannot fail for a kernel that does nothing: zeros"),
        ("torch.ones_like(x)", {}, "cannot fail for a kernel that does nothing: the answer for other inputs"),
        ("x / 1e6 + 1", {}, "so loose that the answer for other inputs would pass"),
        ("x.softmax(-1)", {"tolerance": {"atol": 1}}, "so loose that zeros would pass"),
        ("x * 2", {}, None),
    ],
)
def test_a_check_that_a_cheap_wrong_answer_would_pass_is_warned_of(repo, body, more, warning):
    repo.simple(f"@kernel('op')\ndef same(x): return {body}", body=body, **more)
    warnings = repo.measure("--energybench-cache=warm", "-k", "same").record("same")["warnings"]
    assert warning in str(warnings) if warning else not warnings


@pytest.mark.parametrize(
    ("reference", "code"), [(", reference=lambda x: x * 0", "blind-spot"), ("", "unproven-saving")]
)
def test_a_kernel_of_zeros_is_no_improvement_where_the_check_cannot_fail(repo, reference, code):
    source = f"def test_it(energybench): energybench.kernel(lambda x: BODY, (torch.randn(256, 256),){reference})"
    flags = ("--energybench-cache=warm", "--benchmark-autosave")
    repo.tests(source.replace("BODY", "(x @ x @ x @ x) * 0")).measure(*flags).assert_passed(1)
    gate = ("--benchmark-compare", "--energybench-compare-fail=energy:5%")
    verdict = (
        repo.tests(source.replace("BODY", "torch.zeros_like(x)")).measure(*flags, *gate).record("test_it")["verdict"]
    )
    assert (verdict["failed"], verdict["codes"]) == (True, [code])


def test_a_random_reference_is_blamed_and_not_the_kernel(repo):
    body = "torch.nn.functional.dropout(x)"
    repo.simple(f"@kernel('op')\ndef same(x): return {body}", body=body)
    repo.check().assert_failed("same", "The reference in", "another answer each time", "check=")


def test_resetting_inputs_does_not_spoil_a_graph_that_autograd_keeps(repo):
    source = """
        @kernel("op", factory=True)
        def backward_only(x):
            leaf = x.detach().requires_grad_()
            y = leaf * leaf
            return lambda grad: torch.autograd.grad(y, leaf, grad, retain_graph=True)[0]
    """
    inputs = {"x": tensor("n", "d"), "grad": tensor("n", "d")}
    repo.simple(source, entry(x=RANDOM, grad=RANDOM), body="2 * x * grad", inputs=inputs)
    repo.measure("--energybench-cache=warm").assert_passed(2)


@pytest.mark.parametrize("strides", [(1, 512), (128, 1), (128, 2)])
@pytest.mark.parametrize("origin", ["definition", "entry", "pt"])
def test_every_call_gets_the_inputs_strides(repo, origin, strides):
    torch.save(torch.randn(512 * 128).as_strided((512, 64), strides), "x.pt")
    save_file({"x": torch.randn(512, 64)}, "x.safetensors")
    given = {"definition": RANDOM, "entry": file("x.safetensors", strides=strides), "pt": file("x.pt", "pytorch_pt")}
    inputs = {"x": tensor("n", "d") | ({"strides": strides} if origin == "definition" else {})}
    source = f"@kernel('op')\ndef strided(x):\n assert x.stride() == {strides}\n return x * 2"
    repo.simple(source, entry(512, x=given[origin]), inputs=inputs).measure("-k", "strided").assert_passed(1)


@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        ("gpu", "failed"),
        ("raise ValueError('CUDA kernel has a wrong block size')", "failed"),
        ("assert x.shape[0] == 0, 'no GPU can do this'", "failed"),
        ("assert x.is_cuda", "skipped"),
    ],
)
def test_an_error_is_not_made_a_skip_by_its_words(repo, line, outcome):
    repo.simple().write("mine.json", solution("mine", f"def run(x):\n    {line}\n    return x * 2"))
    assert repo.check().outcome("mine") == outcome


def test_a_bad_or_doubled_solution_spoils_only_its_own_tests(repo):
    repo.simple()
    for path, name in [("a/one.json", "twice"), ("b/one.json", "twice"), ("good.json", "good")]:
        repo.write(path, solution(name, "def run(x): return x * 2"))
    repo.write("bad.json", solution("bad", "") | {"sources": 7})
    run = repo.check("--continue-on-collection-errors")
    assert [run.outcome(name) for name in ("reference", "good", "twice", "bad")] == ["passed"] * 2 + ["error"] * 2


def test_a_kernel_or_a_solution_that_no_dataset_can_see_is_named(repo):
    repo.write("test_it.py", "from pytest_energybench import kernel\nclass TestIt: hidden = kernel('op')(abs)")
    repo.write("problem/workload.jsonl", [entry()])
    for folder in ("problem", "runs"):
        repo.write(f"{folder}/definition.json", definition())
    repo.write("runs/best.json", solution("best", "def run(x): return x"))
    result = repo.pytester.runpytest("--energybench", "--benchmark-disable")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines_random(["*hidden is declared in a test module*", "*best runs on no dataset*"])
