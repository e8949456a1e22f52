"""What only simulated CUDA can show: figures against the known truth, and several cards on any host."""

import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
import validate
from kernel_files import RANDOM, entry, tensor

pytestmark = [
    pytest.mark.simulated_cuda,
    pytest.mark.skipif(not torch.version.cuda, reason="needs torch's CUDA build: run `python dev.py cuda`"),
]

# With no heat and no steps in power, a kernel costs just what rig/cuda/cuda_kernels.py charges for it.
EXACT = {"leak_w_per_k": 0, "load_leak_w_per_k": 0, "step_share": 0}


def price_j(flop, moved_bytes):
    return 140 * max(2e-6, flop / 600e12, moved_bytes / 3e12) + 0.7e-12 * flop + 100e-12 * moved_bytes


@pytest.fixture
def measure(pytester):
    def measure(*flags):
        result = pytester.runpytest_subprocess("--energybench", "--benchmark-json=run.out", *flags)
        assert result.ret == pytest.ExitCode.OK
        rows = json.loads((pytester.path / "run.out").read_text())["benchmarks"]
        return {row["name"].partition("[")[0]: row["extra_info"]["energybench"] for row in rows}

    return measure


def test_a_collected_kernels_energy_is_the_truth_within_one_per_cent(gpus, repo, measure):
    gpus("h100-sxm", cuda=True, **EXACT)
    source = """
        whole = kernel("op")(lambda x, w: x @ w)
        @kernel("op")
        def in_halves(x, w, y):
            for rows in (slice(0, 512), slice(512, None)):
                torch.mm(x[rows], w, out=y[rows])
    """
    inputs = {"x": tensor("n", "d"), "w": tensor("d", "d")}
    repo.simple(source, entry(1024, x=RANDOM, w=RANDOM), body="x @ w", width=512, inputs=inputs)
    records = measure("--energybench-precision=0.4%")

    def product_j(rows):
        return price_j(2 * rows * 512 * 512, 4 * (2 * rows * 512 + 512 * 512))

    truths_j = {"reference": product_j(1024), "whole": product_j(1024), "in_halves": 2 * product_j(512)}
    assert {name: one["metrics"]["energy"]["value"] for name, one in records.items()} == pytest.approx(
        truths_j, rel=0.01
    )
    assert [one["method"] for one in records.values()] == [{"launch": "graph", "cache": "cold"}] * 3


def test_a_python_kernels_passes_are_graphed_and_cost_what_their_products_do(gpus, repo, measure):
    gpus("h100-sxm", cuda=True, **EXACT)
    repo.tests("""
        def measure(energybench, mode):
            x, layer = torch.randn(512, 512, device=energybench.device), torch.nn.Linear(512, 512, bias=False).cuda()
            earlier = layer(x)  # its graph is on the default stream
            energybench.kernel(layer, (x.requires_grad_(),), reference=lambda x: x @ layer.weight.T, mode=mode)
            earlier.sum().backward()
            assert layer.weight.grad is not None
        def test_backward(energybench): measure(energybench, "backward")
        def test_full(energybench): measure(energybench, "full")
    """)
    records = measure("--energybench-precision=0.4%", "-Werror:The AccumulateGrad")
    for mode, products in (("backward", 2), ("full", 3)):
        record = records[f"test_{mode}"]
        assert record["method"] == {"launch": "graph", "cache": "cold", "mode": mode}
        truth_j = products * price_j(2 * 512**3, 4 * 3 * 512**2)
        assert record["metrics"]["energy"]["value"] == pytest.approx(truth_j, rel=0.015)


def test_xdist_measures_entries_on_two_cards_at_once_and_keeps_each_on_one(gpus, repo, measure, pytester):
    gpus("a100-pcie", "a100-pcie", cuda=True, **EXACT)
    repo.simple('added = kernel("op")(lambda x: x + x)', entry(256), entry(257), width=1024, body="x + x")
    measure("-n", "auto")
    records = [
        row["extra_info"]["energybench"] for row in json.loads((pytester.path / "run.out").read_text())["benchmarks"]
    ]
    places = {(one["subject"]["entry"], one["meter"]["devices"][0]["uuid"]) for one in records}
    assert len(places) == len(set(dict(places).values())) == 2
    for record in records:
        assert record["metrics"]["energy"]["value"] == pytest.approx(price_j(0, 3 * 2**20), rel=0.05)


def test_a_validation_that_is_cut_short_leaves_what_it_found(gpus, tmp_path, monkeypatch):
    gpus("h100-sxm", cuda=True)
    monkeypatch.setenv(validate.DURATION_VARIABLE, "0.1")
    output = tmp_path / "found.json"
    with subprocess.Popen([sys.executable, validate.__file__, "--output", output, "-k", "raw_readings"]) as validation:
        while validation.poll() is None and not (output.exists() and "raw_readings" in output.read_text()):
            time.sleep(0.2)
        validation.send_signal(signal.SIGTERM)
    found = json.loads(output.read_text())
    assert (validation.returncode, found["complete"], found["host"]["torch"]) == (
        1,
        False,
        torch.__version__.partition("+")[0],
    )
    assert set(found["raw_readings"]["steady"]["readings"]["updates"]) == {"ring", "counter", "instant", "usage"}
    assert "test_every_source_is_recorded" in found["log"]


def test_a_kernel_takes_turns_with_its_base_on_one_card(gpus, repo, measure):
    gpus("h100-sxm", cuda=True, **EXACT)
    inputs = {"x": tensor("n", "d"), "w": tensor("d", "d")}

    def write(source):
        repo.simple(source, entry(1024, x=RANDOM, w=RANDOM), body="x @ w", width=512, inputs=inputs)

    write('mine = kernel("op")(lambda x, w: x @ w)')
    shutil.copytree(repo.path, base := repo.path.with_name(f"{repo.path.name}-base"))
    write('mine = kernel("op")(lambda x, w: [x @ w, x @ w][1])')
    verdict = measure("-k", "mine", f"--energybench-against={base}")["mine"]["verdict"]
    assert verdict["pairing"]["turns"] == "blocks"
    assert verdict["changes"]["energy"]["share"] == pytest.approx(1, abs=0.06)


def test_each_operators_energy_is_the_truth(gpus, pytester, measure):
    gpus("h100-sxm", cuda=True, **EXACT)
    source = """
        import torch
        def test_it(energybench):
            x, w = torch.randn(256, 1024, device="cuda"), torch.randn(1024, 2048, device="cuda")
            energybench(lambda: [(x @ w).relu_().nonzero(), x @ w])
    """
    pytester.makepyfile(source)
    record = measure("--energybench-operators", "--energybench-max-time=1")["test_it"]
    output_bytes = 4 * 256 * 2048
    product_j = price_j(2 * 256 * 1024 * 2048, 4 * (256 * 1024 + 1024 * 2048) + output_bytes)
    found_j = {one["name"]: one["energy"]["value"] for one in record["operators"]}
    assert found_j == pytest.approx({"aten.mm": 2 * product_j, "aten.relu_": price_j(0, 2 * output_bytes)}, rel=0.015)
    assert list(record["left_over"]["not_replayed"]) == ["aten.nonzero"]
    assert record["left_over"]["waiting"]["value"] > 0.9 * record["left_over"]["energy"]["value"]


def test_offsets_stay_one_object_so_that_their_plan_is_made_once(gpus, repo, measure):
    gpus("h100-sxm", cuda=True, **EXACT)
    source = """
        def test_it(energybench):
            plans, x = {}, torch.randn(256 * 256 + 1, device="cuda")[1:].view(256, 256)
            def scaled(given, offsets):
                assert given.data_ptr() % 512 == 4
                if id(offsets) not in plans:
                    plans[id(offsets)] = torch.tensor(offsets.tolist()[1], device="cuda")
                return given * plans[id(offsets)]
            args = x, torch.tensor([0, 100, 256], device="cuda")
            energybench.kernel(scaled, args, reference=lambda x, offsets: x * offsets[1])
            assert len(plans) == 1
    """
    repo.tests(source)
    assert measure()["test_it"]["method"] == {"launch": "graph", "cache": "cold"}


@pytest.mark.parametrize(
    "mask", ["", 'os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]'], ids=["all", "own"]
)
def test_the_ranks_cards_are_found_from_their_tensors(gpus, repo, pytester, monkeypatch, saved, mask):
    gpus("h100-sxm", "h100-sxm", "h100-sxm", cuda=True, **EXACT)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    repo.write("rank.py", f"import os, sys\n{mask}\nos.execv(sys.executable, [sys.executable, '-m', *sys.argv[1:]])")
    source = """
        import os, torch.distributed as dist
        def test_it(energybench):
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            dist.init_process_group("gloo")
            x = torch.empty(16384, 16384, device="cuda")
            energybench(lambda: (torch.mm(x, x), dist.all_reduce(torch.ones(1))))
    """
    repo.tests(source)
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    assert (
        pytester.run(sys.executable, *torchrun, "rank.py", "pytest", "--energybench", "--benchmark-autosave").ret == 0
    )
    record = saved()["test_it"]
    assert len(record["meter"]["devices"]) == 2
    assert record["metrics"]["energy"]["value"] == pytest.approx(2 * price_j(2 * 16384**3, 12 * 16384**2), rel=0.02)
