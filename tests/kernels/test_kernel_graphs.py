"""Launching in a CUDA graph. A recorder of torch's operators stands in for CUDA."""

import pytest
import torch

from pytest_energybench.system import device


class Recorder(torch.overrides.TorchFunctionMode):
    """As a graph does, it replays operators on the same memory, and none of the Python around them."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_function__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.steps.append((operator, args, kwargs or {}, result))
        return result


def recorded(call, calls, _):
    with Recorder() as recorder:
        results = [call() for _ in range(calls)]

    def replay():
        for operator, args, kwargs, result in recorder.steps:
            if isinstance(result, torch.Tensor) and operator is not torch.empty_like:
                result.copy_(operator(*args, **kwargs))
        return results[-1]

    return replay


@pytest.mark.parametrize("reference", ["def run(x): return x * 2", None])
def test_a_graph_must_hold_all_of_the_kernel(repo, monkeypatch, reference):
    monkeypatch.setattr(device, "capture_graph", recorded)
    monkeypatch.setattr(device, "cache_bytes", lambda _: 2**12)
    source = """
        whole = kernel("op")(lambda x: x + x)
        def outside_torch(x, y):
            y.numpy()[:] = x.numpy() * 2
            return y
        escapes = kernel("op")(lambda x: outside_torch(x, torch.empty_like(x)))
        escapes_to_a_destination = kernel("op")(lambda x, y: outside_torch(x, y) is None)
    """
    run = repo.simple(source, reference=reference).measure("--energybench-launch=graph")
    assert run.outcome("whole") == "passed"
    assert run.record("whole")["method"]["launch"] == "graph"
    assert run.record("whole")["sampling"]["calls"] % run.record("whole")["details"]["input_copies"] == 0
    for name in ("escapes", "escapes_to_a_destination"):
        run.assert_failed(name, "cannot be replayed in a CUDA graph", "unwritten")


@pytest.mark.parametrize("reference", ["def run(x): return x * 2", None])
def test_work_that_escapes_is_found_on_new_values_and_random_work_is_not_taken_for_it(repo, monkeypatch, reference):
    monkeypatch.setattr(device, "capture_graph", recorded)
    source = """
        @kernel("op", factory=True)
        def half_outside_torch(n, d):
            scratch = torch.empty(n, d)
            def run(x):
                scratch.numpy()[:] = x.numpy()
                return scratch + x
            return run
        noisy = kernel("op", rtol=0.1, atol=0.1)(lambda x: x * 2 + torch.rand_like(x) / 100)
    """
    run = repo.simple(source, reference=reference).measure("--energybench-launch=graph", "--energybench-cache=warm")
    run.assert_failed("half_outside_torch", "escaped the capture", "new input values")
    assert run.record("noisy")["method"]["launch"] == "graph"


def test_the_references_own_graph_is_checked_on_new_values(repo, monkeypatch):
    monkeypatch.setattr(device, "capture_graph", recorded)
    reference = (
        "import torch\nkept = torch.empty(4, 64)\ndef run(x):\n    kept.numpy()[:] = x.numpy()\n    return kept + x"
    )
    run = repo.simple(reference=reference).measure("--energybench-launch=graph", "--energybench-cache=warm")
    run.assert_failed("reference", "escaped the capture")
