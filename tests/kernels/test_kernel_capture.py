"""Recording real calls as a dataset."""

import json

import pytest
import torch
from kernel_files import definition, scalar, tensor
from safetensors.torch import load_file

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.kernels.capture import capture


def test_a_patched_function_gives_a_dataset_that_runs(repo):
    inputs = {"x": tensor("n", "d"), "weight": tensor("d"), "eps": scalar()}
    path = repo.write("op.json", definition("torch.rms_norm(x, [64], weight, eps)", inputs=inputs))
    model, original = torch.nn.RMSNorm(64, eps=0.25), torch.nn.functional.rms_norm
    batches = [torch.randn(n, 64) for n in (2, 5, 2)]
    recording = capture("torch.nn.functional.rms_norm", "data/norm.json", definition=path)
    with pytest.warns(UserWarning, match="'normalized_shape', which the Definition lacks"), recording:
        outputs = [model(batch) for batch in batches]
    assert torch.nn.functional.rms_norm is original
    assert torch.equal(outputs[0], model(batches[0]))
    entries = json.loads((repo.path / "data/norm.json").read_text())["entries"]
    assert [(entry["axes"], entry["inputs"]["eps"]["value"]) for entry in entries] == [
        ({"n": 2}, 0.25),
        ({"n": 5}, 0.25),
    ]
    assert torch.equal(load_file(f"data/{entries[1]['inputs']['x']['path']}")["tensor"], batches[1])
    assert len(list(repo.path.glob("data/norm.tensors/*"))) == 3, "the weight is stored once"
    repo.check().assert_passed(2)


def test_with_no_definition_the_axes_are_what_varies_and_inputs_are_saved_before_the_call(repo):
    def add(x, other, alpha=2):
        return x.add_(other, alpha=alpha)

    with pytest.warns(UserWarning, match="leaves out 1"), capture(add, "add.json", max_entries=2) as recording:  # noqa: PT031
        for n in (1, 3, 4):
            recording(torch.zeros(8, n).t(), other=torch.ones(n, 8))
    repo.kernels("""
        @kernel("add")
        def sees_the_inputs(x, other, alpha, x_dim0):
            assert (x.shape, x.sum(), other.mean(), alpha) == ((x_dim0, 8), 0, 1, 2)
    """)
    run = repo.check()
    run.assert_passed(2)
    assert run.ids[1].startswith("sees_the_inputs[x_dim0_3-")


def test_a_module_is_watched_and_what_was_seen_outlives_a_crash(repo):
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Softmax(-1))
    with pytest.raises(RuntimeError), capture(model[1], "softmax.json", workload="softmax"):  # noqa: PT012
        model(torch.ones(3, 4))
        model(torch.ones(3, 5))
    written = json.loads((repo.path / "softmax.json").read_text())
    assert (written["workload"], [list(entry["inputs"]) for entry in written["entries"]]) == ("softmax", [["input"]])
    assert not model[1]._forward_pre_hooks


def test_what_would_give_a_useless_dataset_or_lose_one_is_refused(repo):
    kept, path = repo.write("kept.json", "mine"), repo.write("op.json", definition())
    with pytest.raises(EnergybenchError, match="never overwritten"), capture(torch.relu, kept):
        pass
    with pytest.raises(EnergybenchError, match="never called"), capture(torch.relu, "new.json"):
        pass
    with (
        pytest.raises(EnergybenchError, match="has the shape"),
        capture(torch.relu, "new.json", definition=path) as relu,
    ):
        relu(torch.ones(2, 3, 64))
    assert (kept.read_text(), (repo.path / "new.json").exists()) == ("mine", False)


def test_a_watched_module_gives_the_parameters_that_the_definition_names(repo):
    inputs = {"x": tensor("n", "d"), "weight": tensor("d"), "eps": scalar()}
    reference = "import torch\ndef run(x, weight, eps): return torch.rms_norm(x, weight.shape, weight, eps)"
    path = repo.write("op.json", definition(inputs=inputs, reference=reference))
    norm = torch.nn.RMSNorm(64, eps=1e-5)
    with capture(norm, "recorded.json", definition=path):
        norm(torch.randn(3, 64))
    (recorded,) = json.loads((repo.path / "recorded.json").read_text())["entries"]
    assert (list(recorded["inputs"]), recorded["inputs"]["eps"]["value"]) == (["x", "weight", "eps"], 1e-5)
    repo.check().assert_passed(1)


def test_strides_and_plain_arguments_are_replayed_and_others_are_warned_of(repo):
    def act(x, mode="none", hook=None):
        return x

    with pytest.warns(UserWarning, match="lacks the argument 'hook'"), capture(act, "act.json") as recording:  # noqa: PT031
        recording(torch.randn(4, 8), "tanh", hook=print)
        recording(torch.randn(8, 4).t(), "none")
    source = """
        @kernel("act")
        def replayed(x, mode):
            assert (x.stride(), mode) in [((8, 1), "tanh"), ((1, 4), "none")]
            return x + 1
    """
    repo.kernels(source)
    repo.check().assert_passed(2)
