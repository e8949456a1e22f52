"""Sends a pass's requests: a set number at a time (a closed loop), or each when it is due (an open loop)."""

from __future__ import annotations

import asyncio
import dataclasses
import statistics
from collections.abc import Awaitable, Callable, Sequence

from pytest_energybench.models.engines.base import Reply
from pytest_energybench.models.formats.prompts import Prompt
from pytest_energybench.system.clock import now_s

Send = Callable[[Prompt], Awaitable[Reply]]


@dataclasses.dataclass(frozen=True)
class Traffic:
    most_in_flight: int | None
    due_s: Sequence[float] | None = None
    """For each prompt, from the start of the pass. None for a closed loop."""

    async def run(self, prompts: Sequence[Prompt], send: Send) -> list[Reply]:
        """The replies, in the order of the prompts."""
        replies: dict[int, Reply] = {}
        slots, began_s = asyncio.Semaphore(self.most_in_flight or len(prompts)), now_s()

        async def converse(session: list[int]) -> None:
            earlier: list[Reply] = []
            for index in session:
                prompt = prompts[index]
                due_s = earlier[-1].done_s + prompt.timing.delay_s if earlier else now_s()
                if self.due_s:
                    due_s = max(began_s + self.due_s[index], due_s if earlier else 0)
                await _until(due_s)
                is_full = slots.locked()
                async with slots:
                    free_s = now_s() if is_full else due_s
                    reply = await send(_with_history(prompt, earlier))
                if self.due_s:
                    reply = dataclasses.replace(reply, queued_s=free_s - due_s, late_s=max(0, reply.sent_s - free_s))
                replies[index] = reply
                earlier.append(reply)

        sessions = sessions_of(prompts)
        waiting = iter(sessions)

        async def keep_busy() -> None:
            for session in waiting:
                await converse(session)

        try:
            async with asyncio.TaskGroup() as group:
                if due_s := self.due_s:
                    for session in sorted(sessions, key=lambda session: due_s[session[0]]):
                        await _until(began_s + due_s[session[0]])
                        group.create_task(converse(session))
                else:
                    for _ in sessions[: self.most_in_flight]:
                        group.create_task(keep_busy())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [replies[index] for index in range(len(prompts))]

    def steady_span(self, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> tuple[float, float] | None:
        """The part of a pass in which the server had its full load. None if there is none.

        A closed loop has it from when its first requests have all begun to reply until its last one has. An open loop
        has it from a mean latency after the first request was due, when as many leave as come, until the last is due.
        """
        if self.due_s:
            dues_s = [reply.due_s for reply in replies]
            start_s = min(dues_s) + statistics.fmean(reply.done_s - reply.due_s for reply in replies)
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
        sessions.setdefault(prompt.timing.session or index, []).append(index)
    return list(sessions.values())


async def _until(due_s: float) -> None:
    if (left_s := due_s - now_s()) > 0:
        await asyncio.sleep(left_s)


def _with_history(prompt: Prompt, earlier: Sequence[Reply]) -> Prompt:
    if not (earlier and prompt.timing.has_history):
        return prompt
    messages, replies = [], iter(earlier)
    for message in prompt.messages:
        reply = next(replies, None) if message["role"] == "assistant" else None
        messages.append({**message, "content": reply.content} if reply and not message["content"] else message)
    return dataclasses.replace(prompt, messages=tuple(messages))
