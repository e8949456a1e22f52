"""Keeps a server's prompt cache from doing a pass's work, whether or not the server can be asked to switch it off.

A request is kept from the entries of others by its `cache_salt`. Unless the server is seen to honour that, a few new
words open its prompt too, so that it begins as no other does.
"""

from __future__ import annotations

import dataclasses
import functools
import secrets
from collections.abc import Sequence

from pytest_energybench.models.engines.base import Reply
from pytest_energybench.models.engines.server_client import Client, RequestOptions
from pytest_energybench.models.engines.traffic import Sender
from pytest_energybench.models.formats.prompt import Prompt, shortest_prompt

# Each is one token under common tokenizers, with or without a space before it, so every opening is as long.
_WORDS = "the of and to in is it as on be by at or an if do up so we he my no us all out".split()  # noqa: SIM905
_OPENING_WORDS = 5
OPENING_TOKENS = _OPENING_WORDS + 1
_HOW_TO_REPORT = "vLLM does with --enable-prompt-tokens-details, and SGLang with --enable-cache-report."


class PromptCache:
    def __init__(self, client: Client, sample: Prompt, is_shared: bool) -> None:
        """Find out how the server treats the sample. If `is_shared`, the requests of one pass may use the cache."""
        self._client, self._is_shared = client, is_shared
        sample, salt = dataclasses.replace(sample, max_new_tokens=1), secrets.token_hex(16) if is_shared else None
        opened = sample.opened_with(new_opening())
        first, again = client.ask(opened, salt), client.ask(opened, salt)
        self._reports_hits = again.cached_tokens is not None
        if salt:
            self.needs_opening = not again.cached_tokens or bool(client.ask(opened, salt[::-1]).cached_tokens)
        else:
            self.needs_opening = again.cached_tokens != 0
        self._opening_tokens = self._most_hits = 0
        if self.needs_opening:
            self._opening_tokens = max(0, (first.input_tokens or 0) - (client.ask(sample).input_tokens or 0))
        if self.needs_opening and self._reports_hits and not is_shared:
            # What a chat template puts before the opening is the same for all, as by chance its first words may be.
            word = shortest_prompt(is_chat=bool(sample.messages))
            self._most_hits = max(0, (client.ask(word).input_tokens or 0) - 1) + max(0, self._opening_tokens - 1)

    def complete(self, prompts: Sequence[Prompt], traffic: Sender, is_measured: bool) -> list[Reply]:
        """The replies, whose counts leave the opening out."""
        salt_of = functools.cache(lambda _lap: secrets.token_hex(16))
        opening_of = functools.cache(lambda _lap: new_opening())

        def opening(prompt: Prompt) -> str:
            return opening_of(prompt.timing.lap) if self._is_shared else new_opening()

        options = RequestOptions(
            salt=lambda prompt: salt_of(prompt.timing.lap) if self._is_shared else None,
            opening=opening if self.needs_opening else None,
            most_hits=self._most_hits if is_measured and not self._is_shared else None,
        )
        replies = self._client.complete(prompts, traffic, options)
        return list(map(self._without_opening, replies)) if self._opening_tokens else replies

    def hit_rate(self, replies: Sequence[Reply]) -> float | None:
        """The share of prompt tokens that came from the cache. None where it is not in use, or not known."""
        is_reported = self._reports_hits or any(reply.cached_tokens is not None for reply in replies)
        if self._is_shared and is_reported and (input_tokens := sum(reply.input_tokens or 0 for reply in replies)):
            return sum(reply.cached_tokens or 0 for reply in replies) / input_tokens
        return None

    def notes(self, replies: Sequence[Reply]) -> list[str]:
        if not self._is_shared:
            text = "The server's prompt cache was not seen to be off, so a few new words open each prompt."
            hint = "" if self._reports_hits else f" It is seen where the server reports its hits. {_HOW_TO_REPORT}"
            return [text + hint] * self.needs_opening
        opened = (
            "The server was not seen to honour cache_salt, so a few new words open each pass's prompts, which keeps "
            "it from using the last pass's cache."
        )
        unknown = f"The server reports no cache hits, so their rate is not known. {_HOW_TO_REPORT}"
        return [opened] * self.needs_opening + [unknown] * (self.hit_rate(replies) is None)

    def _without_opening(self, reply: Reply) -> Reply:
        return dataclasses.replace(
            reply,
            input_tokens=reply.input_tokens and reply.input_tokens - self._opening_tokens,
            cached_tokens=reply.cached_tokens and max(0, reply.cached_tokens - self._opening_tokens),
        )


def new_opening() -> str:
    return " ".join(secrets.choice(_WORDS) for _ in range(_OPENING_WORDS)) + "\n"
