"""How often one figure's interval holds the long mean, for work that waits for the host and wanders.

python benchmarks/wandering.py [--source FOLDER]  # the second scores another version of the plugin

The steady load is as busy and does not wander. It shows what such work pays in time.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from simulated import environment, loads, measure, rig

CARDS = ("h100-sxm", "h100-validated", "h100", "a100-pcie", "warm-step", "half-second")
LOADS = ("pace", "power", "steady")
COLD_C = 35
TESTS = """
import loads, pytest

@pytest.mark.parametrize("load", {loads})
@pytest.mark.parametrize("seed", range({trials}))
def test_it(energybench, seed, load):
    work = loads.Wandering({limit_w}, load, f"{card} {{seed}} {{load}}")
    energybench.pedantic(work, sync=work.gpu.synchronize)
    energybench.extra_info.update(load=load, busy_j=work.mean_busy_joules())
"""


def on_card(key: str, trials: int, source: Path | None) -> list[dict]:
    card, call_s, scores = rig.all_cards()[key], loads.Wandering.CALL_S, []
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "test_it.py").write_text(TESTS.format(loads=LOADS, trials=trials, limit_w=card.limit_w, card=key))
        env = environment(Path(scratch), key)
        env["PYTHONPATH"] += f"{os.pathsep}{source.resolve()}" if source else ""
        for row in measure(Path(scratch), env, "--energybench-gpus=0"):
            record = row["energybench"]
            warm_k = record["meter"]["devices"][0]["temperature_c"] - COLD_C
            idle_w = (card.idle_w + card.tail_w + card.leak_w_per_k * warm_k) * (1 + card.step_share / 2)
            joules = row["busy_j"] + idle_w * (1 - loads.Wandering.BUSY_SHARE) * call_s
            truths = {"energy": joules, "power": joules / call_s}
            found = record["metrics"]
            holds = {name: found[name]["low"] <= truth <= found[name]["high"] for name, truth in truths.items()}
            errors = {f"{name} error": found[name]["value"] / truth - 1 for name, truth in truths.items()}
            width = (found["energy"]["high"] - found["energy"]["low"]) / 2 / joules
            scores.append(holds | errors | {"card": key, "load": row["load"], "width": width, **record["sampling"]})
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=5, help="For each card and load. Default: %(default)s.")
    parser.add_argument("--source", type=Path)
    parser.add_argument("--save", type=Path, help="Write every trial's score to this JSON file.")
    options = parser.parse_args()
    with ThreadPoolExecutor(2) as pool:
        by_card = pool.map(lambda key: on_card(key, options.trials, options.source), CARDS)
    scores = [one for some in by_card for one in some]
    for load in LOADS:
        own = [one for one in scores if one["load"] == load]
        held = ", ".join(f"{name} {sum(one[name] for one in own)}" for name in ("energy", "power"))
        width, seconds = (statistics.median(one[key] for one in own) for key in ("width", "seconds"))
        print(f"{load}: of {len(own)}, these held: {held}. Median ±{width:.1%} in energy, after {seconds:.1f} s")
    if options.save:
        options.save.write_text(json.dumps(scores))


if __name__ == "__main__":
    main()
