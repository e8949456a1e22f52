"""Our client and our search on real vLLM, which `dev.py setup-servers` installs. It fails if a target is missed.

client: in turns with `vllm bench serve`, on the same server, model and prompts.
search: `concurrency: max` several times, against a grid of long passes, with each step on a simulated card.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from simulated import environment, measure

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/servers"))
from real_servers import MODEL, VLLM, VLLM_FLAGS, VLLM_VARIABLES, running, write_small_model, write_vllm_command

# To plain questions like these, the model's first token is a special one, which has no text.
SUBJECTS = ("the sky blue", "the sea salty", "ice slippery", "grass green", "the night dark", "a leaf flat")
PROMPTS = [f"{opening} is {subject}?" for opening in ("Why", "Since when", "For whom") for subject in SUBJECTS]
TOKENS, ROUNDS = 12, 4
LOADS = {"concurrency 1": 1, "concurrency 6": 6}
LATENCIES = {"ttft_p50": "median_ttft_ms", "itl_p50": "median_itl_ms", "latency_p50": "median_e2el_ms"}
ON_LOOPBACK = ["--host", "127.0.0.1", "--port", "{port}", "--enable-prompt-tokens-details"]
SEARCHES, ITL_LIMIT_S = 10, 0.03


def ours(folder, env, *flags, **settings):
    (folder / "chat.energy.json").write_text(json.dumps({"quality": False, "split_phases": False, **settings}))
    return [row["energybench"] for row in measure(folder, env, *flags)]


def theirs(folder, port, concurrency):
    flags = [f"--port={port}", f"--model={MODEL}", f"--num-prompts={len(PROMPTS)}", f"--max-concurrency={concurrency}"]
    flags += ["--dataset-name=custom", "--dataset-path=prompts.jsonl", f"--custom-output-len={TOKENS}", "--ignore-eos"]
    flags += ["--skip-chat-template", "--disable-shuffle", "--temperature=0", "--percentile-metrics=ttft,itl,e2el"]
    command = [VLLM, "bench", "serve", "--host=127.0.0.1", *flags, "--save-result", "--result-filename=theirs.out"]
    subprocess.run(command, cwd=folder, env=os.environ | VLLM_VARIABLES, check=True, capture_output=True)
    return json.loads((folder / "theirs.out").read_text())


def client(folder):
    (folder / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": text}) for text in PROMPTS))
    serve, has_missed = [VLLM, "serve", MODEL, "--dtype=float32", *ON_LOOPBACK, *VLLM_FLAGS], False
    with running(serve, VLLM_VARIABLES, folder / "vllm.log") as port:
        settings = {"base_url": f"127.0.0.1:{port}", "dataset": "prompts.jsonl", "n": "all", "max_new_tokens": TOKENS}
        for name, concurrency in LOADS.items():
            ratios = {metric: [] for metric in LATENCIES}
            for number in range(ROUNDS):
                other = theirs(folder, port, concurrency) if number % 2 else None
                [own] = ours(folder, os.environ, "--energybench-max-time=0", concurrency=concurrency, **settings)
                other = other or theirs(folder, port, concurrency)
                counts = [
                    (own["counts"][f"{side}_tokens"], other[f"total_{side}_tokens"]) for side in ("input", "output")
                ]
                has_missed |= any(one != another for one, another in counts)
                for metric, key in LATENCIES.items():
                    ratios[metric].append(1e3 * own["metrics"][metric]["value"] / other[key])
            print(f"{name}: input tokens {counts[0]}, output tokens {counts[1]}")
            for metric, seen in ratios.items():
                print(
                    f"  {metric}: ours over theirs {statistics.median(seen):.3f} ({min(seen):.3f} to {max(seen):.3f})"
                )
                has_missed |= abs(statistics.median(seen) - 1) > 0.1
    return has_missed


def search(folder):
    env, command = environment(folder, "h100-sxm"), write_vllm_command(folder, write_small_model(folder / "small"))
    with running([command, "serve", "m", *ON_LOOPBACK], env, folder / "vllm.log") as port:
        settings = {"base_url": f"127.0.0.1:{port}", "dataset": {"synthetic": {"input_len": 16, "output_len": 16}}}
        settings |= {"slo": {"itl_p50": f"{ITL_LIMIT_S} s"}}
        found, grid = [], []
        for _ in range(SEARCHES):  # in turns with the grid, as the machine's own pace drifts
            [record] = ours(folder, env, "--energybench-gpus=0", concurrency="max", **settings)
            found.append((record["metrics"]["max_load"], len(record["load_search"]["probes"])))
            for load in (round(share * found[0][0]["value"]) for share in (0.85, 1.15)):
                [point] = ours(folder, env, "--energybench-gpus=0", concurrency=load, n=20 * load, **settings)
                grid.append((load, point["metrics"]["itl_p50"]["value"]))
            print(found[-1], grid[-2:], flush=True)
    slope, offset = np.polyfit(*zip(*grid, strict=True), 1)
    truth = (ITL_LIMIT_S - offset) / slope
    near = sum(abs(one["value"] / int(truth) - 1) <= 0.05 for one, _ in found)
    held = sum(one["low"] <= truth <= one["high"] for one, _ in found)
    probes = statistics.median(count for _, count in found)
    print(f"grid: {truth:.1f}; found: {sorted(one['value'] for one, _ in found)}")
    print(f"within 5%: {near}/{SEARCHES}; the interval held it: {held}/{SEARCHES}; median probes: {probes:g}")
    return min(near, held) < 0.9 * SEARCHES or probes > 7


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["client", "search"])
    with tempfile.TemporaryDirectory() as made:
        sys.exit({"client": client, "search": search}[parser.parse_args().part](Path(made)))
