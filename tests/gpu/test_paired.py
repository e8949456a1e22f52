"""Paired runs on whatever card is here. Only a card can say whether two processes of one code draw the same power."""

import importlib
import json
import os
from pathlib import Path

import pytest
from validate import duration_share

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.paired.autotuning import Autotuners
from pytest_energybench.paired.view import choose_seal

LOADS = """
import pytest, torch
from pytest_energybench.system import device

@pytest.mark.parametrize("load", ["copy", "product"])
def test_it(energybench, load):
    torch.manual_seed(0)
    a, b, out = (torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    call = (lambda: out.copy_(a)) if load == "copy" else lambda: torch.matmul(a, b, out=out)
    energybench(device.capture_graph(call, 16, a.device))
"""
KERNELS = """
import os, triton, triton.language as tl

def timer(call, quantiles):
    # Stands for noise: each side ranks the two configurations the other way round.
    timer.calls = getattr(timer, "calls", 0) + 1
    return [float(timer.calls % 2 == {prefers_the_last})] * 3

@triton.jit
def scaled(values):
    return values * {factor}

@triton.autotune([triton.Config({{"BLOCK": block}}) for block in (64, 1024)], key=["n"], do_bench=timer)
@triton.jit
def twice(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, scaled(tl.load(x + at)))

def launch(x, y):
    twice[lambda meta: (len(x) // meta["BLOCK"],)](x, y, len(x))
"""
TUNED = """
import itertools, torch, triton, triton.language as tl

times_ms, compared = itertools.cycle([9, 8, 7, 6, 5, 4, 3, 2, 1, 0.5, 10, float("inf")]), []
blocks = [256] * 3 + [4096] + [256] * 6 + [8192] * 2
configs = [triton.Config({"BLOCK": block}, num_stages=1 + at) for at, block in enumerate(blocks)]

@triton.autotune(configs, key=[], do_bench=lambda call, quantiles: [next(times_ms)] * 3)
@triton.jit
def twice(x, y, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at))

def compare_energy(launches, whole=compare_energy):
    compared.extend(launches)
    return whole(launches, max_time=0.3, meter="estimate")

x = torch.ones(8192)
config = cheapest_config(twice, lambda meta: (len(x) // meta["BLOCK"],), x, y := torch.zeros_like(x))
assert torch.equal(y, 2 * x)
print("BLOCK", config.kwargs["BLOCK"], "of", len(compared))
"""
TRITON = """
import pytest, torch
from kernels import launch

@pytest.mark.parametrize("is_dearer", [False, True])
def test_it(energybench, is_dearer):
    def call(x):
        y = torch.empty_like(x)
        for _ in range({launches} if is_dearer else 4):
            launch(x, y)
        return y
    energybench.kernel(call, (torch.randn(2**26, device="cuda"),), reference=lambda x: x * 2)
"""
is_simulated = bool(os.environ.get("TRITON_INTERPRET"))


@pytest.fixture
def verdicts(pytester, findings):
    """verdicts(*flags) compares the folder `change` with the folder `base`."""
    try:
        findings["seal"] = seal = choose_seal("auto")
    except EnergybenchError as error:
        findings["seal"], seal = str(error), "none"

    def verdicts(*flags):
        flags = ("--energybench-against=base", f"--energybench-against-seal={seal}", "--benchmark-json=run.out", *flags)
        pytester.runpytest_subprocess("change", "--rootdir=change", "--energybench", *flags)
        rows = json.loads((pytester.path / "run.out").read_text())["benchmarks"]
        return [row["extra_info"]["energybench"]["verdict"] for row in rows]

    return verdicts


@pytest.mark.gpu
def test_in_a_paired_run_two_processes_of_the_same_code_draw_the_same_power(pytester, verdicts, findings):
    """Each run has a new pair of processes, and is a new draw of whatever sets them apart."""
    pytester.makepyfile(**{"base/test_it": LOADS, "change/test_it": LOADS})
    found = findings["two_processes"] = []
    for _ in range(max(1, round(2 * duration_share()))):
        # The product reaches the power cap, where turns of a whole second need this much room.
        found += verdicts("--energybench-min-time=2.5", "--energybench-max-time=6")
    assert [verdict["pairing"]["turns"] for verdict in found] == ["blocks"] * len(found)
    assert max(abs(verdict["changes"]["power"]["share"]) for verdict in found) < (0.05 if is_simulated else 0.01)


@pytest.mark.gpu
@pytest.mark.skipif(is_simulated, reason="simulated CUDA launches no compiled kernel")
def test_a_paired_run_tells_more_launches_of_a_triton_kernel_from_another_tuning(pytester, verdicts, findings):
    pytest.importorskip("triton")
    for side, launches in (("base", 4), ("change", 5)):
        kernels = KERNELS.format(prefers_the_last=side == "base", factor=2)
        pytester.makepyfile(**{f"{side}/kernels": kernels, f"{side}/test_it": TRITON.format(launches=launches)})
    findings["paired_triton"] = found = verdicts("--energybench-compare-fail=energy:2%", "--energybench-max-time=4")
    assert [verdict["failed"] for verdict in found] == [False, True]
    assert found[1]["changes"]["energy"]["share"] == pytest.approx(0.25, abs=0.05)


@pytest.mark.simulated_cuda
@pytest.mark.skipif(not is_simulated, reason="needs Triton's interpreter: run `python dev.py cuda`")
def test_an_autotuner_takes_the_other_sides_choice_only_for_the_same_source(pytester):
    import torch

    def chosen_block(name, above="", **variant):
        pytester.makepyfile(**{name: above + KERNELS.format(**variant)})
        pytester.syspathinsert()
        module = importlib.import_module(name)
        module.launch(torch.ones(1024), torch.ones(1024))
        return module.twice.best_config.kwargs["BLOCK"]

    leader, follower = Autotuners(), Autotuners()
    try:
        assert chosen_block("change", prefers_the_last=False, factor=2) == 64
        follower.adopt(leader.choices())
        assert chosen_block("moved", "# A new first line.\n", prefers_the_last=True, factor=2) == 64
        assert chosen_block("other_helper", prefers_the_last=True, factor=3) == 1024
    finally:
        follower.close()
        leader.close()


@pytest.mark.simulated_cuda
@pytest.mark.skipif(not is_simulated, reason="needs Triton's interpreter: run `python dev.py cuda`")
def test_the_manuals_recipe_picks_among_an_autotuners_ten_fastest(pytester):
    manual = Path(__file__).parents[2] / "docs/paired.md"
    [recipe] = [block for block in manual.read_text().split("```") if "def cheapest_config" in block]
    script = pytester.makepyfile(recipe.removeprefix("python") + TUNED)
    result = pytester.runpython(script)
    assert result.outlines[-1] == "BLOCK 4096 of 10", result.stderr.str()
