"""Takes the sample of replies by which a model's quality is compared. It is taken outside the measurement."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from pytest_energybench.gate.quality import STRETCH_WORDS
from pytest_energybench.models.engines.base import Engine, Reply
from pytest_energybench.models.formats.model_config import QualityCheck
from pytest_energybench.models.formats.prompt import Prompt, Timing
from pytest_energybench.models.prompt_sets import sha256_of
from pytest_energybench.results.record import Excerpt, Quality, ReplyStart

_MOST_PROMPTS, _ASKED_AGAIN = 64, 12
_MOST_WORDS = 64
_PROBE_TOKENS, _PROBE_GROWTH, _MOST_PROBE_TOKENS = 6, 4, 96
_REPEATABLE_SHARE = 0.6  # of the replies, which must begin alike when asked again. Batching alone flips a few
_RECENT_WORDS = 3  # a word that is one of these adds no variety
_WORD = re.compile(r"[A-Za-z0-9]+|[^ ]")
_PUBLIC_EXCERPTS, _EXCERPT_CHARACTERS = 3, 200

PROBES = (
    "The train was late again, so she took out her phone and",
    "Water boils at a lower temperature in the mountains because the",
    "To make bread, mix the flour with salt and water, and then let it",
    "The committee met on Tuesday to discuss the future of the",
    "He opened the door, turned on the light and saw that the",
    "The main difference between a virus and a bacterium is",
    "After the war ended, many of the soldiers returned to their",
    "If you forget your password, click on the link below to",
    "The company said on Friday that its profits had fallen by",
    "In the first half of the match, neither team was able to",
    "The moon has no atmosphere, which means that there is no",
    "Thank you for your order. We will send you an email as soon as",
    "The children were playing in the garden when it started to",
    "A prime number is a whole number that can only be divided by",
    "The museum is open from Monday to Saturday, and is closed on",
    "Before you install the program, make sure that you have the",
    "The doctor told him to rest for a week and to drink plenty of",
    "Most of the electricity in the country is produced by",
    "She had never been to the sea before, and she could not",
    "The court ruled that the company had failed to protect the",
    "Bees carry pollen from one flower to another, which helps the",
    "The bridge was built in 1932 and is one of the longest in the",
    "One of the best ways to learn a new language is to",
    "The function takes a list of numbers and returns the",
    "It was already dark when they reached the top of the",
    "Police are asking anyone who saw the accident to",
    "The price of oil rose sharply last week after reports that",
    "At the end of the film, the two brothers finally decide to",
    "Heavy rain is expected in the north of the country, with a risk of",
    "The results of the study show that people who sleep less than six",
    "I am sorry that I could not come to your party, but I",
    "The heart is a muscle that pumps blood through the",
)


class _Answer(NamedTuple):
    prompt: Prompt
    """As it was written."""
    asked_tokens: int
    reply: Reply
    words: list[str]
    """All but the last, which may have been cut off."""


def sample(
    check: QualityCheck,
    engine: Engine,
    asked: Sequence[Prompt],
    sent: Sequence[Prompt],
    passes: Sequence[list[Reply]],
    is_private: bool,
    with_probes: bool = True,
) -> Quality | None:
    """Take the sample of replies.

    `asked` are the prompts as written, and `sent` as fitted to the model. None if the engine gives only counts.

    The replies of the measured passes serve where they can. Built-in prompts make up for a short dataset, and stand in
    for random words, which have no right continuation.
    """
    if any(reply.content is None for reply in passes[-1]):
        return None
    own = [index for index, prompt in enumerate(asked) if not (prompt.outline or _holds_its_replies(prompt))]
    own = list({_key(asked[index]): index for index in reversed(own)}.values())[::-1][:_MOST_PROMPTS]

    def of_pass(replies: Sequence[Reply]) -> list[_Answer]:
        return [_answer(engine, asked[index], sent[index].max_new_tokens, replies[index]) for index in own]

    longest = min(max(_PROBE_TOKENS, *(prompt.max_new_tokens for prompt in sent)), _MOST_PROBE_TOKENS)
    probes = [Prompt(text, longest) for text in PROBES[len(own) :]] if with_probes else []
    probes = [probe.as_chat() if engine.config.chat else probe for probe in probes]
    prompts = [*((asked[index], sent[index]) for index in own), *zip(probes, _fit(engine, probes), strict=True)]
    known, tokens = of_pass(passes[-1]) if engine.gives_plain_replies else [], _PROBE_TOKENS
    if engine.is_greedy and engine.alters_prompts:  # as much is compared as the passes would have shown
        known = _ask(engine, prompts[: len(own)], _MOST_PROBE_TOKENS)
    fresh = _ask(engine, prompts[len(known) :], tokens)
    while fresh and tokens < longest and _is_all_opening(fresh):
        fresh = _ask(engine, prompts[len(known) :], tokens := min(_PROBE_GROWTH * tokens, longest))
    answers = [*known, *fresh]
    opening = _opening(answers)
    if engine.gives_plain_replies and len(passes) > 1 and len(known) >= _ASKED_AGAIN:
        again = of_pass(passes[0])
    else:
        again = [] if engine.is_repeatable else _ask(engine, prompts[:_ASKED_AGAIN], max(tokens, 2 * opening))
    ends = [
        min(opening + STRETCH_WORDS, len(one.words), len(other.words))
        for one, other in zip(answers, again, strict=False)
    ]
    alike = [answers[place].words[:end] == again[place].words[:end] for place, end in enumerate(ends)]
    excerpts = check.excerpts if check.excerpts is not None else 0 if is_private else _PUBLIC_EXCERPTS
    return Quality(
        starts={_key(one.prompt): _start(one) for one in answers},
        varieties={
            _key(prompt): _variety(_words(engine, reply))
            for prompt, reply in zip(sent[:_MOST_PROMPTS], passes[-1], strict=False)
        },
        is_text=engine.as_text(passes[-1][0].content or "") is not None,
        is_repeatable=sum(alike) >= _REPEATABLE_SHARE * len(alike),
        threshold=check.max_divergence,
        excerpts=[_excerpt(engine, one) for one in answers[:excerpts]],
    )


def _ask(engine: Engine, prompts: Sequence[tuple[Prompt, Prompt]], tokens: int) -> list[_Answer]:
    """Greedy replies of at most so many tokens. Each prompt comes as it was written, and as it is sent."""
    short = [
        dataclasses.replace(sent, max_new_tokens=min(sent.max_new_tokens, tokens), timing=Timing())
        for _, sent in prompts
    ]
    replies = engine.plain_replies(short) if short else []
    return [
        _answer(engine, written, sent.max_new_tokens, reply)
        for (written, _), sent, reply in zip(prompts, short, replies, strict=True)
    ]


def _answer(engine: Engine, prompt: Prompt, asked_tokens: int, reply: Reply) -> _Answer:
    words = _words(engine, reply)
    is_text = engine.as_text(reply.content or "") is not None
    return _Answer(prompt, asked_tokens, reply, ((words[:-1] if is_text else words) or words or [""])[:_MOST_WORDS])


def _opening(answers: Sequence[_Answer]) -> int:
    """How many words half of the replies begin with, as a reasoning model's or a JSON object's do."""
    for length in itertools.count(1):
        starts = collections.Counter(tuple(one.words[:length]) for one in answers if len(one.words) >= length)
        if max(starts.values(), default=0) < max(2, len(answers) / 2):
            break
    return length - 1


def _is_all_opening(answers: Sequence[_Answer]) -> bool:
    """Whether an opening leaves too few words to show how the replies go on."""
    opening = _opening(answers)
    return opening > 1 and statistics.median(len(one.words) for one in answers) < opening + STRETCH_WORDS


def _words(engine: Engine, reply: Reply) -> list[str]:
    if (text := engine.as_text(reply.content or "")) is None:
        return list(map(str, reply.content or ()))
    return _WORD.findall(text)


def _variety(words: Sequence[str]) -> int:
    return sum(word not in words[max(0, place - _RECENT_WORDS) : place] for place, word in enumerate(words))


def _start(answer: _Answer) -> ReplyStart:
    words = _hashed(answer.prompt, answer.words)
    return ReplyStart(words=words, input_tokens=answer.reply.input_tokens, asked_tokens=answer.asked_tokens)


def _excerpt(engine: Engine, answer: _Answer) -> Excerpt:
    text = engine.as_text(answer.reply.content or "")
    reply = str(answer.reply.content) if text is None else text
    return Excerpt(prompt=_storable(answer.prompt.text[-_EXCERPT_CHARACTERS:]), reply=_storable(reply))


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


def _key(prompt: Prompt) -> str:
    return sha256_of([list(prompt.messages) or prompt.text, prompt.fields])[:10]


def _hashed(prompt: Prompt, words: Sequence[str]) -> str:
    """Hashed with the prompt, so that nobody who lacks that can look the words up."""
    text = prompt.text
    return " ".join(sha256_of([text, word])[:4] for word in words)


def _storable(text: str) -> str:
    return text[:_EXCERPT_CHARACTERS].encode(errors="replace").decode()
