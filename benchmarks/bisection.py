"""How often `energybench bisect` names the commit that added 3%, among 64, on simulated cards that warm from cold."""

from __future__ import annotations

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from paired import ON_GPU, cases_for
from simulated import drawn, loads, powered_on, rig

COMMITS, STEP = 64, 0.03


def trial(seed: int) -> tuple[str, int, float]:
    """Which commit was named, after how many comparisons and seconds."""
    chance = random.Random(seed)
    card = chance.choice([*rig.load_cards(rig.HERE / "recorded.toml").values(), drawn.card(seed)])
    case, culprit = cases_for(card, loads.LOADS, ["power", "time"], seed, STEP)[0], chance.randint(1, COMMITS)
    with tempfile.TemporaryDirectory() as scratch:
        (tree := Path(scratch, "tree")).mkdir()

        def git(*arguments: str) -> str:
            command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
            return subprocess.check_output(command, cwd=tree, text=True).strip()

        git("init", "-q")
        (tree / "test_load.py").write_text(ON_GPU)
        for number in range(COMMITS + 1):
            (tree / "loads.txt").write_text(json.dumps([case.changed if number >= culprit else case.base]))
            git("add", "--all")
            git("commit", "-q", "--allow-empty", "-m", f"Commit {number}")
        command = [sys.executable, "-m", "pytest_energybench", "bisect", f"HEAD~{COMMITS}..", "--energybench-gpus=0"]
        env, began_s = powered_on(Path(scratch), [card], seed), time.monotonic()
        done = subprocess.run(command, cwd=tree, env=env, capture_output=True, text=True)
        named, right = re.search(r"First regressed commit: (\w+)", done.stdout), f"HEAD~{COMMITS - culprit}"
        outcome = "none" if not named else "right" if named[1] == git("rev-parse", right) else "wrong"
    if outcome != "right":
        print(f"seed {seed}, {card.name}, {case.load}: {outcome}\n{done.stdout}{done.stderr}", flush=True)
    return outcome, len(re.findall(r"^\w+ to \w+: ", done.stdout, re.MULTILINE)), time.monotonic() - began_s


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--at-once", type=int, default=4)
    options = parser.parse_args()
    with ThreadPoolExecutor(options.at_once) as pool:
        outcomes, comparisons, seconds = zip(*pool.map(trial, range(options.trials)), strict=True)
    print(", ".join(f"{outcomes.count(one)} {one}" for one in ("right", "wrong", "none")))
    print(f"at most {max(comparisons)} comparisons, in a median of {statistics.median(seconds):.0f} s")
