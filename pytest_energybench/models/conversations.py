"""The turns of a conversation, whose earlier replies are blank until a server has given them."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

from pytest_energybench.models.formats.prompt import Prompt, SoFar

_ENCODED_AGAIN = 1.05  # a reply's text may have more tokens than were generated
_LEAST_TEXT_SHARE = 0.25  # of a turn's room, which the replies before it must leave


def with_earlier_lengths(prompts: Sequence[Prompt]) -> Iterator[Prompt]:
    """The prompts, where each turn knows how long the replies before it will be."""
    lengths: dict[str | None, list[int]] = collections.defaultdict(list)
    for prompt in prompts:
        if prompt.timing.has_history:
            earlier = lengths[prompt.timing.session]
            prompt = dataclasses.replace(prompt, timing=prompt.timing._replace(earlier_lengths=SoFar(earlier)))
            earlier.append(prompt.max_new_tokens)
        yield prompt


def blanks_in(prompt: Prompt) -> dict[int, int]:
    """By the place of each blank message, how many requests ago its reply was asked for."""
    blanks, requests_ago = dict[int, int](), 0
    for place in reversed(range(1, len(prompt.messages))) if prompt.timing.has_history else ():
        message = prompt.messages[place]
        if message["role"] == "assistant" and prompt.messages[place - 1]["role"] not in ("system", "assistant"):
            requests_ago += 1
            blanks |= {} if message["content"] else {place: requests_ago}
    return blanks


def with_answers(prompt: Prompt, answers: Sequence[str]) -> Prompt:
    """The turn with its blanks filled in. `answers` are those to its session's earlier requests."""
    return _filled(prompt, lambda requests_ago: answers[-requests_ago] if requests_ago <= len(answers) else "")


def with_stand_ins(prompt: Prompt) -> Prompt:
    """The turn with as many common words in each blank as its reply will have tokens."""
    return _filled(prompt, lambda requests_ago: " a" * _reply_tokens(prompt, requests_ago))


def blank_tokens(prompt: Prompt) -> int:
    """The most tokens that the blanks will hold."""
    tokens = sum(_reply_tokens(prompt, requests_ago) for requests_ago in blanks_in(prompt).values())
    return math.ceil(_ENCODED_AGAIN * tokens)


def without_oldest_turns(prompt: Prompt, fits: Callable[[Prompt, int], bool], room: int) -> Prompt:
    """Drop turns from the start until it `fits` beside its blanks' tokens. The system's message stays.

    So does the turn before the last if there is room for its reply, since long texts can still be cut.
    """
    if fits(prompt, blank_tokens(prompt)):
        return prompt
    messages = prompt.messages
    starts = [place for place, message in enumerate(messages) if message["role"] == "user"] or [0]
    system = [message for message in messages[: starts[0]] if message["role"] == "system"]

    def since(start: int) -> Prompt:
        return dataclasses.replace(prompt, messages=(*system, *messages[start:]))

    first_to_fit = bisect.bisect_left(starts[:-2], True, key=lambda at: fits(since(at), blank_tokens(since(at))))
    shortened = since(starts[first_to_fit])
    tokens = blank_tokens(shortened)
    return shortened if tokens <= (1 - _LEAST_TEXT_SHARE) * room or fits(shortened, tokens) else since(starts[-1])


def _reply_tokens(prompt: Prompt, requests_ago: int) -> int:
    lengths = prompt.timing.earlier_lengths
    return lengths[-requests_ago] if requests_ago <= len(lengths) else 0


def _filled(prompt: Prompt, answer: Callable[[int], str]) -> Prompt:
    if not (blanks := blanks_in(prompt)):
        return prompt
    messages = list(prompt.messages)
    for place, requests_ago in blanks.items():
        messages[place] = {**messages[place], "content": answer(requests_ago)}
    return dataclasses.replace(prompt, messages=tuple(messages))
