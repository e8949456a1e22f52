"""The time of our pass over a set of prompts, as a ratio to a bare loop of transformers' `generate`.

The two run on one loaded model and the same batches, in pairs whose order alternates, so drift hits both alike.
Exits with 1 if the median ratio of any case is above the limit.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable

from pytest_energybench.models.engines.pretrained import LoadedModel
from pytest_energybench.models.engines.transformers_engine import TransformersEngine
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.prompt import Outline, Prompt
from pytest_energybench.models.passes import Passes
from pytest_energybench.system import device

MAX_RATIO = 1.03
INPUT_LEN, OUTPUT_LEN = 32, 16


def seconds(call: Callable[[], object]) -> float:
    start_s = time.perf_counter()
    call()
    device.synchronize()
    return time.perf_counter() - start_s


def ratios(loaded: LoadedModel, config: ModelConfig, pairs: int) -> list[float]:
    engine = TransformersEngine(config, loaded)
    prompts = engine.written([Prompt("", OUTPUT_LEN, outline=Outline(INPUT_LEN))] * int(config.n))
    ours = Passes(engine.prepare(prompts))
    batch = loaded.tokenizer.inner([prompt.text for prompt in prompts], return_tensors="pt").to(loaded.model.device)

    def bare():
        return loaded.model.generate(**batch, do_sample=False, min_new_tokens=OUTPUT_LEN, max_new_tokens=OUTPUT_LEN)

    if [reply.content for reply in ours()] != bare()[:, -OUTPUT_LEN:].tolist():
        sys.exit("The two do not generate the same tokens, so their times cannot be compared.")
    found = []
    for pair in range(pairs):
        taken = {call: seconds(call) for call in ((ours, bare) if pair % 2 else (bare, ours))}
        found.append(taken[ours] / taken[bare])
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--device")
    parser.add_argument("--pairs", type=int, default=30)
    arguments = parser.parse_args()
    loaded = LoadedModel(ModelConfig(model=arguments.model), arguments.device)
    medians = []
    for batch_size in (1, 8):
        config = ModelConfig(model=arguments.model, n=batch_size, batch_size=batch_size, max_new_tokens=OUTPUT_LEN)
        lower, median, upper = statistics.quantiles(ratios(loaded, config, arguments.pairs))
        print(f"batch size {batch_size}: ours / bare = {median:.3f} (quartiles {lower:.3f} to {upper:.3f})")
        medians.append(median)
    return int(max(medians) > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())
