"""The measured call of a model item, which is one pass over its prompts."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.models.engines.base import Engine, Pass, Reply
from pytest_energybench.models.formats.prompt import Prompt
from pytest_energybench.system.clock import now_s, starved_s, thread_cpu_s

__tracebackhide__ = True

_PASSES_KEPT = 200

_BATCHES_TRIED = 3
_SLOWER = 1.1
_NOTABLE_SHARE = 0.01  # of the pass


class PassLog(NamedTuple):
    start_s: float
    end_s: float
    replies: list[Reply]
    busy_share: float
    """Of the time, in which this thread ran or waited for a core."""


def output_tokens(replies: Sequence[Reply]) -> int:
    return sum(reply.output_tokens for reply in replies)


class Passes:
    """Runs a pass, and keeps its replies. They are worked on only after the measurement."""

    def __init__(self, run: Pass) -> None:
        self._run = run
        self._logs: collections.deque[PassLog] = collections.deque(maxlen=_PASSES_KEPT)

    def __call__(self) -> list[Reply]:
        start_s, before_s = now_s(), thread_cpu_s() + starved_s()
        replies = self._run()
        busy_s, end_s = thread_cpu_s() + starved_s() - before_s, now_s()
        if not output_tokens(replies):
            raise EnergybenchError("Every reply was empty, so there is no energy per token. Check the engine.")
        self._logs.append(PassLog(start_s, end_s, replies, busy_s / (end_s - start_s)))
        return replies

    @property
    def last(self) -> list[Reply]:
        return self._logs[-1].replies

    def since(self, since_s: float) -> list[PassLog]:
        """The passes that were mostly after that moment, and the last in any case."""
        return [log for log in self._logs if (log.start_s + log.end_s) / 2 >= since_s or log is self._logs[-1]]


def had_one_off(engine: Engine, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> bool:
    """Run the batches that were slowest for their length again, and say whether they are now clearly quicker.

    It is for a first pass, when there is no time for a second to compare it with. The warm-up is one batch, but
    compiling, graph capture and cuDNN's plans are paid for each new shape.
    """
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
