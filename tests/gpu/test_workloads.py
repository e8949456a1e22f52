"""What people bring, from end to end on CUDA: the demo's kernels, a Triton kernel and a model."""

import json
import os
import sys
import textwrap

import pytest
import torch
import yaml
from kernel_files import entry
from tiny_tokenizer import tiny_tokenizer

pytestmark = pytest.mark.gpu

TRITON = """
    import torch, triton, triton.language as tl

    @triton.jit
    def doubling(x, y, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, 2 * tl.load(x + at))

    def double(x, y):
        doubling[(x.numel() // 1024,)](x, y, BLOCK=1024)
"""


@pytest.fixture
def measure(pytester, findings, request):
    """measure(*flags) gives the records by test name, which also go into the findings."""

    def measure(*flags):
        saved = pytester.path / "run.out"
        result = pytester.runpytest_subprocess("--energybench", f"--benchmark-json={saved}", *flags)
        rows = json.loads(saved.read_text() or "{}").get("benchmarks", []) if saved.exists() else []
        records = {row["name"]: row["extra_info"]["energybench"] for row in rows}
        findings.setdefault("workloads", {})[request.node.name] = records
        assert result.ret == pytest.ExitCode.OK
        assert {record["meter"]["kind"] for record in records.values()} == {"nvml"}
        return records

    return measure


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """A Llama with random weights. Its heads are of the usual size, so that torch picks its usual attention kernels."""
    import transformers

    folder = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    settings = transformers.LlamaConfig(vocab_size=600, bos_token_id=0, eos_token_id=1, **sizes)
    transformers.LlamaForCausalLM(settings).bfloat16().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def test_a_model_runs_offline_on_its_own_code(pytester, measure, small_model, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    dataset = {"synthetic": {"n": 2, "input_len": 32, "output_len": 4}}
    config = {"model": small_model, "dataset": dataset, "batch_size": 2, "sweep": {"device_map": [None, "balanced"]}}
    pytester.makefile(".energy.yaml", llama=yaml.safe_dump(config))
    on_one, spread = measure("--energybench-max-time=3").values()
    assert len(on_one["meter"]["devices"]) == 1
    for record in (on_one, spread):
        assert record["counts"]["output_tokens"] == 8
        assert [record["details"][name] for name in ("attention", "hub_kernels", "compiled")] == ["sdpa", False, False]
        assert not any("--energybench-gpus" in text for text in record["warnings"])


def test_a_triton_kernel_is_checked_and_graphed(repo, measure, pytester):
    repo.write("doubling.py", textwrap.dedent(TRITON))
    once = "import torch, doubling; x = torch.ones(1024, device='cuda'); doubling.double(x, x); assert x[0] == 2"
    if (alone := pytester.run(sys.executable, "-c", once)).ret:
        pytest.skip(f"Triton does not run here, even without the plugin: {alone.errlines[-1:]}")
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    source = 'import doubling\nwith_triton = kernel("op")(lambda x, y: doubling.double(x, y))'
    repo.simple(source, entry(4 if interpreted else 4096), width=1024)
    (record,) = measure(
        "-k", "with_triton", "--energybench-max-time=3", *["--energybench-cache=warm"] * interpreted
    ).values()
    assert record["details"]["correctness"] == "checked"
    assert record["method"]["launch"] == ("loop" if interpreted else "graph")


def test_tritons_autotuner_has_finished_and_its_choice_is_stored(repo, measure):
    pytest.importorskip("triton")
    repo.tests("""
        import triton, triton.language as tl
        timings = []

        def timed(call, quantiles):
            call()
            timings.append(1 / (1 + len(timings)))
            return [timings[-1]] * len(quantiles)

        @triton.autotune([triton.Config({"BLOCK": size}) for size in (256, 1024)], key=[], do_bench=timed)
        @triton.jit
        def doubling(x, y, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(y + at, 2 * tl.load(x + at))

        def double(x):
            doubling[lambda chosen: (len(x) // chosen["BLOCK"],)](x, y := torch.empty_like(x))
            return y

        def test_it(energybench):
            energybench.kernel(double, (torch.randn(2048, device=energybench.device),), reference=lambda x: x + x)
            assert len(timings) == 2
    """)
    record = measure("--energybench-max-time=1", "--energybench-cache=warm")["test_it"]
    assert record["details"]["autotuned"]["doubling"].startswith("BLOCK: 1024")


def test_a_backward_pass_is_checked_and_graphed(repo, measure):
    repo.tests("""
        def test_it(energybench):
            x = torch.randn(2048, 1024, device=energybench.device, requires_grad=True)
            energybench.kernel(torch.nn.functional.silu, (x,), reference=lambda x: x * x.sigmoid(), mode="backward")
    """)
    assert measure("--energybench-max-time=2")["test_it"]["method"]["launch"] == "graph"


def test_the_demos_kernels_are_graphed(measure, pytestconfig):
    root = pytestconfig.rootpath
    records = measure(str(root / "datasets/kernels"), "-p", "no:cacheprovider", "-k", "M128 or batch_size128")
    assert [record["method"]["launch"] for record in records.values()] == ["graph"] * 6
