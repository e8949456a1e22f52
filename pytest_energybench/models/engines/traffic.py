"""Sends a pass's requests: a set number at a time (a closed loop), or each when it is due (an open loop)."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from pytest_energybench.models.conversations import with_answers
from pytest_energybench.models.engines.base import Reply, mean_latency_s
from pytest_energybench.models.formats.prompt import Prompt
from pytest_energybench.system import progress
from pytest_energybench.system.clock import now_s

Send = Callable[[Prompt, list[float]], Awaitable[Reply]]
"""Sends one request. The list is given the time of each piece of the reply as it comes."""


class Sender(Protocol):
    async def run(self, prompts: Sequence[Prompt], send: Send) -> list[Reply]: ...


@dataclasses.dataclass
class UnderWay:
    """A pass as it goes."""

    replies: dict[int, Reply] = dataclasses.field(default_factory=dict)
    """By the prompt's position, in the order of sending. One that is unfinished is done at infinity."""
    is_called_off: bool = False
    """Once it is set, no more requests are sent."""


@dataclasses.dataclass(frozen=True)
class Traffic:
    most_in_flight: int | None
    due_s: Sequence[float] | None = None
    """For each prompt, from the start of the pass. None for a closed loop."""

    async def run(self, prompts: Sequence[Prompt], send: Send, under_way: UnderWay | None = None) -> list[Reply]:
        """The replies, in the order of the prompts."""
        state = under_way or UnderWay()
        slots, began_s, answered = asyncio.Semaphore(self.most_in_flight or len(prompts)), now_s(), 0

        async def converse(session: list[int]) -> None:
            nonlocal answered
            answers: list[str] = []
            reply = None
            for index in session:
                prompt = prompts[index]
                due_s = reply.done_s + prompt.timing.delay_s if reply else now_s()
                if self.due_s:
                    due_s = max(began_s + self.due_s[index], due_s if reply else 0)
                await _until(due_s)
                is_full = slots.locked()
                async with slots:
                    if state.is_called_off:
                        return
                    free_s, token_s = now_s() if is_full else due_s, list[float]()
                    queued_s = free_s - due_s if self.due_s else 0.0
                    state.replies[index] = Reply(
                        prompt.max_new_tokens, None, None, now_s(), math.inf, token_s, queued_s=queued_s
                    )
                    reply = await send(with_answers(prompt, answers), token_s)
                if self.due_s:
                    reply = dataclasses.replace(reply, queued_s=queued_s, late_s=max(0, reply.sent_s - free_s))
                state.replies[index], answered = reply, answered + 1
                answers.append(reply.answer)

        sessions = sessions_of(prompts)
        waiting = itertools.takewhile(lambda _: not state.is_called_off, sessions)

        async def keep_busy() -> None:
            for session in waiting:
                await converse(session)

        try:
            with progress.stage(lambda: f"{answered:,} of {len(prompts):,} requests answered"):
                async with asyncio.TaskGroup() as group:
                    if due_s := self.due_s:
                        sessions.sort(key=lambda session: due_s[session[0]])
                        for session in waiting:
                            await _until(began_s + due_s[session[0]])
                            group.create_task(converse(session))
                    else:
                        for _ in range(min(len(sessions), self.most_in_flight or len(sessions))):
                            group.create_task(keep_busy())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [state.replies[index] for index in sorted(state.replies)]

    def steady_span(self, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> tuple[float, float] | None:
        """The part of a pass in which the server had its full load. None if there is none.

        A closed loop has it from when its first requests have all begun to reply until its last one has. An open loop
        has it from a mean latency after the first request was due, when as many leave as come, until the last is due.
        """
        if self.due_s:
            dues_s = [reply.due_s for reply in replies]
            start_s = min(dues_s) + mean_latency_s(replies)
            end_s = max(dues_s)
        else:
            openings = (replies[session[0]] for session in sessions_of(prompts))
            begun_s = [reply.first_token_s or reply.sent_s for reply in openings]
            start_s, end_s = max(begun_s[: self.most_in_flight]), max(begun_s)
        return (start_s, end_s) if start_s < end_s else None


def sessions_of(prompts: Sequence[Prompt]) -> list[list[int]]:
    """The prompts' positions, by session. Most prompts are a session of their own."""
    sessions: dict[object, list[int]] = {}
    for index, prompt in enumerate(prompts):
        sessions.setdefault((prompt.timing.session or index, prompt.timing.lap), []).append(index)
    return list(sessions.values())


async def _until(due_s: float) -> None:
    if (left_s := due_s - now_s()) > 0:
        await asyncio.sleep(left_s)
