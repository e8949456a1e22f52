"""The measured call of a model item."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from pytest_energybench.clock import now_s, starved_s, thread_cpu_s
from pytest_energybench.errors import EnergybenchError
from pytest_energybench.models.engines.base import Pass, Reply

__tracebackhide__ = True
_PASSES_KEPT = 200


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
