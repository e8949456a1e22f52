"""How far the replies of changed models diverge from the original's. llama.cpp's rows need its programs on PATH."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from simulated import measure

from pytest_energybench.gate.quality import breakdown, divergence, status_of
from pytest_energybench.results.record import Record

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import gguf_files

DISTIL = {"model": "distilbert/distilgpt2"}
SMOL = {"model": gguf_files.MODEL, "precision": "fp32"}


def llama(kind):
    return {"model": "smol", "server": {"command": f"llama-server -m {kind}.gguf --port {{port}} -c 2048"}}


FAMILIES = [
    (
        DISTIL,
        {
            "batches of 4": DISTIL | {"batch_size": 4},
            "bf16": DISTIL | {"precision": "bf16"},
            **{f"{layers} of 6 layers": DISTIL | {"options": {"n_layer": layers}} for layers in (5, 3, 1)},
            "gpt2": {"model": "openai-community/gpt2"},
        },
    ),
    (SMOL, {"bf16": SMOL | {"precision": "bf16"}, "29 of 30 layers": SMOL | {"options": {"num_hidden_layers": 29}}}),
    (llama("f16"), {"4 at a time": llama("f16") | {"concurrency": 4}, "Q8_0": llama("Q8_0"), "Q4_0": llama("Q4_0")}),
]


def record(folder, settings):
    """Its prompts are synthetic, so the sample is of the built-in ones. Their replies show any breakdown."""
    dataset = {"synthetic": {"n": 8, "input_len": 8, "output_len": 16}}
    (folder / "m.energy.json").write_text(json.dumps({"dataset": dataset, "split_phases": False, **settings}))
    [row] = measure(folder, os.environ, "--energybench-max-time=0.1")
    return Record.model_validate(row["energybench"])


def main():
    with tempfile.TemporaryDirectory() as made:
        folder = Path(made)
        for original, changes in FAMILIES if shutil.which("llama-server") else FAMILIES[:-1]:
            if "server" in original:
                gguf_files.write_models(folder, "Q8_0", "Q4_0")
            before = record(folder, original)
            for name, settings in changes.items():
                found = divergence(before, after := record(folder, settings))
                interval = f"{found.low:.0%} to {found.high:.0%}"
                verdict = breakdown(before, after, "the original's") or status_of(found)
                print(f"{original['model']}, {name}: {found.share:.0%} ({interval}), {verdict}", flush=True)


if __name__ == "__main__":
    main()
