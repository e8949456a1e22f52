import subprocess
import sys

import pytest

SCRIPT = """
import torch
from pytest_energybench.system import device

def switches():
    backends = torch.backends
    return [one.fp32_precision for one in (backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul)]

for setting in {settings}:
    exec(setting)
    before = switches()
    with device.exact_float32():
        assert not {{"tf32", "bf16"}} & set(switches()), setting
    assert switches() == before, setting
"""
SETTINGS = [
    "pass",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    "torch.backends.fp32_precision = 'tf32'",
]


def test_tf32_is_switched_off_and_put_back_however_it_was_set():
    pytest.importorskip("torch", minversion="2.9")
    assert subprocess.run([sys.executable, "-c", SCRIPT.format(settings=SETTINGS)]).returncode == 0


def test_the_references_answer_is_computed_without_tf32(repo):
    body = "(x * 2).half().float() if torch.backends.cudnn.allow_tf32 else x * 2"
    repo.simple('exact = kernel("op")(lambda x: x + x)', body=body).check().assert_passed(2)


def test_switches_that_torchs_test_utilities_have_frozen_are_set_and_put_back(repo, monkeypatch):
    import torch

    monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", False)
    source = """
        def test_it(energybench):
            def reference(x):
                assert torch.backends.cudnn.conv.fp32_precision != "tf32"
                return x + x
            energybench.kernel(lambda x: x * 2, (torch.randn(64),), reference=reference)
            assert torch.backends.cudnn.allow_tf32 and torch.backends.flags_frozen()
    """
    repo.tests(source).check().assert_passed(1)
