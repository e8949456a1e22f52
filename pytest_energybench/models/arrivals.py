"""When each request of an open loop is due: at a rate, or as a prompt file's timestamps say."""

from __future__ import annotations

import itertools
import math
import random

from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.prompt_sets import PromptSet


def due_times_s(config: ModelConfig, selection: PromptSet, requests: int) -> list[float] | None:
    """For each request, the seconds from the start of a pass. None for a closed loop."""
    if config.replay:
        return [at_s / config.replay_speed for at_s in selection.recorded_s]
    if config.rate:
        return at_rate_s(requests, config.rate, config.burstiness, config.random_seed)
    return None


def at_rate_s(requests: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """When each request is due.

    As in vLLM's benchmark: gamma-distributed gaps, scaled so that the last request is due at exactly n / rate.
    """
    draws = random.Random(f"arrivals {seed}")
    gaps = [1.0 if math.isinf(burstiness) else draws.gammavariate(burstiness, 1) for _ in range(requests)]
    if not any(gaps):  # so bursty that all come together
        gaps[0] = 1.0
    sums = list(itertools.accumulate(gaps))
    return [total / sums[-1] * requests / rate for total in sums]
