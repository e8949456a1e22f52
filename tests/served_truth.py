"""A batching server on a simulated GPU, and what a perfect meter would say of its last pass."""

import json
import random
import sys
from pathlib import Path

import numpy as np

SERVER = str(Path(__file__).parent / "models/batching_server.py")


def write_config(folder, requests, **load):
    """Replies have log-normal lengths, of about 25 tokens."""
    draws = random.Random(1)
    lengths = [max(2, min(120, round(draws.lognormvariate(3, 0.7)))) for _ in range(requests)]
    lines = (json.dumps({"prompt": f"p{index}", "max_new_tokens": length}) for index, length in enumerate(lengths))
    (folder / "lengths.jsonl").write_text("\n".join(lines))
    (folder / "server.log").write_text("")
    command = [sys.executable, SERVER, "--port={port}", "--gpu=0", "--step-ms=10", "--log=server.log"]
    config = {"server": {"command": command}, "dataset": "lengths.jsonl", "n": "all", "quality": False, **load}
    (folder / "served.energy.json").write_text(json.dumps(config))


def truth(folder, requests, concurrency=None, request_rate=None, **_):
    """Joules for each token: over the whole pass, and from when it is under way until its last request comes."""
    log = [json.loads(line) for line in (folder / "server.log").read_text().splitlines()]
    at_s, joules, tokens = np.array([[one["at_s"], one["joules"], one.get("tokens", 0)] for one in log]).T
    came_s = [one["at_s"] for one in log if "body" in one][-requests:]

    def between(start_s, end_s):
        spent_j, made = (np.diff(np.interp([start_s, end_s], at_s, total))[0] for total in (joules, tokens.cumsum()))
        return spent_j / made

    if request_rate:
        return between(came_s[-1] - requests / request_rate, at_s[-1]), between(came_s[0] + 0.28, came_s[-1])
    return between(came_s[0], at_s[-1]), between(came_s[concurrency - 1] + 0.03, came_s[-1])
