"""How often a paired gate is wrong, on simulated cards that warm from cold. A change is twice the threshold.

python benchmarks/paired.py recorded    # the cards that were fitted to recordings
python benchmarks/paired.py drawn       # cards and loads drawn at random
python benchmarks/paired.py many-tests  # runs of 100 unchanged tests
python benchmarks/paired.py cpu         # the CPU estimate, at 5%
python benchmarks/paired.py host-bound  # small kernels that wait for Python, at the action's 2%
python benchmarks/paired.py repository -- FOLDER PYTHON ARGUMENTS...  # a real suite against its own HEAD, at 5%

--tool saved-run and --tool zeus measure one side after the other instead. Zeus needs --peer-python.
--source FOLDER scores another version of the plugin, such as a worktree of an earlier commit.
"""

from __future__ import annotations

import argparse
import collections
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from simulated import drawn, loads, measure, powered_on, rig

ON_GPU = """
import json, pathlib, pytest, rig

gpu, LOADS = rig.Gpu(), json.loads(pathlib.Path(__file__).with_name("loads.txt").read_text())

def call(phases):
    for phase in phases:
        gpu.launch(*phase) if phase else gpu.synchronize()

@pytest.mark.parametrize("number", range(len(LOADS)))
def test_load(energybench, number):
    energybench.pedantic(call, args=(LOADS[number],), sync=gpu.synchronize)
"""
ON_CPU = """
import hashlib, json, random, numpy, pytest

random.seed(0)
NUMBERS, BLOCK = [random.random() for _ in range(1000)], bytes(2**16)
MATRIX, VECTOR = (numpy.random.default_rng(0).random(shape) for shape in ((160, 160), 2**15))
WORK = {
    "sort": lambda: sorted(NUMBERS),
    "json": lambda: json.dumps(NUMBERS),
    "hash": lambda: hashlib.sha256(BLOCK).digest(),
    "matmul": lambda: MATRIX @ MATRIX,
    "temporaries": lambda: (VECTOR * 2) * (VECTOR + 1) + numpy.sqrt(VECTOR),
    "loop": lambda: sum(number * number for number in NUMBERS),
}

@pytest.mark.parametrize("name", WORK)
def test_work(energybench, name):
    energybench(lambda: [WORK[name]() is None for _ in range(CALLS)])
"""
HOST_BOUND = (
    ON_CPU.partition("@pytest")[0]
    + """
import rig

gpu = rig.Gpu()

def step(host):
    host()
    gpu.launch(250, 20e-6)

@pytest.mark.parametrize("name", WORK)
def test_work(energybench, name):
    energybench.pedantic(lambda: [step(WORK[name]) for _ in range(CALLS)], sync=gpu.synchronize)
"""
)
WITH_ZEUS = """
import json, pathlib, sys, time, rig
from zeus.monitor import ZeusMonitor

gpu, monitor = rig.Gpu(), ZeusMonitor(gpu_indices=[0], cpu_indices=[])

def joules(phases):
    monitor.begin_window("side", sync_execution=False)
    calls, until_s = 0, time.monotonic() + float(sys.argv[1])
    while time.monotonic() < until_s:
        for _ in range(max(1, int(0.04 / sum(phase[1] for phase in phases if phase)))):
            calls += 1
            for phase in phases:
                gpu.launch(*phase) if phase else gpu.synchronize()
        gpu.synchronize()
    return monitor.end_window("side", sync_execution=False).total_energy / calls

sides = [json.loads(pathlib.Path(side, "loads.txt").read_text()) for side in ("base", "change")]
print(json.dumps([[joules(base), joules(change)] for base, change in zip(*sides)]))
"""
CHANGES = ("unchanged", "unchanged", "power", "time")
CPU_THRESHOLD, ZEUS_WINDOW_S = 0.05, 2.5
ACTIONS_THRESHOLD = 0.02
COLD_C, USUAL_K = 35, 10
FAILING = ("regressed", "not comparable", "discredited", "no evidence")


class Case(NamedTuple):
    load: str
    change: str
    base: loads.Phases
    changed: loads.Phases


class Score(NamedTuple):
    card: str
    load: str
    change: str
    status: str
    share: float
    low: float | None
    high: float | None
    truth: float
    reason: str
    seconds: float
    is_capped: bool = False
    holds_energy: bool | None = None


def true_joules(card: rig.Card, phases: loads.Phases, warm_k: float) -> float:
    """What the rig charges for one settled call, between the two levels of its power."""
    step = 1 + card.step_share / 2
    fixed_w = card.idle_w + (card.leak_w_per_k + card.load_leak_w_per_k) * warm_k
    paces = [(watts - card.idle_w, seconds) for watts, seconds in filter(None, phases)]
    return step * sum(s * (w + fixed_w * max(1, w / (card.limit_w / step - fixed_w))) for w, s in paces)


def changed(card: rig.Card, phases: loads.Phases, change: str, rise: float) -> loads.Phases:
    """The load, dearer by that share through its power alone or its time alone. At the cap, more power takes longer."""
    factor = 1.0
    for _ in range(20 * (change != "unchanged")):
        dearer = [
            one and ((one[0] * factor, one[1]) if change == "power" else (one[0], one[1] * factor)) for one in phases
        ]
        factor *= (1 + rise) * true_joules(card, phases, USUAL_K) / true_joules(card, dearer, USUAL_K)
    return phases if change == "unchanged" else dearer


def cases_for(
    card: rig.Card, shares: dict[str, loads.Phases], changes: Sequence[str], seed: int, rise: float
) -> list[Case]:
    in_watts = {name: [one and (one[0] * card.limit_w, one[1]) for one in phases] for name, phases in shares.items()}
    cases = [Case(name, one, own, changed(card, own, one, rise)) for name, own in in_watts.items() for one in changes]
    return random.Random(seed).sample(cases, len(cases))


def gated(folder: Path, env: dict[str, str], tool: str, meter: str, threshold: float) -> list[tuple[dict, float]]:
    """Each test's record, and the seconds that it took on both sides."""
    seconds = collections.Counter()

    def run(side: str, *more: str) -> list[dict]:
        rows = measure(folder / side, env, meter, *more, f"--junitxml={folder}/times.xml")
        for at, case in enumerate(ElementTree.parse(folder / "times.xml").iter("testcase")):
            seconds[at] += float(case.attrib["time"])
        return [row["energybench"] for row in rows]

    if tool == "saved-run":
        run("base")
    baseline = "--energybench-against=../base" if tool == "paired" else "--benchmark-compare=../base/run.json"
    records = run("change", baseline, f"--energybench-compare-fail=energy:{threshold:%}")
    return list(zip(records, seconds.values(), strict=True))


def on_card(card: rig.Card, cases: Sequence[Case], seed: int, options: argparse.Namespace) -> list[Score]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for side, phases in (("base", [one.base for one in cases]), ("change", [one.changed for one in cases])):
            (folder / side).mkdir()
            (folder / side / "test_load.py").write_text(ON_GPU)
            (folder / side / "loads.txt").write_text(json.dumps(phases))
        env = powered_on(folder, [card], seed)
        if options.source:
            env["PYTHONPATH"] += f"{os.pathsep}{options.source.resolve()}"
        if options.tool == "zeus":
            command = [options.peer_python, "-c", WITH_ZEUS, str(ZEUS_WINDOW_S)]
            said = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=True).stdout
            shares = [after / before - 1 for before, after in json.loads(said.splitlines()[-1])]
            statuses = ["regressed" if share > options.threshold else "unchanged" for share in shares]
            truths = [0 if one.change == "unchanged" else 2 * options.threshold for one in cases]
            return [
                Score(card.name, case.load, case.change, status, share, None, None, truth, "", 2 * ZEUS_WINDOW_S)
                for case, status, share, truth in zip(cases, statuses, shares, truths, strict=True)
            ]
        results = gated(folder, env, options.tool, "--energybench-gpus=0", options.threshold)
        return [scored(card, case, *found) for case, found in zip(cases, results, strict=True)]


def scored(card: rig.Card, case: Case, record: dict, seconds: float) -> Score:
    device, energy = record["meter"]["devices"][0], record["metrics"]["energy"]
    before_j, after_j = (true_joules(card, one, device["temperature_c"] - COLD_C) for one in (case.base, case.changed))
    found = found_in(record, after_j / before_j - 1)
    either_level = 1 + card.step_share / 2
    holds_energy = energy["low"] / either_level <= after_j <= energy["high"] * either_level
    return Score(card.name, case.load, case.change, *found, seconds, device["capped_share"] > 0.1, holds_energy)


def found_in(record: dict, truth: float) -> tuple[str, float, float | None, float | None, float, str]:
    change = record["verdict"]["changes"].get("energy", {})
    verdict = record["verdict"]
    status = "no evidence" if verdict["failed"] and verdict["status"] == "inconclusive" else verdict["status"]
    return status, change.get("share", 0), change.get("low"), change.get("high"), truth, verdict["reason"]


def paced_by_the_host(card: rig.Card | None, change: str, seed: int, options: argparse.Namespace) -> list[Score]:
    """With no card, on the CPU."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for side, calls in (("base", 20), ("change", 20 if change == "unchanged" else 23)):
            (folder / side).mkdir()
            (folder / side / "test_work.py").write_text((HOST_BOUND if card else ON_CPU).replace("CALLS", str(calls)))
        if card:
            env = powered_on(folder, [card], seed) | {"OMP_NUM_THREADS": "1"}
            results = gated(folder, env, options.tool, "--energybench-gpus=0", ACTIONS_THRESHOLD)
        else:
            results = gated(folder, dict(os.environ), options.tool, "--energybench-meter=estimate", CPU_THRESHOLD)
        return [
            Score(card.name if card else "CPU", str(at), change, *found_in(record, calls / 20 - 1), seconds)
            for at, (record, seconds) in enumerate(results)
        ]


def in_a_repository(folder: str, python: str, *arguments: str) -> list[Score]:
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--energybench-all", "--energybench-against=HEAD", "--energybench-meter=estimate"]
        flags += [f"--energybench-compare-fail=energy:{CPU_THRESHOLD:%}", f"--benchmark-json={scratch}/run.json"]
        env = os.environ | {"ENERGYBENCH_LOCK_DIR": scratch, "OMP_NUM_THREADS": "1"}
        subprocess.run([python, "-m", "pytest", *flags, *arguments], cwd=folder, env=env, capture_output=True)
        rows = json.loads(Path(scratch, "run.json").read_text())["benchmarks"]
    records = {row["name"]: row["extra_info"]["energybench"] for row in rows if "energybench" in row["extra_info"]}
    return [
        Score("CPU", name, "unchanged", *found_in(record, 0), record["sampling"]["seconds"])
        for name, record in records.items()
    ]


def report(scores: Sequence[Score]) -> None:
    def tally(title: str, among: Sequence[Score], counts) -> None:
        if among:
            print(f"{title}: {sum(map(counts, among))} of {len(among)}")

    unchanged = [one for one in scores if one.change == "unchanged"]
    tally("unchanged code fails", unchanged, lambda one: one.status in FAILING)
    for one in scores:
        if one.status in FAILING and (one.change == "unchanged" or one.status != "regressed"):
            print(f"  {one.card}, {one.load}, {one.change}: {one.status}: {one.reason}")
    tally("unchanged code is inconclusive", unchanged, lambda one: one.status == "inconclusive")
    for change in sorted({one.change for one in scores} - {"unchanged"}):
        dearer = [one for one in scores if one.change == change]
        for title, among in (("", dearer), (" below the cap", [one for one in dearer if not one.is_capped])):
            tally(f"{change} is caught{title}", among, lambda one: one.status == "regressed")
    bounded = [one for one in scores if one.low is not None]
    tally("the change's interval holds the truth", bounded, lambda one: one.low <= one.truth <= one.high)
    known = [one for one in scores if one.holds_energy is not None]
    tally("the energy's own interval holds the truth", known, lambda one: one.holds_energy)
    print(f"median error of the change: {statistics.median(abs(one.share - one.truth) for one in scores):.2%}")
    print(f"median time of all: {statistics.median(one.seconds for one in scores):.1f} s")
    for is_capped in (False, True):
        if seconds := [one.seconds for one in scores if one.is_capped == is_capped]:
            print(f"median time {'at' if is_capped else 'below'} the cap: {statistics.median(seconds):.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["recorded", "drawn", "many-tests", "cpu", "host-bound", "repository"])
    parser.add_argument("words", nargs="*", help="For `repository`: its folder, its Python and pytest's arguments.")
    parser.add_argument("--dearer-every", type=int, default=3, help="Runs, of `cpu` and `host-bound`. Default: 3.")
    parser.add_argument("--cards", nargs="+", choices=list(rig.all_cards()), help="In place of the fitted two.")
    parser.add_argument("--tool", choices=["paired", "saved-run", "zeus"], default="paired")
    parser.add_argument("--runs", type=int, default=12, help="How many runs of pytest. Default: %(default)s.")
    parser.add_argument("--threshold", type=float, default=0.01, help="On cards, as a share. Default: %(default)s.")
    parser.add_argument("--source", type=Path, help="The folder that holds another pytest_energybench.")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=4, help="Runs. Default: %(default)s.")
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--save", type=Path, help="Write every test's score to this JSON file.")
    options = parser.parse_intermixed_args()
    recorded = [rig.all_cards()[key] for key in options.cards or rig.load_cards(rig.HERE / "recorded.toml")]

    def one_run(seed: int) -> list[Score]:
        card, shares = recorded[seed % len(recorded)], loads.LOADS
        if options.part == "repository":
            return in_a_repository(*options.words)
        if options.part in ("cpu", "host-bound"):
            change = "+15%" if seed % options.dearer_every == options.dearer_every - 1 else "unchanged"
            return paced_by_the_host(None if options.part == "cpu" else card, change, seed, options)
        if options.part == "drawn":
            card, shares = drawn.card(seed), drawn.loads(seed)
        changes = ["unchanged"] * (100 // len(shares)) if options.part == "many-tests" else CHANGES
        return on_card(card, cases_for(card, shares, changes, seed, 2 * options.threshold), seed, options)

    with ThreadPoolExecutor(options.at_once) as pool:
        runs = list(pool.map(one_run, range(options.first_seed, options.first_seed + options.runs)))
    report(scores := [score for run in runs for score in run])
    if options.part == "many-tests":
        print(f"runs that fail: {sum(any(one.status in FAILING for one in run) for run in runs)} of {len(runs)}")
    if options.save:
        options.save.write_text(json.dumps([one._asdict() for one in scores]))


if __name__ == "__main__":
    main()
