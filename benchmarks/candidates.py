"""`compare_energy` on 108 kernels of a simulated card, of which the cheapest are close. It fails if a target is missed.

The true energy is that on the card as warm as the search leaves it, as leakage favours the shorter kernel.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from simulated import environment, rig

from pytest_energybench import compare_energy

CANDIDATES = 108
CARDS = ("h100-sxm", "a100-pcie", "h100", "a100", "v100", "rtx4090")


def search(card, seed):
    """Runs in a process that finds the card."""
    chance, gpu, limit_w = random.Random(seed), rig.Gpu(0), rig.all_cards()[card].limit_w
    kernels = {}
    for number in range(CANDIDATES):
        share = chance.uniform(0.55, 0.8)
        # One in ten is within 5% of the cheapest there can be, so that a wrong choice is easy to make.
        kernels[f"tile{number}"] = (share * limit_w, 400e-6 / share * chance.uniform(1, 1.5))
    began_s = time.monotonic()
    launches = {name: partial(gpu.launch, *kernel) for name, kernel in kernels.items()}
    best = compare_energy(launches, sync=gpu.synchronize, gpus="0").best
    seconds = time.monotonic() - began_s
    before_j, watts = gpu.steady_joules(), 0.7 * limit_w
    for _ in range(500):
        gpu.launch(watts, 1e-3)
    gpu.synchronize()
    leak_w = (gpu.steady_joules() - before_j) / 0.5 - watts
    joules = {name: (watts + leak_w) * call_s for name, (watts, call_s) in kernels.items()}
    print(json.dumps({"excess": joules[best] / min(joules.values()) - 1, "seconds": seconds}))


def trial(seed):
    card = CARDS[seed % len(CARDS)]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--search", card, "--first-seed", str(seed)]
        done = subprocess.run(command, env=environment(Path(folder), card, seed=seed), capture_output=True, text=True)
    found = json.loads(done.stdout) if done.returncode == 0 else {"excess": float("inf"), "seconds": float("inf")}
    print(f"{card}: {found['excess']:.2%} over the best, in {found['seconds']:.0f} s", flush=True)
    print(done.stderr * bool(done.returncode), end="")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--search", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.search:
        return search(flags.search, flags.first_seed)
    with ThreadPoolExecutor(flags.jobs) as pool:
        found = list(pool.map(trial, range(flags.first_seed, flags.first_seed + flags.trials)))
    near, longest_s = sum(one["excess"] <= 0.01 for one in found), max(one["seconds"] for one in found)
    print(f"within 1% of the best: {near}/{len(found)}; the longest took {longest_s:.0f} s")
    return near < 0.95 * len(found) or longest_s > 60


if __name__ == "__main__":
    sys.exit(main())
