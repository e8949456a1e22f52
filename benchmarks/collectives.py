"""The error of a collective's energy: two ranks under torchrun, over gloo, each with a simulated GPU."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from simulated import environment

CARDS = ("a100", "h100", "h100-sxm")
MODULE = """
import os, pytest, rig, torch, torch.distributed as dist

dist.init_process_group("gloo")
gpu = rig.Gpu(rank := dist.get_rank())

@pytest.mark.parametrize("repeat", range(3))
@pytest.mark.parametrize("seconds", [0.005, 0.02, 0.1])
def test_all_reduce(energybench, seconds, repeat):
    def step():
        calls.append(gpu.launch(200 + 40 * rank, seconds))
        dist.all_reduce(torch.ones(1))

    calls, before_j = [], gpu.steady_joules()
    energybench.pedantic(step, sync=gpu.synchronize)
    dist.all_reduce(true_j := torch.tensor((gpu.steady_joules() - before_j) / len(calls), dtype=torch.float64))
    energybench.extra_info["true_j"] = float(true_j)
"""
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")

if __name__ == "__main__":
    errors, held = [], 0
    for card in CARDS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (folder / "test_collective.py").write_text(MODULE)
            command = [sys.executable, *TORCHRUN, "-m", "pytest", "--energybench", "--benchmark-json=run.json"]
            variables = environment(folder, card, count=2) | {"GLOO_SOCKET_IFNAME": "lo"}
            subprocess.run(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL, check=True)
            for row in json.loads((folder / "run.json").read_text())["benchmarks"]:
                energy, true_j = row["extra_info"]["energybench"]["metrics"]["energy"], row["extra_info"]["true_j"]
                errors.append(abs(energy["value"] / true_j - 1))
                held += energy["low"] <= true_j <= energy["high"]
    print(f"error: mean {statistics.mean(errors):.2%}, worst {max(errors):.2%}; interval held {held} of {len(errors)}")
