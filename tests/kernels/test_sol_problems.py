"""A SOL-ExecBench problem means here what it means to its own loader."""

import pytest
from kernel_files import RANDOM, definition, entry, solution, tensor


def problem(repo, reference, line, **changes):
    written = definition(reference=f"import torch\n{reference}", **changes)
    del written["op_type"]
    repo.write("p/definition.json", written)
    repo.write("p/workload.jsonl", [line])
    return repo


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("q_proj_weight", "abs(t.std() * 8 - 1) < 0.1"),
        ("input_layernorm_weight", "(t == 1).all()"),
        ("norm1_bias", "(t == 0).all()"),
        ("attention_mask", "t.tril().eq(0).all() and t[0, 1] < -1e30"),
        ("drop_mask", "set(t.unique().tolist()) == {0, 1}"),
        ("cos", "t.abs().max() <= 1"),
        ("running_var", "t.min() >= 0.1"),
        ("A_log", "t.max() <= -1"),
        ("routing_weights", "torch.allclose(t.sum(-1), torch.ones(64))"),
        ("hidden_states", "abs(t.std() - 1) < 0.1"),
    ],
)
def test_a_random_input_is_shaped_by_its_name(repo, name, holds):
    reference = f"def run(x, {name}):\n    t = {name}\n    assert {holds}\n    return x * 2"
    inputs = {"x": tensor("n", "d"), name: tensor("d", "d")}
    problem(repo, reference, entry(**dict.fromkeys(inputs, RANDOM)), inputs=inputs)
    repo.write("p/mine.json", solution("mine", "def run(x, other): return x + x"))
    repo.check().assert_passed(2)


def test_a_custom_input_keeps_its_strides_and_an_empty_shape_is_a_tensor(repo):
    reference = """
def make(sizes, device):
    return {"x": torch.randn(64, sizes["n"]).t(), "scale": torch.rand(())}
def run(x, scale):
    assert x.stride() == (1, 4) and scale.dim() == 0
    return x * scale
"""
    inputs = {"x": tensor("n", "d"), "scale": tensor()}
    line = entry(**{name: {"type": "custom"} for name in inputs})
    problem(repo, reference, line, inputs=inputs, custom_inputs_entrypoint="make")
    repo.write("p/mine.json", solution("mine", f"import torch{reference}"))
    repo.check().assert_passed(2)


@pytest.mark.parametrize(("wrong_elements", "outcome"), [(2, "passed"), (3, "failed")])
def test_a_lines_tolerance_with_no_ratio_asks_for_99_in_100(repo, wrong_elements, outcome):
    problem(repo, "def run(x): return x * 2", entry() | {"tolerance": {"max_atol": 1e-3, "max_rtol": 1e-3}})
    source = f"def run(x):\n    y = x * 2\n    y[0, :{wrong_elements}] += 1\n    return y"
    repo.write("p/mine.json", solution("mine", source))
    assert repo.check().outcome("mine") == outcome


def test_an_extra_axis_or_input_is_a_warning(repo):
    problem(repo, "def run(x): return x * 2", {"axes": {"n": 4, "seed": 1}, "inputs": {"x": RANDOM, "z": RANDOM}})
    result = repo.pytester.runpytest("--energybench", "--benchmark-disable")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines_random(["*has no axis 'seed'*", "*has no input 'z'*"])
