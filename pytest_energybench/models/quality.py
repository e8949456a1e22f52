"""Takes the sample of replies by which a model's quality is compared. It is taken outside the measurement."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

from pytest_energybench.models.engines.base import Engine, Reply
from pytest_energybench.models.formats.model_config import QualityCheck
from pytest_energybench.models.formats.prompts import Prompt, Timing
from pytest_energybench.models.probes import PROBES
from pytest_energybench.models.selection import sha256_of
from pytest_energybench.results.record import Excerpt, Quality, ReplyStart

_MOST_PROMPTS, _ASKED_AGAIN = 64, 12
_WORDS, _PROBE_TOKENS = 4, 6
"""Later words say little: a reply that has come so far is often in a loop, where any model agrees."""
_REPEATABLE_SHARE = 0.6  # of the replies, which must begin alike when asked again. Batching alone flips a few
_WORD = re.compile(r"[A-Za-z0-9]+|[^ ]")
_EXCERPT_CHARACTERS = 200


def sample(
    check: QualityCheck, engine: Engine, asked: Sequence[Prompt], sent: Sequence[Prompt], passes: Sequence[list[Reply]]
) -> Quality | None:
    """`asked` are the prompts as written, and `sent` as fitted to the model. None if the engine gives only counts.

    The replies of the measured passes serve where they can. Built-in prompts make up for a short dataset, and stand in
    for random words, which have no right continuation.
    """
    if any(reply.content is None for reply in passes[-1]):
        return None
    own = [index for index, prompt in enumerate(asked) if not (prompt.outline or _holds_its_replies(prompt))]
    own = list({_key(asked[index]): index for index in reversed(own)}.values())[::-1][:_MOST_PROMPTS]
    probes = [Prompt(text, _PROBE_TOKENS) for text in PROBES[len(own) :]]
    probes = [probe.as_chat() if engine.config.chat else probe for probe in probes]
    prompts, fitted = (
        [*(asked[index] for index in own), *probes],
        [*(sent[index] for index in own), *_fit(engine, probes)],
    )

    def ask(some: Sequence[Prompt]) -> list[Reply]:
        short = [
            dataclasses.replace(one, max_new_tokens=min(one.max_new_tokens, _PROBE_TOKENS), timing=Timing())
            for one in some
        ]
        return engine.plain_replies(short) if short else []

    known = [passes[-1][index] for index in own] if engine.gives_plain_replies else []
    replies = [*known, *ask(fitted[len(known) :])]
    has_repeated = len(passes) > 1 and len(known) >= _ASKED_AGAIN
    again = (
        [passes[0][index] for index in own] if has_repeated else ask(fitted[:_ASKED_AGAIN] * (not engine.is_repeatable))
    )
    words, words_again = ([_first_words(engine, reply) for reply in some] for some in (replies, again))
    alike = [one[: len(other)] == other[: len(one)] for one, other in zip(words, words_again, strict=False)]
    texts = [engine.as_text(reply.content or "") for reply in replies]
    return Quality(
        starts={
            _key(prompt): ReplyStart(words=_hashed(prompt, start), input_tokens=reply.input_tokens)
            for prompt, start, reply in zip(prompts, words, replies, strict=True)
        },
        is_text=None not in texts,
        is_repeatable=sum(alike) >= _REPEATABLE_SHARE * len(alike),
        threshold=check.max_divergence,
        excerpts=[
            Excerpt(
                prompt=_storable(prompt.text[-_EXCERPT_CHARACTERS:]),
                reply=_storable(str(reply.content) if text is None else text),
            )
            for prompt, reply, text in list(zip(prompts, replies, texts, strict=True))[: check.excerpts]
        ],
    )


def _holds_its_replies(prompt: Prompt) -> bool:
    """Whether the model's own earlier replies are part of the prompt, which then differs between two models."""
    return prompt.timing.has_history and any(message["role"] == "assistant" for message in prompt.messages)


def _fit(engine: Engine, probes: Sequence[Prompt]) -> list[Prompt]:
    """A probe that is cut is not one of the dataset's cut prompts."""
    cut = engine.prompts_cut
    try:
        return [engine.fit(probe) for probe in probes]
    finally:
        engine.prompts_cut = cut


def _first_words(engine: Engine, reply: Reply) -> list[str]:
    if (text := engine.as_text(reply.content or "")) is None:
        return [str(token_id) for token_id in (reply.content or ())[:_WORDS]]
    words = _WORD.findall(text[:_EXCERPT_CHARACTERS])
    return (words[:-1] or words or [""])[:_WORDS]  # the last may have been cut off


def _key(prompt: Prompt) -> str:
    return sha256_of([prompt.messages or prompt.text, prompt.fields])[:10]


def _hashed(prompt: Prompt, words: Sequence[str]) -> str:
    """Hashed with the prompt, so that nobody who lacks that can look the words up."""
    return " ".join(sha256_of([prompt.text, word])[:4] for word in words)


def _storable(text: str) -> str:
    return text[:_EXCERPT_CHARACTERS].encode(errors="replace").decode()
