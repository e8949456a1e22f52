"""Lets the requests of a pass share the server's prompt cache, and keeps each pass out of reach of the last."""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Sequence

from pytest_energybench.models.engines.base import Reply
from pytest_energybench.models.engines.server_client import Client, Manner
from pytest_energybench.models.engines.traffic import Traffic
from pytest_energybench.models.formats.prompts import Prompt

# Each is one token under common tokenizers, with or without a space before it, so every opening is as long.
_WORDS = "the of and to in is it as on be by at or an if do up so we he my no us all out".split()  # noqa: SIM905
_OPENING_WORDS = 5
OPENING_TOKENS = _OPENING_WORDS + 1


class PrefixCache:
    """Each pass has a new `cache_salt`. Unless the server is seen to honour that, its prompts get a new opening too."""

    def __init__(self, client: Client, longest: Prompt) -> None:
        self._client, bare = client, dataclasses.replace(longest, max_new_tokens=1)

        def ask(prompt: Prompt, salt: str | None) -> Reply:
            return client.complete([prompt], Traffic(1), Manner(salt))[0]

        opened, salt = _opened(bare, _new_opening()), secrets.token_hex(16)
        plain, first, again, apart = ask(bare, None), ask(opened, salt), ask(opened, salt), ask(opened, salt[::-1])
        self.reports_hits = again.cached_tokens is not None
        self.needs_opening = not again.cached_tokens or bool(apart.cached_tokens)
        self._opening_tokens = (first.input_tokens or 0) - (plain.input_tokens or 0) if self.needs_opening else 0

    def complete(self, prompts: Sequence[Prompt], traffic: Traffic) -> list[Reply]:
        """The replies, whose counts leave the opening out."""
        if self.needs_opening:
            opening = _new_opening()
            prompts = [_opened(prompt, opening) for prompt in prompts]
        return [
            dataclasses.replace(
                reply,
                input_tokens=reply.input_tokens and reply.input_tokens - self._opening_tokens,
                cached_tokens=reply.cached_tokens and max(0, reply.cached_tokens - self._opening_tokens),
            )
            for reply in self._client.complete(prompts, traffic, Manner(secrets.token_hex(16)))
        ]


def _new_opening() -> str:
    return " ".join(secrets.choice(_WORDS) for _ in range(_OPENING_WORDS)) + "\n"


def _opened(prompt: Prompt, opening: str) -> Prompt:
    first = [{**message, "content": opening + message["content"]} for message in prompt.messages[:1]]
    return dataclasses.replace(prompt, text=opening + prompt.text, messages=(*first, *prompt.messages[1:]))
