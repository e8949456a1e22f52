"""Memory, graph capture and kernel launches on CUDA."""

import gc

import pytest
import torch
from kernel_files import entry

from pytest_energybench.system import device

pytestmark = pytest.mark.gpu

CUDA = "--energybench-device=cuda"


def test_the_device_reports_its_cache_and_its_memory():
    gpu = device.resolve("cuda")
    assert 2**19 <= device.cache_bytes(gpu) <= 2**29
    before = device.available_bytes(gpu)
    held = torch.empty(2**28, dtype=torch.uint8, device=gpu)
    assert before - device.available_bytes(gpu) == pytest.approx(held.nbytes, rel=0.25)
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**45, dtype=torch.uint8, device=gpu)
    assert device.is_out_of_memory(raised.value)


def test_a_replay_makes_every_captured_call():
    count = torch.zeros(1, device=device.resolve("cuda"))
    replay = device.capture_graph(lambda: count.add_(1), 7, count.device)
    count.zero_()
    assert replay().item() == 7


def test_repeated_captures_hold_no_more_memory():
    gc.collect()  # or an earlier test's tensors may be freed midway
    x, held = torch.ones(64, 64, device=device.resolve("cuda")), []
    for _ in range(4):
        device.capture_graph(lambda: x @ x, 2, x.device)()
        held.append(torch.cuda.memory_allocated())
    assert held[-1] == held[1]


@pytest.mark.parametrize("call", [lambda x: x.sum().item(), lambda x: (x + 1, torch.cuda.synchronize()), lambda x: x])
def test_cuda_works_on_after_a_failed_capture(call):
    x = torch.ones(8, device=device.resolve("cuda"))
    with pytest.raises(device.CaptureError):
        device.capture_graph(lambda: call(x), 2, x.device)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.randn(8, device=x.device).isfinite().all()
    device.free_memory()
    assert device.capture_graph(lambda: x + 1, 2, x.device)().sum().item() == 16


def test_kernels_are_graphed_where_they_can_be_and_side_streams_are_waited_for(repo):
    source = """
        plain = kernel("op")(lambda x: x + x)
        waits = kernel("op")(lambda x: x * (2 + 0 * x.sum().item()))
        @kernel("op", factory=True)
        def on_a_side_stream():
            side = torch.cuda.Stream()
            def run(x, y):
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    torch.cuda._sleep(20_000_000)
                    torch.mul(x, 2, out=y)
            return run
    """
    repo.simple(source, entry(4096), width=1024)
    run = repo.measure(CUDA, "--energybench-meter=auto", "--energybench-max-time=3")
    run.assert_passed(4)
    assert [run.record(name)["method"]["launch"] for name in run.ids] == ["graph", "graph", "loop", "loop"]
    assert run.record("on_a_side_stream")["metrics"]["time"]["value"] > 5e-3


def test_a_looped_microsecond_kernel_warns_of_an_idle_device(repo):
    source = 'import time\nslow_host = kernel("op")(lambda x: time.sleep(1e-4) or x + x)'
    options = ["--energybench-meter=auto", "--energybench-max-time=3", "--energybench-launch=loop", "-k", "slow_host"]
    assert any(
        "mostly idle" in text for text in repo.simple(source).measure(CUDA, *options).record("slow_host")["warnings"]
    )


def test_a_graph_ends_before_the_next_is_captured(monkeypatch):
    x, ended = torch.ones(64, 64, device=device.resolve("cuda")), []
    reset = torch.cuda.CUDAGraph.reset
    monkeypatch.setattr(torch.cuda.CUDAGraph, "reset", lambda graph: ended.append(id(graph)) or reset(graph))
    first = device.capture_graph(lambda: x @ x, 1, x.device)
    before = len(ended)
    second = device.capture_graph(lambda: (len(ended), x @ x), 1, x.device)
    del first
    ended_by_then, product = second()
    assert ended_by_then == before + 1
    assert product.unique().tolist() == [64]


@pytest.mark.parametrize("reference", ["def run(x): return x * 2", None], ids=["checked", "unchecked"])
def test_work_on_the_legacy_stream_is_looped_and_not_left_out(repo, reference):
    source = """
    import itertools, time

    @kernel("op")
    def on_the_legacy_stream(x, scratch=[]):
        scratch[:] = scratch or [torch.empty_like(x)]
        with torch.cuda.stream(torch.cuda.default_stream()):  # as a plain <<<grid, block>>> launch does
            torch.mul(x, 1, out=scratch[0])
        return scratch[0] + x

    @kernel("op")
    def with_no_effect_on_the_output(x, calls=itertools.count()):
        with torch.cuda.stream(torch.cuda.default_stream()):
            torch.cuda._sleep(100_000_000)
        if next(calls) % 4 == 0:
            time.sleep(0.08)  # the host stalls, and the GPU has finished by the time that it is asked
        return x + x
    """
    repo.simple(source, entry(1024), width=1024, reference=reference)
    run = repo.measure(CUDA, "--energybench-meter=auto", "--energybench-max-time=0.6", "-k", "not reference")
    for name, sign in [
        ("on_the_legacy_stream", "new input values"),
        ("with_no_effect_on_the_output", "busy for longer"),
    ]:
        assert run.record(name)["method"]["launch"] == "loop"
        assert any("escaped the capture" in note and sign in note for note in run.record(name)["notes"])
    assert run.record("with_no_effect_on_the_output")["metrics"]["time"]["value"] > 0.03


def test_a_float32_reference_is_exact_and_torchs_own_default_passes_too(repo):
    rounded = "(x * 2).half().float() if torch.backends.cudnn.allow_tf32 else x * 2"  # as a convolution is
    source = f"""
        exact = kernel("op")(lambda x: x + x)
        as_torch_runs_it = kernel("op")(lambda x: {rounded})
        coarser = kernel("op")(lambda x: (x * 2).bfloat16().float())
    """
    run = repo.simple(source, body=rounded).check(CUDA)
    assert list(run.outcomes.values()) == ["passed", "passed", "passed", "failed"]
    assert torch.backends.cudnn.allow_tf32
