"""Energy per token of a batching server on simulated cards, against a perfect meter. One pass of each load."""

import statistics
import sys
import tempfile
from pathlib import Path

from simulated import environment, measure

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import served_truth

CARDS = sys.argv[1:] or ["a100", "h100", "rtx4090", "v100", "p100", "h100-sxm"]
LOADS = [
    {"requests": 100, "concurrency": 16},
    {"requests": 400, "concurrency": 16},
    {"requests": 16, "request_rate": 2},
    {"requests": 120, "request_rate": 20},
    {"requests": 60, "request_rate": 10, "burstiness": 0.3},
]
METRICS = ("energy_per_token", "steady_energy_per_token")


def main():
    errors, held = {name: [] for name in METRICS}, dict.fromkeys(METRICS, 0)
    for card in CARDS:
        for load in LOADS:
            with tempfile.TemporaryDirectory() as made:
                served_truth.write_config(folder := Path(made), **load)
                flags = ("--energybench-gpus=0", "--energybench-max-time=2")
                [row] = measure(folder, environment(folder, card), *flags)
                said = []
                for name, true_j in zip(METRICS, served_truth.truth(folder, **load), strict=True):
                    metric = row["energybench"]["metrics"][name]
                    errors[name].append(abs(error := metric["value"] / true_j - 1))
                    held[name] += metric["low"] <= true_j <= metric["high"]
                    said.append(f"{metric['value']:.3f} J {error:+.1%} (±{metric['high'] / metric['value'] - 1:.1%})")
                print(card, load, *said, sep="  ", flush=True)
    for name, seen in errors.items():
        print(f"{name}: mean error {statistics.fmean(seen):.1%}, worst {max(seen):.1%}, held {held[name]}/{len(seen)}")


if __name__ == "__main__":
    main()
