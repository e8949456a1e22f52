"""The search for the highest load, on scripted servers of known capacity with noisy latencies.

By default the product's probes and search run on a clock that skips every wait. With --sockets, pytest runs in real
time against each server in a process of its own. It fails if a target is missed.
"""

import argparse
import functools
import json
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from simulated import measure

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/models"))
import loaded_servers
from loaded_servers import SHAPES, TOKENS, Simulated

from pytest_energybench.measure.stopping import DEFAULT_MAX_S
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.prompt import Prompt
from pytest_energybench.models.max_load import MaxLoad

CAPACITIES = (4, 7, 12, 20, 35, 60, 100, 170, 290, 500)
RATE_SHAPES = ("slots",)  # the others have no steady state near their limits


def simulated(settings, shape, size, step_s, seed):
    with Simulated(ModelConfig(**settings), shape, size, seed, step_s) as server:
        search = MaxLoad(server, [Prompt("a", TOKENS)] * 100, lambda probe: probe() and {}, DEFAULT_MAX_S)
        search.find(None)
        return search.metric and vars(search.metric), [(one.load, one.kept, one.is_sure) for one in search.probes]


def through_sockets(settings, shape, size, step_s, seed):
    flags = [f"--shape={shape}", f"--capacity={size}", f"--step-ms={1e3 * step_s}", f"--seed={seed}", "--busy-ms=1"]
    settings |= {"server": {"command": [sys.executable, loaded_servers.__file__, "--port={port}", *flags]}}
    settings |= {"dataset": {"synthetic": {"input_len": 4, "output_len": TOKENS}}, "quality": False}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "chat.energy.json").write_text(json.dumps(settings))
        environment = os.environ | {"ENERGYBENCH_LOCK_DIR": folder}
        [row] = measure(Path(folder), environment, "--energybench-meter=estimate", "--energybench-max-time=3")
    record = row["energybench"]
    return record["metrics"].get("max_load"), [
        (p["load"], p["kept"], p["is_sure"]) for p in record["load_search"]["probes"]
    ]


def trials(key, seeds, with_sockets, shape, capacity):
    step_s = 0.5 if not with_sockets else max(0.03, capacity / 2000) if key == "concurrency" else 0.05
    size, limit_s, capacity = loaded_servers.with_known_capacity(shape, capacity, key, step_s)
    results = []
    for seed in seeds:
        settings = {key: "max", "slo": {SHAPES[shape]: f"{limit_s} s"}, "random_seed": 1000 * seed + 1}
        search = through_sockets if with_sockets else simulated
        found, probes = search(settings, shape, size, step_s, seed)
        is_near = bool(found) and 20 * abs(found["value"] - capacity) <= capacity
        results.append((is_near, len(probes), bool(found) and found["low"] <= capacity <= found["high"]))
        path = " ".join(f"{load:g}{'+' if kept else '-'}{'' if is_sure else '?'}" for load, kept, is_sure in probes)
        print(f"{key} {shape} {capacity:.3g}: {found and found['value']} {results[-1]}  {path}", flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sockets", action="store_true")
    parser.add_argument("--key", choices=["concurrency", "request_rate"], default="concurrency")
    parser.add_argument("--trials", type=int, default=4, help="for each shape and capacity")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    flags = parser.parse_args()
    shapes = list(SHAPES if flags.key == "concurrency" else RATE_SHAPES)
    servers = [(shape, capacity) for shape in shapes for capacity in CAPACITIES]
    run = functools.partial(trials, flags.key, range(flags.first_seed, flags.first_seed + flags.trials), flags.sockets)
    with ProcessPoolExecutor(flags.jobs) as pool:
        by_server = dict(zip(servers, pool.map(run, *zip(*servers, strict=True)), strict=True))
    for name in (*shapes, "all"):
        results = [one for (shape, _), some in by_server.items() if name in (shape, "all") for one in some]
        near, probes, held = zip(*results, strict=True)
        print(
            f"{name}: within 5% {sum(near)}/{len(near)}, median probes {statistics.median(probes):g}, held {sum(held)}"
        )
    return min(sum(near), sum(held)) < 0.9 * len(near) or statistics.median(probes) > 7


if __name__ == "__main__":
    sys.exit(main())
