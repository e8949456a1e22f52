"""`@kernel` under pytest, and what is measured and stored."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kernel_files import ENVIRONMENT, RANDOM, dataset, entry, file
from safetensors.torch import save_file

from pytest_energybench import kernel
from pytest_energybench.system import device

CACHE_BYTES = 2**16
DOUBLE = 'double = kernel("op")(lambda x: x + x)'


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(device, "cache_bytes", lambda _: CACHE_BYTES)


def test_marks_parameters_and_fixtures_work_in_either_order(repo):
    repo.simple("""
        @pytest.fixture(params=["a", "b"])
        def flavour(request, n):
            return request.param * n
        @pytest.mark.parametrize("block", [64, 128])
        @kernel("o*")
        def above(x, block, d):
            assert block in (64, 128) and d == 64
            return x * 2
        @kernel("other", "op")
        @pytest.mark.parametrize("factor", [2, pytest.param(3, marks=pytest.mark.xfail(strict=True))])
        def below(x, factor=5):
            return x * factor
        @kernel("op")
        @torch.no_grad()
        def with_fixtures(flavour, tmp_path, **inputs):
            assert flavour in ("aaaa", "bbbb") and tmp_path.is_dir()
            return inputs["x"] * 2
        @pytest.mark.skip("as asked")
        @kernel("op")
        def skipped(x): ...
        @kernel("op_2")
        def of_another_workload(x): ...
        @kernel("op")
        def misspelt(xx): ...
        class Double(torch.nn.Module):
            def forward(self, x):
                return x * 2
        module = kernel("op")(Double())
    """)
    run = repo.check()
    assert {name[:-13]: outcome for name, outcome in run.outcomes.items()} == {
        **dict.fromkeys(["reference", "above[64", "above[128", "below[2", "module"], "passed"),
        **dict.fromkeys(["with_fixtures[a", "with_fixtures[b"], "passed"),
        **dict.fromkeys(["below[3", "skipped"], "skipped"),
        "misspelt": "error",
    }
    run.assert_failed("misspelt", "takes 'xx'", "Did you mean 'x'?", outcome="error")


def test_a_kernel_applies_to_its_own_folder_and_below(repo):
    repo.simple(DOUBLE)
    repo.kernels('local = kernel("op")(lambda x: x * 2)', folder="a")
    repo.write("a/deep/data.json", dataset(entry(1)))
    repo.write("b/data.json", dataset(entry(2)))
    names = {name[:-10] for name in repo.collect("-k", "not reference").ids}
    assert names == {"double[n1", "local[n1", "double[n2", "double[n4"}


def test_the_name_reference_is_reserved(repo):
    repo.simple('reference = kernel("op")(lambda x: x)', reference=None).check().assert_failed(
        "reference_", "reserved", outcome="error"
    )


@pytest.mark.parametrize("arguments", [{"atol": -1}, {"rtol": "1%"}, {"matched_ratio": 0}, {"check": True}])
def test_a_bad_declaration_is_refused_where_it_stands(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        kernel("op", **arguments)
    with pytest.raises(TypeError, match="needs the name of a workload"):
        kernel(lambda x: x)


def test_a_factory_runs_once_and_is_not_measured(repo):
    inputs = {"x": {"shape": ["n", "d"]}, "w": {"shape": ["d"]}}
    source = """
        import time
        @pytest.mark.parametrize("block", [64])
        @kernel("op", factory=True)
        def packed(w, block, runs=[]):
            runs.append(time.sleep(0.3))
            assert len(runs) == 1
            repacked = w.float()
            return lambda x: (x * repacked).half()
        @kernel("op", factory=True)
        def closes_over_all(x, w):
            repacked = w.clone()
            return lambda: x * repacked
        forgets = kernel("op", factory=True)(lambda x, w: x * w)
    """
    repo.simple(source, entry(x=RANDOM, w=RANDOM), body="x * w", dtype="float16", inputs=inputs)
    run = repo.measure("-k", "not reference")
    assert run.outcome("packed") == run.outcome("closes_over_all") == "passed"
    assert run.record("packed")["metrics"]["time"]["value"] < 0.1
    assert run.record("packed")["subject"]["implementation"] == "packed[64]"
    assert any("the factory holds w" in note for note in run.record("packed")["notes"])
    run.assert_failed("forgets", "must return the function to measure")


def test_the_record_says_what_ran_how_and_where_it_was_recorded(repo, capsys):
    run = repo.simple(DOUBLE).measure("--benchmark-group-by=param:n,param:workload")
    run.assert_passed(2)
    reference, double = run.record("reference"), run.record("double")
    name = run.ids[0][len("reference[") : -1]
    subject = {"kind": "kernel", "workload": "op", "entry": name, "axes": {"n": 4}}
    assert reference["subject"] == {**subject, "implementation": "reference"}
    assert double["subject"] == {**subject, "implementation": "double"}
    assert double["method"] == {"launch": "loop", "cache": "cold"}
    assert (double["details"]["environment"], double["details"]["correctness"]) == (ENVIRONMENT, "checked")
    assert "the dataset was recorded on NVIDIA_H100, and ran here on CPU." in double["notes"]
    assert run.rows[0]["params"].keys() == {"workload", "implementation", "entry", "n"}
    shown = capsys.readouterr().out
    assert "n=4 workload=op" in shown
    assert re.search(r"% (less|more) energy.*x speed", shown)


def test_the_fingerprint_follows_the_inputs_and_not_the_implementation(repo):
    def fingerprints(*entries):
        run = repo.simple(DOUBLE, *entries).measure()
        return [run.record(name)["fingerprint"] for name in run.ids]

    save_file({"x": torch.ones(4, 64)}, "x")
    first = fingerprints(entry(x=file("x")), entry(), entry(x={**RANDOM, "seed": 1}))
    assert first[:3] == first[3:]
    save_file({"x": torch.zeros(4, 64)}, "x")
    second = fingerprints(entry(x=file("x")), entry())
    assert second[1] == first[1]
    assert len({*first, *second}) == 4


def test_random_inputs_are_seeded(repo):
    repo.simple("""
        import pathlib
        @kernel("op", factory=True)
        def logs(x):
            with open("seen", "a") as seen:
                print(x.tolist(), file=seen)
            return lambda x: x * 2
    """)
    for seed in (1, 2):
        torch.manual_seed(seed)
        repo.check().assert_passed(2)
    first, second = (repo.path / "seen").read_text().splitlines()
    assert first == second
    assert 0.8 < torch.tensor(json.loads(first)).std() < 1.2


@pytest.mark.parametrize(("cache", "copies"), [("cold", 8), ("warm", 1)])
def test_cold_inputs_are_rotated_past_the_cache(repo, cache, copies):
    source = """
        addresses = []
        @kernel("op")
        def logs(x):
            addresses.append(x.data_ptr())
            return x * 2
        def pytest_sessionfinish():
            with open("seen", "w") as seen:
                print(addresses, file=seen)
    """
    run = repo.simple(source, entry(64)).measure("-k", "logs", f"--energybench-cache={cache}")
    measured = json.loads((repo.path / "seen").read_text())[3:35]
    assert len(set(measured)) == copies == run.record("logs")["details"]["input_copies"]
    assert measured[copies:] == measured[:-copies]
    assert run.record("logs")["method"]["cache"] == cache


def test_a_gate_does_not_compare_across_methods(repo):
    repo.simple().measure("--benchmark-save=cold")
    run = repo.measure("--energybench-cache=warm", "--benchmark-compare", "--energybench-compare-fail=energy:900%")
    run.assert_failed("reference", "cold", "warm")


def test_a_pinned_graph_is_an_error_on_the_cpu(repo):
    repo.simple().measure("--energybench-launch=graph").assert_failed("reference", "graphs need CUDA", "launch=loop")


def test_inputs_that_would_drift_to_zeros_or_infinities_are_put_back(repo):
    source = """
        def scaled(factor, **more):
            return kernel("op", mutates="x", **more)(lambda x: x.mul_(factor).div(factor))
        decays, explodes, steady, restored = scaled(2**-10), scaled(2**20), scaled(-1), scaled(2**20, restore=True)
    """
    run = repo.simple(source, body="x.clone()").measure("--energybench-cache=warm")
    run.assert_passed(5)
    records = [run.record(name) for name in run.ids[1:]]
    assert ["would decay to zeros or overflow" in str(one["notes"]) for one in records] == [True, True, False, False]
    assert "drifted" not in str([one["warnings"] for one in records])


def test_an_entry_too_large_for_memory_is_skipped_and_an_absurd_one_refused(repo):
    run = repo.simple("", entry(10**11), entry(2**62), entry(1)).check()
    assert list(run.outcomes.values()) == ["skipped", "error", "passed"]
    assert "would not fit in memory" in run.text(run.ids[0])
    assert "limit of 1 PiB" in run.text(run.ids[1])


@pytest.mark.parametrize("mode", ["check", "measure"])
def test_memory_is_freed_between_items_and_running_out_fails_one_alone(repo, mode):
    source = """
        import weakref
        held = weakref.WeakValueDictionary()
        def hold(tensor):
            held[id(tensor)] = tensor
            return tensor
        @pytest.fixture(autouse=True)
        def nothing_is_left():
            assert not held
        @kernel("op")
        def greedy(x):
            scratch = hold(hold(x).clone())
            return torch.empty(2**60, dtype=torch.uint8)
        wrong = kernel("op")(lambda x: hold(hold(x) * 3))
        @kernel("op")
        def raises(x):
            return hold(x)[99]
        right = kernel("op")(lambda x: hold(hold(x) * 2))
        last = kernel("op")(lambda x: x * 2)
    """
    run = getattr(repo.simple(source), mode)("-k", "not reference")
    assert list(run.outcomes.values()) == ["failed", "failed", "failed", "passed", "passed"]
    run.assert_failed("greedy", "ran out of memory")
    run.assert_failed("raises", "return hold(x)[99]", "IndexError")


def test_declaring_a_kernel_imports_nothing_heavy(pytester):
    script = (
        "import sys; from pytest_energybench import kernel; print({'torch', 'numpy', 'pydantic'} & set(sys.modules))"
    )
    assert pytester.run(sys.executable, "-c", script).outlines == ["set()"]


@pytest.mark.rig
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="the rig needs Linux and a C compiler")
def test_a_kernel_is_metered_on_a_simulated_gpu_and_an_idle_one_is_noticed(repo, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(folder := Path(__file__).parents[1] / "rig")
    import rig

    environment = rig.start(tmp_path, [rig.load_cards()["h100"]]) | {"PYTHONPATH": str(folder)}
    repo.simple("""
        import rig, time
        def launching(busy_s, host_s):
            gpu = rig.Gpu(0)
            return kernel("op")(lambda x: (gpu.launch(400, busy_s), gpu.synchronize(), time.sleep(host_s), x * 2)[-1])
        busy, starved = launching(0.02, 0), launching(0.001, 0.019)
    """)
    options = ["--energybench-meter=nvml", "--energybench-gpus=0", "--energybench-max-time=2", "-k", "not reference"]
    command = [sys.executable, "-m", "pytest", "--energybench", "--energybench-device=cpu", "--benchmark-json=.saved"]
    subprocess.run([*command, *options], env=environment, check=True)
    rows = json.loads((repo.path / ".saved").read_text())["benchmarks"]
    busy, starved = (row["extra_info"]["energybench"] for row in rows)
    assert busy["meter"]["kind"] == "nvml"
    assert busy["metrics"]["energy"]["value"] == pytest.approx(400 * 0.02, rel=0.25)
    assert [any("mostly idle" in text for text in one["warnings"]) for one in (busy, starved)] == [False, True]
