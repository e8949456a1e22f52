"""Wrong kernels fail, and honest ones pass."""

import pytest
import torch
from kernel_files import RANDOM, definition, entry, file, tensor
from safetensors.torch import save_file

WRONG = """
def case(function):
    return kernel("op")(function)

@case
def one_element(x):
    y = x * 2
    y[2, 5] = 100
    return y
@case
def nan(x):
    y = x * 2
    y[0, 0] = torch.nan
    return y
@case
def shape(x):
    return (x * 2).reshape(-1)
@case
def broadcastable(x):
    return (x * 2)[None]
@case
def dtype(x):
    return (x * 2).double()
@case
def nothing(x):
    x * 2
@case
def unwritten(x, y):
    pass
@case
def half_written(x, y):
    y[:2] = x[:2] * 2
@case
def inherits_memory(x):
    return torch.empty_like(x)
@case
def cached(x, kept=[]):
    kept[:] = kept or [x * 2]
    return kept[0].clone()
@case
def cached_by_address(x, kept={}):
    return kept.setdefault(x.data_ptr(), x * 2).clone()
@case
def cached_by_content(x, kept={}):
    return kept.setdefault(x.numpy().tobytes(), x * 2)
@case
def changes_its_input(x):
    return x.mul_(2)
@case
def zeroes_its_input(x):
    return x.zero_() * 2
@kernel("op", factory=True)
def answered_in_the_factory(x):
    y = x * 2
    return lambda: y.clone()
"""
SAID = {
    "one_element": [
        "1 of 256 elements (0.391%)",
        "at [2, 5]: 100, where the reference has",
        "Entry: n4-",
        "entries[0]",
    ],
    "nan": ["at [0, 0]: NaN"],
    "shape": ["shape [256]", "[4, 64]"],
    "broadcastable": ["shape [1, 4, 64]"],
    "dtype": ["dtype float64"],
    "nothing": ["returned nothing"],
    "unwritten": ["left unwritten"],
    "half_written": ["(50%)"],
    "inherits_memory": [],
    "cached": ["on new input values"],
    "cached_by_address": ["on new input values"],
    "cached_by_content": ["called again"],
    "changes_its_input": ["mutates=['x']"],
    "zeroes_its_input": ["changed its input 'x'"],
    "answered_in_the_factory": ["did not change"],
}


@pytest.mark.parametrize("source", [RANDOM, file("ones")], ids=["random", "file"])
def test_wrong_kernels_fail_and_are_not_measured(repo, source):
    save_file({"x": torch.ones(4, 64)}, "ones")
    run = repo.simple(WRONG, entry(x=source)).measure("-k", "not reference")
    assert len(run.outcomes) == len(SAID)
    for name, words in SAID.items():
        run.assert_failed(name, *words)
        assert ".py:" not in run.text(name), "a traceback"
    assert run.rows == []


def test_a_kernel_that_goes_wrong_later_is_caught_after_it_is_measured(repo):
    run = repo.simple("""
        import itertools, time
        @kernel("op")
        def wears_out(x, calls=itertools.count()):
            return x * (2 if next(calls) < 5 else 3)
        @kernel("op")
        def caches_once_trusted(x, calls=itertools.count(), kept=[]):
            kept[:] = [x * 2] if next(calls) < 5 else kept
            return kept[0].clone()
        @kernel("op")
        def memoised(x, kept={}):
            if (key := x.numpy().tobytes()) not in kept:
                kept[key] = time.sleep(0.02) or x * 2
            return kept[key].clone()
    """).measure("-k", "not reference")
    run.assert_failed("wears_out", "in its last measured call")
    run.assert_failed("caches_once_trusted", "on new input values after it was measured")
    run.assert_failed("memoised", "times as long on values that it has not seen")
    assert run.record("wears_out")["outcome"] == "failed"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_zeros_fail_for_a_wide_softmax(repo, dtype):
    source = """
        zeros = kernel("op")(lambda x: torch.zeros_like(x))
        uniform = kernel("op")(lambda x: torch.full_like(x, 1 / x.shape[1]))
        honest = kernel("op")(lambda x: (x.double().exp() / x.double().exp().sum(-1, True)).to(x.dtype))
    """
    run = repo.simple(source, entry(1), body="x.softmax(-1)", dtype=dtype, width=128_256).check()
    assert list(run.outcomes.values()) == ["passed", "failed", "failed", "passed"]


def test_integers_must_be_exact_and_cannot_be_cached(repo):
    save_file({"x": torch.arange(256, dtype=torch.int32).reshape(4, 64) + 500}, "x")
    source = """
        near = kernel("op", rtol=0.01)(lambda x: x * 2 + 5)
        allowed = kernel("op", atol=5)(lambda x: x * 2 + 5)
        exact = kernel("op")(lambda x: x + x)
        cached = kernel("op")(lambda x, kept={}: kept.setdefault(0, x * 2).clone())
    """
    run = repo.simple(source, entry(x=file("x")), dtype="int32").check()
    assert list(run.outcomes.values()) == ["passed", "failed", "passed", "passed", "failed"]
    run.assert_failed("near", "1005, where the reference has 1000 (exactly)")


def test_infinities_must_match(repo):
    source = """
        def masked(value):
            return kernel("op")(lambda x: (x * 1.000001).masked_fill(x < 0, value))
        same, finite, opposite = masked(-torch.inf), masked(-3e38), masked(torch.inf)
    """
    run = repo.simple(source, body="x.masked_fill(x < 0, -torch.inf)").check()
    assert list(run.outcomes.values()) == ["passed", "passed", "failed", "failed"]
    run.assert_failed("finite", "where the reference has -inf")


@pytest.mark.parametrize(
    ("body", "words"), [("x.log()", "has NaN"), ("x[:1]", "has the shape [1, 64]"), ("x.half()", "dtype float16")]
)
def test_a_faulty_reference_is_blamed_and_not_the_kernel(repo, body, words):
    run = repo.simple(f'same = kernel("op")(lambda x: {body})', body=body).check()
    for name in ("reference", "same"):
        run.assert_failed(name, "The reference in", "op.json is at fault", words)


def test_honest_in_place_kernels_pass(repo):
    repo.simple("""
        @kernel("op", mutates="x")
        def returns_it(x):
            return x.mul_(2)
        @kernel("op", mutates=["x"])
        def returns_nothing(x):
            x.mul_(2)
        @kernel("op", factory=True)
        def reuses_a_buffer(n, d):
            y = torch.empty(n, d)
            return lambda x: torch.mul(x, 2, out=y)
        @kernel("op")
        @torch.inference_mode()
        def in_inference_mode(x):
            return x * 2
        @kernel("op")
        def strided(x):
            return (x.t().contiguous() * 2).t()
    """).measure("-k", "not reference", "--energybench-cache=warm").assert_passed(5)


def test_an_input_that_the_reference_changes_is_compared_too(repo):
    source = """
        same = kernel("op")(lambda x: x.add_(1) * 2)
        forgets = kernel("op")(lambda x: (x + 1) * 2)
    """
    run = repo.simple(source, body="x.add_(1) * 2").check()
    assert run.outcome("same") == "passed"
    run.assert_failed("forgets", "in the input 'x'")


def test_tolerances_are_set_by_definition_entry_option_and_kernel(repo):
    source = """
        off = kernel("op")(lambda x: x * 2 + 0.05)
        own = kernel("op", atol=0.06)(lambda x: x * 2 + 0.05)
    """
    tight = {**entry(8), "tolerance": {"max_atol": 0.01, "max_rtol": 0}}
    repo.simple(source, entry(4), tight, tolerance={"atol": 0.1})
    assert list(repo.check("-k", "not reference").outcomes.values()) == ["passed", "failed", "passed", "passed"]
    run = repo.check("-k", "not reference", "--energybench-tolerance=o* atol=0.02")
    assert list(run.outcomes.values()) == ["failed", "failed", "passed", "passed"]


def test_a_tolerance_that_would_pass_zeros_is_flagged(repo):
    source = 'zeros = kernel("op")(lambda x: x * 0)'
    loose = {**entry(), "tolerance": {"max_atol": 0.01}}
    run = repo.simple(source, loose, body="x.softmax(-1)", width=50_000).measure()
    run.assert_failed("zeros", "all zeros")
    assert "zeros would pass" in run.record("reference")["warnings"][0]


def test_a_sampling_kernel_brings_its_own_check(repo):
    source = """
        def is_in_top_2(samples, probs):
            return (probs.topk(2).indices == samples[:, None]).any(-1)
        def asserts(samples, expected):
            assert samples.shape != expected.shape, "as asked"
        def sample(probs):
            top = probs.topk(2)
            return top.indices.gather(1, top.values.multinomial(1))[:, 0]
        honest = kernel("op", check=is_in_top_2)(lambda probs: sample(probs))
        least = kernel("op", check=is_in_top_2)(lambda probs: probs.argmin(-1))
        asserted = kernel("op", check=asserts)(lambda probs: sample(probs))
        unchecked = kernel("op")(lambda probs: sample(probs))
    """
    forms = {"inputs": {"probs": tensor("n", "d")}, "outputs": {"samples": tensor("n", dtype="int64")}}
    repo.simple(source, entry(64, probs=RANDOM), body="probs.multinomial(1)[:, 0]", op_type="sampling", **forms)
    run = repo.measure()
    assert run.outcome("reference") == run.outcome("honest") == "passed"
    run.assert_failed("least", "is_in_top_2, returned False")
    run.assert_failed("asserted", "as asked")
    run.assert_failed("unchecked", "check=...")


def test_every_dtype_is_drawn_and_checked_empty_or_not(repo):
    names = {str(one).removeprefix("torch.") for one in vars(torch).values() if isinstance(one, torch.dtype)}
    for name in names:
        repo.write(f"{name}.json", definition("x", dtype=name, name=name))
    repo.kernels("""
        @kernel("*")
        def copies(x, y):
            if len(x):
                y.untyped_storage().copy_(x.untyped_storage())
        @kernel("*")
        def flips(x):
            if x.is_quantized:
                return torch.quantize_per_tensor(x.dequantize().flip(0), x.q_scale(), 0, x.dtype)
            return x.view(torch.uint8).flip(0).view(x.dtype) if len(x) else x
    """)
    result = repo.pytester.runpytest("--energybench", "--benchmark-disable", "--energybench-sweep=n=0,4")
    result.assert_outcomes(passed=5 * len(names), failed=len(names))
    assert result.stdout.str().count("\nflips is wrong on its first call") == len(names)


def test_new_values_leave_masks_and_indices_from_files_alone(repo):
    save_file({"mask": torch.eye(4, 64), "at": torch.tensor([3, 2, 1, 0]), "x": torch.rand(4, 64).softmax(-1)}, "all")
    source = """
        @kernel("op")
        def relies_on_them(x, mask, at):
            assert torch.allclose(x.sum(-1), torch.ones(4))
            return torch.where(mask > 0, x, 0).flip(0)
    """
    inputs = {"x": tensor("n", "d"), "mask": tensor("n", "d"), "at": tensor("n", dtype="int64")}
    repo.simple(source, entry(**dict.fromkeys(inputs, file("all"))), body="(x * mask)[at]", inputs=inputs)
    repo.check().assert_passed(2)


def test_a_reference_that_raises_is_traced_to_its_definition(repo):
    run = repo.simple("", reference="def run(x): return torch.relu(x)").check()
    run.assert_failed("reference", "a copy of the reference in", "op.json", "must import what it uses")
