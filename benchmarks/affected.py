"""What --energybench-affected selects, and what it saves.

python benchmarks/affected.py changes  # seeded changes of every kind, against what each test's work really was
python benchmarks/affected.py time     # 200 tests on a simulated card, of which a commit touches two
python benchmarks/affected.py fla CLONE  # 20 commits of flash-linear-attention, beside its own script. Needs Triton

The kinds that need Triton run where it is installed, in its interpreter.
"""

from __future__ import annotations

import argparse
import collections
import importlib.util
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from simulated import environment, measure

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/paired"))
from kinds_of_change import KINDS, WITH_TORCH, WITH_TRITON, files_of, write

CHANGES_IN_A_RUN, UNCHANGED_IN_A_RUN = 7, 7
OPERATOR = "from .card import gpu\n\ndef op_{number}():\n    gpu.launch({watts}, {seconds})\n"
TESTS = """
import ops, pytest

@pytest.mark.parametrize("number", range(200))
def test_op(energybench, number):
    energybench.pedantic(getattr(ops, f"op_{number}"), sync=ops.gpu.synchronize)
"""
FLA_TESTS = """
import importlib, pathlib, sys, pytest

sys.path.insert(0, str(pathlib.Path(__file__).parent / "benchmarks/ops"))
import fla.ops, registry

@pytest.mark.parametrize("name", sorted(set(registry.list_ops()) - {"flash_attn", "fused_attnres"}))
def test_op(energybench, name):
    op = registry.get_op(name)
    shape = next(iter((op.default_shapes or registry.SHAPE_CONFIGS).values()))
    inputs = registry.generate_inputs(op, device="cpu", **shape | {"B": 1, "T": 256, "H": min(shape["H"], 2)})
    function = getattr(importlib.import_module(op.import_path), op.func_name or name)

    def step():
        out = function(**inputs, **op.extra_kwargs)
        if not op.skip_backward:
            (out[0] if op.output_is_tuple else out).sum().backward()

    energybench(step)
"""
# A plugin by which all host code runs, and every kernel is launched, and none computes.
EMPTY_LAUNCHES = """
import contextlib, sys, torch
from triton.runtime import autotuner, interpreter

sys.modules["transformers"] = None
torch.use_deterministic_algorithms(True)  # so that empty tensors are filled
torch.cpu.device = lambda index: contextlib.nullcontext()
interpreter.GridExecutor.__call__ = lambda *args, **kwargs: None
autotuner.Autotuner._bench = lambda *args, **kwargs: [1.0] * 3
"""
FLAS_OWN_CHOICE = (
    "import run_benchmark_compare as own; print(*own.find_affected_op_names(own.get_changed_files('HEAD~', 'HEAD')))"
)


def amounts(folder: Path, env: Mapping[str, str]) -> dict[str, str]:
    """By test id, the work that it does when every test is run, with no plugin's help."""
    (log := folder.parent / "work.log").unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "--energybench", "--benchmark-disable"]
    subprocess.run(command, cwd=folder, env={**env, "WORK_LOG": str(log)}, check=True, capture_output=True)
    return dict(line.split() for line in log.read_text().splitlines())


def one_run(seed: int, kinds: list[str]) -> collections.Counter[str]:
    twins = random.Random(seed).choices(kinds, k=UNCHANGED_IN_A_RUN)
    operators = {f"{kind}_{number}x": kind for number, kind in enumerate([*kinds, *twins])}
    changed = [*operators][: len(kinds)]
    with tempfile.TemporaryDirectory() as scratch:
        base, change = Path(scratch, "base"), Path(scratch, "change")
        write(base, files_of(operators, (), seed))
        write(change, files_of(operators, changed, seed))
        env = os.environ | {"ENERGYBENCH_LOCK_DIR": scratch, "XDG_CACHE_HOME": f"{scratch}/cache"}
        env |= {"TRITON_INTERPRET": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        before, after = amounts(base, env), amounts(change, env)
        flags = ["--energybench-meter=estimate", "--energybench-max-time=0.02", "--energybench-device=cpu"]
        measure(change, env, "--energybench-against=../base", "--energybench-affected", *flags, output="../run.json")
        left_out = set(json.loads(Path(scratch, "run.json").read_text())["energybench"]["unaffected"])
    altered = {nodeid for nodeid, amount in after.items() if before.get(nodeid) != amount}
    assert all(any(name in nodeid for nodeid in altered) for name in changed), "a change altered no work"
    for nodeid in sorted(altered & left_out):
        print(f"missed, with seed {seed}: {nodeid}")
    return collections.Counter(
        {
            "changes": len(changed),
            "tests whose work changed": len(altered),
            "  of those, missed": len(altered & left_out),
            "tests whose work did not": len(after.keys() - altered),
            "  of those, measured all the same": len(after.keys() - altered - left_out),
        }
    )


def seeded_changes(repeats: int) -> None:
    heavy = [*WITH_TORCH, *(WITH_TRITON if importlib.util.find_spec("triton") else ())]
    light = random.Random(0).sample([*KINDS] * repeats, len(KINDS) * repeats)
    runs = [light[at : at + CHANGES_IN_A_RUN] for at in range(0, len(light), CHANGES_IN_A_RUN)] + [heavy] * repeats
    total = collections.Counter()
    with ThreadPoolExecutor(2) as pool:
        for counts in pool.map(one_run, range(len(runs)), runs):
            total.update(counts)
    print(f"kinds: {len(KINDS) + len(heavy)}", *(f"{title}: {count}" for title, count in total.items()), sep="\n")


def suite_of_200(dearer: set[int]) -> dict[str, str]:
    chance = random.Random(0)
    loads = [(chance.uniform(250, 550), chance.choice([50e-6, 500e-6, 5e-3])) for _ in range(200)]
    files = {
        f"ops/op_{number}.py": OPERATOR.format(
            number=number, watts=watts, seconds=s * (1.05 if number in dearer else 1)
        )
        for number, (watts, s) in enumerate(loads)
    }
    exports = "".join(f"from .op_{number} import op_{number}\n" for number in range(200))
    shared = {"ops/card.py": "import rig\ngpu = rig.Gpu()", "ops/__init__.py": f"from .card import gpu\n{exports}"}
    return files | shared | {"test_ops.py": TESTS}


def time_saved() -> None:
    seconds = []
    for flags in (["--energybench-affected"], []):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            write(folder / "base", suite_of_200(set()))
            write(folder / "change", suite_of_200({17, 140}))
            env, began_s = environment(folder, "h100-sxm"), time.monotonic()
            gate = ["--energybench-against=../base", "--energybench-gpus=0", "--energybench-compare-fail=energy:1%"]
            rows = measure(folder / "change", env, *gate, *flags, output="../run.json")
            seconds.append(time.monotonic() - began_s)
        statuses = collections.Counter(row["energybench"]["verdict"]["status"] for row in rows)
        print(f"{'affected' if flags else 'all'}: {seconds[-1]:.0f} s, {dict(statuses)}", flush=True)
    print(f"the full gate takes {seconds[1] / seconds[0]:.1f} times as long")


def in_fla(clone: Path, back: int) -> str:
    """One test for each operator of its own benchmark registry, forward and backward. Two need a GPU."""
    with tempfile.TemporaryDirectory() as scratch:
        base, change = Path(scratch, "base"), Path(scratch, "change")
        for folder, revision in ((base, f"HEAD~{back + 1}"), (change, f"HEAD~{back}")):
            subprocess.run(["git", "clone", "-qsn", clone, folder], check=True)
            subprocess.run(["git", "checkout", "-q", revision], cwd=folder, check=True)
            write(folder, {"test_energy.py": FLA_TESTS})
        write(Path(scratch, "plugins"), {"empty_launches.py": EMPTY_LAUNCHES})
        env = os.environ | {"ENERGYBENCH_LOCK_DIR": scratch, "XDG_CACHE_HOME": f"{scratch}/cache"}
        env |= {"TRITON_INTERPRET": "1", "PYTHONPATH": f"{scratch}/plugins", "OMP_NUM_THREADS": "1"}

        def output(*command: str, cwd: Path = change) -> str:
            return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True).stdout

        flags = ["--energybench-meter=estimate", "--energybench-max-time=0", "--energybench-against=../base"]
        flags += ["--energybench-affected", "-v", "-p", "empty_launches", "test_energy.py"]
        said = output(sys.executable, "-m", "pytest", "--energybench", *flags)
        ours = dict(re.findall(r"test_op\[(\w+)\] is affected: (.*)", said))
        theirs = output(sys.executable, "-c", FLAS_OWN_CHOICE, cwd=change / "scripts").split()
        theirs = [name for name in theirs if f"test_op[{name}]" in said]
        title = output("git", "log", "-1", "--format=%h %s").strip()
    lines = [title, f"  ours {len(ours)}, theirs {len(theirs)}: {said.splitlines()[-1].strip('= ')}"]
    lines += [f"  {name}{'' if name in theirs else ' (only ours)'}: {why}" for name, why in ours.items()]
    return "\n".join([*lines, f"  only theirs: {' '.join(name for name in theirs if name not in ours)}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["changes", "time", "fla"])
    parser.add_argument("clone", nargs="?", type=Path)
    parser.add_argument("--commits", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=4, help="Of each kind of change. Default: %(default)s.")
    options = parser.parse_args()
    if options.part == "fla":
        for back in range(options.commits):
            print(in_fla(options.clone, back), flush=True)
    elif options.part == "changes":
        seeded_changes(options.repeats)
    else:
        time_saved()
