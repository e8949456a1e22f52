"""A test's verdict and figure do not depend on which tests ran before it."""

import random

import pytest
from kernel_files import definition, solution

CHANGES = {
    "dtype": "torch.set_default_dtype(torch.float64)",
    "device": "torch.set_default_device('meta')",
    "grad": "torch.set_grad_enabled(False)",
    "threads": "torch.set_num_threads(torch.get_num_threads() + 1)",
    "tf32": "torch.backends.cuda.matmul.allow_tf32 = True",
    "cudnn": "torch.backends.cudnn.benchmark = True",
    "autocast": "torch.set_autocast_enabled('cpu', True)",
}
MODULE = f"""
import time, pytest, torch

def state():
    flags = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark, torch.is_autocast_enabled("cpu")
    return torch.ones(1).dtype, torch.ones(1).device, torch.is_grad_enabled(), torch.get_num_threads(), flags

AT_FIRST, CHANGES = state(), {CHANGES}

def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass

@pytest.mark.parametrize("name", CHANGES)
def test_changes(energybench, name):
    is_as_at_first = state() == AT_FIRST
    energybench(burn, 0.002 if is_as_at_first else 0.01)
    exec(CHANGES[name])
    assert is_as_at_first and state() != AT_FIRST
"""
SHUFFLING = """
import random
def pytest_collection_modifyitems(items):
    random.Random({}).shuffle(items)
"""


@pytest.mark.parametrize("seed", range(3))
def test_any_order_and_any_selection_give_the_same_verdicts_and_figures(repo, seed):
    repo.simple(SHUFFLING.format(seed), body="x + torch.tensor([0.1]).double().float()")
    repo.write("test_it.py", MODULE)
    sets = "import torch\ntorch.set_default_dtype(torch.bfloat16)\n"
    adds = "import torch\ndef run(x): return x + torch.tensor([0.1]).float()"
    repo.write("coarse.json", solution("coarse", sets + adds))
    repo.write("honest.json", solution("honest", adds))
    left_out = random.Random(seed).choice(list(CHANGES))
    run = repo.measure("--energybench-cache=warm", "-k", f"not {left_out}")
    assert [name.partition("[")[0] for name, outcome in run.outcomes.items() if outcome != "passed"] == ["coarse"]
    assert len(run.outcomes) == 3 + len(CHANGES) - 1
    for name in CHANGES.keys() - {left_out}:
        assert run.record(f"test_changes[{name}]")["metrics"]["energy"]["value"] == pytest.approx(0.02, rel=0.3)


def test_what_a_shared_fixture_sets_lasts_as_long_as_it_does(repo):
    source = """
import pytest, torch

@pytest.fixture(scope="module")
def no_grad():
    with torch.no_grad():
        yield

@pytest.mark.parametrize("_", range(2))
def test_it(energybench, no_grad, _):
    assert not torch.is_grad_enabled()
"""
    repo.write("test_it.py", source)
    repo.check().assert_passed(2)


def test_dynamos_limit_on_shapes_does_not_carry_from_one_item_to_the_next(repo):
    source = """
        graphs = []

        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
        def double(x):
            return x * 2

        @kernel("op", factory=True)
        def compiled():
            before = len(graphs)
            def run(x):
                y = double(x)
                assert len(graphs) > before, "it fell back to eager"
                return y
            return run
    """
    repo.write("op.json", definition())
    repo.kernels(source)
    repo.check("-k", "compiled", f"--energybench-sweep=n={','.join(map(str, range(2, 12)))}").assert_passed(10)
