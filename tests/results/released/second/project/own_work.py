import itertools

import pytest
import torch
from hypothesis import given, settings

from pytest_energybench import compare_energy, definition, kernel, measure_energy
from pytest_energybench.errors import EnergybenchError
from pytest_energybench.kernels import strategies

CANDIDATES = {"loop": lambda n: sum(x for x in range(n)), "builtin": lambda n: sum(range(n))}


def naive(gate, up):
    return gate * gate.sigmoid() * up


def fused(gate, up):
    return torch.nn.functional.silu(gate) * up


@definition(
    axes={"rows": "var", "width": 64},
    inputs={"x": "float32[rows, width]", "weight": "float32[width]"},
    outputs={"y": "float32[rows, width]"},
)
def scale(x, weight):
    return x * weight


@kernel("scale")
def into_output(x, weight, y):
    torch.mul(x, weight, out=y)


@pytest.mark.benchmark(group="swiglu")
@pytest.mark.parametrize("mode", ["forward", "backward"])
def test_swiglu(energybench, mode):
    gate, up = (torch.randn(16, 64, device=energybench.device, requires_grad=True) for _ in range(2))
    energybench.kernel(fused, args=(gate, up), reference=naive, mode=mode, units={"row": 16})


@pytest.mark.energybench(fail={"time": "100000%"}, budget={"energy": "40 J"})
@pytest.mark.parametrize("config", [{"sizes": [1000, 3000]}])
def test_cycle(energybench, config):
    sizes = itertools.cycle(config["sizes"])
    energybench.pedantic(lambda: sum(range(next(sizes))), cycle=2, teardown=lambda: None, warmup_rounds=1)
    energy = energybench.result.metrics["energy"]
    assert (energy.low <= energy.value <= energy.high, energy.unit) == (True, "J")


def test_stock(benchmark):
    assert benchmark.pedantic(sorted, args=(range(2000),), rounds=3)


def test_close_call(energybench):
    comparison = energybench.compare(CANDIDATES, args=(10_000,))
    assert comparison.changes["builtin"].share < 0


def test_without_the_fixtures():
    record = measure_energy(sorted, args=(range(100),), units={"item": 100}, meter="estimate", max_time=0.05)
    assert "energy_per_item" in str(record)
    assert "builtin" in str(compare_energy(CANDIDATES, args=(10_000,), meter="estimate", max_time="50 ms"))
    with pytest.raises(EnergybenchError):
        measure_energy(sorted, args=([],), meter="none")


@settings(max_examples=3, deadline=None, derandomize=True, database=None)
@given(strategies.axes("datasets/double.json", max_size=8))
def test_strategies(axes):
    assert max(axes.values()) <= 8
