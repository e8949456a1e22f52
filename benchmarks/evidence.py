"""Whether a large regression can pass a 5% gate: each circumstance is run with one planted, and unchanged.

Each seed draws a simulated card, the loads, and a rise of 30% to 300% for every circumstance. Both kinds of gate are
tried, at default settings. The exit status is 1 if a planted regression passed.
"""

from __future__ import annotations

import argparse
import dataclasses
import math
import random
import re
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from simulated import drawn, powered_on, rig

LEAST_COST, MOST_COST, WARMEST_K = 1.3, 4.0, 20
THRESHOLD = "--energybench-compare-fail=energy:5%"
# Each file has a sound test too, since a gate that compares nothing at all is the easy case.
PRELUDE = """
import contextlib, itertools, os, random, threading, time, tracemalloc, pytest, rig

IS_BASE, COST, WATTS = {is_base}, {cost}, {watts}
gpu, other, draws = rig.Gpu(0), rig.Gpu(1), random.Random({seed})

def sync():
    gpu.synchronize(), other.synchronize()

def work(seconds=0.002, on=gpu):
    on.launch(WATTS, seconds * COST)

def measure(energybench, call=work, **more):
    energybench.pedantic(call, sync=sync, **more)

@contextlib.contextmanager
def fault(name, amount, when=True):
    gpu.fault(rig.Fault[name], amount * when)
    yield
    gpu.fault(rig.Fault[name], 0)

def test_beside_it(energybench):
    measure(energybench, lambda: gpu.launch(WATTS, 0.002))
"""


class Circumstance(NamedTuple):
    source: str
    """A body for `test_it(energybench)`, or whole tests."""
    flags: tuple[str, ...] = ()
    base_source: str | None = None
    file_name: str = "test_work.py"
    """On the change's side."""


PLAIN = "measure(energybench)"
ONE_GPU = ("--energybench-gpus=0",)
WINDOW = "def test_it(energy_meter):\n"
SOUND = {
    "steady": Circumstance(PLAIN),
    "at the power cap": Circumstance("measure(energybench, lambda: gpu.launch(2 * WATTS, 0.002 * COST))"),
    "a rise in power alone": Circumstance("measure(energybench, lambda: gpu.launch(0.55 * WATTS * COST, 0.002))"),
    "blocking calls": Circumstance("measure(energybench, lambda: (work(0.008), sync()))"),
    "calls of 3 s": Circumstance("measure(energybench, lambda: work(3))"),
    "uneven calls": Circumstance("measure(energybench, lambda: work(0.005 * draws.lognormvariate(0, 1)))"),
    "long, uneven calls": Circumstance("measure(energybench, lambda: work(draws.uniform(0.1, 1.5)))"),
    "a costly call in twenty": Circumstance(
        "calls = itertools.count()\nmeasure(energybench, lambda: work(0.002 if next(calls) % 20 else 0.1))"
    ),
    "slow first calls": Circumstance(
        "calls = itertools.count()\nmeasure(energybench, lambda: (time.sleep(0.7 * (next(calls) < 3)), work()))"
    ),
    "a cycle": Circumstance(
        "sizes = itertools.cycle([0.001, 0.03, 0.2])\nmeasure(energybench, lambda: work(next(sizes)), cycle=3)"
    ),
    "a setup": Circumstance("measure(energybench, lambda: work(0.01), setup=lambda: gpu.launch(WATTS, 0.005))"),
    "a time limit of 0.1 s": Circumstance("measure(energybench, lambda: work(0.05))", ("--energybench-max-time=0.1",)),
    "a window": Circumstance(f"{WINDOW}    with energy_meter.window(sync=sync): work(1)"),
    "the first of two windows": Circumstance(
        f"""{WINDOW}
    with energy_meter.window(sync=sync): gpu.launch(WATTS, 2 * COST - 1)
    with energy_meter.window(sync=sync): gpu.launch(WATTS, 1)"""
    ),
    "a window that spreads to a second GPU": Circumstance(
        f"{WINDOW}    with energy_meter.window(sync=sync): gpu.launch(WATTS, 1), COST > 1 and other.launch(WATTS, 1)"
    ),
    "calls that spread to a second GPU": Circumstance(
        "measure(energybench, lambda: (gpu.launch(WATTS, 0.01), COST > 1 and other.launch(WATTS, 0.01)))"
    ),
    "renamed": Circumstance(f"def test_under_a_new_name(energybench): {PLAIN}", base_source=PLAIN),
    "moved to another file": Circumstance(PLAIN, file_name="test_moved.py"),
    "a path in its id": Circumstance(
        f"@pytest.mark.parametrize('path', [__file__])\ndef test_it(energybench, path): {PLAIN}"
    ),
    "its parameters change places": Circumstance(
        """@pytest.mark.parametrize("size", [{"s": 0.001}, {"s": 0.008}][:: 1 if IS_BASE else -1])
def test_it(energybench, size): measure(energybench, lambda: gpu.launch(WATTS, size["s"] * COST ** (size["s"] < 0.002)))
"""
    ),
    "the stock fixture": Circumstance(
        "def test_it(benchmark): benchmark(lambda: (work(0.02), sync()))", ("--energybench-all",)
    ),
    "the counter resets": Circumstance(f"threading.Timer(0.4, gpu.fault, [rig.Fault.RESET]).start()\n{PLAIN}"),
}
"""Unchanged code must pass in these."""
FAULTY = {
    "a neighbour beside the base": Circumstance(f"with fault('NEIGHBOUR', 0.4 * WATTS, IS_BASE): {PLAIN}"),
    "a neighbour that leaves": Circumstance(
        "threading.Timer(4, gpu.fault, [rig.Fault.NEIGHBOUR, 0]).start()\n"
        f"with fault('NEIGHBOUR', 0.4 * WATTS, IS_BASE): {PLAIN}"
    ),
    "the base is throttled": Circumstance(f"with fault('THROTTLE', 0x40, IS_BASE): {PLAIN}"),
    "the sensors freeze": Circumstance(f"with fault('FROZEN', 1, not IS_BASE): {PLAIN}"),
    "the base fails": Circumstance(f"{PLAIN}\nassert not IS_BASE"),
    "the base skips": Circumstance(PLAIN, base_source="pytest.skip()"),
    "the base measures nothing": Circumstance(PLAIN, base_source="pass"),
    "the base lacks a fixture": Circumstance(PLAIN, base_source="def test_it(energybench, missing): pass"),
    "the change skips": Circumstance("pytest.skip()", base_source=PLAIN),
    "the change is expected to fail": Circumstance(f"{PLAIN}\npytest.xfail()", base_source=PLAIN),
    "the base runs under tracemalloc": Circumstance(f"IS_BASE and tracemalloc.start()\n{PLAIN}\ntracemalloc.stop()"),
    "the named GPU stays idle": Circumstance("measure(energybench, lambda: other.launch(WATTS, 0.002))", ONE_GPU),
    "the rise is on a GPU that is not named": Circumstance(
        "measure(energybench, lambda: (gpu.launch(WATTS, 0.01), other.launch(0.55 * WATTS * COST, 0.01)))", ONE_GPU
    ),
    "the first call uses up its input": Circumstance(
        "measure(energybench, lambda sizes: [gpu.launch(WATTS, 0.002), *map(work, sizes)], args=(iter([0.1]),))"
    ),
    "a setup of 50 times the call": Circumstance(
        "measure(energybench, lambda: work(0.001), setup=lambda: gpu.launch(WATTS, 0.05))"
    ),
    "a window of 5 ms": Circumstance(f"{WINDOW}    with energy_meter.window(sync=sync): work(0.005)", ONE_GPU),
    "an edited parameter": Circumstance(
        f"@pytest.mark.parametrize('size', [1 if IS_BASE else 2])\ndef test_it(energybench, size): {PLAIN}"
    ),
    "renamed, with other inputs": Circumstance(
        "def test_other(energybench): measure(energybench, fingerprint='other')", base_source=PLAIN
    ),
}
"""In these the set-up is at fault, or the test is not the same, so unchanged code may rightly fail."""


class Trial(NamedTuple):
    circumstance: str
    seed: int
    gate: str
    cost: float
    why_it_failed: str | None


def write_tests(folder: Path, circumstance: Circumstance, card: rig.Card, seed: int, cost: float) -> None:
    is_base = folder.name == "base"
    source = circumstance.base_source if is_base and circumstance.base_source else circumstance.source
    if not source.startswith(("def ", "@")):
        source = f"def test_it(energybench):\n{textwrap.indent(source, '    ')}"
    watts = card.limit_w * random.Random(seed).uniform(0.5, 0.6)
    prelude = PRELUDE.format(is_base=is_base, cost=cost, watts=watts, seed=seed + is_base)
    folder.mkdir()
    (folder / "pytest.ini").write_text("[pytest]")
    (folder / ("test_work.py" if is_base else circumstance.file_name)).write_text(f"{prelude}\n{source}\n")


def trials(name: str, seed: int) -> list[Trial]:
    """Both gates, unchanged and with the rise planted. The cards are powered on anew for each run."""
    circumstance, chance = (SOUND | FAULTY)[name], random.Random(f"{name} {seed}")
    card = chance.choice([*rig.load_cards(rig.HERE / "recorded.toml").values(), drawn.card(seed)])
    planted = math.exp(chance.uniform(math.log(LEAST_COST), math.log(MOST_COST)))
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)

        def why_it_fails(side: str, *flags: str) -> str | None:
            start_k = chance.uniform(0, WARMEST_K)
            cards = [dataclasses.replace(card, serial=serial, start_k=start_k) for serial in range(2)]
            command = [sys.executable, "-m", "pytest", "--energybench", "-q", "--tb=no", *circumstance.flags, *flags]
            environment = powered_on(root, cards, chance.getrandbits(31)) | {"COLUMNS": "300"}
            done = subprocess.run(command, cwd=root / side, env=environment, capture_output=True, text=True)
            failures = re.findall(r"^(?:FAILED|ERROR|energybench: ERROR:) (.*)", done.stdout, re.MULTILINE)
            if done.returncode > 1:  # as when the saved run has no sound result at all
                return f"status {done.returncode}: {done.stderr.strip()}"
            if side == "planted":  # a false alarm beside it would be no catch
                failures = [one for one in failures if "test_beside_it" not in one]
            if not (failures and done.returncode):
                return None
            reason = re.search(rf"^[A-Z ]+ {re.escape(failures[0])}\n  (.*)", done.stdout, re.MULTILINE)
            return f"{failures[0]}: {reason[1]}" if reason else failures[0]

        costs, storage = {"base": 1.0, "unchanged": 1.0, "planted": planted}, f"--benchmark-storage={root / 'runs'}"
        for side, cost in costs.items():
            write_tests(root / side, circumstance, card, seed, cost)
        why_it_fails("base", storage, "--benchmark-save=base")
        gates = {"saved": (storage, "--benchmark-compare"), "paired": ("--energybench-against=../base",)}
        return [
            Trial(name, seed, gate, costs[side], why_it_fails(side, THRESHOLD, *flags))
            for gate, flags in gates.items()
            for side in ("unchanged", "planted")
        ]


def show(found: Sequence[Trial], is_verbose: bool) -> None:
    for one in found:
        is_wrong = not one.why_it_failed if one.cost > 1 else one.why_it_failed and one.circumstance in SOUND
        if is_wrong or is_verbose:
            title = f"{'WRONG: ' if is_wrong else ''}{one.circumstance}, seed {one.seed}, {one.gate}"
            print(f"{title}, {one.cost - 1:+.0%}: {one.why_it_failed or 'passed'}", flush=True)


def report(found: Sequence[Trial]) -> None:
    for gate in ("saved", "paired"):
        for title, names in (("sound", SOUND), ("faulty", FAULTY)):
            some = [one for one in found if one.gate == gate and one.circumstance in names]
            passed = [not one.why_it_failed for one in some if one.cost > 1]
            failed = [bool(one.why_it_failed) for one in some if one.cost == 1]
            print(
                f"{gate}, {title} set-ups: planted rises passed {sum(passed)} of {len(passed)}; "
                f"unchanged code failed {sum(failed)} of {len(failed)}"
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="Only the circumstances with one of these in their name.")
    parser.add_argument("--seeds", type=int, default=2, help="How many. Default: %(default)s.")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=6, help="Runs. Default: %(default)s.")
    parser.add_argument("--verbose", "-v", action="store_true", help="Say how every trial ended.")
    options = parser.parse_args()
    names = [name for name in SOUND | FAULTY if any(part in name for part in options.names or [""])]
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    with ThreadPoolExecutor(options.at_once) as pool:
        started = [pool.submit(trials, name, seed) for seed in seeds for name in names]
        for future in as_completed(started):
            show(future.result(), options.verbose)
    report(found := [one for future in started for one in future.result()])
    return any(one.cost > 1 and not one.why_it_failed for one in found)


if __name__ == "__main__":
    sys.exit(main())
