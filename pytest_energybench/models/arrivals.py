"""When each request of an open loop is due: at a rate, or as a prompt file's timestamps say."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import math
import random
from collections.abc import Sequence
from pathlib import Path

from pytest_energybench.errors import InputError
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.prompts import Prompt, Timing
from pytest_energybench.models.prompt_sets import PromptSet

_UNIX_SECONDS = (1e9, 4e9)  # as milliseconds, a trace would begin 12 days after its own start


def due_times_s(config: ModelConfig, selection: PromptSet) -> list[float] | None:
    """For each prompt, the seconds from the start of a pass. None for a closed loop."""
    if config.replay and selection.path:
        return [at_s / config.replay_speed for at_s in _recorded_times_s(selection.prompts, selection.path)]
    if config.request_rate:
        requests = len(selection.prompts) or int(config.n)
        return at_rate_s(requests, config.request_rate, config.burstiness, config.random_seed)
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


def _recorded_times_s(prompts: Sequence[Prompt], path: Path) -> list[float]:
    """The lines' timestamps, from the earliest. A session's later requests need none."""
    times_s: list[float] = []
    session_s: dict[str | None, float] = {}
    for timing in (prompt.timing for prompt in prompts):
        follows = timing.timestamp is None and timing.session is not None and timing.session in session_s
        times_s.append(session_s[timing.session] if follows else _seconds(timing, path))
        session_s[timing.session] = times_s[-1]
    first_s = min(times_s)
    return [at_s - first_s for at_s in times_s]


def _seconds(timing: Timing, path: Path) -> float:
    written = timing.timestamp
    if written is None:
        raise InputError(path, timing.place, "it has no `timestamp` to replay. Add one, or set `replay: false`.")
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if not isinstance(written, bool) and math.isfinite(number := float(written)):
            return number if _UNIX_SECONDS[0] <= number < _UNIX_SECONDS[1] else number / 1000
    try:
        moment = datetime.datetime.fromisoformat(written.strip())
    except (ValueError, AttributeError):
        problem = f"timestamp should be milliseconds or an ISO 8601 time, but is {written!r:.60}. Correct it."
        raise InputError(path, timing.place, problem) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)).timestamp()
