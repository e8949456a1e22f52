"""What the benchmarks on simulated GPUs share."""

from __future__ import annotations

import dataclasses
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/rig"))
import drawn
import loads
import rig

__all__ = ["drawn", "environment", "loads", "measure", "powered_on", "rig"]


def environment(folder: Path, card: str, count: int = 1, seed: int = 0, start_k: float = 0) -> dict[str, str]:
    """Of a process that finds `count` cards, just powered on and `start_k` above cold."""
    return powered_on(folder, [dataclasses.replace(rig.all_cards()[card], start_k=start_k)] * count, seed)


def powered_on(folder: Path, cards: Sequence[rig.Card], seed: int) -> dict[str, str]:
    found = rig.start(folder, cards, seed)
    return found | {"PYTHONPATH": str(rig.HERE), "XDG_CACHE_HOME": str(folder), "ENERGYBENCH_LOCK_DIR": str(folder)}


def measure(folder: Path, env: Mapping[str, str], *flags: str, output: str = "run.json") -> list[dict[str, Any]]:
    """Run pytest in a process of its own, and return each row's `extra_info`."""
    (folder / output).unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-q", "--energybench", f"--benchmark-json={output}", *flags]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if not (folder / output).exists() or not (rows := json.loads((folder / output).read_text())["benchmarks"]):
        sys.exit(done.stdout + done.stderr)
    return [row["extra_info"] for row in rows]
