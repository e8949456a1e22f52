"""Looks for one-off costs in a model's first pass, when there is no time for a second to compare it with.

The warm-up is one batch, but compiling, graph capture and cuDNN's plans are paid for each new shape.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence

from pytest_energybench.models.engines.base import Engine, Reply
from pytest_energybench.models.formats.prompts import Prompt

_BATCHES_TRIED = 3
_SLOWER = 1.1
_NOTABLE_SHARE = 0.01  # of the pass


def had_one_off(engine: Engine, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> bool:
    """Run the batches that were slowest for their length again, and say whether they are now clearly quicker."""
    batches = collections.defaultdict(list)
    for prompt, reply in zip(prompts, replies, strict=True):
        batches[reply.sent_s, reply.done_s].append((prompt, reply))
    spans = sorted(batches)
    if any(later[0] < earlier[1] for earlier, later in itertools.pairwise(spans)):
        return False  # requests that overlapped would be quicker alone in any case

    def step_s(span: tuple[float, float]) -> float:
        return (span[1] - span[0]) / max(1, *(reply.output_tokens for _, reply in batches[span]))

    quickest_s, pass_s, saved_s = min(map(step_s, spans)), spans[-1][1] - spans[0][0], 0.0
    for span in sorted(spans, key=step_s, reverse=True)[:_BATCHES_TRIED]:
        if step_s(span) > _SLOWER * quickest_s:
            again = engine.prepare([prompt for prompt, _ in batches[span]], warm_up=True)()
            first_s, again_s = span[1] - span[0], again[-1].done_s - again[0].sent_s
            if first_s > _SLOWER * again_s:  # the batches that were as slow are taken to have had the same cost
                saved_s += (first_s - again_s) * sum(step_s(other) * _SLOWER >= step_s(span) for other in spans)
            if saved_s > _NOTABLE_SHARE * pass_s:
                return True
    return False
