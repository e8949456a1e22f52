import socket
import subprocess
import sys

import execnet.script.socketserver
import pytest

pytestmark = pytest.mark.rig

ON_ITS_OWN_CARD = """
import os, time, pynvml, pytest, rig

@pytest.mark.parametrize("number", {numbers})
def test_kernel(energybench, number):
    pynvml.nvmlInit()
    gpu = rig.Gpu(pynvml.nvmlDeviceGetIndex(pynvml.nvmlDeviceGetHandleByUUID(os.environ["CUDA_VISIBLE_DEVICES"])))
    began = time.time()
    energybench.pedantic(gpu.launch, (200 + 20 * number, 0.002), sync=gpu.synchronize)
    energybench.extra_info["span"] = [began, time.time()]
"""
FLAGS = ("--energybench", "--energybench-meter=nvml", "--energybench-max-time=0.6", "--benchmark-autosave")


def cards(records):
    return {name: record["meter"]["devices"][0]["uuid"] for name, record in records.items()}


@pytest.mark.thorough
def test_one_worker_on_each_gpu_and_a_gated_test_goes_to_its_baselines_card(pytester, gpus, saved):
    gpus("a100", "a100", leak_w_per_k=0)
    pytester.makepyfile(ON_ITS_OWN_CARD.format(numbers=[0, 1, 2, 3]))
    result = pytester.runpytest_subprocess(*FLAGS, "-n", "auto")
    result.assert_outcomes(passed=4, warnings=0)
    result.stdout.fnmatch_lines(["2 workers*", "Energy of 4 tests*"])
    result.stderr.no_fnmatch_line("*automatically disabled*")
    first = saved()
    assert len(set(cards(first).values())) == 2
    for number in range(4):
        energy = first[f"test_kernel[{number}]"]["metrics"]["energy"]["value"]
        assert energy == pytest.approx((200 + 20 * number) * 0.002, rel=0.05)

    pytester.makepyfile(ON_ITS_OWN_CARD.format(numbers=[1, 0, 3, 2]))
    gate = ("--benchmark-compare", "--energybench-compare-fail=energy:30%")
    pytester.runpytest_subprocess(*FLAGS, "-n", "auto", *gate).assert_outcomes(passed=4)
    assert cards(saved()) == cards(first)
    assert len(saved.runs()) == 2


def test_the_tests_of_one_group_stay_on_one_card(pytester, gpus, saved):
    gpus("a100", "a100")
    grouped = "[pytest.param(n, marks=pytest.mark.benchmark(group=str(n < 2))) for n in range(4)]"
    pytester.makepyfile(ON_ITS_OWN_CARD.format(numbers=grouped))
    pytester.runpytest_subprocess(*FLAGS, "-n", "auto").assert_outcomes(passed=4)
    first, second, third, fourth = (card for _, card in sorted(cards(saved()).items()))
    assert first == second != third == fourth


@pytest.mark.thorough
def test_workers_that_share_a_gpu_take_turns(pytester, gpus, saved):
    gpus("a100")
    pytester.makepyfile(ON_ITS_OWN_CARD.format(numbers=[0, 1]))
    result = pytester.runpytest_subprocess(*FLAGS, "-n2")
    result.assert_outcomes(passed=2)
    result.stderr.fnmatch_lines(["*waiting for GPU-*"])
    earlier, later = sorted(row["extra_info"]["span"] for row in saved.runs()[0]["benchmarks"])
    assert earlier[1] <= later[0]


def test_work_that_asks_a_worker_for_a_second_gpu_is_told_why_there_is_none(pytester, gpus):
    gpus("a100", "a100")
    pytester.makepyfile("def test_spans(energybench): raise RuntimeError('CUDA error: invalid device ordinal')")
    pytester.runpytest_subprocess("--energybench", "-n1").stdout.fnmatch_lines(["E *pinned to one GPU*without -n."])
    refused = pytester.runpytest("--energybench", "-n1", "--energybench-device=cuda:1")
    refused.stderr.fnmatch_lines(["*cuda:1 cannot be used with xdist*--energybench-gpus*"])


@pytest.mark.thorough
def test_a_worker_behind_a_socket_gateway_is_pinned_and_saved_here(pytester, gpus, saved, monkeypatch):
    gpus("h100")
    pytester.makepyfile(ON_ITS_OWN_CARD.format(numbers=[0]))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve = [sys.executable, "-u", execnet.script.socketserver.__file__, f"127.0.0.1:{port}"]
    with subprocess.Popen(serve, cwd=pytester.path, stdout=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stdout if "Entering Accept loop" in line)
            monkeypatch.delenv("LD_LIBRARY_PATH")  # the controller has no GPU
            remote = ("-d", "--tx", f"socket=127.0.0.1:{port}", "--rsyncdir", str(pytester.path))
            pytester.runpytest_subprocess(*FLAGS, *remote, timeout=90).assert_outcomes(passed=1)
        finally:
            server.kill()
    assert saved()["test_kernel[0]"]["meter"]["devices"][0]["name"] == "Simulated H100"
