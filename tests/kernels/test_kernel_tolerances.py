"""The default tolerances, on honest kernels that add up in another order and on slightly wrong ones."""

import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_energybench.kernels import tensors
from pytest_energybench.kernels.call_problem import CallProblem
from pytest_energybench.kernels.checking.compare import difference
from pytest_energybench.kernels.checking.verify import Answer, Verifier, WrongAnswerError
from pytest_energybench.kernels.formats.fields import Tolerance
from pytest_energybench.kernels.python_call import Arguments, PythonCaller

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
FLOAT8S = [torch.float8_e4m3fn, torch.float8_e5m2]


def passes(kernel, reference, *inputs):
    caller = PythonCaller(kernel, Arguments(kernel, inputs, {}, constants=()), keeps_all=False)
    problem = CallProblem(caller, None, None, lambda output_bytes: None)
    comparison = Verifier(problem, Tolerance(), lambda values: Answer({"y": reference(*values.values())}, {}))
    try:
        comparison.judge({"y": kernel(*inputs)}, {"y": reference(*inputs)}, dict(enumerate(inputs)))
    except WrongAnswerError:
        return False
    return True


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def gemm(a, b):
    return (a.double() @ b.double().t()).to(a.dtype)


def split_k(parts, kept_in):
    def kernel(a, b):
        total = torch.zeros(len(a), len(b), dtype=kept_in or a.dtype)
        for left, right in zip(a.chunk(parts, 1), b.chunk(parts, 1), strict=True):
            total += (left.float() @ right.float().t()).to(total.dtype)
        return total.to(a.dtype)

    return kernel


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_long_gemm_passes_in_any_honest_order_and_fails_when_slightly_wrong(dtype):
    a, b = normal(64, 14336, dtype=dtype), normal(256, 14336, dtype=dtype, seed=1)
    assert passes(split_k(224, torch.float32), gemm, a, b)
    assert passes(split_k(32, None), gemm, a, b)
    assert not passes(lambda a, b: gemm(a[:, :-32], b[:, :-32]), gemm, a, b)
    bias = {torch.float32: 1.0002, torch.float16: 1.006, torch.bfloat16: 1.025}[dtype]
    assert not passes(lambda a, b: (gemm(a, b).double() * bias).to(dtype), gemm, a, b)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_sum_that_cancels_passes_in_another_order(dtype):
    half = normal(2048, dtype=dtype) * 10
    x = torch.cat([half, -half.roll(700)])[None]
    x[0, 0] += 0.125

    def in_parts(x):
        return sum(part.float().sum(-1).to(dtype).float() for part in x.chunk(7, -1)).to(dtype)

    def exact(x):
        return x.double().sum(-1).to(dtype)

    assert not torch.equal(in_parts(x), exact(x))
    assert passes(in_parts, exact, x)
    assert not passes(lambda x: exact(x[:, 1024:]), exact, x)


@pytest.mark.parametrize("dtype", FLOATS)
def test_rmsnorm_passes_without_upcasting_and_fails_without_its_last_column(dtype):
    def reference(x, weight):
        return torch.rms_norm(x.double(), weight.shape, weight.double(), 1e-6).to(dtype)

    x, weight = normal(32, 4096, dtype=dtype), normal(4096, dtype=dtype, seed=1)
    x[:, 7] = 200  # as in a real residual stream
    assert passes(lambda x, weight: x * torch.rsqrt((x * x).mean(-1, True) + 1e-6) * weight, reference, x, weight)
    assert not passes(lambda x, weight: reference(x, weight) * (torch.arange(4096) < 4095), reference, x, weight)


def test_attention_passes_with_bfloat16_probabilities_and_fails_with_the_wrong_scale():
    def attention(q, k, v, scale=0.125, kept_in=torch.float32):
        probabilities = (q.float() @ k.float().mT * scale).softmax(-1).to(kept_in).float()
        return probabilities @ v.float()

    inputs = [normal(4, 256, 64, dtype=torch.bfloat16, seed=seed) for seed in range(3)]
    assert passes(lambda *inputs: attention(*inputs, kept_in=torch.bfloat16), attention, *inputs)
    assert not passes(lambda *inputs: attention(*inputs, scale=0.13), attention, *inputs)


@pytest.mark.parametrize("dtype", FLOAT8S)
def test_float8_passes_when_rounded_twice_and_fails_when_scaled(dtype):
    def reference(x):
        return (x * 3).to(dtype)

    x = normal(64, 256)
    assert passes(lambda x: (x.bfloat16() * 3).to(dtype), reference, x)
    assert not passes(lambda x: (x * 3.75).to(dtype), reference, x)
    assert not passes(lambda x: (x * 0).to(dtype), reference, x)


def test_large_rows_and_mask_values_do_not_hide_errors_in_small_ones():
    want = normal(8, 64)
    want[0] *= 1e6
    want[:, 32:] = -1e9
    got = want.clone()
    got[5, 3] += 0.01
    assert "1 of 512 elements" in difference(got, want, Tolerance())


def test_a_share_may_be_wrong_but_never_nan_or_past_the_cap():
    want = torch.ones(100)
    got = want.clone()
    got[0] = 2
    assert difference(got, want, Tolerance(matched_ratio=0.99)) is None
    assert difference(got, want, Tolerance(matched_ratio=0.995))
    assert difference(got, want, Tolerance(matched_ratio=0.99, max_error_cap=0.5))
    got[0] = torch.nan
    assert difference(got, want, Tolerance(matched_ratio=0.5, atol=1e9))


def test_integers_beyond_float64_are_told_apart():
    assert "exactly" in difference(torch.tensor([2**60 + 1]), torch.tensor([2**60]), Tolerance())


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.integers(1, 9), max_size=4), st.sampled_from([*FLOATS, *FLOAT8S, torch.int8, torch.bool]), st.data())
def test_one_wrong_element_is_found_wherever_the_pieces_fall(shape, dtype, data):
    index = [data.draw(st.integers(0, size - 1)) for size in shape]
    want = torch.ones(shape)
    got = torch.ones(shape[::-1]).permute(list(range(len(shape)))[::-1])
    got[tuple(index)] = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "PIECE_ELEMENTS", 7)
        said = difference(got.to(dtype), want.to(dtype), Tolerance())
    assert said.startswith(f"1 of {want.numel():,} elements")
    assert f"at {index or [0]}:" in said


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size in KiB")
def test_comparing_takes_little_beyond_the_outputs(pytester):
    script = """
import resource, torch
from pytest_energybench.kernels.formats.fields import Tolerance
from pytest_energybench.kernels.checking.compare import difference
want, got = torch.ones(2**7, 2**18), torch.full((2**7, 2**18 + 1), 1.00001)[:, 1:]
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
assert difference(got, want, Tolerance()) is None
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / (want.nbytes + got.nbytes))
"""
    assert float(pytester.run(sys.executable, "-c", script).outlines[-1]) < 0.4
