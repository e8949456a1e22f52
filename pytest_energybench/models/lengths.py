"""Prompts of a wanted length in tokens: made to measure, or cut to fit. Any way of counting tokens will do."""

from __future__ import annotations

import bisect
import hashlib
import math
import random
from collections.abc import Callable, Iterable, Sequence

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.models.formats.model_config import ModelConfig
from pytest_energybench.models.formats.prompt import Outline, Prompt, text_of

CountTokens = Callable[[Prompt], int]

# Common enough to be one token under most tokenizers. Changing them changes every synthetic prompt.
_WORDS = """
time year people way day man thing woman life child world school state family student group country problem hand
part place case week company system program question work government number night point home water room mother
area money story fact month lot right study book eye job word business issue side kind head house service friend
father power hour game line end member law car city community name team minute idea body information back parent
face level office door health person art war history party result change morning reason research girl moment air
teacher force education foot boy age policy process music market sense nation plan college interest experience
effect use class control care field development role effort rate heart show leader light voice wife police mind
price report decision son view town road arm difference value building action model season society tax director
position player record paper space ground form event matter center couple site project activity star table need
court oil situation cost industry figure street image phone data picture practice piece land product doctor wall
the of and to in is that for it as with was on be by at this have from or had not but what all were when we there
can an your which their said if do will each about how up out them then she many some so these would other into
good new first last long great little own old big high small large next early young few public same able make
""".split()  # noqa: SIM905
_MOONCAKE_BLOCK_LEN = 512
_FILLERS = (" a", " the", ".", "a", " ")


def synthetic_outlines(config: ModelConfig) -> list[Prompt]:
    assert config.synthetic is not None
    draws, spread = random.Random(f"lengths {config.random_seed}"), config.synthetic.range_ratio or 0

    def drawn(length: int) -> int:
        least, most = max(1, math.floor(length * (1 - spread))), math.ceil(length * (1 + spread))
        return least + int(draws.random() * (most - least + 1))  # `random` alone is the same in every Python

    return [
        Prompt("", drawn(config.max_new_tokens), outline=Outline(drawn(config.synthetic.input_len)))
        for _ in range(int(config.n))
    ]


def block_len_of(prompts: Iterable[Prompt]) -> int:
    """How many tokens each of a trace's `hash_ids` stands for: Mooncake's 512, halved until every line's ids fit."""
    length = _MOONCAKE_BLOCK_LEN
    for outline in (prompt.outline for prompt in prompts if prompt.outline):
        while length > 1 and math.ceil(outline.input_len / length) < len(outline.blocks):
            length //= 2
    return length


def _words(source: str, number: int) -> list[str]:
    """Draw words from a seed.

    They come from SHAKE-256, which is the same on every machine and in every version of Python.
    """
    noise = hashlib.shake_256(source.encode()).digest(2 * number)
    return [_WORDS[int.from_bytes(noise[at : at + 2]) % len(_WORDS)] for at in range(0, len(noise), 2)]


def synthetic_prompt(
    seed: int,
    index: int,
    input_len: int,
    shape: Callable[[str], Prompt],
    count: CountTokens,
    blocks: Sequence[str] = (),
    block_len: int = 0,
) -> Prompt:
    """Make a prompt as near to `input_len` tokens as `count` allows. `shape` makes a prompt of a text.

    It begins with the words of its `blocks`, which other prompts may share.
    """
    words = [word for block in blocks for word in _words(f"{seed} block {block}", block_len)][:input_len]
    words += _words(f"{seed} {index}", input_len - len(words))

    def tokens(kept: int) -> int:
        return count(shape(" ".join(words[:kept])))

    excess = tokens(input_len) - input_len
    kept = input_len - excess  # right where each word is one token, and the rest is special tokens or a template
    if excess <= 0 or (kept > 0 and tokens(kept) == input_len):
        return shape(" ".join(words[:kept]))
    kept = bisect.bisect_right(range(1, input_len), input_len, key=tokens)
    text = " ".join(words[:kept]) or "a"
    while (length := count(shape(text))) < input_len:
        filler = next((end for end in _FILLERS if length < count(shape(text + end)) <= input_len), None)
        if filler is None:
            break
        text += filler
    return shape(text)


def room_for_prompt(context_length: int, max_new_tokens: int) -> int:
    if max_new_tokens >= context_length:
        raise EnergybenchError(
            f"A reply of {max_new_tokens} tokens leaves no room for a prompt in the model's context of "
            f"{context_length}. Lower max_new_tokens or output_len."
        )
    return context_length - max_new_tokens


def cut_to_fit(prompt: Prompt, room: int, count: CountTokens) -> Prompt:
    """Cuts the end off the text, or off the longest messages, so that a chat keeps its template."""
    longest = max((len(text_of(message)) for message in prompt.messages), default=len(prompt.text))

    def cut(characters: int) -> Prompt:
        return prompt.with_texts(lambda text: text[:characters])

    kept = bisect.bisect_right(range(1, longest), room, key=lambda characters: count(cut(characters)))
    if not kept:
        raise EnergybenchError(
            f"A prompt of {len(prompt.text):,} characters cannot be cut to {room} tokens, as its template alone is "
            "longer. Lower max_new_tokens, or use fewer messages."
        )
    return cut(kept)
